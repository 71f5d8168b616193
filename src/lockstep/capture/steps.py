"""The steps that guards and effects are made of, and how to word them for people."""

from __future__ import annotations

import gc
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lockstep.capture.interpreter.primitives import MISSING, Sentinel
from lockstep.capture.policy import Hint
from lockstep.errors import Location

MISS: Any = Sentinel("MISS")
PINNED = "the value of {0}"  # the label of a guard on a scalar's exact value
EACH = "{each}"  # in a template, stands for all the operands
DISTINCT = f"len({{{{*map(id, ({EACH}))}}}})"  # the template for how many different objects the operands are


def underlying(view: Any) -> Any:
    """The dict behind a mapping proxy, or behind the result of `keys`, `values` or `items`."""
    return gc.get_referents(view)[0]


NAMESPACE = {"MISS": MISS, "MISSING": MISSING, "underlying": underlying}


class Ref:
    """A variable of the generated code."""

    __slots__ = ("alias", "name", "step")

    def __init__(self, name: str, step: Step | None = None, alias: str | None = None) -> None:
        self.name = name
        self.step = step
        self.alias = alias  # what the user's code calls it

    def describe(self, depth: int = 12) -> str:
        return self.alias or (self.step.describe(depth - 1) if self.step and depth else "...")


@dataclass(slots=True)
class Step:
    """An expression over operands, which are `Ref`s or constants. A guard compares it with `expected`."""

    template: str
    operands: tuple[Any, ...]
    label: str | None = None  # how to show it to the user, where the template would not do
    where: Location | None = None
    target: str | None = None
    test: str | None = None  # "is" or "=="
    expected: Any = None
    explain: Callable[..., str] | None = None  # words a failure, given the operands' values
    hints: Callable[..., Sequence[Hint]] | None = None  # what would avoid a failure, given the operands' values

    def describe(self, depth: int = 12) -> str:
        parts = [_Shown(each, depth) for each in self.operands[:8]]
        if len(self.operands) > len(parts) and EACH not in self.template:
            return "a call"
        text = self.label or self.template  # an operand that is shown needlessly costs twice as much at each level
        return text.format(*parts, each=", ".join(map(repr, parts)) if EACH in text else "")


class _Shown:
    """Formats as a name with `{0!s}`, and as a value otherwise."""

    def __init__(self, operand: Any, depth: int) -> None:
        self.operand, self.depth = operand, depth

    def __repr__(self) -> str:
        return self.operand.describe(self.depth) if type(self.operand) is Ref else show(self.operand)

    def __str__(self) -> str:
        return self.operand if type(self.operand) is str else repr(self)

    def __format__(self, spec: str) -> str:
        return repr(self)


def show(value: Any) -> str:
    """A short text for any value, which runs none of the user's code."""
    kind = type(value)
    if kind in (tuple, list) and all(type(part) in (int, float, str, bool) for part in value):
        return reprlib.repr(value)
    if value is None or kind in (int, float, bool, str, bytes, range, Sentinel) or kind.__name__ in ("dtype", "device"):
        return reprlib.repr(value)
    if isinstance(value, type) or kind.__name__ in ("builtin_function_or_method", "function", "method_descriptor"):
        return value.__name__
    return f"the code of {value.co_qualname}" if kind.__name__ == "code" else f"a {kind.__name__}"


def call_template(count: int, keywords: Sequence[str] = ()) -> str:
    """Calls operand 0 with `count` operands by position and the rest by keyword."""
    parts = [f"{{{position + 1}}}" for position in range(count)]
    parts += [f"{keyword}={{{position + count + 1}}}" for position, keyword in enumerate(keywords)]
    return f"{{0}}({', '.join(parts)})"


def fill(template: str, names: Sequence[str]) -> str:
    if EACH in template:
        return template.format(each="".join(f"{name}, " for name in names))
    return template.format(*names)


@lru_cache(maxsize=2048)
def evaluator(template: str, count: int) -> Callable[..., Any]:
    """A function of a step's operands. `count` does not matter for a template that takes them all."""
    names = ["*each"] if EACH in template else [f"a{position}" for position in range(count)]
    return eval(f"lambda {', '.join(names)}: {fill(template, names)}", dict(NAMESPACE))
