"""Lazy tensors for writing decomposition rules: an expression over views that all have one shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

import torch

from lockstep.graph import layout, loops
from lockstep.graph.ir import View
from lockstep.graph.loops import POSITION, Apply, Const, Expr, Gather
from lockstep.graph.sizes import Size

_PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


class Decline(Exception):
    """A rule doesn't cover this call, so it stays a library call."""


class Term:
    """Operators need operands of one dtype, which a plain number adopts. A view with no dimensions fits any shape.

    `weak` marks a run-time Python number, for type promotion. `==` keeps its Python meaning: compare with `eq`.
    """

    __slots__ = ("expr", "shape", "weak")

    def __init__(self, expr: Expr, shape: Sequence[int], weak: bool = False) -> None:
        self.expr = expr
        self.shape = tuple(shape)
        self.weak = weak

    @staticmethod
    def of(view: View) -> Term:
        return Term(view, view.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.expr.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def view(self) -> View:
        """An operator's tensor arguments are views, until arithmetic is done on them."""
        assert isinstance(self.expr, View)
        return self.expr if self.expr.shape == self.shape else layout.expand(self.expr, self.shape)

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Term:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return self if is_one(other) else apply("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return self * other

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __abs__(self) -> Term:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return apply("or", self, other)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Term:
        return apply("ge", self, other)

    def eq(self, other: Operand) -> Term:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Term:
        return apply("ne", self, other)

    def to(self, dtype: torch.dtype) -> Term:
        return self if dtype is self.dtype else Term(Apply("cast", dtype, (self.expr,)), self.shape)

    def widened(self) -> Term:
        return self.to(computing_dtype(self.dtype))

    def restride(self, shape: Sequence[int], change: Callable[[View], View]) -> Term:
        def changed(view: View) -> View:
            return change(view) if view.shape else view

        return Term(loops.rewrite(self.expr, changed, changed), shape)

    def expand(self, shape: Sequence[int]) -> Term:
        return self if self.shape == shape else self.restride(shape, lambda view: layout.expand(view, shape))

    def place(self, dims: Sequence[int], ndim: int) -> Term:
        """Make this term's dimensions the given ones of `ndim`. The others have size 1."""

        def spread(values: Sequence[int], filler: int) -> tuple[int, ...]:
            placed = dict(zip(dims, values, strict=True))
            return tuple(placed.get(dim, filler) for dim in range(ndim))

        shape = spread(self.shape, 1)
        return self.restride(shape, lambda view: View(view.value, shape, spread(view.strides, 0), view.offset))

    def drop(self, dims: Sequence[int]) -> Term:
        """Index the given dimensions at 0."""
        return self.permute([dim for dim in range(self.ndim) if dim not in dims])

    def permute(self, order: Sequence[int]) -> Term:
        return self.restride([self.shape[dim] for dim in order], lambda view: layout.permute(view, order))

    def memory_order(self) -> list[int]:
        """The order of dimensions that reads the largest operand sequentially."""
        for part in loops.subexpressions(self.expr):
            if type(part) is View and part.value is not POSITION and layout.distinct(part) == self.numel > 1:
                return layout.memory_order(part.strides)
        return list(range(self.ndim))

    def walk(self, order: Sequence[int]) -> Expr:
        """The body of a loop that visits the dimensions in `order`."""

        def walked(view: View) -> View:
            return loops.uniform_or(layout.walk(view, order)) if view.shape else view

        return loops.rewrite(self.expr, walked, walked)


Operand = Term | float


def is_one(operand: object) -> bool:
    return type(operand) in (int, float) and operand == 1


def constant(number: float, dtype: torch.dtype, shape: Sequence[int] = ()) -> Term:
    if isinstance(number, complex):
        raise Decline
    if type(number) is Size:
        return Term(View(POSITION, (), (), number), shape).to(dtype)
    if dtype.is_floating_point:
        wide = computing_dtype(dtype)
        return Term(Const.of(number, wide), shape).to(dtype)
    if dtype is not torch.bool and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max:
        raise Decline
    return Term(Const.of(number, dtype), shape)


def as_term(operand: Operand, dtype: torch.dtype) -> Term:
    return operand.to(dtype) if isinstance(operand, Term) else constant(operand, dtype)


def fixed(number: Operand) -> float:
    """For a rule whose form depends on a number, which it therefore can't take at run time."""
    if isinstance(number, Term):
        raise Decline
    return number


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            padded = (1,) * (len(result) - len(shape)) + shape
            result = tuple(ours if theirs == 1 else theirs for ours, theirs in zip(result, padded, strict=True))
    return result


def _combine(op: str, dtype: torch.dtype, terms: Sequence[Term]) -> Term:
    shape = broadcast(*[term.shape for term in terms])
    return Term(
        Apply(op, dtype, tuple([term.expand(shape).expr if term.shape else term.expr for term in terms])), shape
    )


def _alike(operands: Sequence[Operand]) -> list[Term]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Term)}
    return [operand if isinstance(operand, Term) else constant(operand, dtype) for operand in operands]


def apply(op: str, *operands: Operand) -> Term:
    terms = _alike(operands)
    dtype = terms[0].dtype
    assert computing_dtype(dtype) is dtype, "widen a 16-bit float before doing arithmetic on it"
    return _combine(op, torch.bool if op in _PREDICATES else dtype, terms)


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    branches = _alike((chosen, otherwise))
    return _combine("where", branches[0].dtype, [condition, *branches])


def position(shape: Sequence[int], dim: int) -> Term:
    """Each element's index along `dim`."""
    return Term.of(View(POSITION, tuple(shape), tuple(int(d == dim % len(shape)) for d in range(len(shape)))))


def gather(source: View, shift: Term) -> Term:
    return Term(Gather(source, shift.expand(source.shape).expr), source.shape)


def computing_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float16 or dtype is torch.bfloat16 else dtype


def promoted_dtype(*operands: Operand) -> torch.dtype:
    """`torch.result_type`: 0-dim tensors, and then numbers, count only if theirs is a higher kind of type."""
    tiers: tuple[list[torch.dtype], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Term) and not operand.weak:
            tiers[0 if operand.shape else 1].append(operand.dtype)
        elif operand.dtype.is_floating_point if isinstance(operand, Term) else isinstance(operand, float):
            tiers[2].append(torch.get_default_dtype())
        else:
            tiers[2].append(torch.bool if isinstance(operand, bool) else torch.int64)
    leaders = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(leaders, key=lambda dtype: 2 if dtype.is_floating_point else dtype is not torch.bool)
