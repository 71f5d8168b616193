"""Run-time numbers reach compiled code without recompiling, and Python's arithmetic on them is Python's."""

import math

import pytest
import torch

import lockstep

pytestmark = pytest.mark.parametrize("backend", ["aten", "fuse"])

USES = {
    "mul": lambda x, s: x * s,
    "rsub": lambda x, s: s - x,
    "div": lambda x, s: x / s,
    "clamp": lambda x, s: x.clamp(max=s),
    "masked_fill": lambda x, s: x.masked_fill(x > s, s) * x,
    "addcmul": lambda x, s: torch.addcmul(x, x, x, value=s),
    "narrow dtype": lambda x, s: x.bfloat16() * s,
}


def with_gradient(use):
    def step(x, number):
        result = use(x, number)
        return result.detach(), *torch.autograd.grad(result.sum(), x)

    return step


@pytest.mark.parametrize("numbers", [(0.5, 0.25, -1.5, 3.0), (2, 3, -1, 1000)])
@pytest.mark.parametrize("name", USES)
def test_a_changing_number_compiles_once(backend, name, numbers):
    step, x = with_gradient(USES[name]), torch.linspace(-2, 2, 9).requires_grad_()
    compiled = lockstep.compile(step, backend=backend, fullgraph=True)
    for number in numbers:
        torch.testing.assert_close(compiled(x, number), step(x, number))
    assert (lockstep.stats(compiled).compiled, lockstep.stats(compiled).compilations) == (True, 1)


@pytest.mark.parametrize("use", [lambda x, s: torch.add(x, x, alpha=s), lambda x, s: torch.lerp(x, x * x, s)])
def test_a_number_that_a_derivative_needs_exactly_is_guarded(backend, use):
    step, x = with_gradient(use), torch.linspace(-2, 2, 9).requires_grad_()
    compiled = lockstep.compile(step, backend=backend)
    for number in (0.5, 0.5, 1.0, 1.0, 0.25, 0.5, 0.5):
        torch.testing.assert_close(compiled(x, number), step(x, number))
    assert lockstep.stats(compiled).compiled


ARITHMETIC = {
    "bias correction": lambda n: 0.01 / (1 - 0.9**n) * math.sqrt(1 - 0.999**n),
    "floor and remainder": lambda n: n // 2 + n % 3 + (-n) // 2 + (-n) % 3,
    "reciprocal": lambda n: 1 / n,
    "logarithm": lambda n: math.log(n) + math.cos(n),
    "cube": lambda n: int(n) ** 3 % 1000,
}


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_an_item_gives_pythons_result_or_error(backend, name, dtype):
    def step(count):
        return ARITHMETIC[name](count.item())

    def outcome(function, value):
        try:
            result = function(torch.tensor(value, dtype=dtype))
        except (ZeroDivisionError, ValueError) as error:
            return type(error), 0
        return type(result), pytest.approx(result, rel=1e-12)

    compiled = lockstep.compile(step, backend=backend)
    for value in (3, 4, 7, 0, 1 << 30, 5):
        kind, result = outcome(compiled, value)
        assert (kind, getattr(result, "expected", 0)) == outcome(step, value)
        assert value != 7 or lockstep.stats(compiled).compiled
