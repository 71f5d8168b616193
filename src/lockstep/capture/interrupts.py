"""Holds Ctrl-C back while a segment's effects are half applied."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in microseconds of enum conversion
from types import FrameType
from typing import Any

_arrived: list[FrameType | None] = []


def _note(number: int, frame: FrameType | None) -> None:
    _arrived.append(frame)


def hold() -> Any:
    """Returns what `release` needs, or None if no handler can run on this thread."""
    handler = _signal.getsignal(_signal.SIGINT)
    if not callable(handler) or handler is _note:
        return None
    try:
        return _signal.signal(_signal.SIGINT, _note)
    except ValueError:  # not the main thread
        return None


def release(handler: Any) -> None:
    _signal.signal(_signal.SIGINT, handler)
    if _arrived:
        frame = _arrived[-1]
        _arrived.clear()
        handler(_signal.SIGINT, frame)
