"""Dynamo's higher-order operators under torch.compile(backend="lockstep")."""

import functools

import pytest
import torch
from integrations.test_torch_compile import both_ways
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop, wrap
from torch._higher_order_ops.map import map as map_rows
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import lockstep
from lockstep.integrations import _dynamo

pytestmark = [pytest.mark.filterwarnings("ignore::lockstep.EagerWarning"), pytest.mark.usefixtures("handed_over")]


def noisy(x):
    return F.dropout(x.sin(), 0.5).square()


def casting(x):
    with torch.autocast("cpu"):
        return (noisy(x).T @ x).float()


region = torch.compiler.nested_compile_region(noisy)
keep_sines = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.sin.default])


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        cube, signs = x**3, x.sign()
        ctx.save_for_backward(x, cube)
        ctx.factor = factor
        ctx.mark_non_differentiable(signs)
        return cube, signs

    @staticmethod
    def backward(ctx, grad, _):
        x, cube = ctx.saved_tensors
        return grad * ctx.factor * cube / x, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def hooked(x):
    y = x.sin()
    y.register_hook(lambda grad: grad * 2)
    return y


def nested(x):
    return checkpoint(region, Cube.apply(x, 3)[0], use_reentrant=False)


def attend(x):
    heads = x.detach()[None, None]
    return flex_attention(heads, heads, heads, lambda score, b, h, row, key: score + row - key) * x


BODIES = {
    "checkpoint": lambda x: checkpoint(noisy, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(noisy, x, use_reentrant=True),
    "selective checkpoint": lambda x: checkpoint(noisy, x, use_reentrant=False, context_fn=keep_sines),
    "checkpoint with autocast": lambda x: checkpoint(casting, x, use_reentrant=False),
    "nested": lambda x: checkpoint(nested, x, use_reentrant=False),
    "region": lambda x: region(region(x) + 1),
    "function": lambda x: torch.mul(*Cube.apply(x, 2)),
    "function in place": lambda x: DoubleInPlace.apply(x * 1),
    "hook": hooked,
    "wrap": lambda x: wrap.wrap(noisy, x),
    "autocast": lambda x: wrap.wrap_with_autocast("cpu", torch.bfloat16, True, None, lambda y: y.T @ y, x).float(),
    "grad mode": lambda x: wrap.wrap_with_set_grad_enabled(False, noisy, x) * x,
    "cond": lambda x: torch.cond(x.sin().sum() > 0, lambda y: y.cos(), lambda y: y.exp(), (x,)),
    "while_loop": lambda x: while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y.sin()), (torch.tensor(0), x))[1],
    "map": lambda x: map_rows(lambda row: row.cos(), x),
    "scan": lambda x: scan(lambda total, row: (total + row, (total * row).sin()), torch.zeros(4), x)[1],
    "associative_scan": lambda x: associative_scan(torch.add, x.detach(), 0, combine_mode="generic") * x,
    "flex_attention": attend,
}


@pytest.mark.parametrize("name", BODIES)
def test_results_and_gradients_are_eagers(name, handed_over):
    def scenario(jit):
        f, seen = jit(lambda x: BODIES[name](x * 2).tanh().sum()), []
        for rows in (3, 3, 3, 5, 6, 7) if name in ("checkpoint", "region", "function") else (3, 3, 3):
            x = torch.randn(rows, 4, requires_grad=True)
            (loss := f(x)).backward()
            seen += [loss, x.grad, torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()]
        return seen

    both_ways(scenario, fullgraph=True)
    stats = lockstep.stats(handed_over[-1])
    assert stats.kernels and bool(stats.breaks) == (name not in ("region", "wrap", "associative_scan"))


def test_a_checkpoint_updates_batch_statistics_as_often_as_eager():
    def scenario(jit):
        block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 4))
        f = jit(lambda x: checkpoint(block, x, use_reentrant=False).square().sum())
        return [torch.autograd.grad(f(torch.randn(8, 4)), [*block.parameters()]) for _ in "abc"], [*block.buffers()]

    both_ways(scenario, fullgraph=True)


def test_a_custom_function_has_second_derivatives():
    def scenario(jit):
        f, x = jit(lambda x: Cube.apply(x * 2, 3)[0].sum() + x.sin().sum()), torch.randn(4, requires_grad=True)
        return [torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True)[0].sum(), x) for _ in "abc"]

    both_ways(scenario, fullgraph=True)


def test_a_write_to_what_a_custom_function_saved_raises():
    f = torch.compile(lambda x: Cube.apply(x, 3)[0], backend=_dynamo.backend, fullgraph=True)
    result = f(torch.randn(4, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.mul_(2).sum().backward()


def test_an_unknown_operator_leaves_the_function_to_python(monkeypatch, handed_over):
    monkeypatch.setattr(wrap.tag_activation_checkpoint, "name", lambda: "from_the_future")

    def scenario(jit):
        f, x = jit(lambda x: checkpoint(noisy, x, use_reentrant=False).sum()), torch.randn(9, requires_grad=True)
        return [torch.autograd.grad(f(x), x) for _ in "abc"]

    with pytest.warns(lockstep.EagerWarning, match=r"test_higher_order.py:\d+: .*from_the_future is not"):
        both_ways(scenario)
    assert not handed_over
