"""The expressions that guards and effects are made of, and how they are printed as Python and in messages.

An operand is a `Ref`, another expression, or a constant, which is any other object. `guard_table.py` prints the same
expressions as rows of a native table.
"""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.capture.interpreter.primitives import Sentinel
from lockstep.capture.policy import Hint
from lockstep.errors import Location

_MOST_SHOWN = 8  # operands of one expression, in a message


class Expression:
    """`compute` gives its value from the values of its operands, and `text` gives Python source from their names."""

    __slots__ = ("operands",)
    compute: Callable[..., Any]

    def __init__(self, *operands: Any) -> None:
        self.operands = operands

    def text(self, names: Sequence[str]) -> str:
        raise NotImplementedError


class Attribute(Expression):
    """`Attribute(owner, name)`."""

    __slots__ = ()
    compute = staticmethod(getattr)

    def text(self, names: Sequence[str]) -> str:
        return f"{names[0]}.{self.operands[1]}"


class Item(Expression):
    """`Item(container, key)`."""

    __slots__ = ()
    compute = staticmethod(operator.getitem)

    def text(self, names: Sequence[str]) -> str:
        return f"{names[0]}[{names[1]}]"


class TypeOf(Expression):
    __slots__ = ()
    compute = staticmethod(type)

    def text(self, names: Sequence[str]) -> str:
        return f"type({names[0]})"


class List(Expression):
    __slots__ = ()
    compute = staticmethod(lambda *items: list(items))

    def text(self, names: Sequence[str]) -> str:
        return f"[{', '.join(names)}]"


class Tuple(Expression):
    __slots__ = ()
    compute = staticmethod(lambda *items: items)

    def text(self, names: Sequence[str]) -> str:
        return f"({''.join(f'{name}, ' for name in names)})"


class Distinct(Expression):
    """How many different objects its operands are."""

    __slots__ = ()
    compute = staticmethod(lambda *objects: len(set(map(id, objects))))

    def text(self, names: Sequence[str]) -> str:
        return f"len({{*map(id, [{', '.join(names)}])}})"


class When(Expression):
    """`When(condition, effect)`. It is only ever printed, since guards have no branches."""

    __slots__ = ()

    def text(self, names: Sequence[str]) -> str:
        return f"{names[0]} and {names[1]}"


class Apply(Expression):
    """A call. Its operands are the function, the positional arguments, and then the values of `keywords`."""

    __slots__ = ("keywords",)

    def __init__(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self.operands, self.keywords = (function, *args, *kwargs.values()), tuple(kwargs)

    def compute(self, function: Any, *values: Any) -> Any:
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))

    def text(self, names: Sequence[str]) -> str:
        if syntax := _SYNTAX.get(id(self.operands[0])):
            return syntax.format(*names[1:])
        count = len(names) - len(self.keywords)
        by_keyword = [f"{keyword}={name}" for keyword, name in zip(self.keywords, names[count:], strict=True)]
        return f"{names[0]}({', '.join([*names[1:count], *by_keyword])})"


_INFIX = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "is_": "is"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "gt": ">", "ge": ">="}
_SYNTAX = {id(getattr(operator, name)): f"({{}} {symbol} {{}})" for name, symbol in _INFIX.items()}
_SYNTAX |= {id(operator.not_): "(not {})", id(operator.contains): "({1} in {0})", id(operator.setitem): "{}[{}] = {}"}


class Label:
    """Words for an expression in messages. Each `{}` shows an operand, and `{!s}` shows a string without its quotes."""

    __slots__ = ("operands", "pattern")

    def __init__(self, pattern: str, *operands: Any) -> None:
        self.pattern, self.operands = pattern, operands


@dataclass(slots=True, eq=False)
class Ref:
    """A variable of a segment's code. In a list of steps, it stands for the assignment of `source` to it."""

    name: str
    source: Any = None  # None for the segment's own arguments
    label: Any = None  # a `Label` or an operand to show in messages, where `source` would not do
    where: Location | None = None
    alias: str | None = None  # what the user's code calls it


@dataclass(slots=True, eq=False)
class Guard:
    """The segment holds only if `source` is `expected`, or with `by_value`, equals it."""

    source: Any
    expected: Any
    label: Any = None
    where: Location | None = None
    by_value: bool = False
    pins: Ref | None = None  # the number or string whose exact value this guards
    explain: Callable[..., str] | None = None  # words a failure, given the values of the operands of `source`
    hints: Callable[..., Sequence[Hint]] | None = None  # what would avoid a failure, given the same


def evaluate(operand: Any, values: dict[Ref, Any]) -> Any:
    if issubclass(type(operand), Expression):
        return operand.compute(*[evaluate(each, values) for each in operand.operands])
    return values[operand] if type(operand) is Ref else operand


def describe(subject: Any, depth: int = 12) -> str:
    """Words for an operand, a label or a guard. It runs none of the user's code."""
    kind = type(subject)
    if kind is Ref and (subject.alias or not depth):
        return subject.alias or "..."
    if kind is Ref or kind is Guard:
        return describe(subject.source if subject.label is None else subject.label, depth - 1)
    if kind is Label:
        return subject.pattern.format(*[_Shown(each, depth) for each in subject.operands])
    if not issubclass(kind, Expression):
        return show(subject)
    if kind is Apply and len(subject.operands) > _MOST_SHOWN:
        return "a call"
    return subject.text([describe(each, depth) for each in subject.operands[:_MOST_SHOWN]])


@dataclass(slots=True)
class _Shown:
    operand: Any
    depth: int

    def __str__(self) -> str:
        return self.operand if type(self.operand) is str else format(self)

    def __format__(self, spec: str) -> str:
        return describe(self.operand, self.depth)


def show(value: Any) -> str:
    """A short text for any value, which runs none of the user's code."""
    kind = type(value)
    if kind in (tuple, list) and all(type(part) in (int, float, str, bool) for part in value):
        return reprlib.repr(value)
    if value is None or kind in (int, float, bool, str, bytes, range, Sentinel) or kind.__name__ in ("dtype", "device"):
        return reprlib.repr(value)
    if issubclass(kind, type) or kind.__name__ in ("builtin_function_or_method", "function", "method_descriptor"):
        return value.__name__
    return f"the code of {value.co_qualname}" if kind.__name__ == "code" else f"a {kind.__name__}"
