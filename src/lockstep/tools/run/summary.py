"""The lines that a run ends with, and its report."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from lockstep import startup
from lockstep.tools.run.probes import Mark
from lockstep.tools.run.state import this_run

_EMPTY_PAGE = "<!doctype html>\n<title>Lockstep</title>\n<p>Nothing was compiled in this run.</p>\n"
_MOST_BREAKS = 3
_STEPS_TO_START = 20  # so many may run natively while a loop is being found


def print_at_exit(report: Path | None, is_child: bool = False) -> None:
    """Registered before the script's own handlers, so it runs after them. Of a job's ranks, only the first speaks."""
    process, is_first = os.getpid(), os.environ.get("RANK", "0") in ("0", "-1")

    @atexit.register
    def finish() -> None:
        if process != os.getpid() or not is_first or (is_child and not (_used() or this_run.backward_line)):
            return
        lines = _lines() + (_write(report) if report else [])
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed or removed it
            sys.stdout.flush()
        with contextlib.suppress(OSError, ValueError):
            print(*lines, sep="\n", file=sys.__stderr__, flush=True)


def _used() -> list[Any]:
    return [each for each in this_run.dispatchers if each.calls]


def _lines() -> list[str]:
    used, trained = _used(), this_run.backward_line
    if obstacle := startup.known_obstacle():
        return [f"lockstep: nothing was compiled: {obstacle}"]
    if not used and trained:
        return [f"lockstep: found no training loop around the backward at {trained.brief}, so nothing was compiled."]
    if not used:
        return ["lockstep: found no training or evaluation loop in this process, so nothing was compiled."]
    from lockstep import explanation
    from lockstep.explanation import text
    from lockstep.explanation.findings import count
    from lockstep.tools.run.spans import AFTER_THE_UPDATE

    overview = explanation.overview(used)
    training, evaluation = _steps(used)
    counts = [count(training, "training step"), count(evaluation, "evaluation step")][: 1 + bool(evaluation)]
    if not (trained or this_run.trainers):
        counts = [f"found no training. {count(overview.compiled_calls, 'call')}"]
    seconds = overview.seconds + this_run.seconds_forgotten
    lines = [f"lockstep: {' and '.join(counts)} ran compiled. Compiling took {seconds:.1f} s."]
    for where, steps in this_run.native_steps.most_common(1):
        lines += [f"lockstep: {steps} optimizer steps at {where.brief} ran eagerly."] * (steps > _STEPS_TO_START)
    breaks = [each for each in overview.breaks if AFTER_THE_UPDATE not in each.reason]
    if breaks:
        lines += ["lockstep: the costliest breaks:", *text.finding_lines(breaks, _MOST_BREAKS)]
    return lines


def _steps(used: list[Any]) -> tuple[int, int]:
    """Of training and of evaluation. A loop with several spans counts once, by those with its updates if it has any."""
    by_loop: dict[Any, list[Any]] = {}
    for span in this_run.spans.values():
        by_loop.setdefault(span.loop, []).append(span)
    others = [each for each in used if each not in this_run.spans]
    training = sum(each.compiled_calls for each in others if each in this_run.trainers)
    evaluation = sum(each.compiled_calls for each in others if each not in this_run.trainers and _only_infers(each))
    for spans in by_loop.values():
        updates = [each for each in spans if Mark.STEP in each.marks]
        most = max(each.dispatcher.compiled_calls for each in updates or spans)
        is_training = any(each.marks & (Mark.STEP | Mark.BACKWARD | Mark.GRAPH) for each in spans)
        training, evaluation = training + most * is_training, evaluation + most * (not is_training)
    return training, evaluation


def _only_infers(dispatcher: Any) -> bool:
    """A trainer also compiles its clipping and its optimizer, which are not steps of their own."""
    traces = [each.graph.trace for position in dispatcher.all_positions() for each in position.variants if each.graph]
    return not any(trace.grads for trace in traces)


def _write(report: Path) -> list[str]:
    try:
        report.write_text(_page() if _used() else _EMPTY_PAGE, encoding="utf-8", errors="replace")
    except OSError as error:
        return [f"lockstep: can't write {report}: {error.strerror}"]
    return [f"lockstep: the report is in {report}"]


def _page() -> str:
    from lockstep import explanation

    steps: dict[str, Any] = {}
    for each in _used():
        span, starts = this_run.spans.get(each), [segment.start for segment in each.entry.variants if segment.start]
        title = f"{Path(span.lines.file).name}, lines {span.lines.first} to {span.lines.last}" if span else None
        title = title or (f"The function at {starts[0].brief}" if starts else "A compiled function")
        steps[f"{title} ({len(steps) + 1})" if title in steps else title] = each
    return explanation.page_of(steps)
