"""Rules for the losses that compare a prediction with a target of the same shape."""

from __future__ import annotations

from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.losses import MEAN, reduced
from lockstep.passes.rules.pointwise import clamp, common_dtype, exp, operand_in
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Term, apply, computing_dtype, where

_LOWEST_LOG = -100  # the documented floor of binary cross-entropy's logarithms
_LEAST_VARIANCE = 1e-12


def _error(out: Emitter, x: Term, target: Term) -> Term:
    common, dtype = common_dtype(out, x, target), computing_dtype(out.dtype)
    return operand_in(out, x, common).to(dtype) - operand_in(out, target, common).to(dtype)


def _through_reduction(slope: Term, grad: Term, x: Term, reduction: int) -> Term:
    return slope * (grad.to(slope.dtype) / (x.numel if reduction == MEAN else 1))


@rule("mse_loss")
def _mse(out: Emitter, x: Term, target: Term, reduction: int = MEAN) -> Term:
    error = _error(out, x, target)
    return reduced(out, error * error, reduction)


@rule("mse_loss_backward")
def _mse_backward(out: Emitter, grad: Term, x: Term, target: Term, reduction: int) -> Term:
    return _through_reduction(_error(out, x, target) * 2, grad, x, reduction)


@rule("huber_loss")
def _huber(out: Emitter, x: Term, target: Term, reduction: int = MEAN, delta: float = 1.0) -> Term:
    size = abs(_error(out, x, target))
    return reduced(out, where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction)


@rule("huber_loss_backward")
def _huber_backward(out: Emitter, grad: Term, x: Term, target: Term, reduction: int, delta: float) -> Term:
    return _through_reduction(clamp(_error(out, x, target), -delta, delta), grad, x, reduction)


@rule("smooth_l1_loss")
def _smooth_l1(out: Emitter, x: Term, target: Term, reduction: int = MEAN, beta: float = 1.0) -> Term:
    size = abs(_error(out, x, target))
    return reduced(out, where(size < beta, 0.5 * size * size / beta, size - 0.5 * beta), reduction)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(out: Emitter, grad: Term, x: Term, target: Term, reduction: int, beta: float) -> Term:
    if beta == 0:
        raise Decline  # eager's vector and scalar code disagree about the slope at zero
    return _through_reduction(clamp(_error(out, x, target) / beta, -1, 1), grad, x, reduction)


def _odds(x: Term, target: Term) -> Term:
    """Rounded at each step as in eager, where float16 overflows."""
    margin = (-x.widened() * target.to(computing_dtype(x.dtype))).to(x.dtype)
    return exp(margin.widened()).to(x.dtype).widened()


@rule("soft_margin_loss")
def _soft_margin(out: Emitter, x: Term, target: Term, reduction: int = MEAN) -> Term:
    return reduced(out, apply("log1p", _odds(x, target)), reduction)


@rule("soft_margin_loss_backward")
def _soft_margin_backward(out: Emitter, grad: Term, x: Term, target: Term, reduction: int) -> Term:
    odds = _odds(x, target)
    signed = (-target.to(odds.dtype) * odds).to(x.dtype).widened()
    return _through_reduction(signed / (1 + odds), grad, x, reduction)


def _probabilities(x: Term, target: Term) -> tuple[Term, Term]:
    if x.shape != target.shape or x.dtype is not target.dtype:
        raise Decline
    return x.widened(), target.widened()


def _weighted(term: Term, weight: Term | None) -> Term:
    return term if weight is None else term * weight.to(term.dtype)


@rule("binary_cross_entropy")
def _cross_entropy(out: Emitter, x: Term, target: Term, weight: Term | None = None, reduction: int = MEAN) -> Term:
    x, target = _probabilities(x, target)
    out.require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1), "a probability is not between 0 and 1")
    losses = (target - 1) * clamp(apply("log1p", -x), _LOWEST_LOG) - target * clamp(apply("log", x), _LOWEST_LOG)
    return reduced(out, _weighted(losses, weight), reduction)


@rule("binary_cross_entropy_backward")
def _cross_entropy_backward(
    out: Emitter, grad: Term, x: Term, target: Term, weight: Term | None = None, reduction: int = MEAN
) -> Term:
    x, target = _probabilities(x, target)
    slope = (x - target) / clamp((1 - x) * x, _LEAST_VARIANCE)
    return _through_reduction(_weighted(slope, weight), grad, x, reduction)
