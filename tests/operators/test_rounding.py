"""Places where a rounding error of one unit, or its absence, changes a result entirely."""

import pytest
import torch
from operators.against_eager import agree
from torch.nn import functional as F

import lockstep

NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-2:], eps=1e-12),
    "group": lambda x: F.group_norm(x, 2, eps=1e-12),
    "group, channels last": lambda x: F.group_norm(x.contiguous(memory_format=torch.channels_last), 2, eps=1e-12),
    "batch": lambda x: F.batch_norm(x, None, None, training=True, eps=1e-12),
    "instance": lambda x: F.instance_norm(x, eps=1e-12),
    "var": lambda x: x.var((0, 2)),
    "std": lambda x: x.std(-1),
    "mean of var_mean": lambda x: torch.var_mean(x)[1] - x,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_input_has_no_deviation(dtype, dynamic):
    # With sizes that vary, group norm in that layout is a library call.
    norms = {name: norm for name, norm in NORMS.items() if not (dynamic and "channels last" in name)}
    compiled = lockstep.compile(lambda x: {name: norm(x) for name, norm in norms.items()}, dynamic=dynamic)
    for value in (1.0, 3.3, -0.1, 1e4 / 7):
        results = compiled(torch.full((3, 4, 15, 13), value, dtype=dtype))
        if value != 1:
            assert lockstep.stats(compiled).compiled
            assert [name for name, result in results.items() if result.any()] == []


def test_a_constant_input_gets_eagers_gradient():
    def gradient(x, slopes):
        return torch.autograd.grad(F.layer_norm(x, x.shape[-1:], eps=1e-12), x, slopes)

    compiled, slopes = lockstep.compile(gradient), torch.randn(2, 225)
    (result,) = [compiled(torch.full((2, 225), 33.3, requires_grad=True), slopes) for _ in range(2)][-1]
    assert lockstep.stats(compiled).compiled
    torch.testing.assert_close(result / 1e6, slopes - slopes.mean(1, keepdim=True))


BINARY = [torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.hypot, torch.lt]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("number", [1e5, 1e-8, 0.3001, 2049])
def test_operands_are_rounded_to_half_where_eager_rounds_them(number, dtype):
    def every_way(x, single, whole):
        others = (single, single.view(()).expand(x.shape).long(), whole)
        results = [f(*pair) for f in BINARY for other in others for pair in ((x, other), (other, x))]
        results += [f(*pair) for f in BINARY[:4] for pair in ((x, number), (number, x))]
        return *results, torch.addcmul(x, single, x), torch.addcdiv(x, x, single), x.clone().sub_(single)

    x = torch.tensor([0.125, -0.3, 0.3001, 1e3, -2048, 6e4, -6e4, 1e-3]).repeat(8).to(dtype)
    agree(every_way, x, torch.tensor(number), torch.full(x.shape, 2049), exactly=True)


def test_alpha_is_rounded_to_half():
    agree(lambda x: torch.add(x * 0, x, alpha=1e-8), torch.full((64,), 6e4).half(), exactly=True)
