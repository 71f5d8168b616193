"""Writes a recording's effects as steps, and with them the code that makes again each fresh object they mention.

An object is made empty where it is first needed and then filled with its final contents, which keeps identity and
allows cycles.
"""

from __future__ import annotations

import functools
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Any

from lockstep.capture.contents import DICT_VIEWS, native_base, read_field
from lockstep.capture.effects import Effect
from lockstep.capture.expressions import Apply, List, Ref, Tuple
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter.frames import Frame, detached
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.recording import Recording
from lockstep.capture.values import SCALARS, is_constant, underlying

_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__")
_EXCEPTION_FIELDS = ("args", "__cause__", "__context__", "__suppress_context__", "__traceback__")
_IMMUTABLE = (operator.itemgetter, operator.attrgetter)


class Unbuildable(Exception):
    def __init__(self, value: Any) -> None:
        self.reason = f"a {type(value).__name__} made in the call outlives it, and can't be made again"


class _NotYet(Exception):
    """The value is the result of a later effect."""


class Builder:
    def __init__(self, rec: Recording) -> None:
        self.rec, self.script = rec, rec.script
        self.built: dict[int, Any] = dict.fromkeys(map(id, rec.effects.spent))
        self._unfilled: list[Any] = []
        self._promised = {id(effect.result) for effect in rec.effects.entries if effect.result is not None}
        self._keep_alive: list[Any] = []

    def perform(self, effect: Effect) -> None:
        function, args = effect.function, effect.args
        call = self._whole(function, args, effect.kwargs)
        exact = args and getattr(function, "__objclass__", None) is type(args[0])
        if exact and function in (dict.__setitem__, OrderedDict.__setitem__):  # which is quicker as a statement
            self.script.effects.append(Apply(operator.setitem, *call.operands[1:]))
        elif effect.result is None:
            self.script.effects.append(call)
        else:
            self.built[id(effect.result)] = self.script.bind_effect(call)

    def fill(self) -> None:
        waiting = []
        while self._unfilled:
            value = self._unfilled.pop()
            try:
                steps = [Apply(function, *map(self.operand, args)) for function, *args in _contents(value)]
            except _NotYet:
                waiting.append(value)
                continue
            self.script.effects += steps
        self._unfilled = waiting

    def operand(self, value: Any) -> Any:
        if id(value) not in self.built:
            if id(value) in self._promised:
                raise _NotYet
            self._keep_alive.append(value)
            self.built[id(value)] = self._make(value)
        return self.built[id(value)]

    def _applied(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Apply:
        return Apply(function, *map(self.operand, args), **{name: self.operand(arg) for name, arg in kwargs.items()})

    def _whole(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Apply:
        """A call that may look into its arguments, so they are filled first."""
        call = self._applied(function, args, kwargs)
        self.fill()
        return call

    def _call(self, function: Any, *args: Any) -> Ref:
        return self.script.bind_effect(self._applied(function, args, {}))

    def _make(self, value: Any) -> Any:
        rec, kind = self.rec, type(value)
        symbol = rec.symbols.varying(value)
        if symbol and symbol.call:
            return self.script.bind_effect(self._whole(*symbol.call))
        if id(value) in rec.heap.late:
            call = self._whole(*rec.heap.late[id(value)][1])  # which may fill a container that holds this very object
            return self.built.get(id(value)) or self.script.bind_effect(call)
        if (output := rec.output(value)) is not None:
            if rec.is_tensor(value) and vars(value):
                self._unfilled.append(value)
            return output
        if id(value) in rec.outside or kind in SCALARS or is_constant(value):
            return rec.guards.operand(value)
        if kind in _IMMUTABLE or kind.__module__ == "typing":
            return value
        if id(value) in rec.heap.real_frames:
            rec.attempt.abandon_for({rec.heap.real_frames[id(value)][1]: "it looks at the frames of the running code"})
        if kind is types.TracebackType:
            return detached(value)
        if kind is tuple:
            parts = tuple(map(self.operand, value))
            return self.script.bind_effect(Tuple(*parts)) if any(type(part) is Ref for part in parts) else parts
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

    def _make_empty(self, value: Any) -> Ref:
        kind = type(value)
        base = native_base(kind)
        if kind is list or kind is dict:
            return self.script.bind_effect(List() if kind is list else Apply(dict))
        if kind is types.CellType:
            return self._call(kind)
        if kind is types.FunctionType:
            return self._call(kind, value.__code__, value.__globals__, value.__name__, None, value.__closure__)
        if issubclass(kind, functools.partial):
            return self._call(functools.partial.__new__, kind, print)  # any callable will do until it is filled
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


def _contents(value: Any) -> list[tuple[Any, ...]]:
    """The calls that fill an object: a function, then its arguments."""
    kind, base = type(value), base_of(value)
    steps: list[tuple[Any, ...]] = []
    if kind is types.CellType:
        contents = read_field(vars(kind)["cell_contents"], value)
        return [] if contents is MISSING else [(setattr, value, "cell_contents", contents)]
    if issubclass(kind, functools.partial):
        # Reading `__dict__` would create one, and a partial that has one is no longer merged into a new partial.
        steps.append((vars(functools.partial)["__setstate__"], value, functools.partial.__reduce__(value)[2]))
    if base is deque:
        limit = read_field(vars(deque)["maxlen"], value)
        steps.append((deque.__init__, value, tuple(deque.__iter__(value)), limit))
    elif base is list or base is set:
        steps.append((list.extend if base is list else set.update, value, tuple(base.__iter__(value))))
    elif base is dict or base is OrderedDict:
        steps += [(base.__setitem__, value, *entry) for entry in base.items(value)]
    if kind is types.FunctionType:
        annotations = "__annotate__" if getattr(value, "__annotate__", None) else "__annotations__"
        steps += [(setattr, value, name, getattr(value, name)) for name in (*_FUNCTION_FIELDS, annotations)]
    elif kind not in (staticmethod, classmethod):
        fields = [each for cls in kind.__mro__ for each in vars(cls).values() if _is_slot(each)]
        fields += [vars(BaseException)[name] for name in _EXCEPTION_FIELDS if isinstance(value, BaseException)]
        stored = [(each, read_field(each, value)) for each in fields]
        steps += [(each.__set__, value, held) for each, held in stored if held is not MISSING]
    if issubclass(kind, types.SimpleNamespace):
        entries = tuple(object.__getattribute__(value, "__dict__").items())
        steps.append((_update_namespace, value, entries))
    elif kind.__dictoffset__ and not issubclass(kind, functools.partial):
        steps.append((native_base(kind).__setattr__, value, "__dict__", object.__getattribute__(value, "__dict__")))
    return steps


def _update_namespace(namespace: types.SimpleNamespace, entries: Any) -> None:
    object.__getattribute__(namespace, "__dict__").update(entries)


def _is_slot(descriptor: Any) -> bool:
    if type(descriptor) is not types.MemberDescriptorType or descriptor.__name__ == "__dict__":
        return False
    if descriptor is vars(Frame)["dropped"]:  # or they would all be results of the program
        return False
    owner = descriptor.__objclass__
    return owner is not functools.partial and not issubclass(owner, tuple | BaseExceptionGroup)
