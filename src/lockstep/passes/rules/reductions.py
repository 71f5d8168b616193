"""Rules for reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import exp, sqrt
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Operand, Term, apply, constant, fixed, position, where

Dims = int | Sequence[int] | None


def dims_of(x: Term, dims: Dims) -> list[int]:
    """None and the empty list both mean every dimension. A 0-dim tensor has none, though it accepts 0 and -1."""
    if dims is None or dims == [] or not x.ndim:
        return list(range(x.ndim))
    return [dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims)]


def _shaped(result: Term, dims: list[int], keepdim: bool) -> Term:
    return result if keepdim else result.drop(dims)


def _accumulate(
    combine: str, out: Emitter, x: Term, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Term:
    if combine == "mul" and out.dtype is torch.float16:
        raise Decline  # eager's running product is a float16 too, and soon overflows
    dims = dims_of(x, dim)
    return _shaped(out.reduce(combine, x.to(out.dtype).widened(), dims), dims, keepdim)


def _truth(combine: str, out: Emitter, x: Term, dim: Dims = None, keepdim: bool = False) -> Term:
    dims = [] if dim == [] else dims_of(x, dim)
    return _shaped(out.reduce(combine, x.to(torch.bool), dims), dims, keepdim)


rule("sum")(partial(_accumulate, "add"))
rule("prod")(partial(_accumulate, "mul"))
rule("amax", "max.default")(partial(_accumulate, "max"))
rule("amin", "min.default")(partial(_accumulate, "min"))
rule("any", "_is_any_true")(partial(_truth, "or"))
rule("all", "_is_all_true")(partial(_truth, "and"))


@rule("aminmax")
def _min_and_max(out: Emitter, x: Term, **options: Any) -> tuple[Term, Term]:
    return _accumulate("min", out, x, **options), _accumulate("max", out, x, **options)


@rule("nansum")
def _sum_of_numbers(out: Emitter, x: Term, *args: Any, **options: Any) -> Term:
    return _accumulate("add", out, where(x.widened().ne(x.widened()), 0, x), *args, **options)


@rule("count_nonzero")
def _count_nonzero(out: Emitter, x: Term, dim: Dims = None) -> Term:
    return _accumulate("add", out, x.to(torch.bool), dim)


@rule("logsumexp")
def _log_sum_exp(out: Emitter, x: Term, dim: Dims, keepdim: bool = False) -> Term:
    dims, x = dims_of(x, dim), x.to(out.dtype).widened()
    top = out.reduce("max", x, dims)
    top = where(abs(top).eq(math.inf), 0, top)
    return _shaped(apply("log", out.sum(exp(x - top), dims)) + top, dims, keepdim)


@rule("dot")
def _dot(out: Emitter, left: Term, right: Term) -> Term:
    return out.sum(left.widened() * right.widened()).drop([0])


@rule("mean")
def _mean(out: Emitter, x: Term, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Term:
    dims = dims_of(x, dim)
    return _shaped(out.mean(x.to(out.dtype).widened(), dims), dims, keepdim)


def _extreme(combine: str, out: Emitter, x: Term, dim: int | None = None, keepdim: bool = False) -> tuple[Term, Term]:
    """The extreme value and its first position. A NaN beats every number."""
    dims, x = dims_of(x, dim), x.widened()
    best = out.reduce(combine, x, dims)
    places = constant(0, torch.int64)
    for each in dims:
        places = places * x.shape[each] + position(x.shape, each)
    first = out.reduce("min", where(x.eq(best) | x.ne(x), places, x.numel), dims)
    return _shaped(best, dims, keepdim), _shaped(first, dims, keepdim)


rule("max.dim")(partial(_extreme, "max"))
rule("min.dim")(partial(_extreme, "min"))
rule("argmax")(lambda *args, **kwargs: _extreme("max", *args, **kwargs)[1])
rule("argmin")(lambda *args, **kwargs: _extreme("min", *args, **kwargs)[1])


def moments(out: Emitter, x: Term, dims: Sequence[int]) -> tuple[Term, Term]:
    """The mean and the sum of squared deviations. Two passes, since one would cancel catastrophically."""
    mean = out.mean(x, dims)
    centred = x - mean
    return corrected(mean, out.sum(centred, dims), out.sum(centred * centred, dims), x.numel // mean.numel)


def corrected(mean: Term, deviations: Term, squares: Term, count: int) -> tuple[Term, Term]:
    """As `moments`, from a rounded mean and the sums of the deviations from it and of their squares.

    The deviations add up to the mean's own error. Left in, that is all there is of a constant input, and a norm with a
    small eps would scale it up to about 1.
    """
    error = where(squares < math.inf, deviations / count, 0)
    return mean + error, apply("max", squares - error * error * count, 0)


@rule("var_mean.correction")
def _var_mean(
    out: Emitter, x: Term, dim: Dims = None, correction: Operand | None = None, keepdim: bool = False
) -> tuple[Term, Term]:
    dims = dims_of(x, dim)
    mean, squares = moments(out, x.to(torch.float64), dims)  # as eager does, so that the squares don't overflow
    freedom = x.numel // mean.numel - (1 if correction is None else fixed(correction))
    if freedom <= 0:
        raise Decline  # eager warns
    return _shaped(squares / freedom, dims, keepdim), _shaped(mean, dims, keepdim)


@rule("std_mean.correction")
def _std_mean(*args: Any, **options: Any) -> tuple[Term, Term]:
    variance, mean = _var_mean(*args, **options)
    return sqrt(variance), mean


rule("var.correction")(lambda *args, **options: _var_mean(*args, **options)[0])
rule("std.correction")(lambda *args, **options: _std_mean(*args, **options)[0])


@rule("linalg_vector_norm", "norm")
def _norm(
    out: Emitter, x: Term, order: Operand | None = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Term:
    dims, x = dims_of(x, dim), x.to(out.dtype).widened()
    order = 2 if order is None else fixed(order)
    if order == 0:
        norm = out.sum(x.ne(0).to(x.dtype), dims)
    elif math.isinf(order):
        norm = out.reduce("max" if order > 0 else "min", abs(x), dims)
    elif order == 1 or all(x.shape[each] == 1 for each in dims):
        norm = out.sum(abs(x), dims)
    elif order == 2:
        norm = sqrt(out.sum(x * x, dims))
    else:
        norm = apply("pow", out.sum(apply("pow", abs(x), order), dims), 1 / order)
    return _shaped(norm, dims, keepdim)
