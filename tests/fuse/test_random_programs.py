"""Seeded random programs against eager. LOCKSTEP_TEST_PROGRAMS sets how many of each kind."""

import os

import pytest
import torch
from fuse.random_programs import Program
from operators.against_eager import agree, with_backward

import lockstep

SEEDS = range(int(os.environ.get("LOCKSTEP_TEST_PROGRAMS", "120")))


def check(program, function, backend="fuse"):
    print(program.source)  # pytest shows it if the test fails
    agree(function, *program.arguments.values(), library_calls=None, backend=backend)


@pytest.mark.parametrize("seed", SEEDS)
def test_exact_program(seed):
    program = Program(seed, exact=True)
    check(program, program.function())


@pytest.mark.parametrize("seed", SEEDS)
def test_smooth_program_with_backward(seed):
    program = Program(seed, exact=False)
    for argument in program.arguments.values():
        argument.requires_grad_()
    check(program, with_backward(program.function()))


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_exact_program_on_aten(seed):
    program = Program(seed, exact=True)
    check(program, program.function(), "aten")


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("seed", SEEDS[:60])
def test_program_with_varying_sizes(seed):
    """Each size that an argument has is swapped for another, unless the program's own constants then don't fit."""
    program = Program(seed + 5000, exact=True)
    print(program.source)
    function = program.function()
    compiled = lockstep.compile(function, dynamic=True)
    for grow in (0, 0, 3, 10, 0):
        shapes = [[size if size == 1 else size + grow for size in each.shape] for each in program.arguments.values()]
        arguments = [
            torch.randint(0, 4, shape).to(each.dtype)
            for shape, each in zip(shapes, program.arguments.values(), strict=True)
        ]
        try:
            expected = function(*(mutated := [each.clone() for each in arguments]))
        except (RuntimeError, IndexError):
            continue
        torch.testing.assert_close((compiled(*arguments), arguments), (expected, mutated))
    assert lockstep.stats(compiled).compiled
