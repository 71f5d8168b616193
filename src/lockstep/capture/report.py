"""Writes the text of `lockstep.explain`."""

from __future__ import annotations

import linecache
import textwrap

from lockstep.capture.dispatch import Dispatcher
from lockstep.capture.segment import Segment
from lockstep.errors import Location

_MOST_LINES = 40  # of one program's description


def report(dispatcher: Dispatcher) -> str:
    call = dispatcher.latest
    lines = [f"{_count(dispatcher.calls, 'call')}, {_count(dispatcher.compilations, 'compilation')}."]
    if dispatcher.calls:
        how = "ran compiled" if call.compiled else "was recorded or ran eagerly, at least in part"
        counts = zip(
            (call.graphs, len(call.breaks), call.kernels, call.library_calls),
            ("graph", "break", "kernel", "library call"),
            strict=True,
        )
        lines.append(f"The latest call {how}: {', '.join(_count(*each) for each in counts)}.")
    positions = (dispatcher.entry, *dispatcher.positions.values())
    used = [segment for position in positions for segment in position.variants if segment.graph and segment.hits]
    for number, segment in enumerate(used, 1):
        lines += ["", *_graph_lines(number, segment)]
    if dispatcher.journal.warned:
        lines += ["", "Not compiled:"]
        for cause in dispatcher.journal.warned:
            lines += [f"  {cause}", *_source(cause.where)]
    if dispatcher.journal.history:
        lines += ["", "Recordings and compilations:", *(f"  {event}" for event in dispatcher.journal.history)]
    return "\n".join(lines)


def _graph_lines(number: int, segment: Segment) -> list[str]:
    graph = segment.graph
    assert graph is not None
    guards = sum(step.test is not None for step in segment.script.guards)
    counts = (graph.size, "node"), (graph.kernels, "kernel"), (graph.library_calls, "library call"), (guards, "guard")
    lines = [f"Graph {number}, run {_count(segment.hits, 'time')}: {', '.join(_count(*each) for each in counts)}"]
    lines += [f"  from {segment.start}", *_source(segment.start)]
    if segment.cause:
        lines += [f"  to the break at {segment.cause.where}", *_source(segment.cause.where)]
    for where, outcome in dict.fromkeys(graph.branches):
        lines += [f"  while the value tested at {where} is {outcome}", *_source(where)]
    text = graph.describe().splitlines()
    if len(text) > _MOST_LINES:
        text[_MOST_LINES:] = [f"... {len(text) - _MOST_LINES} more lines, which LOCKSTEP_LOG=graphs prints"]
    return [*lines, textwrap.indent("\n".join(text), "  | ")]


def _source(where: Location | None) -> list[str]:
    text = linecache.getline(where.file, where.line).strip() if where else ""
    return [f"      {text}"] if text else []


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
