"""Output that a replay makes after its program, and what happens if that fails.

By then the program has changed tensors, so the error can't be raised at its own line. Code that would catch it is
therefore not deferred at all. Otherwise the rest of the segment is applied first, so that no step is left half done.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.capture.interpreter.callers import Caller, call_from
from lockstep.capture.interpreter.frames import without_own_frames
from lockstep.errors import Location


@dataclass(slots=True)
class Output:
    """A deferred call. It `ends_segment` if an error from it in eager would leave only effects undone."""

    stack: Sequence[Caller]
    where: Location | None
    ends_segment: bool = False

    def make(self, failures: list[OutputFailed], function: Any, args: Any, kwargs: Any) -> None:
        try:
            call_from(self.stack, function, args, kwargs)
        except Exception as error:
            on_time = self.ends_segment and not failures
            failures.append(OutputFailed(without_own_frames(error), None if on_time else self))
            if on_time:
                raise failures.pop() from None


class OutputFailed(Exception):
    """`late` is the output whose error comes after the rest of the segment, which left the interpreter in `state`."""

    def __init__(self, error: BaseException, late: Output | None) -> None:
        self.error, self.late = error, late
        self.state: Any = None


def raise_first(failures: list[OutputFailed], state: Any) -> None:
    failures[0].state = state
    raise failures.pop(0)
