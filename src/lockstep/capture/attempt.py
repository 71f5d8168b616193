"""One attempt to record a segment: the line that it has reached, the hints for it, and whether it was abandoned."""

from __future__ import annotations

from typing import Any, NamedTuple

from lockstep.capture.interpreter.frames import Frame, user_location
from lockstep.capture.policy import Hint, Kind, Policy
from lockstep.capture.registry import Break
from lockstep.errors import Location


class Abandoned(NamedTuple):
    where: Location | None
    reason: str
    hint: Hint | None  # how the next recording can avoid it


class Attempt:
    def __init__(self, frames: list[Frame], policy: Policy) -> None:
        self.frames = frames
        self.policy = policy
        self.new_hints: list[Hint] = []  # these take effect when the attempt has ended
        self.abandoned: Abandoned | None = None
        self.outer_loops: list[Any] = []  # the iterators at whose next step recording can resume

    def where(self) -> Location | None:
        return user_location(self.frames)

    def hint(self, kind: Kind, subject: str | None = None) -> Hint:
        return Hint(kind, self.where(), subject)

    def break_if_hinted(self, kind: Kind, subject: str | None = None) -> None:
        """Break if an earlier recording or replay found that this operation on the current line must run natively."""
        if self.policy.hints and (reason := self.policy.hints.get(self.hint(kind, subject))):
            raise Break(reason)

    def abandon(self, reason: str, hint: Hint | None = None) -> None:
        """Give up on a segment when it is too late to break. The rest of the call runs natively.

        If `hint` lets the next recording avoid the problem, recording resumes when an enclosing loop next iterates.
        """
        if hint and self.policy.may_break and not self.abandoned:
            self.outer_loops = [each for frame in self.frames if frame.code.is_user for each in frame.stack]
        self.abandoned = self.abandoned or Abandoned(self.where(), reason, hint)
