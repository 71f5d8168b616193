"""Rules for the negative log-likelihood loss."""

from __future__ import annotations

import torch

from lockstep.graph.ir import View
from lockstep.graph.sizes import hint
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Term, computing_dtype, constant, gather, position, where

NONE, MEAN, SUM = range(3)


def reduced(out: Emitter, losses: Term, reduction: int) -> Term:
    if reduction == NONE:
        return losses
    return (out.mean if reduction == MEAN else out.sum)(losses).drop(range(losses.ndim))


class _Labels:
    """Class indices, spread against the scores `x` so that one comparison picks each sample's class."""

    def __init__(self, out: Emitter, x: Term, target: Term, weight: Term | None, ignore_index: int) -> None:
        self.class_dim = min(1, x.ndim - 1)
        classes = x.shape[self.class_dim]
        if hint(classes) >= 1 << 31 or target.ndim != x.ndim - 1:
            raise Decline
        self.samples = [dim for dim in range(x.ndim) if dim != self.class_dim]
        target = target.to(torch.int64).place(self.samples, x.ndim)
        self.ignored = target.eq(ignore_index)
        index = out.index(target, classes, ignored=self.ignored)
        self.chosen = (
            position(x.shape, self.class_dim).to(torch.int32).eq(where(self.ignored, -1, index).to(torch.int32))
        )
        self.weight = constant(1, computing_dtype(x.dtype))
        if weight is not None:
            table = View(weight.view.value, target.shape, (0,) * x.ndim, weight.view.offset)
            self.weight = gather(table, index * weight.view.strides[0]).widened()


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    out: Emitter, x: Term, target: Term, weight: Term | None, reduction: int, ignore_index: int
) -> tuple[Term, Term]:
    """Picks with a masked sum, not a gather, so that the log-softmax before it need not be stored."""
    labels = _Labels(out, x, target, weight, ignore_index)
    total = out.sum(where(labels.ignored, 0, labels.weight)).drop(range(x.ndim))
    picked = out.sum(where(labels.chosen, x.widened(), 0), [labels.class_dim])
    losses = where(labels.ignored, 0, -picked * labels.weight).drop([labels.class_dim])
    if reduction == NONE:
        return losses, total if x.ndim == 1 else constant(0, out.dtype)
    return reduced(out, losses, SUM) / total if reduction == MEAN else reduced(out, losses, SUM), total


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    out: Emitter, grad: Term, x: Term, target: Term, weight: Term | None, reduction: int, ignore_index: int, total: Term
) -> Term:
    labels = _Labels(out, x, target, weight, ignore_index)
    grad = grad.widened().place(labels.samples, x.ndim) if reduction == NONE else grad.widened()
    return where(labels.chosen, -(grad / total.widened() if reduction == MEAN else grad) * labels.weight, 0)
