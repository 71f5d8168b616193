"""Complex tensors: rotary position embeddings are fused, and everything else still gives eager's results."""

import pytest
import torch
from operators.against_eager import agree, compare, with_backward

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
    compare(with_backward(function), x, angles.requires_grad_(), torch.randint(9, (5,)))


def test_writing_through_the_real_view_of_an_input():
    agree(lambda z: torch.view_as_real(z).mul_(2).sum(), torch.randn(4, 5, dtype=torch.complex128)[1:])


@pytest.mark.parametrize(
    "function", [lambda z: z * z, lambda z: z.exp().real, lambda z: z.conj().imag * 2, lambda z: z.mul_(2).imag.sum()]
)
def test_other_uses(function):
    compare(function, torch.randn(4, 5, dtype=torch.complex64))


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
