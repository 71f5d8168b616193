"""Keeps a convolutional network's activations with their channels innermost, whatever layout eager gives them.

A convolution's results are moved to that layout, and so is whatever is computed from them. Values that the caller can
see, and operands of operators that have no rule, keep eager's strides.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch

from lockstep import properties
from lockstep.errors import Unsupported
from lockstep.graph import layout, schema, uses
from lockstep.graph.ir import CPU, Graph, Node, Op, Scalar, Value, View, operands
from lockstep.graph.sizes import hint
from lockstep.passes.rules import rule_for

_LARGE_IMAGE = 256  # pixels


def channels_last(graph: Graph, moved: Mapping[Value, View] | None = None) -> Graph:
    """For a backward that is a graph of its own, `moved` has the values that were moved in its forward."""
    return _Rewrite(moved or {}).run(graph)


def channels_last_in_forward(forward: Graph, moved: Mapping[Value, View]) -> tuple[Graph, Mapping[Value, View]]:
    """Also returns what has been moved, since the forward's backwards must read saved values in their new layout."""
    rewrite = _Rewrite(moved)
    return rewrite.run(forward), rewrite.moved


class _Rewrite:
    def __init__(self, moved: Mapping[Value, View]) -> None:
        self.moved = dict(moved)  # a walk of the new value, in the order of the old one's elements

    def run(self, graph: Graph) -> Graph:
        if not self.moved and not any(map(_wants_channels_last, graph.nodes)):
            return graph
        escaping = graph.escaping
        if not escaping.isdisjoint(self.moved):
            raise Unsupported("a gradient is one of the forward's own tensors")
        nodes: list[Node] = []
        restored: dict[Value, Value] = {}
        for node in graph.nodes:
            if _is_convolution(node) or any(value in self.moved for value in node.reads):
                node = self._rewritten(node, escaping, restored, nodes)
            nodes.append(node)
        return replace(graph, nodes=tuple(nodes))

    def _rewritten(
        self, node: Any, escaping: Container[Value], restored: dict[Value, Value], nodes: list[Node]
    ) -> Node:
        follows = not isinstance(node, Op) or _takes_any_layout(node)

        def read(part: Any) -> Any:
            if type(part) not in (View, Scalar) or part.value not in self.moved:
                return part
            if follows and (found := self._in_new_value(part)):
                return found
            if part.value not in restored:
                source = self.moved[part.value]
                copy = layout.new_dense(source.dtype, source.shape)
                nodes.append(Op(torch.ops.aten.clone.default, (source,), {}, (copy,), (), node.where))
                restored[part.value] = copy.value
            return part._replace(value=restored[part.value])

        if not isinstance(node, Op):
            return replace(node, condition=read(node.condition))
        given = uses.with_arguments(node, read)
        if not follows:
            return given
        if _is_convolution(node):  # its other results are the weight's and the bias's gradients
            first, rank = node.results[0], len(node.args[0].shape)
            return replace(given, results=(self._move(first, [0, *range(2, rank), 1], escaping), *node.results[1:]))
        pairs = zip(operands(node.args), operands(given.args), strict=True)
        leaders = [new for old, new in pairs if type(new) is View and old[1:] != new[1:]]

        def placed(result: View | None) -> View | None:
            leader = next((each for each in leaders if result and _can_lead(each, result)), None)
            return self._move(result, layout.memory_order(leader.strides), escaping) if leader else result

        updates = tuple(placed(view) or view for view in node.updates)
        return replace(given, results=tuple(map(placed, node.results)), updates=updates)

    def _in_new_value(self, view: View | Scalar) -> View | None:
        if not isinstance(view, View) or not view.numel:
            return None
        order = layout.memory_order(view.strides)
        walk = layout.compose(self.moved[view.value], layout.walk(view, order))
        found = walk and layout.reshape(walk, [view.shape[dim] for dim in order])
        return found and layout.permute(found, [order.index(dim) for dim in range(len(order))])

    def _move(self, result: View | None, order: list[int], escaping: Container[Value]) -> View | None:
        if result is None or result.value in escaping or not result.numel or not layout.covers(result):
            return result
        moved = layout.new_dense(result.dtype, result.shape, order)
        walk = layout.walk(moved, layout.memory_order(result.strides))
        if layout.is_sequential(walk):
            return result
        self.moved[result.value] = walk
        return moved


def _is_convolution(node: Node) -> bool:
    if not isinstance(node, Op) or node.op not in properties.CONVOLUTION:
        return False
    return node.args[0].value.device == CPU and rule_for(node) is not None


def _wants_channels_last(node: Node) -> bool:
    """A convolution of large images with one tap is as fast in either layout, and alone it is no reason to move."""
    if not isinstance(node, Op) or not _is_convolution(node):
        return False
    kernel = schema.argument(node.op, node.args, node.kwargs, "weight").shape[2:]
    return any(size != 1 for size in kernel) or hint(prod(node.args[0].shape[2:])) < _LARGE_IMAGE


def _takes_any_layout(node: Op) -> bool:
    """Random numbers are dealt out in the order of memory."""
    sees_layout = node.op in properties.SEES_STORAGE or schema.draws_random_numbers(node.op)
    return rule_for(node) is not None and not sees_layout


def _can_lead(operand: View, result: View) -> bool:
    return len(operand.shape) == len(result.shape) and layout.distinct(operand) == operand.numel
