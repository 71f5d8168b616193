"""Complex tensors: arithmetic is fused, other operators are library calls, and both give eager's results."""

import pytest
import torch
from capture import harness
from capture.backward_harness import compare_training, places, sizes
from operators.against_eager import agree, with_backward

import lockstep


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[: x.shape[1], None]).flatten(3).type_as(x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("backend", ["fuse", "aten"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rotary_embedding_from_a_table(dtype, backend):
    x, turns = torch.randn(2, 5, 3, 40, dtype=dtype, requires_grad=True), torch.randn(9, 20, dtype=torch.complex64)[1:]
    agree(with_backward(rotated), x, turns, backend=backend, library_calls=0 if backend == "fuse" else None)


def test_rotary_embedding_of_any_length():
    turns = torch.randn(40, 20, dtype=torch.complex64)
    compiled = lockstep.compile(lambda x: rotated(x, turns), dynamic=True)
    for length in (5, 5, 7, 30):
        x = torch.randn(2, length, 3, 40)
        torch.testing.assert_close(compiled(x), rotated(x, turns))
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == 1


def test_rotary_embedding_from_learnt_angles():
    def function(x, angles, places):
        return rotated(x, (torch.polar(torch.ones_like(angles), angles) * 0.5j + 1)[places])

    x, angles = torch.randn(2, 5, 3, 40), torch.randn(9, 20)
    agree(with_backward(function), x.requires_grad_(), angles, torch.randint(9, (5,)))
    agree(with_backward(function), x, angles.requires_grad_(), torch.randint(9, (5,)))


def test_writing_through_the_real_view_of_an_input():
    agree(lambda z: torch.view_as_real(z).mul_(2).sum(), torch.randn(4, 5, dtype=torch.complex128)[1:])


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def assigned(z, w, x):
    out = torch.zeros_like(z)
    out[:2] = w.conj()
    out[2:, ::2] = x[2:, ::2]
    out[3, 1] = 2 - 1j
    out.conj()[1].mul_(w)
    return out


FUSED = {
    "arithmetic": lambda z, w, x: (torch.add(z * w, x, alpha=2j) / w - 1.5, (2 - z) ** 2, -(z * x).exp() / 3),
    "parts": lambda z, w, x: (z.abs(), z.angle(), z.real * z.conj().imag, torch.complex(x, x * 2).sgn()),
    "joins": lambda z, w, x: (torch.cat([z, x], -1), torch.stack([z, z.conj()]), torch.where(x > 0, z, w)),
    "reductions": lambda z, w, x: (z.sum(), z.mean(-1, keepdim=True), torch.linalg.vector_norm(z, dim=0)),
    "casts": lambda z, w, x: (z.cdouble(), x.cfloat(), z * torch.tensor([1j, 2, 3, 4, 5]), torch.full_like(z, 2j)),
    "assignment": assigned,
}


@pytest.mark.parametrize("name", FUSED)
def test_arithmetic_is_fused(name):
    z, x = numbers(5, 4).detach().t().requires_grad_(), numbers(4, 5, dtype=torch.float32)
    agree(with_backward(FUSED[name]), z, numbers(5), x)


def test_products():
    def function(z, w, bias):
        return torch.nn.functional.linear(z, w, bias), z @ w.mH, torch.einsum("bij,kj->kbi", z.conj(), w)

    agree(with_backward(function), numbers(3, 4, 5), numbers(6, 5), numbers(6), library_calls=None)


@pytest.mark.parametrize(("width", "library_calls"), [(3, 0), (40, 3)])
def test_a_batch_of_small_products_is_fused(width, library_calls):
    function = with_backward(lambda z, w: torch.einsum("bix,iox->box", z, w.conj()))
    agree(function, numbers(12, width, 17), numbers(width, width, 17), library_calls=library_calls)


def test_spectrograms_of_any_length():
    window = torch.hann_window(11)
    function = with_backward(lambda x: x.stft(16, 3, 11, window, normalized=True, return_complex=True).abs())
    compiled = lockstep.compile(function, dynamic=True)
    for length in (40, 40, 41, 77):
        x = numbers(2, length, dtype=torch.float32)
        same = x.detach().requires_grad_()
        torch.testing.assert_close((compiled(x), x.grad), (function(same), same.grad))
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == 1


def test_istft_raises_where_its_windows_leave_a_gap():
    compiled = lockstep.compile(lambda z, window: torch.istft(z, 8, 4, window=window))
    z = numbers(5, 6).detach()
    for _ in range(2):
        compiled(z, torch.ones(8))
    assert lockstep.stats(compiled).kernels
    with pytest.raises(RuntimeError, match="window overlap add min"):
        compiled(z, torch.eye(8)[0])


@pytest.mark.parametrize("backend", ["fuse", "aten"])
def test_any_other_operator_is_a_library_call(backend):
    def function(z, x):
        spectrum = torch.stft(x, 8, window=torch.hann_window(8), return_complex=True)
        wave = torch.istft(spectrum * z[0, 0], 8, window=torch.hann_window(8))
        return wave, torch.linalg.solve(z.mH, z.sin()), z.clone().cumsum_(0) + torch.randn_like(z), z == z.t()

    agree(
        with_backward(function), numbers(3, 3), numbers(2, 40, dtype=torch.float32), backend=backend, library_calls=None
    )


def test_division_and_magnitude_at_the_ends_of_the_range():
    z = torch.tensor([1e30 + 1e30j, 1e-30 - 1e-30j, 3 + 0j, 0j, -2j])
    agree(lambda z: (z / z.conj(), z.abs(), (z * -1.0).angle(), z.sgn(), (z[2:] * 40).exp()), z)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_views_that_leave_the_step(requires_grad):
    def function(z):
        doubled = z * 2
        return z[1:].conj(), z.conj().imag, doubled, doubled.mH, doubled.real

    def scenario(jit):
        z, compiled = numbers(4, 3).detach()[1:].requires_grad_(requires_grad), jit(function)
        results = [compiled(z) for _ in range(3)][-1]
        if requires_grad:
            sum((each.conj() * 1j).exp().real.sum() for each in results).backward()
        facts = [(each.is_conj(), each.is_neg(), each.stride(), each._base is z._base) for each in results]
        return [each.detach().clone() for each in results], facts, z.grad

    harness.compare(scenario, backend="fuse")


class Spectral(torch.nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width, width, modes, modes, dtype=torch.complex64) / width)

    def forward(self, x):
        spectrum, modes = torch.fft.rfft2(x), self.weight.shape[-1]
        out = torch.zeros_like(spectrum)
        out[:, :, :modes, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :modes, :modes], self.weight)
        return torch.fft.irfft2(out, s=x.shape[-2:])


@places
@sizes
def test_training_a_complex_weight(place, varying):
    def build():
        model = Spectral(2, 2)
        return model, lambda x: model(x.view(-1, 2, 4, 4).sin()).square().mean()

    compare_training(build, "fuse", place, varying, width=32)


@pytest.mark.parametrize(
    ("kind", "foreach", "options"),
    [("Adam", False, {"eps": 1e-4}), ("AdamW", True, {"eps": 1e-4}), ("SGD", True, {"momentum": 0.9})],
)
def test_optimizers_and_clipping_at_a_realistic_size(kind, foreach, options):
    def scenario(jit):
        model = Spectral(20, 8)
        optimizer = getattr(torch.optim, kind)(model.parameters(), weight_decay=1e-2, foreach=foreach, **options)

        @jit
        def step(x):
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach)
            optimizer.step()
            return norm

        return [step(torch.randn(8, 20, 32, 32)) for _ in range(4)], harness.weights(model)

    harness.compare(scenario, backend="fuse")


def test_a_gradient_that_autograd_leaves_lazily_conjugated():
    def scenario(jit):
        weight = numbers(5, 3)
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)

        @jit
        def step(z):
            optimizer.zero_grad()
            (z @ weight.mH).abs().mean().backward()
            optimizer.step()

        for _ in range(4):
            step(numbers(4, 3).detach())
        assert weight.grad.is_conj()
        return weight.detach(), weight.grad

    harness.compare(scenario, backend="fuse")


def test_a_view_as_another_dtype():
    def function(x, z):
        doubled = x * 2
        doubled.view(torch.int32).bitwise_and_(-1 << 16)
        views = x.view(torch.int16)[1], doubled.view(torch.uint8), x.view(torch.complex64)
        return doubled, *views, x[1:].view(torch.int32) >> 23, z.view(torch.int64) & 255, z.view(torch.float32) + 1

    agree(function, torch.randn(5, 6)[1:], numbers(3).detach(), library_calls=None, dynamic=True)


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
def test_a_lazily_conjugated_or_negated_input_is_not_mistaken_for_its_memory():
    z = torch.randn(4, 5, dtype=torch.complex64)
    for function, plain, lazy in (
        (lambda z: torch.view_as_real(z * 2), z, z.conj()),
        (torch.exp, z.imag, z.conj().imag),
    ):
        compiled = lockstep.compile(lambda x, function=function: function(x) + 1)
        for x in (plain, plain, lazy):
            torch.testing.assert_close(compiled(x), function(x) + 1)
            assert lockstep.stats(compiled).calls != 2 or lockstep.stats(compiled).kernels


def test_a_negated_real_number_has_eagers_angle():
    agree(lambda x: (-x.to(torch.cfloat)).angle(), torch.ones(4, 16), library_calls=None)
