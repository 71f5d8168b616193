"""Pads large 16-bit matrix products with zeros, so that every row starts on a multiple of 16 bytes.

cuBLAS has its fast kernels only for such rows, and a vocabulary seldom has such a size.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import torch

from lockstep.errors import Location
from lockstep.graph import layout, uses
from lockstep.graph.ir import Graph, Node, Op, Value, View
from lockstep.graph.sizes import hint
from lockstep.passes.rules import rule_for
from lockstep.passes.rules.shapes import narrow

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default)
_MULTIPLE = 8
# Below these, copying an operand costs as much as the faster kernel saves.
FEWEST_MULTIPLICATIONS = 1 << 29
SHORTEST_SIDE = 256


def pad_products(graph: Graph) -> Graph:
    shapes = {node: shape for node in graph.nodes if isinstance(node, Op) and (shape := _padded_sides(node))}
    if not shapes:
        return graph
    wanted: dict[Value, list[tuple[View, tuple[int, ...]]]] = {}
    for product, shape in shapes.items():
        for operand, padded in _operands(product, shape):
            wanted.setdefault(operand.value, []).append((operand, padded))
    rewrite, escaping = _Rewrite(), graph.escaping
    for node in graph.nodes:
        rewrite.where = node.where
        if isinstance(node, Op) and node in shapes:
            rewrite.product(node, shapes[node])
        else:
            fuses = isinstance(node, Op) and node.op not in _PRODUCTS and rule_for(node)
            rewrite.nodes.append(uses.with_values(node, rewrite.moved) if fuses else node)
        for value in node.defines:
            if value in wanted and value not in escaping:
                rewrite.move(*wanted[value][0])
    return replace(graph, nodes=tuple(rewrite.nodes))


def _padded_sides(node: Op) -> tuple[int, ...] | None:
    """The rows, depth and columns that a product should have, unless it is best left as it is."""
    if type(node) is not Op or node.op not in _PRODUCTS:
        return None
    (left, right), (result,) = node.args[-2:], node.results
    sides = (*left.shape, right.shape[1])
    hints = list(map(hint, sides))
    large = prod(hints) >= FEWEST_MULTIPLICATIONS and min(hints) >= SHORTEST_SIDE
    if not large or left.dtype not in (torch.float16, torch.bfloat16) or result is None:
        return None
    along_rows = {axes[view.strides[1] == 1] for view, axes in ((left, (0, 1)), (right, (1, 2)), (result, (0, 2)))}
    padded = tuple(
        side + -side % _MULTIPLE if axis in along_rows and type(side) is int else side
        for axis, side in enumerate(sides)
    )
    return padded if padded != sides else None


def _operands(node: Op, sides: tuple[int, ...]) -> list[tuple[View, tuple[int, ...]]]:
    """Each argument with its padded shape. A bias that is broadcast along a side stays so."""
    (rows, depth, columns), (*biases, left, right) = sides, node.args
    found: list[tuple[View, tuple[int, ...]]] = [(left, (rows, depth)), (right, (depth, columns))]
    for bias in biases:
        pairs = zip(bias.shape, (rows, columns)[2 - len(bias.shape) :], strict=True)
        found.insert(0, (bias, tuple(1 if size == 1 else side for size, side in pairs)))
    return found


class _Rewrite:
    where: Location

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.moved: dict[Value, Value] = {}
        self._padded: dict[tuple[View, tuple[int, ...]], View] = {}

    def product(self, node: Op, sides: tuple[int, ...]) -> None:
        (result,) = node.results
        assert result is not None
        args = tuple(self.padded(operand, shape) for operand, shape in _operands(node, sides))
        wider = layout.new_dense(result.dtype, sides[::2], layout.memory_order(result.strides))
        self.nodes.append(replace(node, args=args, results=(wider,)))
        self._emit(aten.clone.default, result, wider._replace(shape=result.shape))

    def move(self, operand: View, shape: tuple[int, ...]) -> None:
        """Pad an operand as soon as it is made. Loops then read the padded copy, so the original is never stored."""
        if operand.shape != shape and layout.covers(operand):
            copy = operand._replace(value=Value(operand.dtype, operand.value.size))
            self._emit(aten.clone.default, copy, self.padded(operand, shape)._replace(shape=operand.shape))
            self.moved[operand.value] = copy.value

    def padded(self, operand: View, shape: tuple[int, ...]) -> View:
        """A matrix and its transpose share one copy."""
        if len(shape) == 2 and hint(operand.strides[0]) < hint(operand.strides[1]):
            return layout.permute(self.padded(layout.permute(operand, (1, 0)), shape[::-1]), (1, 0))
        if (operand, shape) not in self._padded:
            result = operand
            for dim, size in enumerate(shape):
                if size != result.shape[dim]:
                    margin = narrow(result, dim, 0, size - result.shape[dim]).shape
                    zeros = self._emit(aten.zeros.default, layout.new_dense(operand.dtype, margin), list(margin))
                    wider = layout.new_dense(operand.dtype, narrow(result, dim, 0, size).shape)
                    result = self._emit(aten.cat.default, wider, [result, zeros], dim)
            self._padded[operand, shape] = result
        return self._padded[operand, shape]

    def _emit(self, op: Any, result: View, *args: Any) -> View:
        self.nodes.append(Op(op, args, {}, (result,), (), self.where))
        return result
