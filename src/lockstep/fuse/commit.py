"""Gives a program its commit point: everything that can fail comes before anything that writes an input."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.fuse.ir import Launch
from lockstep.graph.ir import Graph, Node, Op, Value
from lockstep.graph.loops import Check, Loop


def can_fail(node: Node) -> bool:
    if isinstance(node, Launch):
        return bool(node.failures)
    return isinstance(node, Op) or (isinstance(node, Loop) and isinstance(node.action, Check))


def _is_range_check(node: Node) -> bool:
    return isinstance(node, Loop) and isinstance(node.action, Check) and node.action.failure.check is None


def commit_point(nodes: Sequence[Node]) -> int:
    return max((position + 1 for position, node in enumerate(nodes) if can_fail(node)), default=0)


def delay_writes(graph: Graph) -> list[Node]:
    """Move the nodes that compute inputs' new contents past the last node that can fail, unless one depends on them.

    Range checks on inputs wait for the first write. They almost never fail, and lookups are safe without them.
    """
    early: set[Node] = set()
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if can_fail(node) or not wanted.isdisjoint(node.defines):
            early.add(node)
            wanted.update(node.reads)
    finals, delayed = set(graph.updates.values()), set[Value]()
    commit = commit_point(graph.nodes) if finals else len(graph.nodes)
    before: list[Node] = []
    checks: list[Node] = []
    after: list[Node] = []
    given = graph.given
    for node in graph.nodes[:commit]:
        writes = node not in early and isinstance(node, Loop) and not finals.isdisjoint(node.defines)
        if _is_range_check(node) and given.issuperset(node.reads):
            checks.append(node)
        elif writes or not delayed.isdisjoint(node.reads):
            after.append(node)
            delayed.update(node.defines)
        else:
            before.append(node)
    after += graph.nodes[commit:]
    first_write = next((place for place, node in enumerate(after) if not finals.isdisjoint(node.defines)), len(after))
    return [*before, *after[:first_write], *checks, *after[first_write:]]


def writable_in_place(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    """The inputs whose new contents can be computed straight into their own memory."""
    commit = commit_point(nodes)
    defined = {value: position for position, node in enumerate(nodes) for value in node.defines}
    last_read = {value: position for position, node in enumerate(nodes) for value in node.reads}
    writable = set()
    for target, final in graph.updates.items():
        position = defined.get(final, -1)
        writer = nodes[position] if position >= commit else None
        if isinstance(writer, Launch) and not writer.takes:
            read = last_read.get(target, -1)
            if read < position or (read == position and target in writer.may_overwrite.get(final, ())):
                writable.add(target)
    return writable
