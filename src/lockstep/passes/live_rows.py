"""Computes only the rows that can reach the result: those with a label, or the one token that a classifier reads.

The live rows are gathered, and their number is a measured size. Work that treats rows separately runs on them alone: in
forward whatever nothing else reads, and in backward whatever is zero in every other row. A skipped row adds exactly
zero to every gradient unless it holds an infinity or a NaN. Then eager's gradients are NaN, and these are not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lockstep import properties
from lockstep.graph import layout, schema, uses
from lockstep.graph.ir import Graph, Measure, Node, Op, Value, View, operands
from lockstep.graph.loops import Partition
from lockstep.graph.sizes import LEAST, Undecided, hint, measured, quotient, variable
from lockstep.passes import row_wise
from lockstep.passes.row_wise import Role

aten = torch.ops.aten

# Below these, reordering the rows costs as much as it saves.
_FEWEST_CLASSES = 256
_FEWEST_TOKENS = 8


class _Selection(NamedTuple):
    """The number of live rows, and how to go from a matrix of all rows to one of those, and back with zeros."""

    rows: int
    gather: Callable[[View], View]
    restore: Callable[[View, View], None]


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

    def reads_only_live(self, view: View) -> bool:
        return False

    def select(self, out: _Rewrite) -> _Selection:
        labels = out.emit(aten._to_copy.default, torch.int64, (self.rows,), self.labels)  # or -100 wraps
        skipped = out.emit(aten.eq.Scalar, torch.bool, (self.rows,), labels, self.ignored)
        order, rank, found = (layout.new_dense(torch.int64, (size,)) for size in (self.rows, self.rows, 1))
        out.nodes.append(Partition(skipped.value, order.value, rank.value, found.value, out.where))
        count = out.measure(out.emit(aten.clamp_min.default, torch.int64, (1,), found, LEAST))  # as passes assume
        places = out.emit(aten.masked_fill.Scalar, torch.int64, (self.rows,), rank, skipped, 0)

        def gather(matrix: View) -> View:
            first = order._replace(shape=(count,))
            return out.emit(aten.index_select.default, matrix.dtype, (count, *matrix.shape[1:]), matrix, 0, first)

        def restore(packed: View, whole: View) -> None:
            moved = out.emit(aten.index_select.default, packed.dtype, whole.shape, packed, 0, places)
            out.add(aten.masked_fill.Scalar, whole, moved, View(skipped.value, (self.rows, 1), (1, 0)), 0)

        return _Selection(count, gather, restore)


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

    def reads_only_live(self, view: View) -> bool:
        return _token_of(view) == self

    def select(self, out: _Rewrite) -> _Selection:
        def gather(matrix: View) -> View:
            (_, *rest), (pitch, *steps) = matrix.shape, matrix.strides
            start = matrix.offset + self.place * pitch
            tokens = View(matrix.value, (self.batch, *rest), (self.tokens * pitch, *steps), start)
            return out.emit(aten.clone.default, matrix.dtype, tokens.shape, tokens)

        def restore(packed: View, whole: View) -> None:
            shape = (self.batch, self.tokens, whole.shape[1])
            result = View(whole.value, shape, layout.dense_strides(shape))
            out.add(aten.select_backward.default, result, packed, list(shape), 1, self.place)

        return _Selection(self.batch, gather, restore)


_Choice = _Labelled | _OneToken


def skip_dead_rows(graph: Graph, may_measure: bool = True) -> Graph:
    """A classifier's token needs no measured size, and the rows with a label do."""
    choices = (each for each in _choices(graph) if may_measure or isinstance(each, _OneToken))
    for choice in dict.fromkeys(each for each in choices if not measured(each.rows)):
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
        return (node for node in nodes if isinstance(node, Op) and node not in self.roles)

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
            elif not all(type(view) is View and self.choice.reads_only_live(view) for view in views):
                return False
        return True


class _Rewrite:
    """The forward part waits for the first node that needs it, because the labels may not be ready earlier."""

    def __init__(self, region: _Region) -> None:
        self.region, self.rows = region, region.choice.rows
        self.nodes: list[Node] = []
        self.gathered: dict[View, View] = {}
        self.packed: dict[Value, Value] = {}  # for each of the region's values, that of its live rows
        waiting: list[Op] | None = []
        for node in region.graph.nodes:
            if not isinstance(node, Op):
                self.nodes.append(node)
                continue
            self.where, role = node.where, region.roles.get(node)
            if role and waiting is not None and region.vanishing.isdisjoint((*node.reads, *node.defines)):
                waiting.append(node)
                continue
            reads_rows = any(map(self._is_only_packed, node.reads))
            if waiting is not None and (role or reads_rows):
                self.selection = region.choice.select(self)
                for each in waiting:
                    self._convert(each, region.roles[each])
                waiting = None
            if role or (reads_rows and region.choice.is_loss(node)):
                self._convert(node, role or Role.ROWS)
            else:
                self.nodes.append(uses.with_arguments(node, self._as_packed) if reads_rows else node)

    def add(self, op: Any, result: View, *args: Any) -> View:
        self.nodes.append(Op(op, args, {}, (result,), (), self.where))
        return result

    def emit(self, op: Any, dtype: torch.dtype, shape: tuple[int, ...], *args: Any) -> View:
        return self.add(op, layout.new_dense(dtype, shape), *args)

    def measure(self, count: View) -> int:
        name = f"live{sum(isinstance(node, Measure) for node in self.region.graph.nodes)}"
        self.nodes.append(Measure(count.value, (name,), self.where))
        return variable(name, hint(self.rows), self.rows)

    def _is_only_packed(self, value: Value) -> bool:
        return value in self.region.values and value not in self.region.vanishing

    def _as_packed(self, view: Any) -> Any:
        """A view of nothing but live rows, as it reads them once they are together."""
        if type(view) is not View or not self._is_only_packed(view.value):
            return view
        width = view.numel // self.selection.rows
        return View(self.packed[view.value], view.shape, tuple(1 if stride == 1 else width for stride in view.strides))

    def _live_rows(self, matrix: View) -> View:
        if matrix.value in self.packed and row_wise.reads_by_row(matrix, self.rows):
            return View(self.packed[matrix.value], (self.selection.rows, *matrix.shape[1:]), matrix.strides)
        if matrix not in self.gathered:
            self.gathered[matrix] = self.selection.gather(matrix)
        return self.gathered[matrix]

    def _convert(self, node: Op, role: Role) -> None:
        self.where, count = node.where, self.selection.rows
        by_row = row_wise.row_operands(node, role, self.rows)
        made = {
            view: layout.new_dense(view.dtype, (count, view.shape[-1]))
            for view in row_wise.row_results(node, role, self.rows)
        }

        def read(view: Any) -> Any:
            if type(view) is not View or view not in by_row:
                return view
            matrix = self._live_rows(by_row[view])
            return layout.permute(matrix, (1, 0)) if row_wise.is_transposed(node, role, view) else _like(view, matrix)

        def write(view: Any) -> Any:
            return _like(view, made[view]) if view in made else view

        results, updates = tuple(map(write, node.results)), tuple(map(write, node.updates))
        self.nodes.append(replace(uses.with_arguments(node, read), results=results, updates=updates))
        for view, packed in made.items():
            self.packed[view.value] = packed.value
            if view.value in self.region.vanishing:  # others may need every row. It is dropped later if none does
                self.selection.restore(packed, View(view.value, (self.rows, packed.shape[1]), packed.strides))


def _like(view: View, matrix: View) -> View:
    """The matrix with as many dimensions as the view that it replaces, so that a `dim` argument keeps its meaning."""
    extra = len(view.shape) - len(matrix.shape)
    return matrix._replace(shape=(1,) * extra + matrix.shape, strides=(matrix.numel,) * extra + matrix.strides)
