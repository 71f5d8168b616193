"""Verifies a graph after a pass. A fault that got through would read or write whatever is in memory, in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from itertools import chain

from lockstep import properties
from lockstep.graph.ir import Graph, Measure, Node, Op, Value, View
from lockstep.graph.loops import POSITION, Attention, Loop, Matmul, Recurrence, Scatter, takes
from lockstep.graph.signature import Template
from lockstep.graph.sizes import Size, hint

SizeOf = Callable[[int], int]


class Malformed(AssertionError):
    """A pass or the memory plan has a bug."""


def verify_graph(before: Graph, after: Graph) -> None:
    """Each value is defined once, before it is read, and is not read after it has been changed in place.

    A value that neither graph defines, or that `torch.empty` did, holds anything and may be read.
    """
    made, removed = [node.defines for node in after.nodes], set(before.nodes).difference(after.nodes)
    missing = set(chain.from_iterable(made))
    missing |= {value for node in removed for value in node.defines if value.size and not _is_empty(node)}
    changed, given = set[Value](), after.given
    for node, defines in zip(after.nodes, made, strict=True):
        reads = node.reads
        if not missing.isdisjoint(reads):
            raise Malformed(f"a value is read at {node.where} before it is defined")
        if not changed.isdisjoint(reads):
            raise Malformed(f"a value is read at {node.where} after it has been changed in place")
        if not missing.issuperset(defines) or not given.isdisjoint(defines):
            raise Malformed(f"a value is defined again at {node.where}")
        missing.difference_update(defines)
        if taken := takes(node):
            changed.update(taken.values())
    if not (missing | changed).isdisjoint(after.escaping):
        raise Malformed("a result is never defined, or is changed in place")
    if not changed.isdisjoint(given.difference(after.updates)):
        raise Malformed("an input that the step only reads is changed in place")


def _is_empty(node: Node) -> bool:
    return isinstance(node, Op) and node.op in properties.UNINITIALISED


def verify_measures(before: Graph, after: Graph) -> None:
    """No node mentions a size before it is measured, and no measurement overtakes another of the same size."""
    places = {node: place for place, node in enumerate(before.nodes) if isinstance(node, Measure)}
    unknown = {name for node in after.nodes if isinstance(node, Measure) for name in node.names}
    latest: dict[str, int] = {}
    for node in after.nodes:
        if isinstance(node, Measure):
            unknown.difference_update(node.names)
            for name in node.names if node in places else ():
                if places[node] < latest.get(name, 0):
                    raise Malformed(f"two measurements of one size have changed places at {node.where}")
                latest[name] = places[node]
        elif unknown and unknown & Template(node).measured:
            raise Malformed(f"a size is used at {node.where} before it is measured")


def verify_views(graph: Graph, size_of: SizeOf = hint) -> None:
    """Each view lies inside its value. Where a gather or a scatter goes is known only as it runs."""
    for node in graph.nodes:
        for view in _views(node):
            require_inside(node, view.value, view.offset, view.shape, view.strides, size_of)
        if isinstance(node, Loop) and any(view.shape and view.numel != node.size for view in _views(node)):
            raise Malformed(f"a view at {node.where} has another length than its loop")


def require_inside(
    node: Node, value: Value, offset: int, shape: Sequence[int], strides: Sequence[int], size_of: SizeOf, per: int = 1
) -> None:
    """`per` is how many of the addressed items fit in an element."""
    lowest = highest = size_of(offset)
    for size, stride in zip(shape, strides, strict=True):
        size, stride = (size_of(size), size_of(stride)) if Size in (type(size), type(stride)) else (size, stride)
        if size == 0:
            return
        reach = (size - 1) * stride
        lowest, highest = lowest + min(reach, 0), highest + max(reach, 0)
    if value is not POSITION and (lowest < 0 or highest >= size_of(value.size) * per):
        raise Malformed(f"elements {lowest} to {highest} of {size_of(value.size) * per} are used at {node.where}")


def _views(node: Node) -> Iterator[View]:
    if isinstance(node, Op):
        yield from node.views
    elif isinstance(node, Loop):
        yield from node.loads
        if isinstance(node.action, Scatter) and not node.is_shifted():
            yield node.action.target
    elif isinstance(node, Recurrence):
        yield from (*node.given.values(), *node.made.values())
    elif isinstance(node, Matmul | Attention):
        found = (getattr(node, each.name) for each in fields(node) if each.name != "keep")  # which may count bits
        yield from (view for view in found if type(view) is View)
