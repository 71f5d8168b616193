"""Seeded random programs against eager. LOCKSTEP_TEST_PROGRAMS sets how many of each kind."""

import os

import pytest
import torch
from fuse.random_programs import SIZES, ComplexProgram, Program
from fuse.thresholds import lower_thresholds
from operators.against_eager import agree, with_backward

import lockstep

SEEDS = range(int(os.environ.get("LOCKSTEP_TEST_PROGRAMS", "120")))


@pytest.fixture(autouse=True)
def low_thresholds_for_odd_seeds(seed, monkeypatch):
    if seed % 2:
        lower_thresholds(monkeypatch)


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


@pytest.mark.parametrize("seed", SEEDS[::9])
def test_complex_program_with_backward(seed):
    program = ComplexProgram(seed)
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
    """Each size that an argument has grows on its own, unless the program's own constants then don't fit."""
    program = Program(seed + 5000, exact=True)
    print(program.source)
    function = program.function()
    compiled = lockstep.compile(function, dynamic=True)
    for grow in (0, 0, 3, 10, 0):
        grown = {size: size + program.random.randint(0, grow) for size in SIZES[1:]}
        shapes = [[grown.get(size, size) for size in each.shape] for each in program.arguments.values()]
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
