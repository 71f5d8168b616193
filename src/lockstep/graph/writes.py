"""Finds the inputs of which a step writes only some elements, such as a replay buffer or a key-value cache.

In the graph each write makes a whole new value. A program must not copy that back: it would be slow, and it would undo
what another thread or process has written to the other elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from lockstep import properties
from lockstep.graph import layout, schema, uses
from lockstep.graph.ir import Graph, Op, Value, View


class Write(NamedTuple):
    """Changes some or all elements of `target`. The input then holds `result` in place of the target's value.

    `first` is an operator that picks the elements by indices or a mask, or else the same node as `last`. That defines
    `result`, and is an `as_strided_scatter` unless `target` is the whole input.
    """

    target: View
    result: Value
    first: Op
    last: Op

    @property
    def source(self) -> View | None:
        """The new contents of `target`, if every element of it is written."""
        return None if _is_selective(self.first) else self.first.args[1]

    @property
    def operands(self) -> list[Value]:
        return self.first.reads[1:]


def partial_writes(graph: Graph) -> dict[Value, list[Write]]:
    """For each input that nothing writes as a whole, its writes in order."""
    makers = uses.definers(graph.nodes) if graph.updates else {}
    found = {}
    for target, value in graph.updates.items():
        writes = []
        while write := _write_of(value, makers):
            writes.append(write)
            value = write.target.value
        if value is target:
            found[target] = writes[::-1]
    return found


def write_only(graph: Graph, needed: Iterable[Value]) -> set[Value]:
    """The partly written inputs on whose old contents no result or check depends, and none of `needed`."""
    wanted = {*needed, *(view.value for view in graph.outputs)}
    for node in reversed(graph.nodes):
        if not node.defines or not wanted.isdisjoint(node.defines):
            wanted.update(node.reads)
    return partial_writes(graph).keys() - wanted


def _write_of(result: Value, makers: Mapping[Value, Any]) -> Write | None:
    node: Any = makers.get(result)
    if _is_selective(node):
        whole = layout.covers(node.args[0]) and node.args[0][1:] == node.updates[0][1:]
        return Write(node.args[0], result, node, node) if whole else None
    if not isinstance(node, Op) or node.op is not torch.ops.aten.as_strided_scatter.default or len(node.args) < 5:
        return None
    old, source, shape, strides, offset = node.args
    if old != old.value.flat():
        return None
    target = View(old.value, tuple(shape), tuple(strides), offset)
    maker: Any = makers.get(source.value)
    picked = _is_selective(maker) and (maker.args[0], maker.updates[0]) == (target, source)
    return Write(target, result, maker if picked else node, node)


def _is_selective(node: Any) -> bool:
    """A mean divides every element by its count."""
    if not isinstance(node, Op) or node.op not in properties.WRITES_SELECTED:
        return False
    return schema.argument(node.op, node.args, node.kwargs, "reduce") != "mean"
