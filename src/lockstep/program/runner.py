"""Runs a list of passes. It times each one, and verifies and prints each graph that a pass has changed."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from lockstep import progress
from lockstep.errors import is_strict
from lockstep.fuse.text import fused_text
from lockstep.graph.check import Malformed, verify_graph, verify_measures, verify_views
from lockstep.graph.ir import Graph, Pass

T = TypeVar("T")

_times, _graphs = logging.getLogger("lockstep.compile"), logging.getLogger("lockstep.passes")


def run_passes(passes: Iterable[Pass], graph: Graph) -> Graph:
    for number, each in enumerate(passes := list(passes), 1):
        progress.show(f"pass {number} of {len(passes)}, {name_of(each)}")
        graph = run_pass(each, graph)
    return graph


def run_pass(change: Pass, graph: Graph) -> Graph:
    result = timed(change, graph)
    if (result.nodes, result.updates, result.outputs) == (graph.nodes, graph.updates, graph.outputs):
        return result
    if _graphs.isEnabledFor(logging.DEBUG):
        _graphs.debug("after %s:\n%s", name_of(change), fused_text(result))
    try:
        verify_graph(graph, result)
        if is_strict():
            verify_measures(graph, result)
            verify_views(result)
    except Malformed as error:
        raise Malformed(f"after {name_of(change)}, {error}") from None
    return result


def timed(stage: Callable[..., T], *args: Any) -> T:
    start = time.perf_counter()
    result = stage(*args)
    _times.debug("%s took %.3f s", name_of(stage), time.perf_counter() - start)
    return result


def name_of(stage: Callable[..., Any]) -> str:
    """A pass with options is a `functools.partial`, and has its function's name."""
    return getattr(getattr(stage, "func", stage), "__name__", type(stage).__name__)
