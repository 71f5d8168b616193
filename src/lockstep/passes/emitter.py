"""What a decomposition rule calls to turn terms into loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import inf, isqrt, prod
from typing import NamedTuple

import torch

from lockstep.errors import Location
from lockstep.graph import layout, loops
from lockstep.graph.ir import Failure, Node, Op, Value, View
from lockstep.graph.loops import STORE, Apply, Assert, Expr, Loop, ReduceColumns, ReduceRows, Scatter
from lockstep.graph.sizes import Size, hint, upper_bound
from lockstep.passes.terms import Decline, Term, apply, constant, gather, where

# A reduction is cut into parts so that threads can share it. The cuts depend on sizes alone, never on the machine.
_LONG_ROW = 1 << 15
_PART_OF_ROW = 1 << 11
_MOST_BAND_ROWS = 512  # this also bounds the rounding error of a running sum
_SHORT_ROW, _WORTH_UNROLLING = 8, 1 << 14  # elements of a row, and of all the rows


class Abilities(NamedTuple):
    """What a code generator offers, and how finely it wants reductions cut."""

    products: bool = False  # with any strides and several dimensions to an axis, and attention
    widened: tuple[torch.dtype, ...] = ()  # the 16-bit floats that are best multiplied as float32
    paired: tuple[torch.dtype, ...] = ()  # those of them that `narrow.py` gives back to plain products
    accepts: Callable[[Node], bool] = lambda node: True  # a rule that gives any other node leaves a library call
    enough_parts: int = 64  # of a reduction, to keep the machine busy
    fewest_band_rows: int = 32
    rounds_scalars: bool = False  # to the 16-bit float of the other operands, as eager does on a CPU
    exact_exponents: bool = False  # whether eager raises float32 to a number that it has not rounded to float32
    writes_parts: bool = False  # of an input, with a scatter into its own memory
    searches: bool = False  # whether a binary search is better as loops than as a library call
    largest_rewrite: float = inf  # bytes of an input that are copied, and written back, for a library call to change
    few_rows: int = 0  # a product with no more than these reads a 16-bit right operand as it is


BASIC = Abilities()


class Emitter:
    """Collects the loops for one operator call. `results` are the views that the call must define.

    If `target` is set, the call works in place on that part of an input, and its scatters go straight there.
    """

    def __init__(self, where: Location, abilities: Abilities = BASIC) -> None:
        self.where = where
        self.abilities = abilities
        self.target: View | None = None
        self.results: list[View | None] = []
        self.nodes: list[Node] = []

    @staticmethod
    def for_call(node: Op, abilities: Abilities, target: View | None = None) -> Emitter:
        out = Emitter(node.where, abilities)
        results: list[View | None] = [*node.results, *node.updates] if any(node.results) else [*node.updates]
        out.target, out.results = target, [target] if target else results
        return out

    @property
    def out(self) -> View:
        return next(view for view in self.results if view is not None)

    @property
    def dtype(self) -> torch.dtype:
        return self.out.dtype

    def store(self, term: Term, like: View | None = None) -> View:
        """Compute `term` into a new value, laid out as `like` or else contiguously."""
        like = like or layout.new_dense(term.dtype, term.shape)
        body = term.to(like.dtype).expand(like.shape).walk(layout.memory_order(like.strides))
        self.nodes.append(Loop(STORE, like.numel, (body,), like.value, self.where))
        return like

    def require(self, condition: Term, reason: str) -> None:
        failure = Failure(f"{reason} at {self.where}")
        self.nodes.append(
            Loop(Assert(failure), condition.numel, (condition.walk(condition.memory_order()),), None, self.where)
        )

    def index(self, index: Term, size: int, wraps: bool = False, ignored: Term | None = None) -> Term:
        """`index` as int64 in `range(size)`. Any other value stops the program, and reads as 0 until it has stopped."""
        if index.dtype.is_floating_point or index.dtype in (torch.bool, torch.uint8):
            raise Decline
        index = index.to(torch.int64)
        if wraps:
            index = where(index < 0, index + size, index)
        valid = (index >= 0) & (index < size)
        self.require(valid if ignored is None else valid | ignored, "an index is out of range")
        return where(valid, index, 0)

    def fresh(self, term: Term | None = None) -> View:
        """A new value laid out as the call's result, for scatters to fill. With no term it starts undefined."""
        view = View(Value(self.dtype, self.out.value.size), *self.out[1:])
        return view if term is None else self.store(term, view)

    def scatter(
        self,
        target: View,
        source: Term,
        shift: Term | None = None,
        combine: str | None = None,
        regroups: bool = False,
        mask: Term | None = None,
        apart: bool = False,
    ) -> Value:
        """Write into `target`, whose value must come from `fresh` or an earlier scatter, and return the new value.

        `apart` promises that `target` steps along some of the result's dimensions, and `shift` only along the others.
        """
        order = layout.memory_order(target.strides) if shift is None else range(len(target.shape))
        if combine is not None and target.dtype in (torch.float16, torch.bfloat16):
            if self.target is None or shift is None:
                raise Decline
            # The running totals are float32, in a value of which only the elements that they need are ever touched.
            totals = target._replace(value=Value(torch.float32, target.value.size))
            totals = totals._replace(value=self.scatter(totals, gather(target, shift), shift))
            totals = totals._replace(value=self.scatter(totals, source, shift, combine))
            return self.scatter(target, gather(totals, shift), shift)
        terms = [source.to(target.dtype), shift or constant(0, torch.int64), *([mask] if mask else [])]
        if self.target:
            terms = [Term.of(self.store(term)) if _reads(term, target.value) else term for term in terms]
        body = tuple(term.expand(target.shape).walk(order) for term in terms)
        result = Value(target.dtype, target.value.size)
        apart = apart and layout.is_disjoint(layout.walk(self.out), self.out.numel)
        action = Scatter(combine, loops.uniform_or(layout.walk(target, order)), regroups, apart)
        self.nodes.append(Loop(action, target.numel, body, result, self.where))
        return result

    def filled(self, value: Value) -> Term:
        """A value that began as `fresh`, as the call's result."""
        return Term.of(View(value, *self.out[1:]))

    def sum(self, term: Term, dims: Iterable[int] | None = None) -> Term:
        return self.reduce("add", term, dims)

    def mean(self, term: Term, dims: Iterable[int] | None = None) -> Term:
        total = self.sum(term, dims)
        return total / (term.numel // total.numel)

    def reduce(
        self, combine: str, term: Term, dims: Iterable[int] | None = None, order: Sequence[int] | None = None
    ) -> Term:
        """Combine along `dims`, or all dimensions. They stay in the result with size 1. The loops nest in `order`."""
        reduced = set(range(term.ndim) if dims is None else dims)
        order, dtype = order or term.memory_order(), term.dtype
        while True:
            live = [dim for dim in order if term.shape[dim] != 1]
            stop = max((place + 1 for place, dim in enumerate(live) if dim in reduced), default=0)
            if not stop:
                return term.to(dtype)
            start = max((place + 1 for place, dim in enumerate(live[:stop]) if dim not in reduced), default=0)
            sizes = [term.shape[dim] for dim in live]
            if stop == len(live) and self._is_short(sizes[-1], term.numel):
                term = self._unrolled(combine, term, live[-1], order)
                continue
            value = self._reduce_run(
                combine, term.walk(order), prod(sizes[:start]), sizes[start:stop], prod(sizes[stop:])
            )
            shape = tuple(1 if dim in live[start:stop] else size for dim, size in enumerate(term.shape))
            term = Term.of(View(value, shape, layout.dense_strides(shape, order)))

    def _is_short(self, row: int, numel: int) -> bool:
        return self.abilities.products and type(row) is int and row <= _SHORT_ROW and hint(numel) >= _WORTH_UNROLLING

    def _unrolled(self, combine: str, term: Term, dim: int, order: Sequence[int]) -> Term:
        """A row that can't fill a vector is combined an element at a time, so that vectors run across the rows."""
        shape = (*term.shape[:dim], 1, *term.shape[dim + 1 :])

        def element(at: int, view: View) -> View:
            return view._replace(shape=shape, offset=view.offset + at * view.strides[dim])

        parts = (term.restride(shape, partial(element, at)).widened() for at in range(term.shape[dim]))
        total = reduce(partial(apply, combine), parts)
        return Term.of(self.store(total, layout.new_dense(term.dtype, shape, order)))

    def _reduce_run(self, combine: str, body: Expr, outer: int, run: Sequence[int], width: int) -> Value:
        """Reduce the middle of a space of `outer` x `run` x `width`."""
        count = prod(run)
        action: ReduceRows | ReduceColumns
        if width == 1:
            row = _part_of_row(run) if hint(count) >= _LONG_ROW and hint(outer) < self.abilities.enough_parts else count
            parts, action = count // row, ReduceRows(combine, row)
        else:
            is_unbounded = type(most := upper_bound(count)) is Size
            rows = hint(count) if is_unbounded else most
            wanted = max(
                min(rows // self.abilities.fewest_band_rows, self.abilities.enough_parts // hint(outer)),
                rows // _MOST_BAND_ROWS,
            )
            if is_unbounded and type(outer) is not Size:  # there may be many more rows in another call
                wanted = max(wanted, self.abilities.enough_parts // 4 // outer)
            parts = wanted if wanted > 2 else 1
            if is_unbounded and combine == "add" and body.dtype is torch.float32:
                body = Apply("cast", torch.float64, (body,))  # since nothing bounds a band's length
            action = ReduceColumns(combine, width, outer * parts)
        result = Value(body.dtype, outer * parts * width)
        self.nodes.append(Loop(action, outer * count * width, (body,), result, self.where))
        return result if parts == 1 else self._reduce_run(combine, result.flat(), outer, [parts], width)


def _reads(term: Term, value: Value) -> bool:
    return any(type(part) is View and part.value is value for part in loops.subexpressions(term.expr))


def _part_of_row(sizes: Sequence[int]) -> int:
    """The shortest long-enough piece of a row that lines up with its dimensions."""
    inner = 1
    for size in reversed(sizes):
        if hint(inner * size) >= _PART_OF_ROW:
            if type(size) is Size:
                return inner if hint(inner) >= _PART_OF_ROW // 32 else inner * size
            small = [divisor for divisor in range(1, isqrt(size) + 1) if size % divisor == 0]
            divisors = small + [size // divisor for divisor in small]
            return inner * min(divisor for divisor in divisors if hint(inner) * divisor >= _PART_OF_ROW)
        inner *= size
    return inner
