"""Logs what a recording does to the world outside it, so that a replay can do the same after its program."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from lockstep.capture.guards import GuardBuilder
from lockstep.capture.interpreter.machine import call_for_program
from lockstep.capture.output import Output, OutputFailed
from lockstep.capture.registry import Break

_COMMUTING = (list.append, list.extend, deque.append, deque.extend, ContextVar.set, ContextVar.reset)
"""Writes that need not wait for another thread's: they replace nothing, or each thread has its own state."""

_MUTATORS = frozenset(
    "setattr delattr setitem delitem __setattr__ __delattr__ __setitem__ __delitem__ __set__ __delete__ __init__ "  # noqa: SIM905
    "__setstate__ __iadd__ __imul__ __ior__ __iand__ __isub__ __ixor__ append appendleft extend extendleft insert add "
    "pop popleft popitem remove discard clear sort reverse rotate move_to_end setdefault update difference_update "
    "intersection_update symmetric_difference_update".split()
)


@dataclass(slots=True, eq=False)
class Effect:
    """A call to repeat after the program. `result` is its value in the recording, if later effects may use it."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any = None


class EffectLog:
    def __init__(self, guards: GuardBuilder) -> None:
        self._guards = guards
        self.entries: list[Effect] = []
        self._completions = 0
        self.changed: dict[int, Any] = {}  # the operands of the outside objects that the segment reads and changes
        self.spent: list[Any] = []  # native handles that have done their job, and are rebuilt as None
        self.failures: list[OutputFailed] | None = None  # made by the first output; its twin collects a replay's errors
        self.last_outputs: list[Output] = []  # those with no handler around them and no tensor work after them
        self.context_sets: dict[int, list[Effect]] = {}  # each context variable's `set` calls that have not been reset
        self.context_resets: set[int] = set()  # the variables that were reset to a value from before the segment
        self.is_closed = False  # while code runs that must not change anything outside

    def write(self, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Change `owner` now, and again on every replay if it is an outside object or a class."""
        is_outside = id(owner) in self._guards.outside or issubclass(type(owner), type)
        if is_outside and self.is_closed:
            raise Break(f"it changes a {type(owner).__name__}")
        result = call_for_program(function, owner, *args, **kwargs)
        if is_outside:
            self._guards.distinct.add(type(owner))
            self.defer(function, owner, *args, **kwargs)
            if function not in _COMMUTING:
                self.changed[id(owner)] = self._guards.operand(owner)
        return result

    def defer(self, function: Any, /, *args: Any, **kwargs: Any) -> Effect:
        """Log a call for replays to make. The recording does not make it."""
        self.entries.append(Effect(function, args, kwargs))
        return self.entries[-1]

    def before_the_rest(self, function: Any, *args: Any) -> Effect:
        """Like `defer`, for a call that completes the program's results. Such calls keep their own order."""
        self.entries.insert(self._completions, effect := Effect(function, args, {}))
        self._completions += 1
        return effect

    def promise(self, function: Any, *args: Any) -> Any:
        """Make a native handle now, and in a replay too unless `that_made(handle)` is cancelled."""
        handle = call_for_program(function, *args)
        self.defer(function, *args).result = handle
        return handle

    def that_made(self, handle: Any) -> Effect | None:
        return next((effect for effect in reversed(self.entries) if effect.result is handle), None)

    def cancel(self, effect: Effect) -> None:
        """Forget an effect that the segment has undone."""
        self.entries.remove(effect)
        if effect.result is not None:
            self.spent.append(effect.result)


def may_change(function: Any, owner: Any) -> bool:
    """Whether a call may change its first argument. Python code that is handed a container is taken to."""
    if type(function) is FunctionType:
        return issubclass(type(owner), list | dict | set | deque)
    return getattr(function, "__name__", None) in _MUTATORS and function is not object.__init__


def adjust(owner: Any, key: Any, get: Any, put: Any, function: Any, amount: Any) -> None:
    """Writes `count += 1` from what is there after the program, so that another thread's update is not lost."""
    put(owner, key, function(get(owner, key), amount))
