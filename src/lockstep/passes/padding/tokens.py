"""Finds the values that have a part for each token of a batch, starting from the operands of attention.

A view is *by token* if its first two dimensions are the batch and the position in a sequence. It is *aligned* if it
then reads only each token's own part of its value.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from lockstep.graph import layout, loops, uses
from lockstep.graph.ir import Graph, Node, Value, View
from lockstep.graph.loops import POSITION, Attention, Expr, Loop, Matmul, ReduceColumns, ReduceRows, Scatter
from lockstep.graph.sizes import always_below, hint, quotient

QUERY_SIDE = ("query", "out", "top", "total", "grad", "to_query")
KEY_SIDE = ("key", "value", "to_key", "to_value")

Steps = tuple[int, int]  # from one sequence to the next, which is 0 if there is only one, and from token to token


class LoopForm(NamedTuple):
    """A loop with its views by token. `result` has a stride of 0 where it is reduced. `order` is the loop's own."""

    shape: tuple[int, ...]
    body: tuple[Expr, ...]
    result: View | None
    order: list[int]


class ProductForm(NamedTuple):
    """The left operand and the result by token, or if it `sums` over the tokens, the two operands."""

    first: View
    second: View
    sums: bool


class _Digit(NamedTuple):
    """A stretch of a value's addresses that lies inside, between or outside the two that count tokens."""

    stride: int
    size: int


class Tokens:
    def __init__(self, graph: Graph, batch: int, length: int, seeds: Iterable[View], ends: Container[Value]) -> None:
        """The search does not go on from `ends` to their readers."""
        self.sizes = batch, length
        self.steps: dict[Value, Steps] = {}
        self.forms: dict[Node, LoopForm | ProductForm] = {}
        self._digits: dict[tuple[int, Steps], list[_Digit] | None] = {}
        self._packed: dict[tuple[Any, ...], tuple[tuple[int, ...], int] | None] = {}
        self._pending: list[Value] = []
        makers, readers = uses.definers(graph.nodes), uses.readers(graph.nodes)
        for view in seeds:
            self._offer(view)
        while self._pending:
            value = self._pending.pop()
            for node in (makers.get(value), *(() if value in ends else readers.get(value, ()))):
                for pair in loops.takes(node).items() if node else ():
                    for each in pair if value in pair else ():  # a change in place keeps the layout
                        self._offer(self.whole(value)._replace(value=each))
                for view in self._visit(node, value) if node and node not in self.forms else ():
                    self._offer(view)

    def _visit(self, node: Node, value: Value) -> Iterator[View]:
        """Find a node's form from one of its values. Yields its views by token."""
        if isinstance(node, Attention):
            for side in (self.side(node, QUERY_SIDE), self.side(node, KEY_SIDE)):
                yield from side.values() if any(view.value is value for view in side.values()) else ()
        elif isinstance(node, Matmul) and (product := self._product_form(node, value)):
            self.forms[node] = product
            yield from product[:2]
        elif isinstance(node, Loop) and (form := self._loop_form(node, value)):
            self.forms[node] = form
            parts = (part for expr in form.body for part in loops.subexpressions(expr))
            yield from (part for part in (*parts, form.result) if type(part) is View)

    def _offer(self, view: View) -> None:
        value, steps = view.value, self.steps_of(view)
        if value not in self.steps and value is not POSITION and steps[1] and (steps[0] or self.sizes[0] == 1):
            self.steps[value] = steps
            if self.packed_view(view, value, 1):
                self._pending.append(value)
            else:
                del self.steps[value]

    def steps_of(self, view: View) -> Steps:
        return (0 if self.sizes[0] == 1 else view.strides[0], view.strides[1]) if view.shape else (0, 0)

    def digits(self, value: Value) -> list[_Digit] | None:
        """Outermost first."""
        if (key := (value.size, self.steps[value])) not in self._digits:
            counted = sorted(((step, n) for step, n in zip(key[1], self.sizes, strict=True) if step), key=_first_hint)
            starts, ends = [1, *(step * n for step, n in counted)], [*(step for step, _ in counted), value.size]
            found = [_Digit(start, quotient(end, start) or 0) for start, end in zip(starts, ends, strict=True)]
            self._digits[key] = found[::-1] if all(each.size for each in found) else None
        return self._digits[key]

    def whole(self, value: Value) -> View:
        strides, sizes = zip(*self.digits(value) or (), strict=True)
        return View(value, (*self.sizes, *sizes), (*self.steps[value], *strides))

    def is_aligned(self, view: View) -> bool:
        return self.packed_view(view, view.value, 1) is not None

    def packed_view(self, view: View, packed: Value, count: int) -> View | None:
        """An aligned view, as it reads a value that has the parts of `count` tokens one after another."""
        if self.steps.get(view.value) != self.steps_of(view):
            return None
        if (key := (view.value.size, *view[1:])) not in self._packed:  # every layer has the same views
            self._packed[key] = self._packed_layout(view)
        found = self._packed[key]
        return None if found is None else View(packed, (count, *view.shape[2:]), *found)

    def _packed_layout(self, view: View) -> tuple[tuple[int, ...], int] | None:
        """The strides and the offset."""
        if not (digits := self.digits(view.value)):
            return None
        width, *places = layout.dense_strides([1, *(digit.size for digit in digits)])
        highest, rest, strides = [], view.offset, []
        for digit in digits:
            start = 0 if hint(rest) < hint(digit.stride) else quotient(rest, digit.stride)
            if start is None and type(rest) is type(digit.stride) is int:
                start = rest // digit.stride
            if start is None:
                return None
            highest.append(start)
            rest -= start * digit.stride
        offset = sum(start * place for start, place in zip(highest, places, strict=True))
        for size, stride in zip(view.shape[2:], view.strides[2:], strict=True):
            number = next((n for n, digit in enumerate(digits) if hint(digit.stride) <= hint(stride)), -1)
            if (step := quotient(stride, digits[number].stride) if size != 1 and stride else 0) is None:
                return None
            highest[number] += (size - 1) * step
            strides.append(step * places[number])
        if not all(always_below(most, digit.size) for most, digit in zip(highest, digits, strict=True)):
            return None
        return (width, *strides), offset

    def side(self, node: Attention, names: Iterable[str]) -> dict[str, View]:
        """The operands on one side by token, if they have these tokens."""
        views = {name: layout.permute(view, (0, 2, 1, 3)) for name in names if (view := getattr(node, name))}
        return views if all(view.shape[:2] == self.sizes for view in views.values()) else {}

    def _product_form(self, node: Matmul, value: Value) -> ProductForm | None:
        if node.ranks or len(node.out.shape) != 2:
            return None
        batch, length = self.sizes
        by_sequence = hint(self.steps[value][0]) > hint(self.steps[value][1]) or batch == 1

        def by_token(matrix: View) -> View:
            (_, width), (pitch, step) = matrix.shape, matrix.strides
            steps = (length * pitch, pitch) if by_sequence else (pitch, batch * pitch)
            return View(matrix.value, (batch, length, width), (*steps, step), matrix.offset)

        for *pair, sums in ((node.left, node.out, False), (layout.permute(node.left, (1, 0)), node.right, True)):
            first, second = map(by_token, pair)
            if pair[0].shape[0] == batch * length and any(
                v.value is value and self.is_aligned(v) for v in (first, second)
            ):
                return ProductForm(first, second, sums)
        return None

    def _loop_form(self, node: Loop, value: Value) -> LoopForm | None:
        """The bands of a column sum may cut across the sequences. Its form then has no result."""
        form = self._form_with(node, value, _result_of(node))
        return form or (self._form_with(node, value, None) if isinstance(node.action, ReduceColumns) else None)

    def _form_with(self, node: Loop, value: Value, result: View | None) -> LoopForm | None:
        found = (self._token_cuts(view) for view in (result, *node.loads) if view and view.value is value)
        if (token_cuts := next(filter(None, found), None)) is None:
            return None
        counted = [(cut, size) for cut, size in zip(token_cuts, self.sizes, strict=True) if cut]
        cuts = {1, node.size, *node.cuts(), *(each for cut, size in counted for each in (cut, cut * size))}
        cuts.update(loops.cuts_of(result) if result else ())
        if not loops.nests(cuts) or max(cuts, key=hint) != node.size:
            return None
        axes = {inner: outer // inner for outer, inner in pairwise(sorted(cuts, key=hint, reverse=True))}
        if any(axes[cut] != size for cut, size in counted) or token_cuts[0] == token_cuts[1]:
            return None
        axes = axes if token_cuts[0] else {0: 1} | axes
        places = {cut: place for place, cut in enumerate(axes)}
        moved = [places[cut] for cut in (*token_cuts, *(cut for cut in axes if cut not in token_cuts))]

        def by_token(view: View) -> View:
            spread = layout.reshape(view, list(axes.values())) if view.shape else view
            assert spread is not None, "the axes include the view's own"
            return layout.permute(spread, moved) if view.shape else view

        body = tuple(loops.rewrite(expr, by_token, by_token) for expr in node.body)
        shape = tuple(list(axes.values())[place] for place in moved)
        return LoopForm(shape, body, result and by_token(result), [moved.index(n) for n in range(len(moved))])

    def _token_cuts(self, walk: View) -> Steps | None:
        """How many of a loop's counts make a step between sequences, and between tokens."""
        dims = list(zip(walk.shape, walk.strides, layout.dense_strides(walk.shape), strict=True))
        found = []
        for step, count in zip(self.steps[walk.value], self.sizes, strict=True):
            laps = [(size, quotient(step, stride), unit) for size, stride, unit in dims if stride and step]
            fitting = [unit * lap for size, lap, unit in laps if lap and quotient(size, lap * count)]
            if step and not fitting:
                return None
            found.append(fitting[0] if step else 0)
        return found[0], found[1]


def _first_hint(pair: tuple[int, int]) -> int:
    return hint(pair[0])


def _result_of(node: Loop) -> View | None:
    """Where each count goes, if that is affine."""
    if (value := node.result) is None:
        return None
    match node.action:
        case Scatter(_, target):
            return None if node.is_shifted() else target._replace(value=value)
        case ReduceRows(_, width):
            shape, strides = [value.size, width], [1, 0]
        case ReduceColumns(_, width, bands):
            shape, strides = [bands, quotient(node.size, bands * width) or 0, width], [width, 0, 1]
        case _:
            shape, strides = [node.size], [1]
    return loops.uniform_or(layout.walk(View(value, tuple(shape), tuple(strides)))) if prod(shape) else None
