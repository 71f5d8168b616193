"""Elementwise operators and reductions on the values where formulas part ways: zeros, limits, infinities and NaN."""

import math

import pytest
import torch
from operators.against_eager import EagerRaises, agree, with_backward
from torch.nn import functional

import lockstep

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
EVERY = (*FLOATS, *INTEGERS, torch.bool)


def by_name(text):
    return {name: getattr(torch, name, None) or getattr(functional, name) for name in text.split()}


UNARY = by_name(
    "neg abs sign reciprocal rsqrt sqrt frac floor ceil trunc round exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh asinh acosh atanh erf erfc lgamma sigmoid relu relu6 leaky_relu hardtanh "
    "hardswish silu mish softplus elu selu celu logsigmoid nan_to_num isnan isinf isposinf isneginf logical_not square "
    "bitwise_not hardsigmoid logit"
) | {
    "gelu": lambda x: functional.gelu(x.clamp(max=6e4)),  # at infinity, eager's two kernels disagree
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "threshold": lambda x: functional.threshold(x, 0.1, -2),
    "clamp": lambda x: x.clamp(0.1, 3),
    "narrow hardtanh": lambda x: functional.hardtanh(x, -0.1, 0.1),
    "above": lambda x: x > 0.1,
    "equal": lambda x: x == 0.1,
    "floor by three": lambda x: x // 3,
    "modulo three": lambda x: x % 3,
    "power of two": lambda x: 2**x,
    **{f"power {power}": lambda x, power=power: x**power for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.7)},
}
BINARY = by_name(
    "add sub mul div floor_divide fmod remainder pow atan2 hypot maximum minimum fmax fmin xlogy logaddexp heaviside "
    "eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift clamp_min clamp_max"
) | {
    "truncated": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "lerp": lambda a, b: torch.lerp(a, b, 0.3),
    "shift operators": lambda a, b: (a << b) ^ (a >> b) ^ (a << 3),
}
REDUCTIONS = by_name("sum nansum mean prod amax amin argmax argmin any all var std logsumexp count_nonzero") | {
    "max": lambda x, dim: x.max(dim),
    "min": lambda x, dim: x.min(dim),
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    **{f"norm {p}": lambda x, dim, p=p: torch.linalg.vector_norm(x, p, dim) for p in (0, 1, 2, math.inf, -math.inf)},
}


def special(dtype):
    if dtype is torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.tensor([0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, info.min, info.max]).to(dtype)
    sizes = [0.0, 1e-4, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0, 20.0, 21.0, 88.0, 90.0, 105.0, 5e4, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=torch.float64).to(dtype)


def in_whole_vectors(values):
    """Eager has vector and scalar code that can disagree on special values. The vector code is the one to match."""
    return values.repeat(-(-128 // len(values)) + 1)[: -(-len(values) // 128) * 128].clone()


def check_all(table, *args):
    """All the operators that eager has for these arguments, as one program."""
    valid = []
    for function in table.values():
        try:
            function(*args)
        except (RuntimeError, TypeError):
            continue
        valid.append(function)
    assert len(valid) >= 10
    stats = agree(lambda *args: [function(*args) for function in valid], *args, library_calls=None)
    assert stats.library_calls < len(valid) / 4


@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_unary(dtype):
    check_all(UNARY, in_whole_vectors(special(dtype)))


@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_binary(dtype):
    divisors = special(dtype) if dtype.is_floating_point or dtype is torch.bool else nonzero_divisors(dtype)
    pairs = torch.cartesian_prod(special(dtype), divisors)
    check_all(BINARY, *(in_whole_vectors(column) for column in pairs.T))


def nonzero_divisors(dtype):
    """Eager's own process dies on the lowest number over -1."""
    values = special(dtype)
    return values[(values != 0) & (values != torch.tensor(-1).to(dtype))]


@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_reductions(dtype):
    values = special(dtype)
    rows = torch.cartesian_prod(values, values, values[:: len(values) // 2])
    check_all(REDUCTIONS, rows, 1)


@pytest.mark.parametrize("dtype", (torch.float32, torch.bfloat16), ids=str)
def test_derivatives(dtype):
    x = in_whole_vectors(special(dtype))
    functions = [each for name, each in UNARY.items() if name not in ("bitwise_not", "floor by three", "lgamma")]
    step = with_backward(lambda *inputs: [function(x) for function, x in zip(functions, inputs, strict=True)])
    agree(step, *(x.clone().requires_grad_() for _ in functions), library_calls=None)


@pytest.mark.parametrize("dtype", EVERY, ids=str)
def test_casts_and_promotion(dtype):
    """Casting a float that an integer can't hold is undefined, so these all fit."""
    x = torch.tensor([0, 1, 1.5, 2.5, 0.3, 100.7, 127]).to(dtype)
    others = [torch.tensor([3, 0, 1, 2, 100, 1, 127]).to(each) for each in EVERY]

    def mixed(x, others):
        pairs = [(x + y, x * y[0], x < y, torch.where(x > 1, x, y)) for y in others]
        return [x.to(each) for each in EVERY], pairs, x * 2, x * 2.5, x + True, x / 2

    agree(mixed, x, others)


@pytest.mark.parametrize("dtype", (torch.bfloat16, torch.float16), ids=str)
def test_rounding_between_operators_is_kept(dtype):
    x = torch.cat([torch.randn(500) * 300, torch.tensor([65504, 65520, 1e5, 3.4e38, 1e-8, 1e-40, math.nan])])
    compiled = agree(
        lambda x: (x.to(dtype).float() - x, (x.to(dtype) + 1000) - 1000, x.to(dtype).bool()), x, exactly=True
    )
    assert compiled.kernels == 1


def test_signed_zeros():
    x = torch.tensor([0.0, -0.0, 0.3, -0.3, 2.0, -2.0]).repeat(32)
    y = torch.tensor([2.0, -2.0]).repeat_interleave(96)

    def signs(x, y):
        return [1 / each for each in (-x, abs(x), x * y, x // y, x.round(), x.ceil(), x.trunc(), x.tanh(), x + 0.0)]

    agree(signs, x, y)


def test_variance_of_huge_and_tiny_values():
    x = torch.randn(2, 50) * torch.tensor([[1e25], [1e-25]])
    agree(lambda x: x.std(1).log(), x)


def test_an_invalid_case_is_not_a_pass():
    with pytest.raises(EagerRaises):
        agree(torch.bitwise_not, torch.ones(2))


@pytest.mark.parametrize(("function", "limit"), [(torch.exp, 87), (torch.tanh, 11), (torch.erf, 5)])
def test_inlined_functions_are_within_three_roundings(function, limit):
    x = torch.cat([torch.linspace(-limit, limit, 400_001), torch.logspace(-30, 0, 1000)])
    compiled = lockstep.compile(lambda x: function(x))
    compiled(x)
    actual, exact = compiled(x), function(x.double())
    assert lockstep.stats(compiled).kernels == 1
    spacing = (actual.abs().nextafter(torch.tensor(math.inf)) - actual.abs()).double()
    assert ((actual - exact).abs() <= 3 * spacing).all()


WITH_NUMBERS = {
    "arithmetic": lambda x, n: (x + n, n - x, x * n, x / n, torch.add(x, x, alpha=n)),
    "comparisons": lambda x, n: (x < n, x == n, x >= n),
    "clamp_min": lambda x, n: x.clamp_min(n),
    "clamp": lambda x, n: x.clamp(max=n),
    "masked_fill": lambda x, n: x.masked_fill(x > 2, n),
    "addcmul": lambda x, n: x.addcmul(x, x, value=n),
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [
        (torch.uint8, [2, 2, 3, 300, -1]),
        (torch.int32, [2, 2, 3, 1 << 33]),
        (torch.float16, [0.5, 0.5, 2.0, 1e5, math.nan]),
    ],
    ids=["uint8", "int32", "float16"],
)
def test_a_run_time_number_that_the_dtype_cannot_hold(name, dtype, numbers):
    def outcome(function, number):
        try:
            return function(torch.arange(64).to(dtype), torch.tensor(number))
        except RuntimeError as error:
            return str(error).partition("\n")[0]

    def function(x, number):
        return WITH_NUMBERS[name](x, number.item())

    compiled = lockstep.compile(function)
    for place, number in enumerate(numbers):
        actual, expected = outcome(compiled, number), outcome(function, number)
        if isinstance(expected, str):
            assert actual == expected
        else:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        assert place != 2 or lockstep.stats(compiled).kernels


def test_the_soft_margin_loss_overflows_in_float16_as_eagers_does():
    def losses(x, signs):
        return functional.soft_margin_loss(x, signs, reduction="none")

    x = torch.tensor([-12.0, 1.0, -1.25], dtype=torch.float16, requires_grad=True)
    agree(with_backward(losses), x, torch.tensor([1.0, 1.0, 8.0], dtype=torch.float16))
