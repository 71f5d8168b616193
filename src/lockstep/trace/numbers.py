"""What a trace can do with run-time numbers. Any other use needs the exact value, so capture pins the number."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "bool": bool,
    "int": int,
    "float": float,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
    "cos": math.cos,
    "sin": math.sin,
    "isnan": math.isnan,
    "isinf": math.isinf,
    "isfinite": math.isfinite,
}

_ARITHMETIC = (
    "add sub rsub mul div true_divide addcmul addcdiv lerp clamp clamp_min clamp_max fill masked_fill eq ne lt le gt ge"
)
_OPERATOR_METHODS = "add radd iadd sub isub mul rmul imul truediv itruediv div idiv eq ne lt le gt ge"
_TAKE_NUMBERS = frozenset(
    [prefix + name + suffix for name in _ARITHMETIC.split() for prefix in ("", "_foreach_") for suffix in ("", "_")]
    + [f"__{name}__" for name in _OPERATOR_METHODS.split()]
)


def takes_runtime_numbers(target: Callable[..., Any]) -> bool:
    """Whether a native torch function accepts `NumberVar` arguments: their values decide no shape, stride or dtype."""
    return getattr(target, "__name__", "") in _TAKE_NUMBERS
