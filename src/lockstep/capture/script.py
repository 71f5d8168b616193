"""A segment's Python side as straight-line code: guards that only read, then effects.

Steps are data. They are walked one by one to say which guard failed, and become one function once a call has matched
them.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lockstep.capture.policy import Hint
from lockstep.capture.steps import EACH, NAMESPACE, Ref, Step, evaluator, fill, show

if TYPE_CHECKING:
    from lockstep.capture.guard_table import GuardTable

_TABLE_FROM = 200  # guards; for fewer, Python code is as quick


@dataclass(frozen=True)
class Failure:
    step: Step
    position: int
    text: str
    hints: Sequence[Hint] = ()


class Script:
    def __init__(self) -> None:
        self.roots = (Ref("v0", alias="the function"), Ref("v1", alias="args"), Ref("v2", alias="kwargs"))
        self.guards: list[Step] = []
        self.effects: list[Step] = []
        self.result: Any = None
        self.fallback_hint: Hint | None = None  # to adopt if the guards keep failing for no clearer reason
        self._table: GuardTable | None = None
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

    def first_failure(self, *roots: Any, ignoring: str | None = None) -> Failure | None:
        """`ignoring` is the label of guards to pass over."""
        values = {ref.name: value for ref, value in zip(self.roots, roots, strict=True)}
        for position, step in enumerate(self.guards):
            operands = [values[each.name] if type(each) is Ref else each for each in step.operands]
            try:
                found = evaluator(step.template, 0 if EACH in step.template else len(operands))(*operands)
                if step.test is None:
                    values[step.target or ""] = found
                    continue
                wanted = values[step.expected.name] if type(step.expected) is Ref else step.expected
                if found is wanted if step.test == "is" else found == wanted:
                    continue
                if ignoring and step.label == ignoring:
                    continue
            except Exception:
                return Failure(step, position, f"{step.describe()} can no longer be read")
            text = step.explain(*operands) if step.explain else _changed(step, wanted, found)
            return Failure(step, position, text, step.hints(*operands) if step.hints else ())
        return None

    def matches(self, *roots: Any) -> bool:
        table = self._as_table()
        return self.first_failure(*roots) is None if table is None else table.run(*roots) is not None

    def _as_table(self) -> GuardTable | None:
        if len(self.guards) >= _TABLE_FROM and (self._table is None or self._table.size != len(self.guards)):
            with contextlib.suppress(ImportError):  # the interpreter itself needs only the standard library
                from lockstep.capture.guard_table import GuardTable

                self._table = GuardTable(self.roots, self.guards)
        return self._table

    def link(self) -> Callable[..., Any]:
        """A function of the roots that returns MISS with nothing changed, or has the effects and returns the result."""
        namespace = dict(NAMESPACE)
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
            if type(operand) is int:
                return f"({operand})"
            if id(operand) not in names:
                names[id(operand)] = f"c{len(names)}"
                namespace[names[id(operand)]] = operand
            return names[id(operand)]

        def line(step: Step) -> str:
            text = fill(step.template, list(map(name, step.operands)))
            if step.test is None:
                return f"{step.target} = {text}" if step.target else text
            return f"if ({text}) {'is not' if step.test == 'is' else '!='} {name(step.expected)}: return MISS"

        effects = "".join(f" {line(step)}\n" for step in self.effects)
        if table := self._as_table():
            used = [self.result, *(operand for step in self.effects for operand in step.operands)]
            wanted = dict.fromkeys(each.name for each in used if type(each) is Ref and each.name in table.places)
            checked = f" found = {name(table.run)}(v0, v1, v2)\n if found is None: return MISS\n"
            checked += "".join(f" {each} = found[{table.places[each]}]\n" for each in wanted)
        else:
            guards = "".join(f"  {line(step)}\n" for step in self.guards)
            checked = f" try:\n{guards}  pass\n except Exception:\n  return MISS\n"
        return f"def segment(v0, v1, v2, turn=None):\n{checked}{effects} return {name(self.result)}\n"


def is_mutable_class(cls: type) -> bool:
    return not cls.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def _changed(step: Step, wanted: Any, found: Any) -> str:
    if type(step.expected) is Ref and not isinstance(wanted, type):
        return f"{step.describe()} is no longer the same object as {step.expected.describe()}"
    return f"{step.describe()} was {show(wanted)}, and is now {show(found)}"
