"""Use-def queries on a list of nodes, and the two edits that most passes make: renaming values and replacing nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from lockstep.graph.ir import Graph, Node, Op, Scalar, Value, View, mapped
from lockstep.graph.loops import Apply, Gather, Scatter

T = TypeVar("T")
N = TypeVar("N", bound=Node)


def definers(nodes: Iterable[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.defines}


def readers(nodes: Iterable[Node]) -> defaultdict[Value, list[Node]]:
    """The nodes that read each value, in order. A node that reads a value twice is listed twice."""
    found = defaultdict(list)
    for node in nodes:
        for value in node.reads:
            found[value].append(node)
    return found


def last_reads(nodes: Iterable[Node]) -> dict[Value, int]:
    """The position of the last node that reads each value."""
    return {value: position for position, node in enumerate(nodes) for value in node.reads}


def last_uses(nodes: Iterable[Node]) -> dict[Value, int]:
    """As `last_reads`, but a value that nothing reads has the position of its definition."""
    return {value: position for position, node in enumerate(nodes) for value in (*node.reads, *node.defines)}


def spliced(graph: Graph, replacements: Mapping[Node, Sequence[Node]]) -> Graph:
    """The graph with each node in `replacements` replaced by any number of others."""
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replacements.get(node, (node,))))


def with_values(node: N, others: Mapping[Value, Value]) -> N:
    """The node, reading `others` in place of their keys. A node that reads none of them is returned as it is."""
    return node if others.keys().isdisjoint(node.reads) else renamed(node, lambda value: others.get(value, value))


def with_arguments(node: Op, change: Callable[[Any], Any]) -> Op:
    """The call with each argument changed, or each item of one that is a list."""
    kwargs = {name: mapped(part, change) for name, part in node.kwargs.items()}
    return replace(node, args=mapped(node.args, change), kwargs=kwargs)


def renamed(whole: T, change: Callable[[Value], Value]) -> T:
    """A copy of a graph, a node or any part of one, with each value that it reads or defines changed."""

    def visit(part: Any) -> Any:
        kind = type(part)
        if kind is Value:
            return change(part)
        if kind is View or kind is Scalar:
            return kind(change(part.value), *part[1:])
        if kind is tuple or kind is list:
            return kind([visit(item) for item in part])
        if kind is dict:
            return {visit(key): visit(item) for key, item in part.items()}
        if kind is Apply or kind is Gather:
            return kind(*map(visit, part))
        if kind is Graph or kind is Scatter or hasattr(part, "defines"):
            return kind(*[visit(getattr(part, each.name)) for each in fields(part) if each.init])
        return part

    return visit(whole)
