"""Gathers launches that don't depend on each other into batches, each of which a GPU runs as one launch.

That is what makes clipping and the optimizer a few launches for any number of parameters. Between library calls,
launches are sorted by their depth in the graph, and those of one depth share batches.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

from lockstep.fuse.commit import overwrites
from lockstep.fuse.ir import Kernel, Launch
from lockstep.graph import layout
from lockstep.graph.gpu import Batch, Philox
from lockstep.graph.ir import Graph, Node, Value
from lockstep.graph.loops import takes
from lockstep.graph.sizes import Size, hint

_SMALL = 4 << 20  # bytes that a launch may keep in memory by waiting until its result is needed
_LARGE = 1 << 21  # elements from which a kernel runs alone, since a batch has the registers of its greediest kernel
_MOST_KERNELS = 8  # in one batch, which bounds its time to compile


def batch(graph: Graph) -> Graph:
    """`graph` is fused. Inputs are still written last, and masks are still drawn in order."""
    replaces, inputs = overwrites(graph), set(graph.tensors)
    finals = set(replaces)
    waiting: list[Node] = [
        node for node in graph.nodes if _casts_inputs(node, inputs) and finals.isdisjoint(node.defines)
    ]
    early, nodes = set(waiting), _in_batches(waiting, {})
    waiting = []
    for node in graph.nodes:
        if isinstance(node, Launch | Philox):
            waiting += [] if node in early else [node]
            continue
        due = _with_producers(waiting, node.reads, {each for each in waiting if not _can_wait(each, inputs)})
        nodes += [*_in_batches([each for each in waiting if each in due], {}), node]
        waiting = [each for each in waiting if each not in due]
    committed: dict[Node, None] = {}
    for node in waiting:
        if not finals.isdisjoint(node.defines) or not finals.isdisjoint(node.reads):
            committed[node] = None
            finals.update(node.defines)
    nodes += _in_batches([node for node in waiting if node not in committed], {})
    nodes += _in_batches(list(committed), replaces)
    return replace(graph, nodes=tuple(nodes))


def _casts_inputs(node: Node, inputs: set[Value]) -> bool:
    """Autocast's copies of the weights are all made first."""
    if not isinstance(node, Launch) or node.kernel.inner or not inputs.issuperset(node.reads):
        return False
    return [each.op for each in node.kernel.body] == ["load", "cast", "store"]


def _can_wait(node: Node, inputs: set[Value]) -> bool:
    if not isinstance(node, Launch) or node.failures:
        return False
    held = sum(hint(value.nbytes) for value in node.reads if value not in inputs)
    return held <= _SMALL + (0 if node.kernel.inner else sum(hint(value.nbytes) for value in node.defines) // 2)


def _with_producers(nodes: Sequence[Node], values: Iterable[Value], chosen: set[Node]) -> set[Node]:
    """Also adds the readers of whatever a chosen node changes in place."""
    wanted, changed = set(values), set[Value]()
    for node in reversed(nodes):
        if node in chosen or not wanted.isdisjoint(node.defines) or not changed.isdisjoint(node.reads):
            chosen.add(node)
            wanted.update(node.reads)
            changed.update(takes(node).values())
    return chosen


def _in_batches(nodes: Sequence[Node], replaces: dict[Value, Value]) -> list[Node]:
    """`replaces` gives the input whose memory a value takes, so all that reads the input must be done by then."""
    depths: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    filled_to: dict[Value, int] = {}  # scatters that fill a value from left to right, as `stack` does, can run together
    levels: dict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        ready = {value: depths[value] + 1 for value in node.reads if value in depths}
        if isinstance(node, Launch) and (span := _scattered_span(node)):
            ((result, base),) = node.takes.items()
            if filled_to.get(base, span.stop) <= span.start:
                ready[base] -= 1
            filled_to[result] = span.stop
        lost = [*takes(node).values(), *(replaces[value] for value in node.defines if value in replaces)]
        overwritten = [last_read.get(value, -1) + 1 for value in lost]
        depth = max([0, *ready.values(), *overwritten])
        depths |= dict.fromkeys(node.defines, depth)
        last_read |= {value: max(depth, last_read.get(value, 0)) for value in node.reads}
        levels[depth].append(node)
    return [node for depth in sorted(levels) for members in _shared(levels[depth]) for node in _marked(members)]


def _scattered_span(node: Launch) -> range | None:
    kernel = node.kernel
    for each in kernel.body:
        if each.op == "scatter" and not kernel.serial and not kernel.sizes:
            start = node.buffers[each.buffer][1]
            stop = start + layout.span((node.length, *kernel.outer, *kernel.inner), each.strides)
            return None if Size in (type(start), type(stop)) else range(start, stop)
    return None


def _shared(level: Sequence[Node]) -> list[list[Node]]:
    """Each kernel's launches stay together. Masks and scatters keep their order, in a batch that comes first."""
    ordered = [node for node in level if not isinstance(node, Launch) or node.takes]
    others = [node for node in level if isinstance(node, Launch) and not node.takes]
    batches = [ordered] if ordered else []
    elements: Counter[Kernel] = Counter()
    for node in others:
        elements[node.kernel] += _elements(node)
    small = [kernel for kernel, count in elements.items() if count < _LARGE]
    groups = [set(small[start : start + _MOST_KERNELS]) for start in range(0, len(small), _MOST_KERNELS)]
    groups += [{kernel} for kernel, count in elements.items() if count >= _LARGE]
    return batches + [[node for node in others if node.kernel in group] for group in groups]


def _elements(node: Launch) -> int:
    return hint(node.length) * prod(map(hint, (*node.kernel.outer, *node.kernel.inner)))


def _marked(members: list[Node]) -> list[Node]:
    if len(members) == 1:
        return members
    taken = {base for node in members if isinstance(node, Launch) for base in node.takes.values()}
    used = dict.fromkeys(value for node in members for value in (*node.reads, *node.defines) if value not in taken)
    return [*members, Batch(len(members), tuple(used), members[0].where)]
