"""A segment's Python side as straight-line code: guards that only read, then effects.

The steps are walked one by one to say which guard failed, and become one function once a call has matched them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from lockstep.capture.expressions import Expression, Guard, Ref, describe, evaluate, show
from lockstep.capture.interpreter.primitives import Sentinel
from lockstep.capture.policy import Hint
from lockstep.errors import Location

if TYPE_CHECKING:
    from lockstep.capture.guard_table import GuardTable

MISS: Any = Sentinel("MISS")
TURN = Ref("turn")  # the segment's last argument: its place in the queue of threads, or None
_TABLE_FROM = 200  # guards; for fewer, Python code is as quick


@dataclass(frozen=True)
class FailedGuard:
    step: Guard
    position: int
    text: str
    hints: Sequence[Hint] = ()


class Script:
    def __init__(self) -> None:
        self.roots = (Ref("v0", alias="the function"), Ref("v1", alias="args"), Ref("v2", alias="kwargs"))
        self.guards: list[Ref | Guard] = []
        self.effects: list[Ref | Expression] = []
        self.result: Any = None
        self.fallback_hint: Hint | None = None  # to adopt if the guards keep failing for no clearer reason
        self._table: GuardTable | None = None
        self._numbers = count(len(self.roots))

    def variable(self, source: Any = None, label: Any = None, where: Location | None = None) -> Ref:
        return Ref(f"v{next(self._numbers)}", source, label, where)

    def bind_effect(self, source: Expression) -> Ref:
        self.effects.append(ref := self.variable(source))
        return ref

    def first_failure(self, *roots: Any, changed_pins: list[Ref] | None = None) -> FailedGuard | None:
        """With `changed_pins`, the pinned values that have changed are added to it, and are no failure."""
        values = dict(zip(self.roots, roots, strict=True))
        for position, step in enumerate(self.guards):
            try:
                found = evaluate(step.source, values)
                if isinstance(step, Ref):
                    values[step] = found
                    continue
                wanted = evaluate(step.expected, values)
                if found == wanted if step.by_value else found is wanted:
                    continue
                if changed_pins is not None and step.pins:
                    changed_pins.append(step.pins)
                    continue
            except Exception:
                guard = step if isinstance(step, Guard) else Guard(step, None, where=step.where)
                return FailedGuard(guard, position, f"{describe(step)} can no longer be read")
            if step.explain is None:
                return FailedGuard(step, position, _changed(step, wanted, found))
            operands = [evaluate(each, values) for each in step.source.operands]
            return FailedGuard(step, position, step.explain(*operands), step.hints(*operands) if step.hints else ())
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
        namespace = {"MISS": MISS}
        exec(compile(self.source(namespace), "<lockstep guards>", "exec"), namespace)
        return namespace.pop("segment")

    def source(self, namespace: dict[str, Any]) -> str:
        """The function's text. Its constants are added to `namespace`."""
        names: dict[int, str] = {}
        table = self._as_table()
        places = table.places if table else {}
        aliases = {step for step in self.guards if table and isinstance(step, Ref) and step not in places}

        def text(operand: Any) -> str:
            kind = type(operand)
            if kind is Ref:
                if operand in places:
                    return f"found[{places[operand]}]"
                return text(operand.source) if operand in aliases else operand.name
            if issubclass(kind, Expression):
                return operand.text(list(map(text, operand.operands)))
            if operand is None or kind in (bool, str, int):
                return f"({operand})" if kind is int else repr(operand)
            if id(operand) not in names:
                names[id(operand)] = f"c{len(names)}"
                namespace[names[id(operand)]] = operand
            return names[id(operand)]

        def line(step: Ref | Guard | Expression) -> str:
            if isinstance(step, Guard):
                return (
                    f"if {text(step.source)} {'!=' if step.by_value else 'is not'} {text(step.expected)}: return MISS"
                )
            return f"{step.name} = {text(step.source)}" if isinstance(step, Ref) else text(step)

        if table:
            checked = f" found = {text(table.run)}(v0, v1, v2)\n if found is None: return MISS\n"
        else:
            guards = "".join(f"  {line(step)}\n" for step in self.guards)
            checked = f" try:\n{guards}  pass\n except Exception:\n  return MISS\n"
        effects = "".join(f" {line(step)}\n" for step in self.effects)
        return f"def segment(v0, v1, v2, {TURN.name}=None):\n{checked}{effects} return {text(self.result)}\n"


def _changed(guard: Guard, wanted: Any, found: Any) -> str:
    if type(guard.expected) is Ref and not isinstance(wanted, type):
        return f"{describe(guard)} is no longer the same object as {describe(guard.expected)}"
    return f"{describe(guard)} was {show(wanted)}, and is now {show(found)}"
