"""Rules for matrix products. The bias is a separate loop, so that it fuses with whatever follows."""

from __future__ import annotations

from functools import reduce

import torch

from lockstep.graph import layout
from lockstep.graph.ir import Value, View
from lockstep.graph.loops import Matmul
from lockstep.graph.sizes import hint
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.rules.shapes import narrow
from lockstep.passes.terms import Decline, Term, computing_dtype

_SHALLOW = 4  # steps of depth


def multipliable(out: Emitter, x: Term) -> View:
    """`x` in a dtype that products are generated for."""
    if x.dtype in out.abilities.widened:
        return out.store(x.widened(), layout.new_dense(torch.float32, x.shape, x.memory_order()))
    if x.dtype not in (torch.float32, torch.float64):
        raise Decline
    return x.view


def multiply(
    out: Emitter, left: View, right: View, result: View, ranks: tuple[int, int, int], adds: bool = False
) -> Value:
    """A product with several dimensions to an axis, written to `result` or added to it. Returns the new value."""
    rows, columns, depth = ranks
    batch = len(result.shape) - rows - columns

    def flipped(view: View, first: int) -> View:
        return layout.permute(
            view, [*range(batch), *range(batch + first, len(view.shape)), *range(batch, batch + first)]
        )

    if result.strides[-1] != 1 and 1 in result.strides[batch : batch + rows]:  # vectors run along the columns
        left, right, result, ranks = (
            flipped(right, depth),
            flipped(left, rows),
            flipped(result, rows),
            (columns, rows, depth),
        )
    value = Value(result.dtype, result.value.size)
    out.nodes.append(
        Matmul(left, right, result._replace(value=value), out.where, ranks, result.value if adds else None)
    )
    return value


def _operand(out: Emitter, matrix: Term) -> View:
    view = multipliable(out, matrix)
    return view if layout.blas_layout(view) else out.store(Term.of(view))


def _has_few_rows(out: Emitter, left: Term, right: Term) -> bool:
    """For 16-bit floats. Rows that may grow are left to the library where the CPU has instructions for them."""
    rows = left.shape[-2]
    if right.dtype not in (torch.bfloat16, torch.float16) or not 0 < hint(rows) <= out.abilities.few_rows:
        return False
    return (type(rows) is int or right.dtype in out.abilities.widened) and bool(layout.blas_layout(right.view))


def _as_loops(out: Emitter, left: Term, right: Term) -> Term | None:
    """A tile would be mostly idle for one column or a few steps of depth, and loops fuse with their neighbours."""
    last, depth = left.ndim - 1, left.shape[-1]
    if not out.abilities.products or not computing_dtype(left.dtype).is_floating_point or depth == 0:
        return None
    if type(depth) is int and depth <= _SHALLOW:
        rows = right.view if 1 in (right.view.strides[-1], right.shape[-1]) else out.store(right)
        steps = ((narrow(left.view, last, step, 1), narrow(rows, last - 1, step, 1)) for step in range(depth))
        return reduce(Term.__add__, (Term.of(a).widened() * Term.of(b).widened() for a, b in steps)) + 0.0
    if right.shape[-1] == 1:
        return out.sum(left.widened() * right.permute([*range(last - 1), last, last - 1]).widened(), [last])
    return None


@rule("mm.default", "mm.out", "bmm.default", "bmm.out")
def _product(out: Emitter, left: Term, right: Term) -> Term:
    if left.dtype is not out.dtype or max(map(hint, (*left.shape, *right.shape))) >= 1 << 31:
        raise Decline
    if (thin := _as_loops(out, left, right)) is not None:
        return thin
    if _has_few_rows(out, left, right):
        first, second = out.store(left.widened(), layout.new_dense(torch.float32, left.shape)), right.view
    else:
        first, second = _operand(out, left), _operand(out, right)
    result = layout.new_dense(first.dtype, (*left.shape[:-1], right.shape[-1]))
    out.nodes.append(Matmul(first, second, result, out.where))
    return Term.of(result)


@rule("addmm.default", "addmm.out", "baddbmm.default", "baddbmm.out")
def _product_with_bias(out: Emitter, bias: Term, left: Term, right: Term, beta: float = 1, alpha: float = 1) -> Term:
    if alpha == 0:
        raise Decline  # eager then ignores the matrices, NaN included
    product = _product(out, left, right) * alpha
    return product if beta == 0 else product + bias.widened() * beta
