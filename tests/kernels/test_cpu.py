"""The code generator at every vector width, whatever this machine's is, and its fallbacks."""

import pytest
import torch
from fuse.random_programs import Program
from operators.against_eager import agree, nodes_of, programs, with_backward
from torch.nn import functional as F

import lockstep
from lockstep.graph.loops import Bernoulli
from lockstep.kernels.cpu import blas, routines, twister
from lockstep.kernels.cpu.generate import generate
from lockstep.native import jit, symbols
from lockstep.native.ir import Module


@pytest.fixture
def fresh_routines():
    def clear():
        for cached in (routines.bernoulli, routines.packed_bernoulli, routines.matmul):
            cached.cache_clear()

    clear()
    yield
    clear()


@pytest.fixture
def hide(monkeypatch, fresh_routines):
    """Makes symbols look unexported."""
    real = symbols.address
    return lambda *parts: monkeypatch.setattr(
        symbols, "address", lambda name: None if any(part in name for part in parts) else real(name)
    )


def block(x, weight, bias):
    hidden = F.gelu(F.dropout(x, 0.2) * weight + bias)
    return F.layer_norm(hidden, x.shape[-1:], weight, bias).softmax(-1)


def block_arguments():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in ((130, 83), (83,), (83,))]


def products(image, weight):
    tokens = F.conv2d(image, weight, padding=1).flatten(2).unflatten(1, (2, -1))
    return F.scaled_dot_product_attention(tokens, tokens.flip(2), tokens, dropout_p=0.2)


def product_arguments():
    return [(torch.randn(shape) / 8).requires_grad_() for shape in ((2, 5, 7, 6), (74, 5, 3, 3))]


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_each_vector_width_gives_eagers_results(bits, monkeypatch, hide):
    if bits > jit.host().vector_bits:
        hide("Sleef_")  # this CPU can't run that width's routines, though LLVM can split the generated vectors
    monkeypatch.setattr(routines, "vector_bits", lambda: bits)
    monkeypatch.setattr(jit.Target, "vector_registers", 16 if bits == 256 else 32)
    agree(with_backward(block), *block_arguments())
    agree(with_backward(products), *product_arguments(), library_calls=None)
    for seed in range(1000, 1008):
        program = Program(seed, exact=seed % 2)
        agree(program.function(), *program.arguments.values(), library_calls=None)


@pytest.mark.parametrize(
    ("target", "register"),
    [
        (jit.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "%zmm"),
        (jit.Target("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2"), "%ymm"),
        (jit.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), ".4s"),
    ],
)
def test_each_target_gets_its_own_vector_registers(target, register, monkeypatch):
    compiled, real = {}, routines.compile_kernels
    monkeypatch.setattr(routines, "compile_kernels", lambda kernels: compiled.update(real(kernels)) or compiled)
    agree(with_backward(block), *block_arguments())
    assert compiled
    for kernel in compiled.values():
        module = Module()
        generate(module, "kernel", kernel.schedule, target.vector_bits)
        assert register in jit.assembly(module, target)
    twister.write(module := Module(), target.vector_bits)
    assert register in jit.assembly(module, target)


@pytest.mark.parametrize("drawn_before", [0, 1, 2, 623, 624])
@pytest.mark.parametrize("count", [1, 311, 312, 313, 5000])
def test_dropout_draws_eagers_masks_from_any_point_in_the_stream(drawn_before, count):
    def draw(x):
        skipped = torch.rand(drawn_before)
        return F.dropout(x, 0.3), F.dropout(x, 0.9), skipped, torch.rand(3)

    agree(draw, torch.ones(count), library_calls=2)


def test_a_mask_that_is_read_in_order_takes_a_bit_an_element():
    with programs() as graphs:
        agree(with_backward(block), *block_arguments())
    (mask,) = nodes_of(graphs, Bernoulli)
    assert mask.result.nbytes < 130 * 83 / 7


def test_masks_follow_memory_order_as_eagers_do():
    agree(lambda x: (F.dropout(x.permute(2, 0, 1), 0.5), F.dropout(x[:, ::2], 0.5)), torch.ones(5, 6, 7))


def test_a_build_with_other_masks_calls_aten(monkeypatch, fresh_routines):
    monkeypatch.setattr(twister, "threshold", lambda probability: 0)
    agree(lambda x: F.dropout(x, 0.5), torch.ones(100), library_calls=1)


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "padded": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("through", ["blas", "own"])
def test_products_take_any_layout(through, dtype, monkeypatch):
    monkeypatch.setattr(blas, "suits", lambda node: through == "blas")
    torch.manual_seed(0)
    for batch, rows, depth, columns in [
        ((), 5, 7, 3),
        ((), 1, 7, 1),
        ((), 4, 1, 6),
        ((), 1, 5, 2),
        ((20,), 33, 40, 35),
    ]:
        left, right = torch.randn(*batch, rows, depth, dtype=dtype), torch.randn(*batch, depth, columns, dtype=dtype)
        pairs = [(one(left), other(right)) for one in LAYOUTS.values() for other in LAYOUTS.values()]
        product = torch.bmm if batch else torch.mm
        calls = 0 if 1 in (depth, columns) else len(pairs)  # those are loops
        agree(lambda pairs, product=product: [product(*pair) for pair in pairs], pairs, library_calls=calls)


def test_maths_falls_back_to_the_c_library(hide):
    hide("Sleef_")
    agree(lambda x: (x.cos() * 1.25, x.double().exp() * 1.25, x.abs().log1p()), torch.linspace(-4, 4, 37))


def test_neons_tile_rounds_a_convolution_as_little_as_eager_does_without_onednn(monkeypatch):
    jit.host()  # which must first see the real processor
    for name, value in {"is_arm": True, "vector_bits": 128, "vector_registers": 32}.items():
        monkeypatch.setattr(jit.Target, name, value)
    torch.manual_seed(0)
    x, weight, grad = torch.randn(4, 128, 16, 18).relu(), torch.randn(32, 128, 3, 3), torch.randn(4, 32, 16, 18)

    def gradient(x, weight, grad):
        return torch.autograd.grad(F.conv2d(x, weight, padding=1), weight, grad)[0]

    compiled, args = lockstep.compile(gradient), (x, weight.requires_grad_(), grad)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        exact, eager = gradient(*(each.double() for each in args)), gradient(*args)
        ours = [compiled(*args) for _ in range(2)][-1]
    assert lockstep.stats(compiled).compiled and (ours - exact).norm() < 2 * (eager - exact).norm()


def test_a_few_long_sums_are_taken_in_short_blocks(monkeypatch):
    monkeypatch.setattr(blas, "suits", lambda node: False)
    torch.manual_seed(0)
    left, right = torch.randn(50, 1, 1280), torch.randn(50, 1280, 10)
    compiled = lockstep.compile(lambda left, right: left @ right)
    result = [compiled(left, right) for _ in range(2)][-1]
    assert lockstep.stats(compiled).compiled
    exact = left.double() @ right.double()
    assert (result - exact).norm() / exact.norm() < 1.5 * torch.finfo(torch.float32).eps
