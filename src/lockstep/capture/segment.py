"""A finished recording: guards, at most one graph, effects, and the state in which it leaves the interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lockstep.capture.expressions import Apply, Attribute, Label, When
from lockstep.capture.interpreter import frames as states
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.interpreter.machine import Generator, may_clean_up, needs_closing
from lockstep.capture.interpreter.primitives import NULL
from lockstep.capture.ledger import Work
from lockstep.capture.output import raise_first
from lockstep.capture.rebuild import Builder, Unbuildable
from lockstep.capture.recorder import Recorder, dropped_generator
from lockstep.capture.recording import Recording
from lockstep.capture.script import TURN, Script
from lockstep.errors import Location


@dataclass(frozen=True, slots=True)
class BreakInfo:
    """A place where a call leaves compiled code."""

    where: Location | None
    reason: str

    def __str__(self) -> str:
        if self.where and self.where.origin:
            return f"{self.where.origin}: {self.reason} (at {self.where})"
        return f"{self.where}: {self.reason}" if self.where else self.reason


class Suspended:
    """The interpreter's state at a break, with the call to make natively."""

    __slots__ = ("args", "cause", "frames", "function", "kwargs")

    def __init__(self, frames: list[Frame], function: Any, args: Sequence[Any], kwargs: Any, cause: Any) -> None:
        self.frames = frames
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.cause = cause


class Effort(NamedTuple):
    """What a graph's torch calls amount to, in the ledger's units."""

    work: float = 0.0
    handed_on: float = 0.0  # the cost of making its results as tensors
    taken_over: float = 0.0  # the same for the gradients that it finds on entry
    has_backward: bool = False
    awaits_backward: bool = False  # whether autograd has recorded something since the last one


class Graph(Protocol):
    """The tensor side of a segment."""

    size: int
    kernels: int
    library_calls: int
    is_atomic: bool  # whether its program makes all of its changes in one native call
    checks: list[tuple[Location, int, Any]]  # each with the number that it tests, and the outcome
    branches: list[tuple[Location, Any]]  # the checks on tensors' values
    fallback: BreakInfo | None  # why the backend refused it
    avoidable: Location | None  # the line that it refused, if the rest could be compiled without it
    program: Any

    def borrow(self, other: Any, script: Script) -> bool: ...

    def compile(self, script: Script) -> None: ...

    def describe(self) -> str: ...

    def effort(self) -> Effort: ...


class Segment:
    def __init__(
        self, script: Script, graph: Graph | None, start: Location | None, cause: BreakInfo | None, work: Work
    ) -> None:
        self.script = script
        self.graph = graph
        self.start = start
        self.cause = cause  # the break that ends it
        self.run: Callable[..., Any] | None = None  # set by the first call that matches
        self.work, self.saving = work, work.total - work.overhead
        self.hits = self.stale_hits = 0  # the stale ones came before the policy's latest change
        self.recording_seconds = 0.0
        self.reason = ""
        self.changed_at: Location | None = None  # the line that `reason` is about
        self.ends_aside = False  # whether the call that it breaks at does no tensor work
        self.is_expected = False  # whether that break is part of how such code is compiled, and so no cause for warning
        self.has_effects = True  # or a break, which leaves frames to resume
        self.interruptible = False  # whether it has no halfway for Ctrl-C to stop at
        self.takes_turns = False  # with other threads' replays that change the same objects


def suspend(recorder: Recorder, cause: BreakInfo | None) -> Suspended:
    """The state at a break. Locals that no code can read are let go, unless that could run a finalizer."""
    rec = recorder.rec
    for frame in rec.frames:
        _drop_dead_locals(rec, frame)
    for code in dict.fromkeys(frame.code for frame in rec.frames if not (frame.code.is_own or frame.code.reads_locals)):
        label = Label("whether other code reads the locals of {!s}", code.title)
        rec.guards.expect(Attribute(code, "reads_locals"), False, label)
    assert recorder.pending is not None
    function, args, kwargs = recorder.pending
    return Suspended(rec.frames, function, tuple(args), kwargs, cause)


def _drop_dead_locals(rec: Recording, frame: Frame) -> None:
    live = frame.live
    dropped = frame.dropped = getattr(frame, "dropped", {})
    for slot, value in enumerate(frame.locals):
        if not live >> slot & 1 and value is not NULL and not _has_lifetime(rec, value):
            dropped[slot], frame.locals[slot] = value, NULL


def _has_lifetime(rec: Recording, value: Any) -> bool:
    if type(value) is Generator:
        return needs_closing(value.frame) or (value.frame.state == states.RUNNING and may_clean_up(value.frame))
    return id(value) in rec.outside and type(value) not in (tuple, list, dict) and not rec.is_tensor(value)


def _restore(frame: Frame, slots: list[Any], stack: list[Any], pc: int, state: int, handled: Any) -> None:
    frame.locals, frame.stack, frame.pc, frame.state, frame.handled = slots, stack, pc, state, handled


def finish(recorder: Recorder, result: Any, start: Location | None) -> Segment:
    """Raises `Unbuildable` if replaying could not leave things as the recording did."""
    rec = recorder.rec
    for frame in rec.guards.adopted:
        rec.effects.defer(_restore, frame, frame.locals, frame.stack, frame.pc, frame.state, frame.handled)
        rec.guards.distinct.add(Frame)
    builder = Builder(rec)
    for effect in rec.effects.entries:
        builder.perform(effect)
    cause = result.cause if type(result) is Suspended else None
    if cause:
        builder.built[id(cause)] = cause
    rec.script.result = builder.operand(result)
    builder.fill()
    if rec.effects.failures is not None:
        failures = builder.operand(rec.effects.failures)
        rec.script.effects.append(When(failures, Apply(raise_first, failures, rec.script.result)))
    for frame in recorder.generators:
        if frame.state == states.COLLECTED or (needs_closing(frame) and id(frame) not in builder.built):
            error = Unbuildable(frame)
            error.reason = dropped_generator(frame)
            raise error
    graph = rec.graph()
    rec.guards.expect_distinct()
    rec.attempt.work.close(rec.frames, recorder.calls, len(rec.script.guards) + len(rec.script.effects))
    segment = Segment(rec.script, graph, start, cause, rec.attempt.work)
    segment.has_effects = bool(rec.effects.entries or cause)
    segment.interruptible = not segment.has_effects and (graph is None or graph.size == 1)
    if rec.effects.changed and not segment.interruptible:
        rec.script.effects.insert(0, When(TURN, Apply(Attribute(TURN, "claim"), *rec.effects.changed.values())))
        segment.takes_turns = True
    return segment
