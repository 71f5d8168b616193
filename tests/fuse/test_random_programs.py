"""Seeded random programs against eager. LOCKSTEP_TEST_PROGRAMS sets how many of each kind."""

import os

import pytest
from fuse.random_programs import Program
from operators.against_eager import agree, with_backward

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
