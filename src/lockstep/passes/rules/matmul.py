"""Rules for matrix products. The bias is a separate loop, so that it fuses with whatever follows."""

from __future__ import annotations

import torch

from lockstep.graph import layout
from lockstep.graph.ir import View
from lockstep.graph.loops import Matmul
from lockstep.graph.sizes import hint
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Term


def _operand(out: Emitter, matrix: Term) -> View:
    return matrix.view if layout.blas_layout(matrix.view) else out.store(matrix)


@rule("mm.default", "mm.out", "bmm.default", "bmm.out")
def _product(out: Emitter, left: Term, right: Term) -> Term:
    if out.dtype not in (torch.float32, torch.float64) or max(map(hint, (*left.shape, *right.shape))) >= 1 << 31:
        raise Decline
    result = layout.new_dense(out.dtype, (*left.shape[:-1], right.shape[-1]))
    out.nodes.append(Matmul(_operand(out, left), _operand(out, right), result, out.where))
    return Term.of(result)


@rule("addmm.default", "addmm.out", "baddbmm.default", "baddbmm.out")
def _product_with_bias(out: Emitter, bias: Term, left: Term, right: Term, beta: float = 1, alpha: float = 1) -> Term:
    if alpha == 0:
        raise Decline  # eager then ignores the matrices, NaN included
    product = _product(out, left, right) * alpha
    return product if beta == 0 else product + bias * beta
