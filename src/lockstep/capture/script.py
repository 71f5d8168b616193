"""A segment's Python side as straight-line code: guards that only read, then effects.

Steps are data. They are walked one by one to find the first match, or to say which guard failed, and are turned into
one Python function once a call has matched them.
"""

from __future__ import annotations

import gc
import reprlib
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lockstep.capture.interpreter.primitives import MISSING, Sentinel
from lockstep.errors import Location

MISS: Any = Sentinel("MISS")
EACH = "{each}"  # in a template, stands for all the operands


def underlying(view: Any) -> Any:
    """The dict behind a mapping proxy, or behind the result of `keys`, `values` or `items`."""
    return gc.get_referents(view)[0]


_NAMESPACE = {"MISS": MISS, "MISSING": MISSING, "underlying": underlying}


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

    def describe(self, depth: int = 12) -> str:
        parts = [_Shown(each, depth) for each in self.operands[:8]]
        if len(self.operands) > len(parts) and EACH not in self.template:
            return "a call"
        return (self.label or self.template).format(*parts, each=", ".join(map(repr, parts)))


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


@dataclass(frozen=True)
class Failure:
    step: Step
    position: int
    text: str


class Script:
    def __init__(self) -> None:
        self.roots = (Ref("v0", alias="the function"), Ref("v1", alias="args"), Ref("v2", alias="kwargs"))
        self.guards: list[Step] = []
        self.effects: list[Step] = []
        self.result: Any = None
        self._count = len(self.roots)
        self._classes: dict[int, Any] = {}

    def bind(self, step: Step, steps: list[Step]) -> Ref:
        step.target = f"v{self._count}"
        self._count += 1
        steps.append(step)
        return Ref(step.target, step)

    def class_operand(self, cls: type) -> Any:
        """A class made at run time may close over a model, so it is held weakly."""
        operand = self._classes.get(id(cls))
        if operand is None:
            operand = cls
            home = getattr(sys.modules.get(cls.__module__), "__dict__", {})
            if is_mutable_class(cls) and home.get(cls.__qualname__) is not cls:
                operand = self.bind(Step("{0}()", (weakref.ref(cls),)), self.guards)
                operand.alias = cls.__name__
                self.guards.append(Step("{0} is None", (operand,), "the death of {0}", test="is", expected=False))
            self._classes[id(cls)] = operand
        return operand

    def first_failure(self, *roots: Any) -> Failure | None:
        values = {ref.name: value for ref, value in zip(self.roots, roots, strict=True)}
        for position, step in enumerate(self.guards):
            operands = [values[each.name] if type(each) is Ref else each for each in step.operands]
            try:
                found = _evaluator(step.template, 0 if EACH in step.template else len(operands))(*operands)
                if step.test is None:
                    values[step.target or ""] = found
                    continue
                wanted = values[step.expected.name] if type(step.expected) is Ref else step.expected
                if found is wanted if step.test == "is" else found == wanted:
                    continue
            except Exception:
                return Failure(step, position, f"{step.describe()} can no longer be read")
            return Failure(step, position, step.explain(*operands) if step.explain else _changed(step, wanted, found))
        return None

    def link(self) -> Callable[..., Any]:
        """A function of the roots that returns MISS with nothing changed, or has the effects and returns the result."""
        namespace = dict(_NAMESPACE)
        exec(compile(self.source(namespace), "<lockstep guards>", "exec"), namespace)
        return namespace.pop("segment")

    def source(self, namespace: dict[str, Any]) -> str:
        """The function's text. Its constants are added to `namespace`."""
        names: dict[int, str] = {}

        def name(operand: Any) -> str:
            if type(operand) is Ref:
                return operand.name
            if operand is None or type(operand) in (bool, str):
                return repr(operand)
            if id(operand) not in names:
                names[id(operand)] = f"c{len(names)}"
                namespace[names[id(operand)]] = operand
            return names[id(operand)]

        def line(step: Step) -> str:
            text = _fill(step.template, list(map(name, step.operands)))
            if step.test is None:
                return f"{step.target} = {text}" if step.target else text
            return f"if ({text}) {'is not' if step.test == 'is' else '!='} {name(step.expected)}: return MISS"

        guards = "".join(f"  {line(step)}\n" for step in self.guards)
        effects = "".join(f" {line(step)}\n" for step in self.effects)
        checked = f" try:\n{guards} except Exception:\n  return MISS\n" if guards else ""
        return f"def segment(v0, v1, v2):\n{checked}{effects} return {name(self.result)}\n"


def is_mutable_class(cls: type) -> bool:
    return not cls.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def call_template(count: int, keywords: Sequence[str] = ()) -> str:
    """Calls operand 0 with `count` operands by position and the rest by keyword."""
    parts = [f"{{{position + 1}}}" for position in range(count)]
    parts += [f"{keyword}={{{position + count + 1}}}" for position, keyword in enumerate(keywords)]
    return f"{{0}}({', '.join(parts)})"


def _changed(step: Step, wanted: Any, found: Any) -> str:
    if type(step.expected) is Ref and not isinstance(wanted, type):
        return f"{step.describe()} is no longer the same object as {step.expected.describe()}"
    return f"{step.describe()} was {show(wanted)}, and is now {show(found)}"


def _fill(template: str, names: Sequence[str]) -> str:
    if EACH in template:
        return template.format(each="".join(f"{name}, " for name in names))
    return template.format(*names)


@lru_cache(maxsize=2048)
def _evaluator(template: str, count: int) -> Callable[..., Any]:
    names = ["*each"] if EACH in template else [f"a{position}" for position in range(count)]
    return eval(f"lambda {', '.join(names)}: {_fill(template, names)}", dict(_NAMESPACE))
