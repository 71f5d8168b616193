"""Skips the rows of a classification loss whose label is `ignore_index`: most of a masked-language batch.

Where the logits go nowhere but into the loss and its backward, the rows are reordered so that those with a label come
first, and everything from the output projection to its gradients runs on those alone. An ignored row adds exactly
zero to every gradient unless its logits are infinite or NaN. Then eager's gradients are NaN, and these are not.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lockstep.graph import layout, schema
from lockstep.graph.ir import Graph, Live, Node, Op, Value, View, operands
from lockstep.graph.loops import Partition
from lockstep.graph.sizes import hint

aten = torch.ops.aten

_FEWEST_CLASSES = 256  # below this, reordering the rows costs as much as it saves
_ROW_WISE = frozenset({"_log_softmax", "add", "sub", "mul", "div", "tanh", "_to_copy", "clone"})
_LINEAR_IN_FIRST = frozenset({"_log_softmax_backward_data", "mul", "div", "tanh_backward", "_to_copy", "clone"})


@dataclass
class _Region:
    """The operators that touch a rows x classes tensor of one loss."""

    rows: int
    classes: int
    labels: tuple[View, int]
    nodes: dict[Op, None] = field(default_factory=dict)
    values: set[Value] = field(default_factory=set)


def skip_ignored_rows(graph: Graph) -> Graph:
    losses = [node for node in graph.nodes if isinstance(node, Op) and node.op is aten.nll_loss_forward.default]
    for loss in losses:
        if region := _find(graph, loss):
            graph = replace(graph, nodes=tuple(_rewrite(graph.nodes, region, loss)))
    return graph


def _find(graph: Graph, loss: Op) -> _Region | None:
    scores, labels, _, reduction, ignored = loss.args
    if len(scores.shape) != 2 or hint(scores.shape[0]) < 2 or hint(scores.shape[1]) < _FEWEST_CLASSES or not reduction:
        return None
    touching: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in (*node.reads, *node.defines):
            touching[value].append(node)
    region = _Region(scores.shape[0], scores.shape[1], (labels, ignored))
    pending, outside = [scores.value], graph.given | graph.escaping
    while pending:
        value = pending.pop()
        if value in outside or value.dtype not in (torch.float32, torch.float64) or value.size != scores.numel:
            return None
        region.values.add(value)
        for node in touching[value]:
            if not isinstance(node, Op) or node.updates or node.live:
                return None
            region.nodes[node] = None
            if schema.name_of(node.op) in _ROW_WISE | _LINEAR_IN_FIRST | {"nll_loss_backward"}:
                pending += [v for v in (*node.reads, *node.defines) if v.size == value.size and v not in region.values]
    vanishing: set[Value] = set()  # values that are zero in every ignored row
    in_order = [node for node in graph.nodes if isinstance(node, Op) and node in region.nodes]
    return region if all(_is_row_wise(node, region, vanishing) for node in in_order) else None


def _is_row_wise(node: Op, region: _Region, vanishing: set[Value]) -> bool:
    name, (first, *rest) = schema.name_of(node.op), node.args
    views = [view for view in operands((node.args, tuple(node.kwargs.values()), node.results)) if type(view) is View]
    inside = [view for view in views if view.value in region.values]
    if name in ("mm", "addmm"):
        side = _product_side(node, region)
        return side == "makes" or (side is not None and all(view.value in vanishing for view in inside))
    if not all(view.shape[-1:] == (region.classes,) and layout.is_sequential(layout.walk(view)) for view in inside):
        return False
    if name == "sum":
        leading = list(range(len(first.shape) - 1))
        return first.value in vanishing and bool(rest) and rest[0] == leading
    if name in ("nll_loss_forward", "nll_loss_backward"):
        labels, reduction, ignored = (_argument(node, each) for each in ("target", "reduction", "ignore_index"))
        vanishing.update(node.defines if name == "nll_loss_backward" else ())
        return bool(reduction) and (labels, ignored) == region.labels
    if "softmax" in name and _argument(node, "dim") not in (-1, len(first.shape) - 1):
        return False
    if name in _LINEAR_IN_FIRST and type(first) is View and first.value in vanishing:
        vanishing.update(node.defines)
    elif name not in _ROW_WISE:
        return False
    return all(view in inside or _same_in_every_row(view) for view in views)


def _same_in_every_row(view: View) -> bool:
    return all(size == 1 for size in view.shape[:-1])


def _argument(node: Op, name: str) -> Any:
    return schema.argument(node.op, node.args, node.kwargs, name)


def _product_side(node: Op, region: _Region) -> str | None:
    """Whether a product makes the logits, uses their gradient row by row, or sums over its rows on either side."""
    *bias, left, right = node.args
    (result,) = node.results
    matrix = ((region.rows, region.classes), (region.classes, 1), 0)
    inside = [view is not None and view.value in region.values for view in (left, right, result)]
    if node.kwargs or not (layout.blas_layout(left) and layout.blas_layout(right)) or sum(inside) != 1:
        return None
    if result is not None and inside[2]:
        return "makes" if result[1:] == matrix and all(map(_same_in_every_row, bias)) else None
    if bias:
        return None
    if inside[1]:
        return "sums_right" if right[1:] == matrix else None
    return "uses" if left[1:] == matrix else "sums_left" if _transposed(left)[1:] == matrix else None


def _transposed(matrix: View) -> View:
    return layout.permute(matrix, (1, 0))


def _rewrite(nodes: tuple[Node, ...], region: _Region, loss: Op) -> list[Node]:
    """The forward part moves down to the loss, because the labels may not be ready earlier."""
    made: list[Node] = []
    labels, ignored = region.labels
    order, rank = (layout.new_dense(torch.int64, (region.rows,)) for _ in range(2))
    live = Live(Value(torch.int64, 1), region.rows, region.classes)
    reordered: dict[View, View] = {}

    def emit(op: Any, result: View, *args: Any) -> View:
        made.append(Op(op, args, {}, (result,), (), loss.where))
        return result

    def reorder(view: View) -> View:
        if view not in reordered:
            reordered[view] = emit(aten.index_select.default, layout.new_dense(view.dtype, view.shape), view, 0, order)
        return reordered[view]

    def convert(node: Op) -> None:
        name, args = schema.name_of(node.op), list(node.args)
        side = _product_side(node, region) if name in ("mm", "addmm") else None
        if side == "makes":
            args[-2] = reorder(args[-2])
        elif side == "sums_left":
            args[1] = reorder(args[1])
        elif side == "sums_right":
            args[0] = _transposed(reorder(_transposed(args[0])))
        elif name.startswith("nll_loss"):
            args[schema.positions(node.op)["target"]] = reorder(labels)
        node = replace(node, args=tuple(args), live=live._replace(summed=side in ("sums_left", "sums_right")))
        if side != "uses":
            made.append(node)
            return
        (result,) = node.results
        assert result is not None
        partial = layout.new_dense(result.dtype, result.shape)
        made.append(replace(node, results=(partial,)))
        restored = emit(aten.index_select.default, layout.new_dense(result.dtype, result.shape), partial, 0, rank)
        emit(aten.masked_fill.Scalar, result, restored, View(skipped.value, (region.rows, 1), (1, 0)), 0)

    at_loss = nodes.index(loss)
    made += [node for node in nodes[:at_loss] if node not in region.nodes]
    skipped = emit(aten.eq.Scalar, layout.new_dense(torch.bool, labels.shape), labels, ignored)
    made.append(Partition(skipped.value, order.value, rank.value, live.length, loss.where))
    for node in (*(node for node in nodes[:at_loss] if node in region.nodes), *nodes[at_loss:]):
        if isinstance(node, Op) and node in region.nodes:
            convert(node)
        else:
            made.append(node)
    return made
