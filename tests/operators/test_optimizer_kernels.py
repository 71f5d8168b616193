"""The operators on lists: `fused=True` and `foreach=True` optimizers, and the gradient scaler."""

import copy
import math

import pytest
import torch
from operators.against_eager import agree

import lockstep

OPTIMIZERS = [
    (torch.optim.Adam, {"fused": True, "weight_decay": 0.1, "amsgrad": True}),
    (torch.optim.AdamW, {"fused": True, "maximize": True}),
    (torch.optim.SGD, {"fused": True}),
    (torch.optim.SGD, {"fused": True, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (torch.optim.SGD, {"fused": True, "momentum": 0.9, "dampening": 0.2}),
    (torch.optim.Adagrad, {"fused": True, "lr_decay": 0.1, "weight_decay": 0.1}),
    *((getattr(torch.optim, name), {"foreach": True}) for name in ("AdamW", "RMSprop", "Adamax", "Adadelta", "Rprop")),
]


def state_of(optimizer):
    return [(each, each.grad, optimizer.state[each]) for each in optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS, ids=lambda part: getattr(part, "__name__", str(part)))
def test_a_step_leaves_no_library_call(kind, options):
    torch.manual_seed(0)
    ours = kind([torch.randn(shape, requires_grad=True) for shape in ((5, 37), (3,))], lr=0.01, **options)
    theirs = copy.deepcopy(ours)
    step = lockstep.compile(lambda optimizer: optimizer.step())
    for _ in range(5):
        for mine, other in zip(*(each.param_groups[0]["params"] for each in (ours, theirs)), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        step(ours)
        theirs.step()
        torch.testing.assert_close(state_of(ours), state_of(theirs))
    stats = lockstep.stats(step)
    assert stats.compiled and not stats.breaks and not stats.library_calls
    if "fused" in options:
        assert stats.kernels <= 2 * 2  # for each parameter, one that counts the step and one that takes it


@pytest.mark.parametrize("overflowed", [0.0, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_scaled_gradients(overflowed, dtype):
    def step(lists, count, rate, scale, found):
        settings = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False, "maximize": False}
        torch._fused_adamw_(*lists, [], [count], lr=rate, grad_scale=scale, found_inf=found, **settings)

    lists = [[torch.rand(40, dtype=dtype)] for _ in range(4)]
    agree(step, lists, *map(torch.tensor, (3.0, 0.1, 8.0, overflowed)), kernels=1)


@pytest.mark.parametrize("bad", [1.0, math.inf, math.nan])
@pytest.mark.parametrize(("scale", "streak"), [(8.0, 0), (8.0, 2), (3e38, 2)])
def test_gradient_scaler(bad, scale, streak):
    def step(grads, found, scale, streak):
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, 1 / scale)
        torch._amp_update_scale_(scale, streak, found, 2.0, 0.5, 3)

    grads = [torch.randn(5, 9).index_fill_(0, torch.tensor([4]), bad), torch.randn(3)]
    agree(step, grads, torch.zeros(()), torch.tensor(scale), torch.tensor(streak, dtype=torch.int32))


def test_foreach_forms():
    def step(xs, ys):
        torch._foreach_addcdiv_(xs, ys, ys, [0.5, 2.0])
        torch._foreach_lerp_(xs, ys, 0.3)
        torch._foreach_maximum_(xs, 0.2)
        torch._foreach_mul_(xs, ys[0][0])
        return (
            torch._foreach_pow(2.0, xs),
            torch._foreach_norm(xs, 1),
            torch._foreach_max(ys),
            torch._foreach_sub(xs, ys, alpha=3),
        )

    agree(step, *([torch.rand(7) + 1, torch.rand(3, 20) + 1] for _ in range(2)))
