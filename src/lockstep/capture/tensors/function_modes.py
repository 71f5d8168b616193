"""Keeps torch function modes, such as a default device, away from Lockstep's own torch calls.

While a segment is chosen, recorded or replayed, the thread's modes wait in a list. A recording interprets them, so a
trace has only the calls that they let through. They are put back before any of the program runs natively.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from lockstep import torch_private
from lockstep.capture.effects import EffectLog
from lockstep.capture.expressions import Apply, Attribute, Item, Label
from lockstep.capture.guards import GuardBuilder
from lockstep.capture.registry import Rule

FINDERS_UNDER_MODES: list[Callable[[Any], Rule | None]] = []
"""While a mode is active, these are asked about each callable before its usual rule."""


class _Waiting(threading.local):
    modes: tuple[Any, ...] = ()  # outermost first


_waiting = _Waiting()


def set_aside() -> None:
    if torch_private.function_modes_are_active():
        popped = [torch_private.pop_function_mode() for _ in range(torch_private.count_function_modes())]
        _waiting.modes += tuple(reversed(popped))


def put_back() -> None:
    if modes := _waiting.modes:
        _waiting.modes = ()
        for mode in modes:
            torch_private.push_function_mode(mode)


def _replace(*modes: Any) -> None:
    _waiting.modes = modes


class ModeStack:
    """The part of a recording that follows the modes."""

    def __init__(self, guards: GuardBuilder, effects: EffectLog) -> None:
        self._effects = effects
        source, label = Attribute(_waiting, "modes"), Label("the torch function modes")
        if _waiting.modes:
            guards.expect_equal(Apply(len, source), len(_waiting.modes), label)
        else:
            guards.expect(source, (), label)
        self.stack = [guards.read(Item(source, depth), mode) for depth, mode in enumerate(_waiting.modes)]
        self._on_entry = list(self.stack)

    def push(self, mode: Any) -> None:
        self.stack.append(mode)
        _replace(*self.stack)

    def pop(self) -> Any:
        mode = self.stack.pop()
        _replace(*self.stack)
        return mode

    def log_changes(self) -> None:
        if list(map(id, self.stack)) != list(map(id, self._on_entry)):
            self._effects.defer(_replace, *self.stack)
