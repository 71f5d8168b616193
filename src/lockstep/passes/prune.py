"""Removes work whose result nothing needs."""

from __future__ import annotations

from dataclasses import replace

from lockstep.graph.ir import Graph
from lockstep.graph.loops import Check, Loop, Matmul


def prune(graph: Graph) -> Graph:
    """Checks, random draws and library calls stay, since they can raise or move the random stream."""
    needed, kept, checks = graph.escaping, [], dict[object, Loop]()
    for node in graph.nodes:
        if isinstance(node, Loop) and isinstance(node.action, Check):
            checks.setdefault((node.size, node.body), node)
    first_checks = set(checks.values())
    for node in reversed(graph.nodes):
        if isinstance(node, Loop | Matmul) and node not in first_checks and needed.isdisjoint(node.defines):
            continue
        needed.update(node.reads)
        kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))
