"""Computes only the rows that can reach the result: those with a label, or the one token that a classifier reads.

The rows are reordered so that the live ones come first. Work that treats rows separately then runs on those alone: in
forward whatever nothing else reads, and in backward whatever is zero in every other row. A skipped row adds exactly
zero to every gradient unless it holds an infinity or a NaN. Then eager's gradients are NaN, and these are not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from lockstep import properties
from lockstep.graph import layout, schema, uses
from lockstep.graph.ir import Graph, Live, Node, Op, Value, View, operands
from lockstep.graph.loops import Partition
from lockstep.graph.sizes import Undecided, hint, measured, quotient
from lockstep.passes import row_wise
from lockstep.passes.row_wise import Role

aten = torch.ops.aten

# Below these, reordering the rows costs as much as it saves.
_FEWEST_CLASSES = 256
_FEWEST_TOKENS = 8


class _Labelled(NamedTuple):
    """The rows whose label is not `ignored`."""

    rows: int
    labels: View
    ignored: int

    def is_loss(self, node: Op) -> bool:
        if node.op not in (aten.nll_loss_forward.default, aten.nll_loss_backward.default):
            return False
        names = ("target", "ignore_index", "reduction")
        labels, ignored, reduction = (schema.argument(node.op, node.args, node.kwargs, name) for name in names)
        return (labels, ignored) == (self.labels, self.ignored) and bool(reduction)

    def makes_zeros(self, node: Op) -> bool:
        return False

    def packed(self, view: View) -> View | None:
        return None

    def skipped(self, emit: Callable[..., View]) -> View:
        labels = emit(aten._to_copy.default, layout.new_dense(torch.int64, (self.rows,)), self.labels)  # or -100 wraps
        return emit(aten.eq.Scalar, layout.new_dense(torch.bool, (self.rows,)), labels, self.ignored)


class _OneToken(NamedTuple):
    """Row `place` of each of `batch` runs of `tokens` rows."""

    batch: int
    tokens: int
    place: int

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    def is_loss(self, node: Op) -> bool:
        return False

    def makes_zeros(self, node: Op) -> bool:
        if node.op is not aten.select_backward.default:
            return False
        _, shape, dim, index = node.args
        return (*shape[:-1], dim) == (self.batch, self.tokens, 1) and self.place in (index, index + self.tokens)

    def packed(self, view: View) -> View | None:
        """A view of nothing but live rows, as it reads them once they come first."""
        if _token_of(view) != self:
            return None
        width = view.numel // self.batch
        return View(view.value, view.shape, tuple(1 if stride == 1 else width for stride in view.strides))

    def skipped(self, emit: Callable[..., View]) -> View:
        places = emit(aten.arange.default, layout.new_dense(torch.int64, (self.tokens,)), self.tokens)
        shape = (self.batch, self.tokens)
        return emit(aten.ne.Scalar, layout.new_dense(torch.bool, shape), layout.expand(places, shape), self.place)


_Choice = _Labelled | _OneToken


def skip_dead_rows(graph: Graph) -> Graph:
    for choice in dict.fromkeys(each for each in _choices(graph) if not measured(each.rows)):
        with suppress(Undecided):  # skipping is worth less than keeping the sizes symbolic
            region = _Region(graph, choice)
            if any(role is not Role.ROWS for role in region.roles.values()):  # else there is no product to save
                graph = replace(graph, nodes=tuple(_Rewrite(region).nodes))
    return graph


def _choices(graph: Graph) -> Iterator[_Choice]:
    tokens: dict[Value, set[_OneToken | None]] = defaultdict(set)
    for node in graph.nodes:
        if not isinstance(node, Op):
            continue
        if node.op is aten.nll_loss_forward.default:
            scores, labels, _, reduction, ignored = node.args
            wide = len(scores.shape) == 2 and hint(scores.shape[0]) > 1 and hint(scores.shape[1]) >= _FEWEST_CLASSES
            if wide and reduction and scores.dtype in row_wise.DTYPES:
                yield _Labelled(scores.shape[0], labels, ignored)
        for view in operands(node.args):
            if type(view) is View and len(view.shape) == 2 and view.numel != view.value.size:
                tokens[view.value].add(_token_of(view))
    yield from (token for found in tokens.values() if len(found) == 1 for token in found if token)


def _token_of(view: View) -> _OneToken | None:
    if len(view.shape) != 2 or 1 not in view.strides or not view.numel:
        return None
    ordered = view if view.strides[1] == 1 else layout.permute(view, (1, 0))
    (batch, width), pitch = ordered.shape, ordered.strides[0]
    tokens, index = quotient(pitch, width), quotient(view.offset, width)
    if tokens is None or index is None or hint(tokens) < _FEWEST_TOKENS or batch * pitch != view.value.size:
        return None
    return _OneToken(batch, tokens, index) if width != 1 else None


class _Region:
    """The nodes that will run on live rows alone, and the values of which they compute only those."""

    def __init__(self, graph: Graph, choice: _Choice) -> None:
        self.graph, self.choice = graph, choice
        self.roles: dict[Op, Role] = {}
        self.vanishing: set[Value] = set()  # zero in every other row
        self.values: set[Value] = set()
        self.readers = uses.readers(graph.nodes)
        self._follow_zeros()
        self._follow_demand()

    def _candidates(self, nodes: Any) -> Iterator[Op]:
        return (node for node in nodes if isinstance(node, Op) and node.live is None and node not in self.roles)

    def _add(self, node: Op, role: Role) -> list[Value]:
        made = [view.value for view in row_wise.row_results(node, role, self.choice.rows)]
        self.roles[node] = role
        self.values.update(made)
        return made

    def _follow_zeros(self) -> None:
        rows = self.choice.rows
        for node in self._candidates(self.graph.nodes):
            if self.choice.makes_zeros(node) and row_wise.is_whole(node.results[0], rows):
                self.vanishing.update(node.defines)
            elif self.choice.is_loss(node) and node.op is aten.nll_loss_backward.default:
                if row_wise.is_whole(node.results[0], rows):
                    self.vanishing.update(self._add(node, Role.ROWS))
            elif not self.vanishing.isdisjoint(node.reads) and (role := row_wise.on_zeros(node, rows, self.vanishing)):
                self.vanishing.update(self._add(node, role))

    def _follow_demand(self) -> None:
        rows, escaping = self.choice.rows, self.graph.escaping
        for node in self._candidates(reversed(self.graph.nodes)):
            read = [value for value in node.defines if value in self.readers]
            if read and escaping.isdisjoint(node.defines) and all(map(self._only_live_rows_are_read, read)):
                role = row_wise.role_of(node, rows)
                if role in (Role.ROWS, Role.PRODUCT):
                    self._add(node, role)

    def _only_live_rows_are_read(self, value: Value) -> bool:
        for reader in self.readers[value]:
            if not isinstance(reader, Op) or reader.op in properties.SEES_STORAGE:
                return False
            views = [view for view in reader.operands if view.value is value]
            if reader in self.roles or self.choice.is_loss(reader):
                by_row = row_wise.row_operands(reader, self.roles.get(reader, Role.ROWS), self.choice.rows)
                if not all(view in by_row and row_wise.reads_by_row(by_row[view], self.choice.rows) for view in views):
                    return False
            elif not all(type(view) is View and self.choice.packed(view) for view in views):
                return False
        return True


class _Rewrite:
    """The forward part waits for the first node that needs it, because the labels may not be ready earlier."""

    def __init__(self, region: _Region) -> None:
        self.region, self.choice, self.rows = region, region.choice, region.choice.rows
        self.nodes: list[Node] = []
        self.order, self.rank = (layout.new_dense(torch.int64, (self.rows,)) for _ in range(2))
        self.count = Value(torch.int64, 1)
        self.skipped: View | None = None
        self.gathered: dict[View, View] = {}
        self.packed: dict[Value, Value] = {}  # for a vanishing value, of which others may need every row
        waiting: list[Op] = []
        for node in region.graph.nodes:
            if not isinstance(node, Op):
                self.nodes.append(node)
                continue
            self.where, role = node.where, region.roles.get(node)
            if role and self.skipped is None and region.vanishing.isdisjoint((*node.reads, *node.defines)):
                waiting.append(node)
                continue
            reads_rows = any(value in region.values and value not in region.vanishing for value in node.reads)
            if self.skipped is None and (role or reads_rows):
                self.skipped = self.choice.skipped(self._emit)
                self.nodes.append(
                    Partition(self.skipped.value, self.order.value, self.rank.value, self.count, node.where)
                )
                for each in waiting:
                    self._convert(each, region.roles[each])
            if role or (reads_rows and self.choice.is_loss(node)):
                self._convert(node, role or Role.ROWS)
            else:
                self.nodes.append(uses.with_arguments(node, self._as_packed) if reads_rows else node)

    def _emit(self, op: Any, result: View, *args: Any, live: Live | None = None) -> View:
        self.nodes.append(Op(op, args, {}, (result,), (), self.where, live))
        return result

    def _as_packed(self, view: Any) -> Any:
        inside = type(view) is View and view.value in self.region.values and view.value not in self.region.vanishing
        return (self.choice.packed(view) or view) if inside else view

    def _live(self, width: int) -> Live | None:
        """One number to a row is computed for every row, from whatever is there."""
        return None if width == 1 else Live(self.count, self.rows, width)

    def _gather(self, matrix: View) -> View:
        if matrix.value in self.region.values and row_wise.reads_by_row(matrix, self.rows):
            return matrix._replace(value=self.packed.get(matrix.value, matrix.value))
        if matrix not in self.gathered:
            result, live = layout.new_dense(matrix.dtype, matrix.shape), self._live(prod(matrix.shape[1:]))
            self.gathered[matrix] = self._emit(aten.index_select.default, result, matrix, 0, self.order, live=live)
        return self.gathered[matrix]

    def _convert(self, node: Op, role: Role) -> None:
        self.where = node.where
        by_row = row_wise.row_operands(node, role, self.rows)
        made = row_wise.row_results(node, role, self.rows)

        def read(view: Any) -> Any:
            if type(view) is not View or view not in by_row:
                return view
            matrix = self._gather(by_row[view])
            if row_wise.is_transposed(node, role, view):
                return layout.permute(matrix, (1, 0))
            return layout.reshape(matrix, view.shape) or matrix

        def write(view: View | None) -> Any:
            if view not in made or view.value not in self.region.vanishing:
                return view
            return view._replace(value=self.packed.setdefault(view.value, Value(view.dtype, view.value.size)))

        wide = by_row.values() if role is not Role.PRODUCT else ()
        width = max((view.numel // self.rows for view in (*wide, *made)), key=hint)
        live = self._live(width) if role is Role.ROWS else Live(self.count, self.rows, width, role is Role.SUMMED)
        results, updates = tuple(map(write, node.results)), tuple(map(write, node.updates))
        self.nodes.append(replace(uses.with_arguments(node, read), results=results, updates=updates, live=live))
        for view in made:
            if view.value in self.packed:
                self._restore(view)

    def _restore(self, view: View) -> None:
        """Every row of a vanishing value, in its own order. It is dropped later if nothing reads it."""
        assert self.skipped is not None
        shape = (self.rows, view.numel // self.rows)
        packed, whole = (View(value, shape, (shape[1], 1)) for value in (self.packed[view.value], view.value))
        moved = self._emit(aten.index_select.default, layout.new_dense(view.dtype, shape), packed, 0, self.rank)
        self._emit(aten.masked_fill.Scalar, whole, moved, View(self.skipped.value, (self.rows, 1), (1, 0)), 0)
