"""Rules for elementwise operators and their derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from lockstep.graph import schema
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Operand, Term, apply, as_term, computing_dtype, promoted_dtype, where
from lockstep.torch_private import Operator

_SQRT_HALF = math.sqrt(0.5)
_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def exp(x: Term) -> Term:
    return apply("exp", x)


def sqrt(x: Term) -> Term:
    return apply("sqrt", x)


def sigmoid(x: Term) -> Term:
    return 1 / (1 + exp(-x))


def clamp(x: Term, low: Operand | None = None, high: Operand | None = None) -> Term:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def lerp(start: Term, end: Term, weight: Term) -> Term:
    small = abs(weight) < 0.5
    return where(small, start, end) + where(small, weight, weight - 1) * (end - start)


def converted(out: Emitter, value: Operand, dtype: torch.dtype) -> Term:
    """A value to fill with. Eager raises if a number, or a 0-dim tensor that stands for one, overflows the dtype.

    Wide floats are not checked: that would add a kernel to most attention masks, to catch numbers beyond 3e38.
    """
    narrow = dtype not in (torch.bool, torch.bfloat16, torch.float32, torch.float64)
    if narrow and isinstance(value, Term) and not value.shape and value.dtype not in (dtype, torch.bool):
        info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        number = value.to(torch.float64)
        fits = (number >= info.min) & (number <= info.max)
        out.require(
            fits | ~(abs(number) < math.inf) if dtype.is_floating_point else fits, f"a number overflows {dtype}"
        )
    return as_term(value, dtype)


def _shift(op: str, x: Term, count: Term) -> Term:
    """Eager defines a count that is negative or too large as shifting everything out."""
    bits = torch.iinfo(x.dtype).bits
    gone = 0 if op == "shl" else -(x < 0).to(x.dtype)
    return where((count >= 0) & (count < bits), apply(op, x, count & (bits - 1)), gone)


def _log_add_exp(a: Term, b: Term) -> Term:
    return where(a.eq(b) & abs(a).eq(math.inf), a, apply("max", a, b) + _softplus(-abs(a - b)))


def _x_log_y(log: str, x: Term, y: Term) -> Term:
    return where(x.eq(0) & y.eq(y), 0, x * apply(log, y))


def _ignoring_nan(op: str, a: Term, b: Term) -> Term:
    return where(a.ne(a), b, where(b.ne(b), a, apply(op, a, b)))


def _logit(x: Term, eps: Term | None = None) -> Term:
    x = x if eps is None else where(eps < 0, x, where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)))
    return apply("log", x / (1 - x))


def _log_sigmoid_backward(grad: Term, x: Term, buffer: Term) -> Term:
    """Computing `buffer` again is cheaper than keeping it."""
    small = exp(-abs(x))
    return where(x < 0, 1, small) / (1 + small) * grad


def _sign(x: Term) -> Term:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _rounding(name: str, x: Term) -> Term:
    return apply(name, x) if x.dtype.is_floating_point else x


def _gelu_inner(x: Term) -> Term:
    return apply("tanh", _SQRT_2_OVER_PI * (x + _GELU_CUBIC * (x * x * x)))


def _gelu(x: Term, approximate: str = "none") -> Term:
    return x * 0.5 * (1 + (_gelu_inner(x) if approximate == "tanh" else apply("erf", x * _SQRT_HALF)))


def _gelu_backward(grad: Term, x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        inner = _gelu_inner(x)
        slope = _SQRT_2_OVER_PI * (1 + 3 * _GELU_CUBIC * (x * x))
        return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner * inner) * slope)
    density = exp(x * x * -0.5) * (0.5 * _SQRT_2_OVER_PI)
    return grad * (0.5 * (1 + apply("erf", x * _SQRT_HALF)) + x * density)


def _softplus(x: Term) -> Term:
    return apply("log1p", exp(x))


def _mish_backward(grad: Term, x: Term) -> Term:
    gate = apply("tanh", _softplus(x))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _elu_backward(grad: Term, alpha: Term, scale: Term, input_scale: Term, is_result: bool, x: Term) -> Term:
    negative = x + alpha * scale if is_result else alpha * scale * exp(x * input_scale)
    return where(x > 0, grad * scale, grad * input_scale * negative)


def _nan_to_num(out: Emitter, x: Term, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Term:
    if not x.dtype.is_floating_point:
        return x
    largest, x = torch.finfo(x.dtype).max, x.widened()
    finite = where(x.eq(-math.inf), -largest if neginf is None else neginf, x)
    return where(x.ne(x), nan or 0.0, where(x.eq(math.inf), largest if posinf is None else posinf, finite))


# Tensors and numbers arrive as terms of the dtype in which eager computes. Defaults stay plain numbers.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda x: -x,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "frac": lambda x: x - apply("trunc", x),
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "lerp": lerp,
    "maximum": partial(apply, "max"),
    "minimum": partial(apply, "min"),
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, high: clamp(x, None, high),
    "bitwise_and": partial(apply, "and"),
    "bitwise_or": partial(apply, "or"),
    "bitwise_xor": partial(apply, "xor"),
    "bitwise_not": partial(apply, "not"),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__", "__ilshift__"), partial(_shift, "shl")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "__irshift__"), partial(_shift, "shr")),
    "fmax": partial(_ignoring_nan, "max"),
    "fmin": partial(_ignoring_nan, "min"),
    "xlogy": partial(_x_log_y, "log"),
    "special_xlog1py": partial(_x_log_y, "log1p"),
    "logit": _logit,
    "logaddexp": _log_add_exp,
    "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, (x > 0).to(x.dtype)),
    "native_dropout_backward": lambda grad, mask, scale: grad * mask * scale,
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "_prelu_kernel_backward": lambda grad, x, slope: (where(x > 0, grad, grad * slope), where(x > 0, 0, x * grad)),
    "log_sigmoid_forward": lambda x: (clamp(x, None, 0) - _softplus(-abs(x)), exp(-abs(x))),
    "log_sigmoid_backward": _log_sigmoid_backward,
    "relu": lambda x: clamp(x, 0),
    "threshold": lambda x, limit, value: where(x <= limit, value, x),
    "threshold_backward": lambda grad, x, limit: where(x <= limit, 0, grad),
    "leaky_relu": lambda x, slope=0.01: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "hardtanh": lambda x, low=-1, high=1: clamp(x, low, high),
    "hardtanh_backward": lambda grad, x, low, high: where((x > low) & (x < high), grad, 0),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda grad, x: where((x > -3) & (x < 3), grad * (1 / 6), 0),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))),
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))),
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "mish_backward": _mish_backward,
    "softplus": lambda x, beta=1, limit=20: where(x * beta > limit, x, _softplus(x * beta) / beta),
    "softplus_backward": lambda grad, x, beta, limit: where(x * beta > limit, grad, grad * sigmoid(x * beta)),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: where(x > 0, x, apply("expm1", x * input_scale) * alpha) * scale,
    "elu_backward": _elu_backward,
    **{name: partial(_rounding, name) for name in ("floor", "ceil", "trunc")},
    "round.default": partial(_rounding, "round"),
    **{name: partial(apply, name) for name in ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: partial(apply, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot")},
    **{name: partial(apply, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc")},
    "lgamma": partial(apply, "lgamma"),
}
_FLAGS = {"leaky_relu_backward": 3, "elu_backward": 4}  # positions of bools that choose a formula
_WRAP_NUMBERS = ("add", "sub", "rsub", "mul")  # any other operator raises if a number doesn't fit the tensor's dtype
_ROUND_NUMBERS = ("add", "sub", "rsub", "mul", "xlogy", "special_xlog1py")  # others keep a number in float32


def common_dtype(out: Emitter, *operands: Any) -> torch.dtype:
    """In place, the result can be narrower than the operands."""
    tensors = [operand for operand in operands if isinstance(operand, Term) and not operand.weak]
    if all(tensor.dtype is out.dtype for tensor in tensors):
        return out.dtype
    return torch.promote_types(out.dtype, promoted_dtype(*tensors))


def operand_in(out: Emitter, operand: Operand, common: torch.dtype, scales: bool = False) -> Term:
    """Eager rounds each operand to a common 16-bit float, and then computes in float32.

    On a CPU it spares only a single number that `scales`: the second operand of a product or a quotient.
    """
    dtype = computing_dtype(common)
    shape = operand.shape if isinstance(operand, Term) else ()
    spared = scales and math.prod(shape) == 1 if out.abilities.rounds_scalars else not shape
    return as_term(operand, dtype if spared else common).to(dtype)


def _by_formula(name: str, out: Emitter, *args: Any, **kwargs: Any) -> Any:
    common = common_dtype(out, *args)
    if name == "logit" and common.itemsize == 2 and args[1:] not in ((), (None,)):
        raise Decline  # eager rounds both bounds, and `1 - eps` may then be 1

    def convert(operand: Any, place: int | str) -> Any:
        if operand is None or isinstance(operand, str) or place == _FLAGS.get(name):
            return operand
        if isinstance(operand, Term) and operand.weak and not (name in _WRAP_NUMBERS and place in (0, 1)):
            converted(out, operand, out.dtype)
        if name in _ROUND_NUMBERS or (isinstance(operand, Term) and not operand.weak):
            return operand_in(out, operand, common, scales=name == "mul" and place == 1)
        return as_term(operand, computing_dtype(common))

    operands = [convert(operand, place) for place, operand in enumerate(args)]
    return _FORMULAS[name](*operands, **{key: convert(operand, key) for key, operand in kwargs.items()})


@cache
def _ignores_a_lone_nan() -> bool:
    """PyTorch 2.11 does, where `clamp` has one bound and that is a number."""
    return not torch.zeros(1, dtype=torch.float32, device="cpu").clamp(max=math.nan).isnan()


@rule("clamp.default", "clamp.out")
def _clamp_to_numbers(out: Emitter, x: Term, low: Operand | None = None, high: Operand | None = None) -> Term:
    result = _by_formula("clamp", out, x, low, high)
    bounds = [bound for bound in (low, high) if bound is not None]
    if len(bounds) != 1 or not result.dtype.is_floating_point or not _ignores_a_lone_nan():
        return result
    bound = as_term(bounds[0], result.dtype)
    return where(bound.ne(bound), x.to(result.dtype), result)


for _name in _FORMULAS:
    rule(_name)(partial(_by_formula, _name))
rule("nan_to_num")(_nan_to_num)


def _compare(relation: str, out: Emitter, a: Operand, b: Operand) -> Term:
    dtype = promoted_dtype(a, b)
    return apply(relation, as_term(a, dtype).widened(), as_term(b, dtype).widened())


def _logical(op: str, out: Emitter, *operands: Term) -> Term:
    return apply(op, *(operand.to(torch.bool) for operand in operands))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(_name)(partial(_compare, _name))
for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(partial(_logical, _name))


@rule("isnan")
def _isnan(out: Emitter, x: Term) -> Term:
    return x.widened().ne(x.widened())


def _is_infinite(sign: Callable[[Term], Term], out: Emitter, x: Term) -> Term:
    return sign(x.widened()).eq(math.inf) if x.dtype.is_floating_point else x.ne(x)


rule("isinf")(partial(_is_infinite, abs))
rule("isposinf")(partial(_is_infinite, lambda x: x))
rule("isneginf")(partial(_is_infinite, lambda x: -x))


@rule("_assert_async")
def _assert(out: Emitter, condition: Term, message: str = "") -> tuple[()]:
    out.require(condition.to(torch.bool), "an assertion fails")
    return ()


@rule("where.self", "where.self_out")
def _where(out: Emitter, condition: Term, chosen: Term, otherwise: Term) -> Term:
    return where(condition.to(torch.bool), chosen.to(out.dtype), otherwise.to(out.dtype))


@rule("masked_fill")
def _masked_fill(out: Emitter, x: Term, mask: Term, value: Operand) -> Term:
    return where(mask.to(torch.bool), converted(out, value, x.dtype), x)


def _division_operands(out: Emitter, a: Operand, b: Operand) -> tuple[Term, Term]:
    common = common_dtype(out, a, b)
    dividend, divisor = operand_in(out, a, common), operand_in(out, b, common, scales=True)
    if not common.is_floating_point and isinstance(b, Term):
        out.require(divisor.ne(0), "an integer is divided by zero")
    return dividend, divisor


def _signs_differ(remainder: Term, divisor: Term) -> Term:
    return remainder.ne(0) & (remainder < 0).ne(divisor < 0)


@rule("div")
def _divide(out: Emitter, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode is not None and out.dtype in (torch.float16, torch.bfloat16):
        raise Decline  # eager rounds the quotient to 16 bits before it rounds to an integer
    x, y = _division_operands(out, a, b)
    if rounding_mode != "floor":
        return x / y if rounding_mode is None else _rounding("trunc", x / y)
    remainder = apply("rem", x, y)
    lower = _signs_differ(remainder, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - lower
    quotient = (x - remainder) / y - lower  # a whole number but for rounding
    floor = apply("floor", quotient)
    return where(y.eq(0), x / y, where(quotient.eq(0), x / y * 0, floor + (quotient - floor > 0.5).to(x.dtype)))


rule("floor_divide")(partial(_divide, rounding_mode="floor"))


@rule("fmod")
def _fmod(out: Emitter, a: Operand, b: Operand) -> Term:
    if out.dtype in (torch.float16, torch.bfloat16):
        raise Decline  # eager rounds a scalar divisor to 16 bits, which can change the result entirely
    return apply("rem", *_division_operands(out, a, b))


@rule("remainder")
def _remainder(out: Emitter, a: Operand, b: Operand) -> Term:
    remainder = _fmod(out, a, b)
    divisor = as_term(b, remainder.dtype)
    return where(_signs_differ(remainder, divisor), remainder + divisor, remainder)


_POWERS: dict[float, Callable[[Term], Term]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: sqrt,
    -0.5: lambda x: 1 / sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@rule("pow")
def _pow(out: Emitter, base: Operand, exponent: Operand) -> Term:
    dtype = computing_dtype(common_dtype(out, base, exponent))
    # Eager takes roots with `sqrt`, which differs from `pow` at minus infinity, in every dtype but float16.
    if not isinstance(exponent, Term) and exponent in _POWERS and (out.dtype is not torch.float16 or exponent % 1 == 0):
        return _POWERS[exponent](as_term(base, dtype))
    if not dtype.is_floating_point:
        raise Decline
    if out.dtype is torch.float32 and type(exponent) is float and out.abilities.exact_exponents:
        return apply("pow", as_term(base, dtype).to(torch.float64), as_term(exponent, torch.float64)).to(dtype)
    return apply("pow", *(as_term(operand, out.dtype).to(dtype) for operand in (base, exponent)))


def is_elementwise(op: Operator) -> bool:
    """PyTorch's tag is missing from several operators that have a formula here."""
    known = torch.Tag.pointwise in op.tags or schema.name_of(op).removesuffix("_") in _FORMULAS
    return known and not schema.draws_random_numbers(op)
