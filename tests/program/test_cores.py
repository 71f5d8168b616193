"""Work is cut into shares for many threads, and the results have the same bits however it is cut."""

import ctypes
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch
from operators.against_eager import agree, copied, nodes_of, observe, programs, with_backward
from torch.nn import functional as F

import lockstep
from lockstep.fuse.ir import Launch
from lockstep.kernels.cpu import blas, routines
from lockstep.kernels.cpu.schedule import Schedule
from lockstep.native import symbols
from lockstep.program import driver, native

COUNTS = (1, 2, 3, 16, 64)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """The plan of each program that is linked. BLAS is left out, since it makes no promise about its bits."""
    found, real = [], native.plan_memory
    monkeypatch.setattr(blas, "suits", lambda node: False)
    monkeypatch.setattr(native, "plan_memory", lambda *args, **named: found.append(real(*args, **named)) or found[-1])
    return found


@pytest.fixture
def regions(monkeypatch):
    """The number of shares in each parallel region that attention or a packed mask starts for itself."""
    found, kind, address = [], ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 5), symbols.address
    real = kind(address("torch_parallel_for"))
    spy = kind(lambda first, end, grain, *rest: found.append((end - first) // grain) or real(first, end, grain, *rest))
    driver.walker()  # is kept for other tests, so it must not get the spy
    routines.bernoulli()
    for name in ("_attention", "packed_bernoulli"):
        monkeypatch.setattr(routines, name, cache(getattr(routines, name).__wrapped__))
    ours = {"torch_parallel_for": ctypes.cast(spy, ctypes.c_void_p).value}
    monkeypatch.setattr(symbols, "address", lambda name: ours.get(name) or address(name))
    yield found


def require_same_bits(function, *args, **options):
    """One program is linked for a single thread, and another for many."""
    seen = []
    for linked_for, counts in ((1, (1, 3)), (4, COUNTS)):
        compiled = lockstep.compile(lambda *args: function(*args), **options)
        with threads(linked_for):
            for _ in range(2):
                observe(compiled, copied(args))
        for count in counts:
            with threads(count):
                seen.append(observe(compiled, copied(args)))
            assert lockstep.stats(compiled).compiled
    for each in seen[1:]:
        torch.testing.assert_close(each, seen[0], rtol=0, atol=0)


def leaves(*shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape) / 8).requires_grad_() for shape in shapes]


def test_sums():
    require_same_bits(lambda x: (x.sum(), x.sum(0), x.softmax(-1)), torch.randn(700, 900))


@pytest.mark.parametrize("count", [50257, 255 * 257, 700_001])
def test_each_element_is_updated_once_when_a_share_has_few_units(count):
    def update(x, grad, table, ids):
        x.sub_(grad.exp().tanh().erf().sigmoid().sqrt() * x)
        return table.new_zeros(9, 2111).index_add(0, ids, table)

    args = torch.randn(count), torch.randn(count), torch.randn(2000, 2111), torch.randint(9, (2000,))
    with threads(2):
        agree(update, *args)
    require_same_bits(update, *args)


@pytest.mark.parametrize(("clips", "dynamic"), [(True, False), (False, True)])
def test_a_training_step_runs_in_waves(clips, dynamic, plans):
    def step(ids, *weights):
        table, gate, up, down, bias = weights
        x = F.dropout(F.embedding(ids, table), 0.1)
        loss = (x + (F.silu(x @ gate) * (x @ up + bias)) @ down).square().mean()
        grads = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            scale = (1 + sum(grad.square().sum() for grad in grads)).rsqrt() if clips else 1
            for weight, grad in zip(weights, grads, strict=True):
                weight.sub_(grad * scale)
        return loss.detach()

    args = torch.randint(50, (1100,)), *leaves((50, 200), (200, 300), (200, 300), (300, 200), (300,))
    require_same_bits(step, *args, dynamic=dynamic)
    assert not plans[0].with_next and len(plans[-1].with_next) >= 6
    with threads(5):
        agree(step, *args, library_calls=None)


@pytest.mark.parametrize("drawn_before", [0, 1, 623])
@pytest.mark.parametrize("count", [1 << 17, 32 * 4096 + 1, 312 * 1024, 300_007])
def test_shares_of_a_mask_continue_eagers_stream(drawn_before, count, regions):
    def draw(x):
        skipped = torch.rand(drawn_before)
        return F.dropout(x, 0.5), torch.empty_like(x, dtype=torch.bool).bernoulli_(0.9), skipped

    compiled, args = lockstep.compile(draw), (torch.ones(count),)
    expected = observe(draw, args)
    observe(compiled, args)
    for each in COUNTS:
        with threads(each):
            torch.testing.assert_close(observe(compiled, args), expected, rtol=0, atol=0)
        assert lockstep.stats(compiled).compiled
    assert min(regions) >= 32


def pooling_backward(x, ids):
    grad, places = x.view(20, 30, 100, 10), (ids % 4).view(20, 1, 100, 1).expand(20, 30, 100, 10)
    return torch.ops.aten.max_pool2d_with_indices_backward(grad, grad, [1], [1], [0], [1], False, places)


SCATTERS = {
    "rows": ("columns", lambda x, ids: x.new_zeros(9, 300).index_add(0, ids, x)),
    "two indices": ("columns", lambda x, ids: x.new_zeros(9, 3, 300).index_put((ids, ids % 3), x, accumulate=True)),
    "the last write wins": ("columns", lambda x, ids: x.new_zeros(9, 300).index_copy(0, ids, x)),
    "within rows": ("slabs", lambda x, ids: x.new_zeros(2000, 9).index_add(1, ids[:300], x)),
    "within planes": ("slabs", pooling_backward),
    "elements": ("columns", lambda x, ids: x.new_zeros(9, 300).scatter_add(0, (x > 0).long(), x)),
    "windows": (None, lambda x, ids: torch.ops.aten.unfold_backward(x, [1999 * 7 + 300], 0, 300, 7)),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_is_shared_only_between_parts_that_never_meet(name):
    (way, scatter), args = SCATTERS[name], (torch.randn(2000, 300), torch.randint(9, (2000,)))
    with programs() as graphs, threads(1):
        agree(scatter, *args)
    ((launch, kernel),) = ((node, node.kernel) for node in nodes_of(graphs, Launch) if node.kernel.serial)
    assert (Schedule(kernel).by_columns, kernel.in_slabs) == (way == "columns", way == "slabs")
    with threads(4):
        units, grain = Schedule(kernel).split(launch.length, launch.bands)
    assert (units >= 2 * grain) == bool(way)
    require_same_bits(scatter, *args)


@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "options"),
    [
        (200, 200, 1, {"is_causal": True, "enable_gqa": True}),
        (300, 260, 2, {"attn_mask": torch.arange(260)[None] % 5 > 0}),  # the last block of keys is thin
        (100, 70, 2, {"dropout_p": 0.2}),
    ],
)
def test_attentions_backward_with_more_threads_than_heads(queries, keys, key_heads, options, regions):
    step = with_backward(lambda *args: F.scaled_dot_product_attention(*args, **options))
    args = leaves((1, 2, queries, 32), *[(1, key_heads, keys, 32)] * 2)
    with threads(7):
        agree(step, *args, library_calls=None)
    assert regions.count(7 // key_heads * key_heads) >= 2
    require_same_bits(step, *args)


def test_the_prediction_runs():
    script = Path(__file__).parents[2] / "benchmarks/cores.py"
    printed = subprocess.check_output([sys.executable, script, "small_mlp", "--rounds", "1"], text=True)
    assert "64 cores, predicted" in printed and "x matmul_" in printed
