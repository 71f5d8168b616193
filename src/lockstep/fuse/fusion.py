"""From a graph of loops to a graph of launches, in the order in which they run."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from lockstep.errors import Location, Unsupported
from lockstep.fuse import commit, grouping
from lockstep.fuse.assemble import assemble
from lockstep.fuse.hoist import hoist
from lockstep.graph import layout
from lockstep.graph.ir import Graph, Node, Value
from lockstep.graph.loops import FUSED_DTYPES, STORE, Loop


def fuse(graph: Graph, hoists: bool = True, undoes: bool = True) -> Graph:
    """In the result, each value in `updates` can live in its input's own memory. Its `undo` needs `undoes`."""
    ordered, inside = commit.delay_writes(graph), commit.versions(graph)
    ordered, undo = (
        commit.save_replaced(ordered, inside) if undoes else (commit.copy_before_early_writes(ordered, inside), {})
    )
    saved = {value for node in undo.values() for value in node.reads}
    nodes = _launches(ordered, commit.commit_point(ordered), graph.escaping | saved, inside)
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
    nodes += _launches(copies, 0, set(updates.values()))
    reverses = {value: _launches([node], 0, set(node.defines))[0] for value, node in undo.items()}
    return replace(graph, nodes=tuple(nodes), updates=updates, undo=reverses)


def _launches(
    nodes: Sequence[Node], commit_point: int, escaping: set[Value], writes: Container[Value] = ()
) -> list[Node]:
    groups = grouping.group(nodes, commit_point, writes)
    needed_outside = set(escaping)
    for group in groups:
        needed_outside.update(value for node in group.nodes for value in node.reads if value not in group.local)
    return [assemble(group, needed_outside) if isinstance(group.nodes[0], Loop) else group.nodes[0] for group in groups]
