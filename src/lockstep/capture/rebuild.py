"""Writes a recording's effects as steps, and with them the code that makes again each fresh object they mention.

An object is made empty where it is first needed and then filled with its final contents, which keeps identity and
allows cycles.
"""

from __future__ import annotations

import functools
import operator
import types
from collections import OrderedDict, deque
from typing import Any

from lockstep.capture.contents import DICT_VIEWS, base_of, native_base, read_field
from lockstep.capture.interpreter.frames import Frame, detached
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.recording import Effect, Recording
from lockstep.capture.steps import EACH, Ref, Step, call_template, underlying
from lockstep.capture.values import SCALARS, is_constant

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__")
_EXCEPTION_FIELDS = ("args", "__cause__", "__context__", "__suppress_context__", "__traceback__")
_IMMUTABLE = (operator.itemgetter, operator.attrgetter)
_STATEMENTS = {
    dict.__setitem__: "{0}[{1}] = {2}",
    OrderedDict.__setitem__: "{0}[{1}] = {2}",
    list.append: "{0}.append({1})",
}


class Unbuildable(Exception):
    def __init__(self, value: Any) -> None:
        self.reason = f"a {type(value).__name__} made in the call outlives it, and can't be made again"


class _NotYet(Exception):
    """The value is the result of a later effect."""


class Builder:
    def __init__(self, rec: Recording) -> None:
        self.rec = rec
        self.built: dict[int, Any] = dict.fromkeys(map(id, rec.spent))
        self._unfilled: list[Any] = []
        self._promised = {id(effect.result) for effect in rec.effects if effect.result is not None}
        self._keep_alive: list[Any] = []

    def perform(self, effect: Effect) -> None:
        kwargs = effect.kwargs or {}
        operands = tuple(map(self.operand, (*effect.args, *kwargs.values())))
        self.fill()
        exact = getattr(effect.function, "__objclass__", None) is type(effect.args[0]) if effect.args else False
        if exact and effect.function in _STATEMENTS:
            self._step(_STATEMENTS[effect.function], *operands)
            return
        template = call_template(len(effect.args), list(kwargs))
        ref = self._bind(template, effect.function, *operands)
        if effect.result is not None:
            self.built[id(effect.result)] = ref

    def fill(self) -> None:
        waiting = []
        while self._unfilled:
            value = self._unfilled.pop()
            try:
                steps = [(template, tuple(map(self.operand, parts))) for template, *parts in _contents(value)]
            except _NotYet:
                waiting.append(value)
                continue
            for template, operands in steps:
                self._step(template, *operands)
        self._unfilled = waiting

    def operand(self, value: Any) -> Any:
        if type(value) is _Literal:
            return value.value
        if id(value) not in self.built:
            if id(value) in self._promised:
                raise _NotYet
            self._keep_alive.append(value)
            self.built[id(value)] = self._make(value)
        return self.built[id(value)]

    def _step(self, template: str, *operands: Any) -> None:
        self.rec.script.effects.append(Step(template, operands))

    def _bind(self, template: str, *operands: Any) -> Ref:
        return self.rec.script.bind(Step(template, operands), self.rec.script.effects)

    def _call(self, function: Any, /, *args: Any, **kwargs: Any) -> Ref:
        operands = map(self.operand, (*args, *kwargs.values()))
        return self._bind(call_template(len(args), list(kwargs)), function, *operands)

    def _make(self, value: Any) -> Any:
        rec, kind = self.rec, type(value)
        symbol = rec.varying(value)
        if symbol and symbol.call:
            function, args, kwargs = symbol.call
            operands = self._whole(*args, *kwargs.values())
            return self._bind(call_template(len(args), list(kwargs)), function, *operands)
        if (output := rec.output(value)) is not None:
            if getattr(value, "__dict__", None):
                self._unfilled.append(value)
            return output
        if id(value) in rec.outside or kind in SCALARS or is_constant(value):
            return rec.operand(value)
        if kind in _IMMUTABLE or kind.__module__ == "typing":
            return value
        if kind is types.TracebackType:
            return detached(value)
        if kind is tuple:
            parts = tuple(map(self.operand, value))
            return self._bind(f"({EACH})", *parts) if any(type(part) is Ref for part in parts) else parts
        if kind is frozenset:
            return self._call(frozenset, tuple(value))
        if kind is slice:
            return self._call(slice, value.start, value.stop, value.step)
        if kind is types.MethodType:
            return self._call(kind, value.__func__, value.__self__)
        if kind is super:
            return self._call(super, value.__thisclass__, value.__self__)
        if kind is types.MappingProxyType:
            return self._call(kind, underlying(value))
        if kind in DICT_VIEWS:
            return self._call(getattr(base_of(underlying(value)), DICT_VIEWS[kind]), underlying(value))
        ref = self._make_empty(value)
        self._unfilled.append(value)
        return ref

    def _whole(self, *values: Any) -> list[Any]:
        operands = list(map(self.operand, values))
        self.fill()
        return operands

    def _make_empty(self, value: Any) -> Ref:
        kind = type(value)
        base = native_base(kind)
        if kind is list or kind is dict:
            return self._bind("[]" if kind is list else "{{}}")
        if kind is types.CellType:
            return self._call(kind)
        if kind is types.FunctionType:
            return self._call(kind, value.__code__, value.__globals__, value.__name__, None, value.__closure__)
        if kind is functools.partial:
            return self._call(kind, print)  # any callable will do until it is filled
        if kind in (staticmethod, classmethod):
            return self._call(kind, value.__func__)
        if base is tuple:
            return self._call(tuple.__new__, kind, tuple(tuple.__iter__(value)))
        if issubclass(base, tuple):  # a struct sequence
            return self._call(kind, tuple(value))
        if issubclass(base, BaseException):
            return self._call(base.__new__, kind, *vars(BaseException)["args"].__get__(value))
        if base in (object, types.SimpleNamespace) or base_of(value) not in (None, frozenset):
            return self._call(base.__new__, kind)
        raise Unbuildable(value)


class _Literal:
    """An operand that is used as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _contents(value: Any) -> list[tuple[Any, ...]]:
    """The statements that fill an object: a template, then its operands."""
    kind, base = type(value), base_of(value)
    steps: list[tuple[Any, ...]] = []
    if kind is types.CellType:
        contents = read_field(vars(kind)["cell_contents"], value)
        return [] if contents is MISSING else [("{0}.cell_contents = {1}", value, contents)]
    if kind is functools.partial:
        # Reading `__dict__` would create one, and a partial that has one is no longer merged into a new partial.
        return [("{0}.__setstate__({1})", value, value.__reduce__()[2])]
    if base is deque:
        limit = read_field(vars(deque)["maxlen"], value)
        steps.append(("{0}({1}, {2}, {3})", deque.__init__, value, tuple(deque.__iter__(value)), limit))
    elif base is list or base is set:
        steps.append(("{0}({1}, {2})", list.extend if base is list else set.update, value, tuple(base.__iter__(value))))
    elif base is dict or base is OrderedDict:
        steps += [("{0}({1}, {2}, {3})", base.__setitem__, value, *entry) for entry in base.items(value)]
    if kind is types.FunctionType:
        annotations = "__annotate__" if getattr(value, "__annotate__", None) else "__annotations__"
        steps += [(f"{{0}}.{name} = {{1}}", value, getattr(value, name)) for name in (*_FUNCTION_FIELDS, annotations)]
    elif kind not in (staticmethod, classmethod):
        fields = [each for cls in kind.__mro__ for each in vars(cls).values() if _is_slot(each)]
        fields += [vars(BaseException)[name] for name in _EXCEPTION_FIELDS if isinstance(value, BaseException)]
        stored = [(each, read_field(each, value)) for each in fields]
        steps += [
            ("{0}({1}, {2})", _Literal(each.__set__), value, held) for each, held in stored if held is not MISSING
        ]
    if issubclass(kind, types.SimpleNamespace):
        entries = tuple(object.__getattribute__(value, "__dict__").items())
        steps.append(("object.__getattribute__({0}, '__dict__').update({1})", value, entries))
    elif kind.__dictoffset__:
        steps.append(("{0}({1}, '__dict__', {2})", _setter(kind), value, object.__getattribute__(value, "__dict__")))
    return steps


def _setter(kind: type) -> Any:
    return native_base(kind).__setattr__


def _is_slot(descriptor: Any) -> bool:
    if type(descriptor) is not types.MemberDescriptorType or descriptor.__name__ == "__dict__":
        return False
    if descriptor is vars(Frame)["dropped"]:  # or they would all be results of the program
        return False
    return not issubclass(descriptor.__objclass__, tuple | BaseExceptionGroup)
