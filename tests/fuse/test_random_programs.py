"""Seeded random programs against eager. LOCKSTEP_TEST_PROGRAMS sets how many of each kind."""

import os

import pytest
import torch
from fuse.random_programs import SIZES, ComplexProgram, Program, SelectingProgram
from fuse.thresholds import lower_thresholds
from operators.against_eager import agree, with_backward

import lockstep

SEEDS = range(int(os.environ.get("LOCKSTEP_TEST_PROGRAMS", "60")))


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


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 5])
def test_program_with_sizes_that_depend_on_data(seed):
    """Where a count doesn't suit the program, the compiled one raises too."""
    program = SelectingProgram(seed + 9000, exact=seed % 3 > 0)
    print(program.source)
    function = program.function() if program.exact else with_backward(program.function())
    compiled = lockstep.compile(function)

    def outcome(run, arguments):
        arguments = [each.clone().requires_grad_(each.is_floating_point() and not program.exact) for each in arguments]
        torch.manual_seed(0)
        try:
            return run(*arguments), arguments, [each.grad for each in arguments], torch.rand(1)
        except (RuntimeError, IndexError) as error:
            return type(error)

    for count in (11, 11, 11, 4, 0, 1, 13, 2, 11, 11):
        arguments = (program.arguments | {"mask": program.mask(count)}).values()
        got, expected = outcome(compiled, arguments), outcome(function, arguments)
        if isinstance(expected, type):
            assert got is expected
        else:
            torch.testing.assert_close(got, expected, equal_nan=True)
    assert lockstep.stats(compiled).compiled
