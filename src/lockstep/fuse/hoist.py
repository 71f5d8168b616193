"""Moves launches that make little or nothing up to where their operands are ready.

A gradient's norm is then taken while the gradient is still in the cache. With no global clip, so is its weight's
update, after which the gradient's memory is free.
"""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.fuse.commit import can_fail
from lockstep.fuse.ir import Launch
from lockstep.graph.ir import Graph, Measure, Node, Value
from lockstep.graph.sizes import hint

_FEW_BYTES = 64
_SHRINKING = 64  # how many times less a launch must make than it reads


def hoist(graph: Graph, nodes: Sequence[Node]) -> list[Node]:
    """What can fail keeps its order, and stays ahead of the writes to inputs that followed it."""
    targets = {final: target for target, final in graph.updates.items()}
    earliest = next((place for place, node in enumerate(nodes) if not isinstance(node, Launch) and node.reads), None)
    if earliest is None:
        return list(nodes)
    places: dict[Node, int] = {}
    made: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    commit = earliest
    for place, node in enumerate(nodes):
        if place > earliest and isinstance(node, Launch) and _makes_little(node, targets):
            written = [targets[value] for value in node.defines if value in targets]
            # Taking an operand's memory, or freeing it, has to wait for its other readers.
            after = [last_read.get(value, 0) for value in (node.reads if written else ())]
            after += [last_read.get(value, 0) for value in written]
            after += [made.get(value, 0) for value in node.reads]
            place = max(commit if written or can_fail(node) else earliest, *after, 0)
        places[node] = place
        earliest = place if isinstance(node, Measure) else earliest
        commit = max(commit, place) if can_fail(node) else commit
        made.update(dict.fromkeys(node.defines, place))
        for value in node.reads:
            if hint(value.nbytes) > _FEW_BYTES or value in graph.updates:
                last_read[value] = max(last_read.get(value, 0), place)
    return sorted(nodes, key=places.__getitem__)


def _makes_little(node: Launch, written_in_place: dict[Value, Value]) -> bool:
    made = sum(hint(value.nbytes) for value in node.defines if value not in written_in_place)
    read = sum(hint(value.nbytes) for value in node.reads)
    return not node.takes and (made <= _FEW_BYTES or made * _SHRINKING <= read)
