"""Gives a program its commit point: everything that can fail comes before anything that writes an input.

The exception is a write to part of an input that something fallible goes on to read, as with a key-value cache. It
stays where it is, and the elements that it replaces are saved, so that a failure can put them back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lockstep.fuse.ir import Launch
from lockstep.graph import layout, uses
from lockstep.graph.ir import Graph, Measure, Node, Op, Value
from lockstep.graph.loops import STORE, Assert, Const, Expr, Gather, Loop, Scatter, takes


def can_fail(node: Node) -> bool:
    if isinstance(node, Launch):
        return bool(node.failures)
    return isinstance(node, Op | Measure) or (isinstance(node, Loop) and isinstance(node.action, Assert))


def _is_range_check(node: Node) -> bool:
    return isinstance(node, Loop) and isinstance(node.action, Assert) and node.action.failure.check is None


def commit_point(nodes: Sequence[Node]) -> int:
    return max((position + 1 for position, node in enumerate(nodes) if can_fail(node)), default=0)


def versions(graph: Graph) -> dict[Value, Value]:
    """The values that scatters make in an input's own memory, each with that input."""
    found: dict[Value, Value] = {}
    for node in graph.nodes if graph.updates else ():
        for result, base in takes(node).items():
            if base in graph.updates or base in found:
                found[result] = found.get(base, base)
    return found


def overwrites(graph: Graph) -> dict[Value, Value]:
    """For a fused graph: each value that is written to an input's memory, with the value that it replaces there."""
    inside = versions(graph)
    scattered = {result: base for node in graph.nodes for result, base in takes(node).items() if result in inside}
    return {final: target for target, final in graph.updates.items()} | scattered


def delay_writes(graph: Graph) -> list[Node]:
    """Move the nodes that compute inputs' new contents past the last node that can fail, unless one depends on them.

    Range checks on inputs wait for the first write. They almost never fail, and lookups are safe without them.
    """
    early: set[Node] = set()
    wanted: set[Value] = set()
    changed: set[Value] = set()  # by an early node, so their readers can't wait either
    for node in reversed(graph.nodes):
        if can_fail(node) or not wanted.isdisjoint(node.defines) or not changed.isdisjoint(node.reads):
            early.add(node)
            wanted.update(node.reads)
            changed.update(takes(node).values())
    inside = versions(graph).keys()
    finals, delayed = {*graph.updates.values(), *inside}, set[Value]()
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
        elif inside.isdisjoint(node.defines):
            before.append(node)
        else:
            before += [*checks, node]
            checks.clear()
    after += graph.nodes[commit:]
    first_write = next((place for place, node in enumerate(after) if not finals.isdisjoint(node.defines)), len(after))
    return [*before, *after[:first_write], *checks, *after[first_write:]]


def save_replaced(nodes: Sequence[Node], inside: Mapping[Value, Value]) -> tuple[list[Node], dict[Value, Loop]]:
    """Saves what each early scatter into an input replaces. Also gives the scatter that puts it back."""
    commit, saving, undo = commit_point(nodes), list[Node](), dict[Value, Loop]()

    def saved(expr: Expr, write: Loop) -> Expr:
        if type(expr) is Const:
            return expr
        saving.append(Loop(STORE, write.size, (expr,), value := Value(expr.dtype, write.size), write.where))
        return layout.walk(value.flat())

    for node in nodes[:commit]:
        if isinstance(node, Loop) and isinstance(node.action, Scatter) and node.defines[0] in inside:
            target, home = node.action.target, inside[node.defines[0]]
            old = Gather(target, node.body[1]) if node.is_shifted() else target
            body = tuple(saved(expr, node) for expr in (old, *node.body[1:]))
            undo[node.defines[0]] = Loop(Scatter(None, target._replace(value=home)), node.size, body, home, node.where)
        saving.append(node)
    return [*saving, *nodes[commit:]], undo


def copy_before_early_writes(nodes: Sequence[Node], inside: Mapping[Value, Value]) -> list[Node]:
    """For a runtime that can't undo a write: the scatters go to a copy of the input, which is written back whole."""
    early = {inside[value] for node in nodes[: commit_point(nodes)] for value in node.defines if value in inside}
    copying: list[Node] = []
    for node in nodes:
        if isinstance(node, Loop) and isinstance(node.action, Scatter) and (home := node.action.target.value) in early:
            copy = Value(home.dtype, home.size)
            copying.append(Loop(STORE, home.size, (layout.walk(home.flat()),), copy, node.where))
            node = replace(node, action=replace(node.action, target=node.action.target._replace(value=copy)))
        copying.append(node)
    return copying


def writable_in_place(graph: Graph, nodes: Sequence[Node]) -> set[Value]:
    """The inputs whose new contents can be computed straight into their own memory."""
    commit = commit_point(nodes)
    defined = {value: position for position, node in enumerate(nodes) for value in node.defines}
    last_read = uses.last_reads(nodes)
    writable = set(versions(replace(graph, nodes=tuple(nodes))).values())
    for target, final in graph.updates.items():
        position = defined.get(final, -1)
        writer = nodes[position] if position >= commit else None
        if isinstance(writer, Launch) and not writer.takes:
            read = last_read.get(target, -1)
            if read < position or (read == position and target in writer.may_overwrite.get(final, ())):
                writable.add(target)
    return writable
