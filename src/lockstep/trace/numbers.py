"""What a trace can do with run-time numbers. Any other use needs the exact value, so capture pins the number."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from lockstep import properties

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


def takes_runtime_numbers(target: Callable[..., Any]) -> bool:
    """Whether a native torch function accepts `NumberVar` arguments: their values decide no shape, stride or dtype."""
    return getattr(target, "__name__", "") in properties.TAKES_RUNTIME_NUMBERS
