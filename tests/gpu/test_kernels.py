"""Each kind of generated kernel against eager: in the interpreter, compiled ahead of time, and on a GPU."""

import math
import os

import pytest
import torch
from fuse.random_programs import Program
from operators.against_eager import agree, with_backward
from torch.nn import functional as F

import lockstep
from lockstep.graph.loops import FUSED_DTYPES
from lockstep.kernels.triton import build, code, tiling
from lockstep.program.gpu import link, tune


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """Makes a tensor of normal values."""
    if request.param == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    device = "cuda" if request.param == "cuda" else "cpu"
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, grad=False: torch.randn(shape, generator=generator).to(device).requires_grad_(grad)


def same(function, *args, **options):
    return agree(function, *args, backend="triton", **options)


def norm_and_backward(x, weight, bias):
    return with_backward(lambda: F.layer_norm(x, x.shape[-1:], weight, bias))()


@pytest.mark.parametrize("shape", [(), (7,), (3, 100), (2, 3, 4, 5), (2, 3000)])
def test_a_pointwise_chain_is_one_kernel(place, shape):
    same(lambda x, y: (F.gelu(x * y + 1), x.tanh() - y), place(*shape), place(*shape[-1:]), kernels=1)


def test_transposes_and_broadcasts(place):
    same(lambda x, y: x.permute(2, 0, 1).contiguous() * y, place(5, 7, 40), place(40, 1, 7), kernels=1)


@pytest.mark.parametrize("shape", [(9, 5), (70, 64), (3, 197), (2, 5000)], ids=str)
def test_row_reductions_held_and_looped(place, shape):
    same(lambda x, y: ((x * y).softmax(-1), x.amin(-1), (x > 2).any(-1)), place(*shape), place(shape[-1]))


@pytest.mark.parametrize("shape", [(100, 96), (5, 4500)], ids=str)
def test_layer_norm_and_its_backward_share_a_pass(place, shape):
    vectors = [place(shape[-1], grad=True) for _ in range(2)]
    assert same(norm_and_backward, place(*shape, grad=True), *vectors).kernels <= 2


@pytest.mark.parametrize("shape", [(40_000,), (3000, 3), (3, 50, 300)], ids=str)
def test_column_and_split_reductions(place, shape):
    same(lambda x: (x.sum(), x.sum(0), x.amax(-2 if x.ndim > 1 else 0)), place(*shape) + 3)


def test_cross_entropy_with_an_embedding(place):
    def loss(table, ids, labels):
        return F.cross_entropy(F.embedding(ids, table).sin(), labels)

    ids, labels = ((place(50).abs() * 3).long() for _ in range(2))
    labels[::3] = -100
    same(with_backward(loss), place(12, 37, grad=True), ids, labels)


def test_scatters_without_an_atomic_form_are_library_calls(place):
    x, index = place(6, 4), (place(6, 4) > 0).long()
    same(lambda x, index: x.scatter_add(0, index, x * 2), x, index)
    same(lambda x, index: x.scatter_reduce(0, index, x * 2, "amax"), x, index, library_calls=1)


def test_deterministic_algorithms_get_no_atomic_sums(place):
    torch.use_deterministic_algorithms(True)
    try:
        same(lambda x, index: x.index_add(0, index, x * 2), place(6, 4), (place(6) > 0).long(), library_calls=1)
    finally:
        torch.use_deterministic_algorithms(False)


def test_updates_in_place(place):
    def update(weight, momentum, other):
        weight.sub_(momentum.mul_(0.9).add_(other), alpha=0.1)
        held = other.clone()
        other.copy_(weight.t() + momentum)
        return held

    same(update, place(40, 40), place(40, 40), place(40, 40))


def every_operation(x):
    floats = [x.to(dtype) for dtype in (torch.float32, torch.float64)]
    names = "sqrt floor ceil round trunc exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh"
    unary = [getattr(torch, name) for name in f"{names} asinh acosh atanh erf erfc lgamma neg abs".split()]
    binary = [torch.fmod, torch.pow, torch.atan2, torch.hypot, torch.div, torch.maximum, torch.minimum]
    results = [f(each) for each in floats for f in unary] + [f(each, each.flip(0)) for each in floats for f in binary]
    whole = (x.nan_to_num(0, 0, 0).clamp(-9, 9) * 10).long()
    for dtype in sorted(FUSED_DTYPES, key=str):
        a = (x if dtype.is_floating_point else whole).to(dtype)
        results += [a.amax(), a.amin(), a.bool().all(), a.sum(), a < a.flip(0), a.maximum(a.flip(0)), a.float(), a * a]
        if not dtype.is_floating_point:
            results += [~a, a ^ a.flip(0)]
            results += [] if dtype is torch.bool else [-a, a.abs(), a // (a | 1), a % 7, a >> 1, a << 1]
    return [*results, x[:4].prod(), (x * -0.0).signbit() & x.isfinite()]


def test_every_operation_and_dtype(place):
    x = place(12)
    x[4:10] = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40])
    x[2] = 1e-4  # which is divided by the last of those. Eager's vector `fmod` is NaN for a quotient beyond 1e38
    same(every_operation, x, library_calls=None)


def test_casts_round_to_nearest_even(place):
    x = place(300) * 1000
    x[:4] = torch.tensor([257.0, 259.0, 2049.0, 70000.0])
    same(lambda x: (x.bfloat16(), x.half(), x.bfloat16().float() - x), x, exactly=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("LOCKSTEP_TEST_PROGRAMS", "16"))))
def test_random_program(place, seed):
    program = Program(seed, exact=seed % 2)
    print(program.source)
    arguments = [each.to(place().device).requires_grad_(not seed % 2) for each in program.arguments.values()]
    with arguments[0].device:  # for the indices that the program makes
        same(program.function() if seed % 2 else with_backward(program.function()), *arguments, library_calls=None)


def test_sizes_that_vary_need_no_new_code(place, calls):
    def block(x, weight):
        return (x * weight).softmax(-1).sum(0), x.transpose(0, 1).contiguous(), x.sum(-1)

    compiled = lockstep.compile(block, backend="triton", dynamic=True)
    for shape in ((5, 3, 7), (5, 3, 7), (9, 5, 301), (3, 7, 9)):
        args = place(*shape), place(shape[-1])
        torch.testing.assert_close(compiled(*args), block(*args))
    assert len(calls) == 3 and len({frozenset(program.linked.sources.values()) for program, _ in calls}) == 1


def test_indices_of_64_bits(place, monkeypatch, calls):
    monkeypatch.setattr(link, "_NARROW", 0)
    same(norm_and_backward, place(40, 24, grad=True), place(24, grad=True), place(24, grad=True))
    assert all("tl.arange(0, 32).to(tl.int32)" not in each.text for each in calls[0][0].linked.sources.values())
    assert any("tl.arange(0, 32).to(tl.int64)" in each.text for each in calls[0][0].linked.sources.values())


def test_a_misaligned_input_is_copied(place):
    compiled, pool = lockstep.compile(lambda x: x.mul_(2).sin(), backend="triton"), place(200)
    expected = pool.clone()
    for start in (0, 0, 64, 1, 130, 0):
        torch.testing.assert_close(compiled(pool[start : start + 64]), expected[start : start + 64].mul_(2).sin())
    assert torch.equal(pool, expected) and lockstep.stats(compiled).compiled


def test_a_batch_of_many_blocks_shares_entries_of_its_index(place, monkeypatch):
    monkeypatch.setattr(code, "_LONGEST_INDEX", 2)
    same(lambda *xs: [x + 1 for x in xs], *(place(size) for size in (3000, 1, 5000, 1024)), kernels=1)


@pytest.mark.parametrize("choice", [1, 2])
def test_each_tile_that_tuning_may_choose(place, monkeypatch, choice):
    choose = tiling.choose
    monkeypatch.setattr(tiling, "choose", lambda launch: tiling.alternatives(launch.kernel, choose(launch))[choice])
    for shape in ((50, 24), (3, 4500)):
        same(norm_and_backward, place(*shape, grad=True), *(place(shape[-1], grad=True) for _ in range(2)))


def test_tuning_is_done_once_and_kept_on_disk(fake_gpu, cache_folder, monkeypatch, calls):
    times = [3.0, 2.0, 1.0]
    monkeypatch.setattr(fake_gpu, "seconds", lambda work: work() or times.pop(0))
    monkeypatch.setattr(tune, "WORTH_TUNING", 1000)
    for _ in range(2):
        monkeypatch.setattr(tune, "_chosen", {})
        agree(lambda x: x.mul_(2), torch.randn(3000))
    assert not times and [source.warps for program, _ in calls for source in program.linked.sources.values()] == [8, 8]


@pytest.mark.gpu
@pytest.mark.cuda_runtime
def test_tuning_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tune, "_chosen", {})
    agree(lambda x: x.softmax(-1), torch.randn(8192, 768, device="cuda"))
    assert len(tune._chosen) == 1


def test_dense_kernels_use_the_widest_loads(calls, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    same(lambda x, y, z: (x.softmax(-1), y * 2, z * 2), torch.randn(8, 768), torch.randn(1600), torch.randn(3200))
    (source,) = calls[0][0].linked.sources.values()
    loads = [line for line in build.cubin(source, 90).asm["ptx"].splitlines() if "ld.global" in line and "b32" in line]
    assert loads and all(".v4." in line for line in loads), loads


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    compiled = lockstep.compile(lambda x: x + 1, backend="triton")
    with pytest.warns(lockstep.EagerWarning, match="TRITON_INTERPRET=1"):
        results = [compiled(torch.ones(2)).tolist() for _ in range(2)]
    assert results == [[2, 2]] * 2
