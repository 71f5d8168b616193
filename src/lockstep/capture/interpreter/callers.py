"""Real frames that stand for interpreted ones, for native code that looks at its callers.

Warnings and log records want a file and a line. Helpers such as pandas' `query` also read their caller's locals.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from lockstep.capture.interpreter.frames import RELAYED, Frame
from lockstep.capture.interpreter.primitives import MISSING, NULL, cell_value

# Each is all on one line, so that replacing its first line number moves the whole of it.
_RELAY = (lambda relayed_call, args, kwargs: relayed_call(*args, **kwargs)).__code__
_RELAY_WITH_LOCALS = compile(f"{RELAYED}()", "", "eval")
_RELAYED_FRAMES = 4  # enough for the `stacklevel` that warnings use in practice

STACK_WALKERS = (sys._getframe, inspect.currentframe, inspect.stack)
_WALKER_IDS = frozenset(map(id, STACK_WALKERS))
_WALKER_NAMES = frozenset({"_getframe", "currentframe", "f_locals"})

Caller = tuple[CodeType, dict[str, Any]]


@lru_cache(maxsize=4096)
def _relay_code(file: str, line: int, name: str, with_locals: bool) -> CodeType:
    code = _RELAY_WITH_LOCALS if with_locals else _RELAY
    return code.replace(co_filename=file, co_firstlineno=line, co_name=name, co_qualname=name)


def _relay_for(frame: Frame, with_locals: bool) -> CodeType:
    where = frame.location
    return _relay_code(where.file, where.line, frame.code.code.co_name, with_locals)


def _visible(frames: Sequence[Frame]) -> Iterator[Frame]:
    return (frame for frame in reversed(frames) if not frame.code.is_own)


def callers(frames: Sequence[Frame]) -> list[Caller]:
    """What `call_from` needs to imitate the innermost frames, innermost first."""
    return [(_relay_for(frame, False), frame.globals) for frame in islice(_visible(frames), _RELAYED_FRAMES)]


def call_from(stack: Sequence[Caller], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function` beneath real frames that have the interpreted ones' files, lines and globals."""
    for code, namespace in stack:
        function, args, kwargs = FunctionType(code, namespace), (function, args, kwargs), {}
    return function(*args, **kwargs)


def call_beneath(frames: Sequence[Frame], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Like `call_from`, with the frames' locals too if `function` could look at them."""
    walks = id(function) in _WALKER_IDS
    if not walks and type(function).__name__ in _COMPILED:
        return call_from(callers(frames), function, args, kwargs)
    call = partial(operator.call, function, *args, **kwargs)
    walks = walks or (type(function) is FunctionType and not _WALKER_NAMES.isdisjoint(function.__code__.co_names))
    for frame in islice(_visible(frames), None if walks else _RELAYED_FRAMES):
        call = partial(eval, _relay_for(frame, True), frame.globals, _Locals(call, _locals_of, frame))
    for real in _real_callers() if walks else ():
        code = _relay_code(real.f_code.co_filename, real.f_lineno or 0, real.f_code.co_name, True)
        call = partial(eval, code, real.f_globals, _Locals(call, lambda each: dict(each.f_locals), real))
    return call()


_COMPILED = frozenset({"builtin_function_or_method", "method_descriptor", "wrapper_descriptor", "method-wrapper"})


def _real_callers() -> list[FrameType]:
    """The frames that made the compiled call, which would otherwise be hidden behind Lockstep's own."""
    found, frame = list[FrameType](), sys._getframe().f_back
    while frame is not None and len(found) < 2 * _RELAYED_FRAMES:
        if not str(frame.f_globals.get("__name__")).startswith("lockstep."):
            found.append(frame)
        frame = frame.f_back
    return found


class _Locals(UserDict[str, Any]):
    """A relay's `f_locals`. It also holds the call to pass on, under a name that it doesn't list."""

    def __init__(self, call: Callable[[], Any], read: Callable[[Any], dict[str, Any]], frame: Any) -> None:
        self._calls, self._read, self._frame = [call], read, frame

    def __getitem__(self, name: str) -> Any:
        return self._calls.pop() if name == RELAYED else self.data[name]

    def copy(self) -> Any:
        return dict(self.data)

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._read(self._frame)


def _locals_of(frame: Frame) -> dict[str, Any]:
    """Later breaks in this function keep all its locals. A recording still has those that it would have let go."""
    frame.code.keep_locals()
    code, found = frame.code.code, {}
    for slot, (name, value) in enumerate(zip(frame.code.slot_names, frame.locals, strict=False)):
        if value is NULL:
            value = getattr(frame, "dropped", {}).get(slot, MISSING)
        if type(value) is CellType and name in code.co_cellvars + code.co_freevars:
            value = cell_value(value)
        if value is not MISSING:
            found[name] = value
    return found
