"""Runs a call as a chain of segments: replays one whose guards hold, and otherwise records another."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any

from lockstep.capture import interrupts, rules, threads
from lockstep.capture.harm import is_aside
from lockstep.capture.interpreter.decode import Lines, decode
from lockstep.capture.interpreter.frames import Frame, user_location
from lockstep.capture.interpreter.machine import Machine, Raised
from lockstep.capture.journal import LEAVES, Journal, graph_log
from lockstep.capture.ledger import FIRST_REVIEW, SEGMENTS_PER_REVIEW, Ledger, regions_around
from lockstep.capture.output import OutputFailed
from lockstep.capture.plain import DRIVERS, PlainMachine
from lockstep.capture.policy import FEWEST_LENGTHS, Hint, Kind, Policy
from lockstep.capture.positions import Position
from lockstep.capture.rebuild import Unbuildable
from lockstep.capture.recorder import Recorder
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break
from lockstep.capture.review import TensorFreeBreak, merge_tensor_free_breaks, review, tensor_free_callers
from lockstep.capture.script import MISS
from lockstep.capture.segment import BreakInfo, Segment, Suspended, finish, suspend
from lockstep.errors import GraphBreak, Location, Misfit, OverBudget, Rerun, describe_fault, is_strict

__all__ = ["CallReport", "Dispatcher", "rules"]

MOST_POSITIONS = 1024
MOST_BREAKS_LISTED = 10_000


class CallReport:
    """What one call did, and where it has got to."""

    __slots__ = (
        "breaks",
        "compiled",
        "frames",
        "graphs",
        "kernels",
        "library_calls",
        "number",
        "ran",
        "recorded",
        "segments",
        "tensor_free_breaks",
        "used_compiler",
    )

    def __init__(self, number: int) -> None:
        self.number = number
        self.segments = self.graphs = self.kernels = self.library_calls = 0
        self.compiled, self.recorded, self.used_compiler = True, False, False
        self.ran: list[Segment] = []  # replayed or recorded, in order
        self.frames: list[Frame] | None = None
        self.breaks: Sequence[BreakInfo] = ()
        self.tensor_free_breaks: Sequence[TensorFreeBreak] = ()

    def add(self, step: CallReport) -> None:
        self.compiled &= step.compiled
        self.graphs += step.graphs
        self.kernels += step.kernels
        self.library_calls += step.library_calls
        self.ran += step.ran if len(self.ran) < MOST_BREAKS_LISTED else ()
        for cause in step.breaks if len(self.breaks) < MOST_BREAKS_LISTED else ():
            self.breaks = _extended(self.breaks, cause)


class _Abort(BaseException):
    """Unwinds the program's frames without being caught by its `except Exception`."""


class Dispatcher:
    new_recorder = Recorder
    may_prefer_eager = True  # to recording or compiling again

    def __init__(
        self,
        new_recording: Callable[..., Recording] = Recording,
        fullgraph: bool = False,
        set_aside: Callable[[], None] = lambda: None,
        put_back: Callable[[], None] = lambda: None,
        make_room: Callable[[], None] = lambda: None,
        tidy: Callable[[], None] = lambda: None,
    ) -> None:
        """`set_aside` hides what would intercept Lockstep's own calls, and `put_back` restores it for native code.

        `make_room` frees the memory that programs keep between calls, since a recording needs eager's. `tidy` frees
        what compiling has left behind.
        """
        self.set_aside, self.put_back, self.make_room, self.tidy = set_aside, put_back, make_room, tidy
        self.new_recording = new_recording
        self.fullgraph = fullgraph
        self.calls = self.compiled_calls = self.compilations = self._steps = 0
        self.latest = CallReport(0)
        self.latest.compiled = False
        self.reset()

    def reset(self) -> None:
        self.entry, self.latest.ran = Position(), []
        self.callbacks: dict[Hashable, Position] = {}  # the entries of `compile_callback` and of decoding steps
        self.positions: dict[tuple[Any, ...], Position] = {}
        self.policy = Policy(self.fullgraph)
        self.journal = Journal()
        self.ledger = Ledger()

    def all_positions(self) -> list[Position]:
        return [self.entry, *list(self.callbacks.values()), *list(self.positions.values())]

    def compile_callback(self, key: Hint, function: Any) -> Callable[..., Any]:
        """Wrap Python that a compiled call hands to native code, such as a hook. Those with one key share segments."""

        @functools.wraps(function, updated=())
        def callback(*args: Any, **kwargs: Any) -> Any:
            entry = self.callbacks.get(key) or self.callbacks.setdefault(key, Position(key.where))
            return self.run(function, args, kwargs, entry)

        return callback

    def _run_step(self, whole: CallReport, name: Hashable, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """To the policy each decoding step is a call of its own. To `stats` it is a part of `whole`."""
        self._steps += 1
        step, entry = CallReport(self._steps), self.callbacks.get(name) or self.callbacks.setdefault(name, Position())
        try:
            return self.run(function, args, kwargs, entry, step)
        finally:
            whole.add(step)

    def run(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        entry: Position | None = None,
        call: CallReport | None = None,
    ) -> Any:
        """With an `entry`, it counts as part of the latest call."""
        self.calls += entry is None
        call = call or CallReport(self.calls)
        try:
            if self.calls >= self.ledger.next_review:
                self._review()
            if (entry or self.entry).is_native:
                call.compiled = False
                return function(*args, **kwargs)
            self.set_aside()
            state = self._advance(entry or self.entry, call, function, args, kwargs)
            self.put_back()
            while type(state) is Suspended:
                state = self._resume(call, state)
                self.put_back()
            return state
        except BaseException as error:
            self.put_back()
            if not call.frames:
                raise
            # From a signal handler or deferred output. The program's own handlers and `with` blocks get to see it.
            machine = Machine(call.frames)
            machine.throw(error)
        finally:
            call.frames, self.latest = None, self.latest if entry else call
            self.compiled_calls += call.graphs > 0 and entry is None
            if call.recorded:
                merge_tensor_free_breaks(call.tensor_free_breaks, self.policy)
                call.tensor_free_breaks = ()
                self.journal.report_breaks(call.ran)
            if call.used_compiler:
                self.tidy()
        machine.run()
        return machine.outcome()

    def _resume(self, call: CallReport, state: Suspended) -> Any:
        frames = call.frames = state.frames
        machine = Machine(frames)
        if state.cause is not None and len(call.breaks) < MOST_BREAKS_LISTED:
            call.breaks = _extended(call.breaks, state.cause)
        call.segments += 1
        if not call.segments % SEGMENTS_PER_REVIEW:
            self._review()
        if self.policy.native_lines and frames and (native := self.policy.native_lines.get(frames[-1].location)):
            machine = self._run_lines(call, native[0], state)
        elif state.function is not None:
            function, args = state.function, state.args
            if state.cause and (driver := DRIVERS.get(state.cause.reason)):
                function, args = driver, (functools.partial(self._run_step, call), function, *args)
            try:
                machine.apply(function, args, state.kwargs)
            except Raised as raised:
                machine.throw(raised.error)
        if not frames:
            return machine.outcome()
        key = tuple([(frame.code, frame.pc, frame.state) for frame in frames])
        position = self.positions.get(key)
        if position is None:
            position = Position()
            if len(self.positions) < MOST_POSITIONS:
                self.positions[key] = position
            else:
                position.budget.credit, position.latest_reason = 0, f"it breaks in over {MOST_POSITIONS} places"
        self.set_aside()
        return self._advance(position, call, frames, None, None)

    def _run_lines(self, call: CallReport, lines: Lines, state: Suspended) -> Machine:
        regions = regions_around(state.frames[:-1])
        machine = PlainMachine(
            state.frames, self.policy, functools.partial(self._run_step, call), self._compiled_closure
        )
        machine.run_lines(lines, state.function, state.args, state.kwargs)
        self.ledger.count_interpreted(regions, machine.calls)
        return machine

    def _compiled_closure(self, closure: Any) -> Any:
        code = decode(closure.__code__, closure.__globals__) if type(closure) is FunctionType else None
        if code is None or code not in self.policy.uses_tensors:
            return closure
        return self.compile_callback(Hint(Kind.NATIVE_FUNCTION, code.locations[0], code.title), closure)

    def _review(self) -> None:
        self.ledger.next_review = 2 * self.calls
        if not (self.policy.may_break and self.may_prefer_eager) or self.entry.is_native:
            return
        callbacks = list(self.callbacks.values())
        if review(self.entry, callbacks, self.all_positions(), self.ledger, self.policy, self.journal):
            self.ledger.next_review = self.calls + FIRST_REVIEW // 2

    def _advance(self, position: Position, call: CallReport, first: Any, args: Any, kwargs: Any) -> Any:
        """Run one segment. `first` is the function to call, or the frames to resume if `args` is None."""
        failed: Any = None  # the checks up to the one that failed
        refusal = None
        for segment in position.variants:
            graph = segment.graph
            if failed and graph and graph.checks[: len(failed)] == failed:
                continue
            is_new = segment.run is None
            if is_new and not self._prepare(position, segment, call, first, args, kwargs):
                continue
            if graph and graph.fallback and segment.cause is None and args is not None:
                # Replaying a whole call eagerly would only be slower than making it.
                if _matches(segment, first, args, kwargs):
                    return self._run_eagerly(call, first, args, kwargs)
                continue
            held = interrupts.hold(not segment.interruptible)
            try:
                state = segment.run(first, args, kwargs)  # type: ignore[misc]
                if state is MISS:
                    position.misses += 1
                    continue
                call.frames = state.frames if type(state) is Suspended else None
            except Misfit as misfit:
                if is_new:
                    self.ledger.count_useless(segment.work)
                position.misfit = misfit.reason, Hint(Kind.TENSOR_BRANCH, misfit.where) if misfit.where else None
                continue
            except OverBudget as error:  # a variant for these exact sizes may need less
                refusal = error
                continue
            except Rerun as rerun:
                if graph is None or rerun.check is None:
                    failed = rerun
                    break
                failed = graph.checks[: rerun.check + 1]
                continue
            except OutputFailed as failure:
                failed = failure
                self._after_failed_output(position, segment, call, failure)
                break
            finally:
                if held is not None:
                    held.release()
            segment.hits += 1
            if call.segments < MOST_BREAKS_LISTED:
                call.ran.append(segment)
            self.ledger.saved += segment.saving
            position.budget.count_hit()
            if not (variants := position.variants) or variants[0] is not segment:
                position.add(segment)
            if graph and graph.fallback:
                call.compiled = False
            elif graph:
                call.graphs += 1
                call.kernels += graph.kernels
                call.library_calls += graph.library_calls
            return state
        if isinstance(failed, OutputFailed):
            raise failed.error
        if refusal:
            raise refusal
        if isinstance(failed, Rerun):
            state = self._run_eagerly(call, first, args, kwargs)  # raises eager's error, if that was the cause
            self.journal.warn(BreakInfo(segment.start, failed.reason), "ran this call eagerly")
            return state
        return self._miss(position, call, failed, first, args, kwargs)

    def _after_failed_output(
        self, position: Position, segment: Segment, call: CallReport, failure: OutputFailed
    ) -> None:
        """Make that line a break from now on, so that its next error is raised where eager raises it."""
        call.frames = failure.state.frames if type(failure.state) is Suspended else None
        if failure.late:
            cause = BreakInfo(failure.late.where, f"the output of this line raised {type(failure.error).__name__}")
            if not self.fullgraph:
                self.policy.hints[Hint(Kind.FAILED_OUTPUT, cause.where)] = cause.reason
                position.drop(segment)
            self.journal.warn(cause, "ran the code after this line before it could raise the error")

    def _prepare(self, position: Position, segment: Segment, call: CallReport, *roots: Any) -> bool:
        """Compile a segment if this is the first call to match it."""
        if self.may_prefer_eager and self.ledger.is_overdrawn and any(each.run for each in position.variants):
            return False
        with interrupts.holding(), threads.rare_collection():
            return segment.script.matches(*roots) and self._compile(position, segment, call, roots)

    def _compile(self, position: Position, segment: Segment, call: CallReport, roots: Any) -> bool:
        with threads.compile_lock():
            if segment.run is not None:
                return True
            started, graph = time.perf_counter(), segment.graph
            if position.lend_program(segment, roots):
                graph = None
            if graph:
                graph.compile(segment.script)
                if graph.fallback and self.fullgraph:
                    raise GraphBreak(str(graph.fallback))
                refused = Hint(Kind.REFUSED_CALL, graph.avoidable)
                if graph.fallback and graph.avoidable and self.policy.learn([refused], graph.fallback.reason):
                    position.drop(segment)
                    return False
            compiled = time.perf_counter()
            cost = segment.work.compile_cost if graph is segment.graph else 0
            self.ledger.charge(segment.work, cost, not any(each.run for each in position.variants))
            if segment.graph and segment.graph.is_atomic and not segment.has_effects:
                segment.interruptible = True
            run = segment.script.link()
            segment.run = threads.taking_turns(run) if segment.takes_turns else run
        self.journal.spend(segment, time.perf_counter() - started, recording=False)
        if graph and graph.fallback:
            self.journal.warn(graph.fallback, "runs the code around this line eagerly")
        elif graph:
            self.compilations += 1
            call.used_compiler = True
            times = f"recording {segment.recording_seconds:.2f} s, backend {compiled - started:.2f} s"
            times += f", guards {time.perf_counter() - compiled:.2f} s"
            self.journal.note(f"call {call.number}: compiled the graph at {segment.start} ({segment.reason}): {times}")
            if graph_log.isEnabledFor(logging.INFO):
                graph_log.info("%s", graph.describe())
        return True

    def _miss(self, position: Position, call: CallReport, failed: Any, first: Any, args: Any, kwargs: Any) -> Any:
        start = position.start or _start_of(first, args)
        if obstacle := self.new_recording([], self.policy).obstacle():
            return self._give_up(call, BreakInfo(start, obstacle), first, args, kwargs)
        in_credit = not (position.variants and self.ledger.is_overdrawn) and position.budget.may_record(call.number)
        if not in_credit and not self._break_at_unstable_lines(position) and self.may_prefer_eager:
            for segment in position.variants[:1]:
                self.ledger.count_eager_run(segment.work)
            if not self.journal.has_said(position.latest_reason):
                cause = BreakInfo(start, position.latest_reason)
                self.journal.warn(cause, "keeps having to record this code again, and runs it eagerly")
            return self._run_eagerly(call, first, args, kwargs)
        with interrupts.holding():
            reason, hint = position.diagnose(failed, (first, args, kwargs), self.policy)
        if position.budget.latest_call:
            position.latest_reason = reason
            self.journal.note(f"call {call.number}: recording {start} again: {reason}")
        if hint and self.policy.count_miss(position.budget, call.number, hint, reason):
            position.start_again()
        with interrupts.holding() as held, threads.turn_to_record(), threads.rare_collection():
            state = self._record(position, call, start, reason, held, first, args, kwargs)
        position.budget.count_recording(call.number)
        if self.policy.cut_varying_loops(position.budget):
            position.start_again()
        return state

    def _break_at_unstable_lines(self, position: Position) -> bool:
        """If the policy adds breaks, discard every segment: any may end inside a line that is now to run natively."""
        if self.policy.cut_varying_loops(position.budget, FEWEST_LENGTHS):
            position.start_again()
            return True
        if not self.policy.count_eager_call(position.budget):
            return False
        for each in self.all_positions():
            each.start_again()
        return True

    def _record(
        self, position: Position, call: CallReport, start: Any, reason: str, held: interrupts.Hold | None, *roots: Any
    ) -> Any:
        first, args, kwargs = roots
        call.compiled, call.recorded = False, True
        started = time.perf_counter()
        self.make_room()
        recorder = self.new_recorder(self.new_recording(first if args is None else [], self.policy), held)
        recorder.rec.compile_callback, recorder.attempt.shapes = self.compile_callback, position.shapes
        varying_dims = self.policy.count(Kind.DYNAMIC_DIM)
        call.frames, cause = recorder.frames, None
        try:
            try:
                recorder.begin_frames() if args is None else recorder.begin_call(first, args, kwargs)
            except Raised as raised:
                recorder.throw(raised.error)
            recorder.run()
        except Break as stop:
            if recorder.attempt.abandoned:  # it has run natively up to a loop's next iteration
                self._finish(position, recorder, None, start)
                return suspend(recorder, None)
            cause = BreakInfo(recorder.attempt.where() or start, stop.reason)
        except Exception as fault:
            return self._after_fault(position, recorder, fault, first, args, kwargs)
        if recorder.error is not None:
            return recorder.outcome()
        if cause and self.fullgraph:
            self.put_back()
            _unwind(recorder.frames)
            raise GraphBreak(str(cause))
        state = suspend(recorder, cause) if cause else recorder.result
        call.frames = recorder.frames or None
        segment = self._finish(position, recorder, state, start)
        if segment is not None:
            segment.recording_seconds, segment.reason = time.perf_counter() - started, reason
            segment.changed_at, segment.ends_aside = (
                position.changed_at,
                cause is not None and is_aside(recorder, cause),
            )
            call.ran.append(segment)
            self.journal.spend(segment, segment.recording_seconds, recording=True)
            self.ledger.charge(segment.work, segment.work.recording_cost, not position.variants)
            position.budget.count_lengths(call.number, recorder.attempt.lengths)
            if self.policy.count(Kind.DYNAMIC_DIM) > varying_dims:
                position.drop_uncompiled()
            position.add(segment)
        if cause and segment and cause.reason in DRIVERS:
            segment.is_expected = True
            self.policy.around_decoding.update(regions_around(recorder.frames))
            self.policy.uses_tensors.update(frame.code for frame in recorder.frames)
            position.budget.credit += not segment.graph  # other options cost next to nothing
        elif (
            cause
            and segment
            and len(call.tensor_free_breaks) < MOST_POSITIONS
            and (free := tensor_free_callers(recorder.frames, self.policy))
        ):
            call.tensor_free_breaks = _extended(call.tensor_free_breaks, (position, segment, free))
        elif cause and not segment:
            self.journal.warn(cause, LEAVES)
        return state

    def _finish(self, position: Position, recorder: Recorder, state: Any, start: Location | None) -> Segment | None:
        try:
            recorder.rec.close()
            if recorder.attempt.abandoned is None:
                return finish(recorder, state, start)
        except Unbuildable as error:
            recorder.attempt.abandon_unbuildable(error.reason)
        except Exception as fault:
            recorder.attempt.abandon(describe_fault(fault))
        finally:
            self.policy.hints.update(recorder.attempt.new_hints)
        assert recorder.attempt.abandoned is not None
        where, position.latest_reason, hint = recorder.attempt.abandoned
        if hint:
            self.policy.hints[hint] = position.latest_reason
        elif position.latest_reason:
            cause = BreakInfo(where or start, position.latest_reason)
            if self.fullgraph:
                _unwind(recorder.frames)
                raise GraphBreak(str(cause))
            self.journal.warn(cause, "can't replay this call, and runs it eagerly")
        return None

    def _after_fault(self, position: Position, recorder: Recorder, fault: Exception, *roots: Any) -> Any:
        """Carry on natively from the call that Lockstep failed on, which has had no effect yet."""
        self.put_back()
        if is_strict() or (recorder.pending is None and recorder.started):
            _unwind(recorder.frames)
            raise fault
        position.budget.credit, position.latest_reason = 0, describe_fault(fault)
        self.journal.warn(
            BreakInfo(recorder.attempt.where(), position.latest_reason), "runs the rest of this call eagerly"
        )
        if recorder.held:
            recorder.held.release()
        machine = Machine(recorder.frames)
        try:
            if recorder.pending or roots[1] is not None:
                machine.apply(*(recorder.pending or roots))
        except Raised as raised:
            machine.throw(raised.error)
        machine.run()
        return machine.outcome()

    def _give_up(self, call: CallReport, cause: BreakInfo, *roots: Any) -> Any:
        if self.fullgraph:
            raise GraphBreak(str(cause))
        self.journal.warn(cause, "runs this code eagerly")
        return self._run_eagerly(call, *roots)

    def _run_eagerly(self, call: CallReport, first: Any, args: Any, kwargs: Any) -> Any:
        """Run the whole call, or until the innermost frame returns: its caller may still have compiled code."""
        call.compiled = False
        self.put_back()
        if args is not None:
            return first(*args, **kwargs)
        regions = regions_around(first[:-1])
        machine = PlainMachine(first, self.policy, functools.partial(self._run_step, call))
        machine.run(len(first) - 1)
        self.ledger.count_interpreted(regions, machine.calls)
        return Suspended(first, None, (), None, None) if first else machine.outcome()


def _matches(segment: Segment, *roots: Any) -> bool:
    held = interrupts.hold(ctrl_c=False)
    try:
        return segment.script.matches(*roots)
    finally:
        if held is not None:
            held.release()


def _extended(items: Any, item: Any) -> list[Any]:
    items = items or []
    items.append(item)
    return items


def _start_of(first: Any, args: Any) -> Location | None:
    if args is None:
        return user_location(first)
    for _ in range(8):
        owner = getattr(first, "__self__", None)
        inner = getattr(owner, "forward", None) if getattr(first, "__name__", "") == "_call_impl" else None
        first = inner or getattr(first, "__wrapped__", None) or getattr(first, "func", first)
    code = getattr(first, "__code__", None) or getattr(type(first).__call__, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)


def _unwind(frames: list[Frame]) -> None:
    machine = Machine(frames)
    machine.throw(_Abort())
    machine.run()
