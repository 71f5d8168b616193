"""Computes a product's operand again in backward, where what it is made from is kept until then anyway.

So a step holds an activation's input and not also its result. `inline` has done the same for what only loops read.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from lockstep.graph import loops
from lockstep.graph.ir import Graph, Node, Value
from lockstep.graph.loops import STORE, Loop, Matmul
from lockstep.graph.sizes import hint, measured
from lockstep.graph.uses import with_values

_FEWEST_BYTES = 1 << 18
_NEGLIGIBLE = 16  # an operand this many times smaller than the result may be kept for its sake


def recompute_operands(graph: Graph) -> Graph:
    uses: defaultdict[Value, list[int]] = defaultdict(list)
    for place, node in enumerate(graph.nodes):
        for value in (*node.reads, *node.defines):
            uses[value].append(place)
    lasting, taken = graph.given | graph.escaping, loops.taken_values(graph)
    peak = _fullest(len(graph.nodes), {value: places for value, places in uses.items() if value not in lasting})
    kept = lasting | {value for value, places in uses.items() if places[-1] > peak}

    nodes: list[list[Node]] = [[node] for node in graph.nodes]
    for node in graph.nodes[:peak]:
        if not isinstance(node, Loop) or node.action is not STORE or node.result is None or node.result in lasting:
            continue
        value, size = node.result, hint(node.result.nbytes)
        later = list(dict.fromkeys(place for place in uses[value] if place > peak))
        if size < _FEWEST_BYTES or not _feeds_a_product([graph.nodes[n] for n in later]) or uses[value][1] > peak:
            continue
        if node.gathers or any(each not in kept and hint(each.nbytes) * _NEGLIGIBLE > size for each in node.reads):
            continue
        if not taken.isdisjoint(node.reads):
            continue
        kept.remove(value)
        again = Value(value.dtype, value.size)
        for place in later:
            nodes[place][-1] = with_values(nodes[place][-1], {value: again})
        nodes[later[0]].insert(0, Loop(STORE, node.size, node.body, again, node.where))
    return replace(graph, nodes=tuple(node for each in nodes for node in each))


def _fullest(count: int, uses: dict[Value, list[int]]) -> int:
    """The position after which the most memory is in use."""
    changes = [0] * count
    for value, places in uses.items():
        changes[places[0]] += hint(value.nbytes)
        changes[places[-1]] -= hint(value.nbytes)
    held = list(accumulate(changes))
    return held.index(max(held)) if held else 0


def _feeds_a_product(readers: list[Node]) -> bool:
    """Those with measured sizes are left as they are, because `chunks` needs them to stay together."""
    plain = all(isinstance(node, Loop | Matmul) and not measured(*(v.size for v in node.reads)) for node in readers)
    return plain and any(isinstance(node, Matmul) for node in readers)
