"""Builds a segment's guards, from what its recording reads from outside."""

from __future__ import annotations

import operator
import sys
import weakref
from functools import partial
from typing import Any

from lockstep.capture.attempt import Attempt
from lockstep.capture.expressions import (
    Apply,
    Attribute,
    Distinct,
    Guard,
    Item,
    Label,
    List,
    Ref,
    Tuple,
    TypeOf,
    describe,
)
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.interpreter.primitives import NULL
from lockstep.capture.policy import Kind
from lockstep.capture.registry import Break
from lockstep.capture.script import Script
from lockstep.capture.values import (
    BY_VALUE,
    SCALARS,
    TRUSTED,
    TUPLE_LIKE,
    Symbols,
    is_constant,
    is_mutable_class,
    is_unique,
)
from lockstep.errors import Location


class Fresh(Exception):
    """The value was made inside the segment, so guards can't name it."""


class GuardBuilder:
    def __init__(self, attempt: Attempt, script: Script, symbols: Symbols) -> None:
        self._attempt, self._script, self._symbols = attempt, script, symbols
        self.outside: dict[int, Any] = {}  # the operand that stands for each outside object
        self.objects: list[Any] = []  # keeps those `id`s valid
        self.distinct: set[type] = set()  # outside objects of these types must not turn out to be the same
        self.adopted: list[Frame] = []  # generators' frames from outside, which the segment may run on
        self._classes: dict[int, Any] = {}
        self._tuples: dict[int, tuple[Any, ...]] = {}  # the copy of each tuple from outside
        self._fixed: set[int] = set()
        self._stale_reads: set[Location | None] = set()  # the lines that read a value which other code has changed

    def bind(self, source: Any, label: Any = None) -> Ref:
        self._script.guards.append(ref := self._script.variable(source, label, self._attempt.where()))
        return ref

    def expect(self, source: Any, expected: Any, label: Any = None, by_value: bool = False) -> Guard:
        self._script.guards.append(guard := Guard(source, expected, label, self._attempt.where(), by_value))
        return guard

    def expect_equal(self, source: Any, expected: Any, label: Any = None) -> Guard:
        return self.expect(source, expected, label, True)

    def read(self, source: Any, value: Any, label: Any = None) -> Any:
        """Account for `value`, which `source` gives on entry. The program must go on with what this returns."""
        if is_unique(value):
            self.expect(source, self.operand(value), label)
            return value
        known = self._tuples.get(id(value), value)
        if id(known) in self.outside:
            self.expect(source, self.outside[id(known)], label)
            return known
        return self.track(self.bind(source, label), value)

    def confirm(self, known: Any, actual: Any) -> None:
        """Compare what was read earlier with what is there now, since another thread or a signal handler may write it.

        One read of the old value is as if that write had come later. A line that reads it again is polling.
        """
        kind = type(known)
        copied = kind is tuple or (kind in SCALARS and kind is type(actual) and (known == actual or known != known))
        if known is not actual and not (copied and kind is type(actual)):
            if (hint := self._attempt.hint(Kind.UNSTABLE_VALUE)).where in self._stale_reads:
                self._attempt.abandon(reason := "what this line reads was changed by other code during the call", hint)
                raise Break(reason)
            self._stale_reads.add(hint.where)

    def track(self, ref: Ref, value: Any) -> Any:
        """Like `read`, for a value that is not known yet and already has its variable."""
        kind = type(value)
        self.expect(TypeOf(ref), self._class_operand(kind), Label("the type of {}", ref))
        if kind in SCALARS and (kind is not str or value):
            return self._symbols.add(value, ref=ref)
        if kind in BY_VALUE or kind is str or _is_literal(value):
            self.expect_equal(ref, value)
            return value
        if kind is tuple:
            # A copy, so that it can hold symbols, and can't be mistaken for a constant of some code object.
            self.expect_equal(Apply(len, ref), len(value))
            self.objects.append(value)
            parts = [self.read(Item(ref, position), part) for position, part in enumerate(value)]
            self._tuples[id(value)] = value = tuple(parts)
        self.outside[id(value)] = ref
        self.objects.append(value)
        if kind is Frame:
            for name in ("code", "pc", "state"):
                self.expect_equal(Attribute(ref, name), getattr(value, name), Label("a generator's {!s}", name))
            self.adopted.append(value)
            self.adopt(ref, value)
        return value

    def fixed(self, value: Any) -> Any:
        """Account for a value that is the same object in every call."""
        if type(value) not in SCALARS and type(value) is not tuple and not is_constant(value):
            known = self.outside.setdefault(id(value), value)
            if known is value:
                self.objects.append(value)
            elif id(value) not in self._fixed:
                self._fixed.add(id(value))
                self.expect(known, value)
        return value

    def fix(self, value: Any) -> None:
        """Guard that an outside object is this very one. The segment then keeps it alive."""
        if id(value) not in self.outside:
            raise Break(f"a new {type(value).__name__} is passed to native code")
        self.fixed(value)

    def pin(self, ref: Ref, value: Any) -> None:
        attempt, policy = self._attempt, self._attempt.policy
        has_hints = policy.hints and attempt.where() in policy.lines(Kind.PINNED_VALUE)
        if has_hints and attempt.hint(Kind.PINNED_VALUE, name := describe(ref)) in policy.hints:
            raise Break(f"the value of {name} keeps changing, and this line needs it to be a constant")
        self._script.guards.append(exact_value(ref, value, attempt.where()))

    def adopt(self, ref: Ref, frame: Frame) -> None:
        """Read everything in a frame that was there on entry. From here on its contents count as fresh."""
        if id(frame.globals) in TRUSTED:
            self.fixed(frame.globals)
        else:
            self.read(Attribute(ref, "globals"), frame.globals, Label("globals()"))
        frame.handled = self.read(Attribute(ref, "handled"), frame.handled, Label("the exception being handled"))
        live, slots, stack = frame.live, Attribute(ref, "locals"), Attribute(ref, "stack")
        for slot, value in enumerate(frame.locals):
            if value is not NULL or live >> slot & 1:
                frame.locals[slot] = self.read(Item(slots, slot), value, Label("{!s}", frame.code.slot_names[slot]))
        for slot, value in enumerate(frame.stack):
            frame.stack[slot] = self.read(Item(stack, slot), value, Label("an intermediate value"))

    def operand(self, value: Any) -> Any:
        """How guards name a value. Raises `Fresh` if they can't."""
        kind = type(value)
        if symbol := self._symbols.get(id(value)):
            if not symbol.pinned and symbol.ref is None:
                raise Fresh
            return value if symbol.pinned else symbol.ref
        if id(value) in self.outside:
            return self.outside[id(value)]
        if issubclass(kind, type):
            return self._class_operand(value)
        if kind in SCALARS or is_constant(value) or _is_literal(value):
            return value
        if kind in TUPLE_LIKE:
            parts = self.operand(tuple(value))
            return self.bind(Apply(kind, parts), parts) if type(parts) is Ref else kind(parts)
        if kind is tuple or kind is list:
            parts = tuple(map(self.operand, value))
            if any(type(part) is Ref for part in parts):
                return self.bind(Tuple(*parts) if kind is tuple else List(*parts))
            return kind(parts)
        raise Fresh

    def _class_operand(self, cls: type) -> Any:
        """A class made at run time may close over a model, so it is held weakly."""
        operand = self._classes.get(id(cls))
        if operand is None:
            operand = cls
            home = getattr(sys.modules.get(cls.__module__), "__dict__", {})
            if is_mutable_class(cls) and home.get(cls.__qualname__) is not cls:
                operand = self._script.variable(Apply(weakref.ref(cls)), Label("{!s}", cls.__name__))
                is_dead = Guard(Apply(operator.is_, operand, None), False, Label("the death of {}", operand))
                self._script.guards += [operand, is_dead]
            self._classes[id(cls)] = operand
        return operand

    def expect_distinct(self) -> None:
        """Called last, when all the outside objects are known."""
        groups: dict[type, dict[int, Any]] = {}
        for obj in self.objects:
            if type(obj) in self.distinct and id(obj) in self.outside:
                groups.setdefault(type(obj), {})[id(obj)] = self.outside[id(obj)]
        for kind, group in groups.items():
            operands = tuple(group.values())
            if len(operands) > 1 and any(type(operand) is Ref for operand in operands):
                explain = partial(_explain_aliasing, kind.__name__, operands)
                self._script.guards.append(Guard(Distinct(*operands), len(operands), by_value=True, explain=explain))


def exact_value(ref: Ref, value: Any, where: Location | None) -> Guard:
    plain = isinstance(value, int | str) or (value == value and value != 0)  # NaN and the sign of zero need the text
    source, expected = (ref, value) if plain else (Apply(repr, ref), repr(value))
    return Guard(source, expected, Label("the value of {}", ref), where, by_value=True, pins=ref)


def _explain_aliasing(kind: str, operands: tuple[Any, ...], *values: Any) -> str:
    seen: dict[int, Any] = {}
    for operand, value in zip(operands, values, strict=True):
        if id(value) in seen:
            return f"{describe(seen[id(value)])} and {describe(operand)} were different objects, and are now the same"
        seen[id(value)] = operand
    return f"two {kind} objects are now the same"


def _is_literal(value: Any) -> bool:
    if type(value) is frozenset:
        return all(type(member) in SCALARS for member in value)
    return type(value) is tuple and not value
