"""Orders a fused graph into *waves*: runs of nodes that don't depend on each other, so that no barrier need part them.

A node moves up by only a few places, which keeps the arena nearly as small and operands in the cache.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lockstep.fuse.commit import can_fail, overwrites
from lockstep.graph.ir import Graph, Node
from lockstep.graph.loops import takes
from lockstep.graph.sizes import hint

_FEWEST_THREADS = 3  # on fewer, the barriers cost too little to be worth any memory
_MOST_PASSED = 8  # nodes that one may move ahead of
_MOST_BYTES = 1 << 25  # of the results that a wave's further nodes add to the arena


def in_waves(graph: Graph, can_join: Callable[[Node], bool], threads: int) -> tuple[Graph, set[Node]]:
    """The graph in its new order, and the nodes that are in one wave with the next. Nothing passes what can fail."""
    if threads < _FEWEST_THREADS:
        return graph, set()
    replaced = overwrites(graph)
    reads = {node: set(node.reads) for node in graph.nodes}
    writes = {
        node: {*node.defines, *takes(node).values(), *(replaced[v] for v in node.defines if v in replaced)}
        for node in graph.nodes
    }
    waiting, nodes, with_next = list(reversed(graph.nodes)), list[Node](), set[Node]()
    while waiting:
        wave, passed, room = [first := waiting.pop()], list[Node](), _MOST_BYTES
        read, written = set(reads[first]), set(writes[first])  # by the wave, and by the nodes that it has passed
        is_open = can_join(first) and not can_fail(first)
        while is_open and waiting and len(passed) < _MOST_PASSED and not can_fail(waiting[-1]):
            node = waiting.pop()
            made = sum(hint(v.nbytes) for v in node.defines if v not in replaced and v not in takes(node))
            is_free = written.isdisjoint(reads[node] | writes[node]) and read.isdisjoint(writes[node])
            if is_free and made <= room and can_join(node):
                wave.append(node)
                room -= made
            else:
                passed.append(node)
            read |= reads[node]
            written |= writes[node]
        waiting += reversed(passed)
        # The threads are woken by the first node that is large enough, and then share all that follow it.
        wave.sort(key=lambda node: -sum(hint(value.nbytes) for value in reads[node] | writes[node]))
        nodes += wave
        with_next.update(wave[:-1])
    return replace(graph, nodes=tuple(nodes)), with_next
