"""Holds signal handlers back while Lockstep's own code runs.

Python may run a handler between any two instructions. There it could find a step half applied, and its exception would
be taken for a failed guard or an internal fault. Blocking the signal would not help, because another thread can receive
it and Python still runs the handler on the main one. So each handler is swapped for one that only takes note.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in microseconds of enum conversion
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from types import FrameType
from typing import Any

_COMMON = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "CHLD", "XCPU", "BREAK")
_watched = [getattr(_signal, f"SIG{name}") for name in _COMMON if hasattr(_signal, f"SIG{name}")]
"""Asking about every signal would cost microseconds a call. Others join when a recording finds a handler for them."""

_getsignal, _CTRL_C = _signal.getsignal, _signal.default_int_handler


class Hold:
    """Stands in for `handlers`. If someone has kept it beyond `release`, it passes signals on to them."""

    __slots__ = ("active", "arrived", "handlers")

    def __init__(self, handlers: dict[int, Any]) -> None:
        self.handlers = handlers
        self.arrived: dict[int, FrameType | None] = {}
        self.active = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.active:
            self.arrived[number] = frame
        else:
            self.handlers[number](number, frame)

    def deliver(self) -> None:
        """Run the handlers of the signals that have arrived, all of them even if one raises."""
        if self.arrived:
            number = next(iter(self.arrived))
            try:
                self.handlers[number](number, self.arrived.pop(number))
            finally:
                self.deliver()

    def release(self) -> None:
        try:
            for number, handler in self.handlers.items():
                if _getsignal(number) is self:  # an import made while recording may have set another
                    _signal.signal(number, handler)
        finally:
            self.active = False
            if self.arrived:
                self.deliver()


_usual: list[Any] = []  # what `_watched` last gave when it had no handler but Python's own for Ctrl-C
_usual_hold: Hold | None = None


def hold(ctrl_c: bool) -> Hold | None:
    """Returns None if there is nothing to hold. KeyboardInterrupt is never caught, so it is held only on request."""
    found = [*map(_getsignal, _watched)]
    held = (_usual_hold if ctrl_c else None) if found == _usual else _hold_for(found, ctrl_c)
    if held is None:
        return None
    try:
        for number in held.handlers:
            _signal.signal(number, held)
    except ValueError as error:
        if "main thread" not in str(error):  # or a handler has raised it
            raise
        return None
    held.active = True
    return held


def _hold_for(found: list[Any], ctrl_c: bool) -> Hold | None:
    global _usual, _usual_hold
    handlers = {}
    for number, handler in compress(zip(_watched, found), map(callable, found)):  # noqa: B905 (`strict` is slower)
        if type(handler) is Hold and handler.active:
            return None
        handlers[number] = handler.handlers[number] if type(handler) is Hold else handler
    if not handlers or (len(handlers) == 1 and found[0] is _CTRL_C):
        _usual, _usual_hold = found, Hold(dict(handlers)) if handlers else None
    if not ctrl_c and handlers.get(_signal.SIGINT) is _CTRL_C:
        del handlers[_signal.SIGINT]
    return Hold(handlers) if handlers else None


@contextmanager
def holding() -> Iterator[Hold | None]:
    """For recording and compiling, which Ctrl-C may stop at any point."""
    _watched.extend(n for n in range(1, _signal.NSIG) if n not in _watched and callable(_getsignal(n)))
    held = hold(ctrl_c=False)
    try:
        yield held
    finally:
        if held:
            held.release()


def _release_in_child() -> None:
    """Another thread may fork while the main one holds its handlers, and the child has no one to release them."""
    for held in map(_getsignal, _watched):
        if type(held) is Hold:
            held.arrived.clear()
            held.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
