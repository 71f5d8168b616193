"""Drops a call that repeats an earlier one whose result is still in use.

Autocast casts an activation once for each layer that reads it, and attention turns its mask into a bias in each layer.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from lockstep.graph import schema, uses
from lockstep.graph.ir import Graph, Node, Op, Scalar, Value, View
from lockstep.passes.rules import rule_for
from lockstep.passes.rules.registry import undefined


def reuse_results(graph: Graph) -> Graph:
    """A value lives only while one of its copies did, so this never costs memory. `prune` drops the repeats."""
    last_read = uses.last_reads(graph.nodes)
    escaping = graph.escaping
    first: dict[Value, Value] = {}  # the earliest value known to be equal, whether or not it is still in use
    latest: dict[Hashable, Value] = {}
    renamed: dict[Value, Value] = {}
    nodes: list[Node] = []
    for place, node in enumerate(graph.nodes):
        if isinstance(node, Op):
            node = uses.with_values(node, renamed)
        nodes.append(node)
        if not isinstance(node, Op) or not _is_pure(node):
            continue
        (result,) = node.defines
        key = node.op, _spelling((node.args, sorted(node.kwargs.items())), first), node.results[0][1:]  # type: ignore[index]
        earlier = latest.setdefault(key, result)
        first[result] = first.get(earlier, earlier)
        if earlier is not result and last_read.get(earlier, -1) > place and result not in escaping:
            renamed[result] = earlier
            last_read[earlier] = max(last_read[earlier], last_read.get(result, -1))
        else:
            latest[key] = result
    return replace(graph, nodes=tuple(nodes))


def _is_pure(node: Op) -> bool:
    one_result = len(node.results) == 1 and node.results[0] is not None and not node.updates
    return one_result and not schema.draws_random_numbers(node.op) and rule_for(node) not in (None, undefined)


def _spelling(part: Any, first: dict[Value, Value]) -> Hashable:
    """Numbers are spelt out, since 1 equals 1.0 and 0.0 equals -0.0."""
    kind = type(part)
    if kind is View or kind is Scalar:
        return part._replace(value=first.get(part.value, part.value))
    if kind is list or kind is tuple:
        return tuple([_spelling(item, first) for item in part])
    return repr(part) if kind in (bool, int, float, complex) else part
