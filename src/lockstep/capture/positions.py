"""The cache of segments at one place in the code, and the policy for recording another there."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from lockstep.capture.recording import BRANCH, PINNED, RESTLESS, Lesson
from lockstep.capture.segment import Segment

MOST_VARIANTS = 64
RECORDINGS = 8  # in different calls, before a position backs off
HITS_PER_RECORDING = 16  # earn one more
EAGER_CALLS_PER_RECORDING = 500  # and so do these, in case things have settled
EAGER_CALLS_BEFORE_CURE = 32  # more than hits
MOST_CURES = 4


class Position:
    """Variants are in order of use, latest first. The list is replaced and never changed, so threads need no lock."""

    def __init__(self) -> None:
        self.variants: list[Segment] = []
        self.credit: float = RECORDINGS
        self.latest_call = 0  # to record here
        self.recorded_in_call = 0
        self.latest_reason = ""
        self.misfit = ""  # why a program last turned down sizes that its guards let through
        self.suspects: deque[tuple[Lesson, str]] = deque(maxlen=RECORDINGS)  # why it last had to record
        self.eager_surplus = self.cures = 0

    def hit(self, segment: Segment) -> None:
        segment.hits += 1
        self.credit += 1 / HITS_PER_RECORDING
        if self.eager_surplus:
            self.eager_surplus -= 1
        variants = self.variants
        if not variants or variants[0] is not segment:
            self.add(segment)

    def add(self, segment: Segment) -> None:
        self.variants = [segment, *(each for each in self.variants if each is not segment)][:MOST_VARIANTS]

    def drop(self, segment: Segment) -> None:
        """Forget a variant that a lesson has made obsolete, at no cost to the position."""
        self.variants = [each for each in self.variants if each is not segment]
        self.credit += 1

    def start_again(self) -> None:
        self.credit, self.variants, self.recorded_in_call = RECORDINGS, [], 0

    def may_record(self, call: int) -> bool:
        """A loop passes one position many times in a call, with a variant for each layer at worst."""
        self.credit = min(self.credit, RECORDINGS)
        if call == self.latest_call:
            return self.recorded_in_call < MOST_VARIANTS
        if self.credit < 1:
            self.credit += 1 / EAGER_CALLS_PER_RECORDING
            return False
        return True

    def recorded(self, call: int) -> None:
        if call != self.latest_call:
            self.credit, self.latest_call, self.recorded_in_call = self.credit - 1, call, 0
        self.recorded_in_call += 1

    def cure(self, lessons: dict[Lesson, str]) -> bool:
        """Count a call that must run eagerly. If most do, break at what keeps changing, so that the rest compiles."""
        self.eager_surplus += 1
        if self.eager_surplus < EAGER_CALLS_BEFORE_CURE or self.cures == MOST_CURES:
            return False
        seen = Counter(lesson for lesson, _ in self.suspects)
        found = {
            each: why for each, why in self.suspects if each not in lessons and (each[1] != RESTLESS or seen[each] > 1)
        }
        if found:
            lessons.update(found)
            self.eager_surplus, self.cures = 0, self.cures + 1
        return bool(found)

    def diagnose(self, failed_checks: Any, roots: tuple[Any, ...], lessons: dict[Lesson, str]) -> tuple[str, Any]:
        """Why no variant fits, and the lesson to learn if that keeps happening. Varying sizes are learned at once."""
        if failed_checks:
            where = failed_checks[-1][0]
            return f"{BRANCH} at {where} went another way", (where, BRANCH)
        scripts = [segment.script for segment in self.variants[:4]]
        failures = [script.first_failure(*roots) for script in scripts]
        if None in failures or not failures:
            return self.misfit or "first seen", None
        script, nearest = max(zip(scripts, filter(None, failures), strict=True), key=lambda pair: pair[1].position)
        step = nearest.step
        # A size is often pinned as a number before its tensor is checked.
        resized = script.first_failure(*roots, ignoring=PINNED) if step.label == PINNED else nearest
        if resized and not lessons.keys() >= set(resized.lessons):
            lessons.update(dict.fromkeys(resized.lessons, ""))
            self.variants = [each for each in self.variants if each.run is not None]
        reason = nearest.text + (f" (read at {step.where})" if step.where else "")
        if step.label == PINNED:
            return reason, (step.where, step.describe())
        if step.where and not step.explain:  # a guard that words its own failure covers many lines
            self.suspects.append(((step.where, RESTLESS), f"what this line reads keeps changing: {nearest.text}"))
        return reason, script.risk
