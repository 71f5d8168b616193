"""From a graph of loops to a graph of launches, in the order in which they run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lockstep.errors import Location, Unsupported
from lockstep.fuse import commit, grouping
from lockstep.fuse.assemble import assemble
from lockstep.fuse.hoist import hoist
from lockstep.graph import layout
from lockstep.graph.ir import Graph, Node, Value
from lockstep.graph.loops import FUSED_DTYPES, STORE, Loop


def fuse(graph: Graph, hoists: bool = True) -> Graph:
    """In the result, each value in `updates` can live in its input's own memory."""
    ordered = commit.delay_writes(graph)
    nodes = _launches(ordered, commit.commit_point(ordered), graph.escaping)
    nodes = hoist(graph, nodes) if hoists else nodes
    writable = commit.writable_in_place(graph, nodes)
    updates = {target: final for target, final in graph.updates.items() if target in writable}
    where = graph.nodes[-1].where if graph.nodes else Location("<step>", 0)
    copies: list[Node] = []
    for target, final in graph.updates.items():
        if target not in writable:
            if target.dtype not in FUSED_DTYPES:
                raise Unsupported(f"an input of {target.dtype} is written in place", where)
            updates[target] = Value(target.dtype, target.size)
            copies.append(Loop(STORE, target.size, (layout.walk(final.flat()),), updates[target], where))
    return replace(graph, nodes=(*nodes, *_launches(copies, 0, set(updates.values()))), updates=updates)


def _launches(nodes: Sequence[Node], commit_point: int, escaping: set[Value]) -> list[Node]:
    groups = grouping.group(nodes, commit_point)
    needed_outside = set(escaping)
    for group in groups:
        needed_outside.update(value for node in group.nodes for value in node.reads if value not in group.local)
    return [assemble(group, needed_outside) if isinstance(group.nodes[0], Loop) else group.nodes[0] for group in groups]
