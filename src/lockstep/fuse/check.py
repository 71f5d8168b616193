"""Verifies that a fused graph stays inside its values, for the sizes of one call."""

from __future__ import annotations

from lockstep.fuse.ir import Launch, size_number
from lockstep.graph import sizes
from lockstep.graph.check import SizeOf, require_inside, verify_views
from lockstep.graph.ir import Graph
from lockstep.graph.sizes import Size

_ARGS_WITHOUT_SHIFT = {"load": 0, "load_bit": 0, "store": 1, "store_row": 1, "store_if": 2, "scatter": 1}


def verify_launches(graph: Graph, size_of: SizeOf) -> None:
    verify_views(graph, size_of)
    for node in (*graph.nodes, *graph.undo.values()):
        if isinstance(node, Launch):
            _verify(node, size_of)


def _verify(launch: Launch, size_of: SizeOf) -> None:
    kernel = launch.kernel

    def known(size: int) -> int:
        if type(size) is not Size:
            return size
        return int(sizes.evaluate(size.terms, lambda each: size_of(launch.sizes[size_number(each)])))

    shape = [launch.length, *map(known, (*kernel.outer, *kernel.inner))]
    for each in kernel.body:
        if each.op == "accumulate":
            require_inside(launch, *launch.buffers[each.buffer], [launch.bands * known(kernel.width)], [1], size_of)
        elif _ARGS_WITHOUT_SHIFT.get(each.op) == len(each.args):
            per = 8 if each.op == "load_bit" else 1
            require_inside(launch, *launch.buffers[each.buffer], shape, list(map(known, each.strides)), size_of, per)
