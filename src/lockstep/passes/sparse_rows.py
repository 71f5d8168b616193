"""Keeps the gradient of a large embedding as the few rows that were looked up, with no table of zeros.

The gradient becomes a lookup in those rows, which its readers, such as clipping and the optimizer, do for themselves.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from lockstep.graph import layout, schema, uses
from lockstep.graph.ir import Graph, Node, Op, View
from lockstep.graph.sizes import hint
from lockstep.passes.rules import rule_for

aten = torch.ops.aten

_SPARSITY = 4  # rows in the table for each lookup
_FEWEST_ELEMENTS = 1 << 16


def keep_rows_sparse(graph: Graph) -> Graph:
    """A gradient that escapes must be dense. One that is added to another is better scattered into that."""
    operators = [node for node in graph.nodes if isinstance(node, Op)]
    candidates = [node for node in operators if node.op is aten.embedding_dense_backward.default and _is_sparse(node)]
    if not candidates:
        return graph
    summed = [node for node in operators if schema.name_of(node.op) in ("add", "add_") and "alpha" not in node.kwargs]
    dense = graph.escaping.union(*(node.reads for node in summed))
    replaced: dict[Node, list[Op]] = {}
    for node in (node for node in candidates if dense.isdisjoint(node.defines)):
        slots, gradient = _by_slot(node)
        replaced[node] = [*gradient, *replaced.get(node, [node])[1:]]
        # Finding the slots can fail, and nothing may be updated before that, so it follows the forward's lookup.
        lookup = next(each for each in operators if node.args[1].value in each.reads)
        earlier = replaced.get(lookup, [lookup])
        replaced[lookup] = [*slots, *earlier] if lookup is node else [*earlier, *slots]
    return uses.spliced(graph, replaced)


def _is_sparse(node: Op) -> bool:
    _, ids, rows, *_ = node.args
    large = hint(node.defines[0].size) >= _FEWEST_ELEMENTS and hint(rows) >= _SPARSITY * hint(ids.numel)
    return large and rule_for(node) is not None


def _by_slot(node: Op) -> tuple[list[Op], list[Op]]:
    """Each row that was looked up gets the slot of one of its lookups. All others get a last slot, of zeros."""
    grad, ids, rows, padding, by_frequency = node.args
    nodes: list[Op] = []

    def emit(op: Any, dtype: torch.dtype, shape: tuple[int, ...], *args: Any) -> View:
        nodes.append(Op(op, args, {}, (result := layout.new_dense(dtype, shape),), (), node.where))
        return result

    places = emit(aten.arange.default, torch.int64, (ids.numel,), ids.numel)
    places = View(places.value, ids.shape, layout.dense_strides(ids.shape))
    unused = emit(aten.full.default, torch.int64, (rows,), [rows], ids.numel)
    slots = emit(aten.index_put.default, torch.int64, (rows,), unused, [ids], places)
    targets = emit(aten.index.Tensor, torch.int64, ids.shape, slots, [ids])
    if padding >= 0:
        slots = emit(aten.select_scatter.default, torch.int64, (rows,), slots, View(unused.value, (), ()), 0, padding)
    compact = emit(node.op, grad.dtype, (ids.numel + 1, grad.shape[-1]), grad, targets, ids.numel + 1, -1, by_frequency)
    return nodes[:-1], [nodes[-1], replace(node, op=aten.embedding.default, args=(compact, slots))]
