"""Rules for softmax and the normalisation layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import exp, sqrt
from lockstep.passes.rules.reductions import corrected, dims_of, moments
from lockstep.passes.rules.registry import rule
from lockstep.passes.rules.shapes import merged, split, stretched
from lockstep.passes.terms import Decline, Term, apply, where


@rule("_softmax")
def _softmax(out: Emitter, x: Term, dim: int, half_to_float: bool = False) -> Term:
    dims, x = dims_of(x, dim), x.widened()
    weights = exp(x - out.reduce("max", x, dims))
    return weights * (1 / out.sum(weights, dims))


@rule("_safe_softmax")
def _safe_softmax(out: Emitter, x: Term, dim: int, dtype: object = None) -> Term:
    """A row that is masked out entirely gives zeros."""
    dims, x = dims_of(x, dim), x.to(out.dtype).widened()
    top = out.reduce("max", x, dims)
    masked = top.eq(-math.inf)
    weights = exp(x - where(masked, 0, top))
    return weights * where(masked, 0, 1 / out.sum(weights, dims))


@rule("_log_softmax")
def _log_softmax(out: Emitter, x: Term, dim: int, half_to_float: bool = False) -> Term:
    dims, x = dims_of(x, dim), x.widened()
    shifted = x - out.reduce("max", x, dims)
    return shifted - apply("log", out.sum(exp(shifted), dims))


@rule("_softmax_backward_data")
def _softmax_backward(out: Emitter, grad: Term, y: Term, dim: int, input_dtype: object) -> Term:
    grad, y = grad.widened(), y.widened()
    return y * (grad - out.sum(grad * y, dims_of(y, dim)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(out: Emitter, grad: Term, y: Term, dim: int, input_dtype: object) -> Term:
    grad, y = grad.widened(), y.widened()
    return grad - exp(y) * out.sum(grad, dims_of(y, dim))


def _affine(x: Term, weight: Term | None, bias: Term | None) -> Term:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


def _through_statistics(out: Emitter, grad: Term, normalised: Term, inverse_std: Term, dims: Sequence[int]) -> Term:
    """The input's gradient, where the mean and variance over `dims` depend on the input."""
    return (grad - out.mean(grad, dims) - normalised * out.mean(grad * normalised, dims)) * inverse_std


@rule("native_layer_norm")
def _layer_norm(
    out: Emitter, x: Term, shape: list[int], weight: Term | None, bias: Term | None, eps: float
) -> tuple[Term, Term, Term]:
    x = x.widened()
    mean, squares = moments(out, x, range(x.ndim - len(shape), x.ndim))
    inverse_std = 1 / sqrt(squares / math.prod(shape) + eps)
    return _affine((x - mean) * inverse_std, weight, bias), mean, inverse_std


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    out: Emitter,
    grad: Term,
    x: Term,
    shape: list[int],
    mean: Term,
    inverse_std: Term,
    weight: Term | None,
    bias: Term | None,
    wanted: list[bool],
) -> tuple[Term, Term, Term]:
    grad, inverse_std = grad.widened(), inverse_std.widened()
    normalised = (x.widened() - mean.widened()) * inverse_std
    rows = range(x.ndim - len(shape))
    to_input = _through_statistics(out, _affine(grad, weight, None), normalised, inverse_std, range(len(rows), x.ndim))
    return to_input, out.sum(grad * normalised, rows).drop(rows), out.sum(grad, rows).drop(rows)


class _Groups:
    """How group normalisation sees its tensors, so that the innermost loop is long.

    Where space is innermost, the channels are split into group and channel in the group, and a group is one row. Where
    the channels are, they stay whole, and each statistic is written out for every channel.
    """

    def __init__(self, out: Emitter, x: Term, batch: int, channels: int, area: int, groups: int) -> None:
        if x.shape[:2] != (batch, channels):
            raise Decline
        self.out, self.count = out, area * channels // groups
        self.grouped = (batch, groups, channels // groups)
        self.whole = area > 1 and x.view.strides[1] == 1
        self.shape = x.shape if self.whole else (*self.grouped, *x.shape[2:])
        self.space = range(2 if self.whole else 3, len(self.shape))

    def tensor(self, x: Term) -> Term:
        return Term.of(split(x.view, self.shape)).widened()

    def parameter(self, vector: Term | None) -> Term | None:
        dims = range(1, self.space.start)
        return vector and Term.of(split(vector.view, self.shape[1 : dims.stop])).place(dims, len(self.shape))

    def spread(self, statistic: Term) -> Term:
        """From one number for each sample and group."""
        statistic = statistic.widened()
        statistic = stretched(self.out, statistic, 1, self.grouped[2]) if self.whole else statistic
        return statistic.place([0, 1], len(self.shape))

    def mean(self, x: Term) -> Term:
        """For each sample and group. `x` may already be summed over space."""
        if self.whole:
            x = Term.of(split(self.out.store(self.out.sum(x, self.space)), self.grouped))
        dims = range(2, x.ndim)
        return self.out.sum(x, dims).drop(dims) / self.count


@rule("native_group_norm")
def _group_norm(out: Emitter, x: Term, weight: Term | None, bias: Term | None, *settings: Any) -> tuple[Term, ...]:
    *sizes, eps = settings
    groups = _Groups(out, x, *sizes)
    x = groups.tensor(x)
    mean = groups.mean(x)
    centred = x - groups.spread(mean)
    mean, variance = corrected(mean, groups.mean(centred), groups.mean(centred * centred), 1)
    inverse_std = 1 / sqrt(variance + eps)
    result = _affine(
        (x - groups.spread(mean)) * groups.spread(inverse_std), groups.parameter(weight), groups.parameter(bias)
    )
    return merged(out, result), mean, inverse_std


@rule("native_group_norm_backward")
def _group_norm_backward(
    out: Emitter, grad: Term, x: Term, mean: Term, inverse_std: Term, weight: Term | None, *settings: Any
) -> tuple[Term | None, ...]:
    *sizes, wanted = settings
    groups = _Groups(out, x, *sizes)
    grad, inverse_std, weight = groups.tensor(grad), groups.spread(inverse_std), groups.parameter(weight)
    normalised = (groups.tensor(x) - groups.spread(mean)) * inverse_std
    sums = [out.sum(each, groups.space) for each in (grad * normalised, grad)]  # these serve all three gradients
    along, offset = (groups.spread(groups.mean(_affine(each, weight, None))) for each in sums)
    to_input = (_affine(grad, weight, None) - offset - normalised * along) * inverse_std
    to_parameters = [Term.of(out.store(out.sum(each, [0])).value.flat()) for each in sums]
    return merged(out, to_input) if wanted[0] else None, *to_parameters


def _across(v: Term, g: Term, dim: int) -> list[int]:
    if g.ndim != v.ndim:
        raise Decline
    return [each for each in range(v.ndim) if each != dim % v.ndim]


@rule("_weight_norm_interface")
def _weight_norm(out: Emitter, v: Term, g: Term, dim: int = 0) -> tuple[Term, Term]:
    v = v.widened()
    norm = sqrt(out.sum(v * v, _across(v, g, dim)))
    return v * (g.to(v.dtype) / norm), norm


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(out: Emitter, grad: Term, v: Term, g: Term, norm: Term, dim: int) -> tuple[Term, Term]:
    grad, v, norm = grad.widened(), v.widened(), norm.widened()
    to_g = out.sum(grad * v, _across(v, g, dim)) / norm
    return (grad - v * (to_g / norm)) * (g.to(v.dtype) / norm), to_g


def _per_channel(x: Term, *vectors: Term | None) -> list[Term | None]:
    return [vector and vector.place([1], x.ndim).to(x.dtype) for vector in vectors]


def _other_dims(x: Term) -> list[int]:
    if not x.numel:
        raise Decline
    return [dim for dim in range(x.ndim) if dim != 1]


@rule("native_batch_norm", takes_empty=True)  # out of training, the statistics that it returns are empty
def _batch_norm(
    out: Emitter,
    x: Term,
    weight: Term | None,
    bias: Term | None,
    running_mean: Term | None,
    running_var: Term | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Term | None, ...]:
    x, dims = x.widened(), _other_dims(x)
    weight, bias, old_mean, old_var = _per_channel(x, weight, bias, running_mean, running_var)
    if not training:
        assert old_mean is not None and old_var is not None
        return _affine((x - old_mean) * (1 / sqrt(old_var + eps)), weight, bias), None, None
    count = x.numel // x.shape[1]
    if count == 1:
        raise Decline
    mean, squares = moments(out, x, dims)
    inverse_std = 1 / sqrt(squares / count + eps)
    pairs = ((old_mean, mean), (old_var, squares / (count - 1)))
    running = [momentum * new + (1 - momentum) * old for old, new in pairs if old is not None]
    return _affine((x - mean) * inverse_std, weight, bias), *(term.drop(dims) for term in (mean, inverse_std, *running))


@rule("native_batch_norm_backward", takes_empty=True)
def _batch_norm_backward(
    out: Emitter,
    grad: Term,
    x: Term,
    weight: Term | None,
    running_mean: Term | None,
    running_var: Term | None,
    saved_mean: Term | None,
    saved_inverse_std: Term | None,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> tuple[Term, Term, Term]:
    grad, x, dims = grad.widened(), x.widened(), _other_dims(x)
    statistics = (saved_mean, saved_inverse_std) if training else (running_mean, running_var)
    weight, mean, spread = _per_channel(x, weight, *statistics)
    assert mean is not None and spread is not None
    inverse_std = spread if training else 1 / sqrt(spread + eps)
    normalised = (x - mean) * inverse_std
    to_bias, to_weight = out.sum(grad, dims), out.sum(grad * normalised, dims)
    if training:
        count = x.numel // x.shape[1]
        grad = grad - to_bias / count - normalised * (to_weight / count)
    return grad * _affine(inverse_std, weight, None), to_weight.drop(dims), to_bias.drop(dims)
