"""Rules for `fused=True` optimizers and the gradient scaler. Lowering gives each call one parameter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import lerp, sqrt
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Operand, Term, apply, as_term, where


def _number(operand: Operand) -> Term:
    """A setting or a one-element tensor as a float64, which is how eager works out a step's coefficients."""
    term = as_term(operand, torch.float64)
    return term.drop(range(term.ndim))


class _Step:
    """What the optimizers share: the gradient's scale and sign, and skipping a step whose gradients overflowed."""

    def __init__(
        self,
        params: list[Term],
        grads: list[Term],
        maximize: bool,
        grad_scale: Term | None = None,
        found_inf: Term | None = None,
    ) -> None:
        self.given, self.found_inf = [*params], found_inf
        self.param, self.grad = params[0].widened(), grads[0].widened()
        self.unscaled: list[Term] = []
        if grad_scale is not None:
            self.grad /= self.coefficient(grad_scale)
            self.given += grads
            self.unscaled.append(self.grad)
        if maximize:
            self.grad = -self.grad

    def coefficient(self, operand: Operand) -> Term:
        return _number(operand).to(self.param.dtype)

    def decayed_gradient(self, weight_decay: float) -> Term:
        return self.grad + self.param * weight_decay if weight_decay else self.grad

    def finish(self, change: Term, old_state: Sequence[Term], new_state: Sequence[Term]) -> tuple[Term, ...]:
        old, new = [*self.given, *old_state], [self.param - change, *self.unscaled, *new_state]
        if any(term.view.strides != old[0].view.strides or term.dtype is not old[0].dtype for term in old):
            raise Decline  # eager pairs the elements by address
        if self.found_inf is None:
            return tuple(new)
        skipped = _number(self.found_inf).eq(1)
        return tuple(where(skipped, before.widened(), after) for before, after in zip(old, new, strict=True))


def _adam(
    decoupled: bool,
    out: Emitter,
    params: list[Term],
    grads: list[Term],
    means: list[Term],
    squares: list[Term],
    peaks: list[Term],
    counts: list[Term],
    *,
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    **shared: Any,
) -> tuple[Term, ...]:
    step, count = _Step(params, grads, **shared), _number(counts[0])
    grad = step.decayed_gradient(0 if decoupled else weight_decay)
    if decoupled and weight_decay:
        step.param *= step.coefficient(1 - _number(lr) * weight_decay)
    mean = lerp(means[0].widened(), grad, step.coefficient(1 - beta1))
    square = squares[0].widened() * beta2 + (1 - beta2) * grad * grad
    peak = [apply("max", each.widened(), square) if amsgrad else each.widened() for each in peaks]
    rate = step.coefficient(_number(lr) / (1 - apply("pow", beta1, count)))
    spread = sqrt(peak[0] if amsgrad else square) / step.coefficient(sqrt(1 - apply("pow", beta2, count))) + eps
    return step.finish(rate * mean / spread, [*means, *squares, *peaks], [mean, square, *peak])


rule("_fused_adam")(partial(_adam, False))
rule("_fused_adamw")(partial(_adam, True))


@rule("_fused_sgd")
def _sgd(
    out: Emitter,
    params: list[Term],
    grads: list[Term],
    velocities: list[Term],
    *,
    weight_decay: float,
    momentum: float,
    lr: Operand,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
    **shared: Any,
) -> tuple[Term, ...]:
    step = _Step(params, grads, **shared)
    grad, state = step.decayed_gradient(weight_decay), [each.widened() for each in velocities]
    if momentum:
        state = [grad if is_first_step else state[0] * momentum + grad * (1 - dampening)]
        grad = grad + state[0] * momentum if nesterov else state[0]
    return step.finish(grad * step.coefficient(lr), velocities, state)


@rule("_fused_adagrad")
def _adagrad(
    out: Emitter,
    params: list[Term],
    grads: list[Term],
    sums: list[Term],
    counts: list[Term],
    *,
    lr: Operand,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    **shared: Any,
) -> tuple[Term, ...]:
    step = _Step(params, grads, **shared)
    grad = step.decayed_gradient(weight_decay)
    total = sums[0].widened() + grad * grad
    rate = step.coefficient(_number(lr) / (1 + (_number(counts[0]) - 1) * lr_decay))
    return step.finish(rate * grad / (sqrt(total) + eps), sums, [total])


@rule("_amp_foreach_non_finite_check_and_unscale")
def _unscale(out: Emitter, grads: list[Term], found_inf: Term, inverse_scale: Term) -> tuple[Term, Term]:
    grad = grads[0].widened()
    finite = out.reduce("and", abs(grad) < math.inf).drop(range(grad.ndim))
    return grad * _number(inverse_scale).to(grad.dtype), where(finite, found_inf, 1)


@rule("_amp_update_scale.default")
def _update_scale(
    out: Emitter, scale: Term, streak: Term, found_inf: Term, growth: float, backoff: float, interval: int
) -> tuple[Term, ...]:
    if len(out.results) != 2:
        raise Decline  # the form that returns new tensors
    overflowed, due = _number(found_inf).ne(0), _number(streak + 1).eq(interval)
    grown, shrunk = ((_number(scale) * factor).to(scale.dtype) for factor in (growth, backoff))
    return where(overflowed, shrunk, where(due & (abs(grown) < math.inf), grown, scale)), where(
        overflowed | due, 0, streak + 1
    )
