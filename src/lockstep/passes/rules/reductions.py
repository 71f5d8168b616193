"""Rules for reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch

from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import sqrt
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Term, apply, constant, position, where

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
    dims = dims_of(x, dim)
    return _shaped(out.reduce(combine, x.to(out.dtype).widened(), dims), dims, keepdim)


def _truth(combine: str, out: Emitter, x: Term, dim: Dims = None, keepdim: bool = False) -> Term:
    dims = [] if dim == [] else dims_of(x, dim)
    return _shaped(out.reduce(combine, x.to(torch.bool), dims), dims, keepdim)


rule("sum")(partial(_accumulate, "add"))
rule("prod")(partial(_accumulate, "mul"))
rule("amax", "max.default")(partial(_accumulate, "max"))
rule("amin", "min.default")(partial(_accumulate, "min"))
rule("any")(partial(_truth, "or"))
rule("all")(partial(_truth, "and"))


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
    return mean, out.sum((x - mean) * (x - mean), dims)


@rule("var_mean.correction")
def _var_mean(
    out: Emitter, x: Term, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Term, Term]:
    dims = dims_of(x, dim)
    mean, squares = moments(out, x.widened(), dims)
    freedom = x.numel // mean.numel - (1 if correction is None else correction)
    if freedom <= 0:
        raise Decline  # eager warns
    return _shaped(squares / freedom, dims, keepdim), _shaped(mean, dims, keepdim)


rule("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule("std.correction")(lambda *args, **kwargs: sqrt(_var_mean(*args, **kwargs)[0]))


@rule("linalg_vector_norm")
def _norm(
    out: Emitter, x: Term, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Term:
    dims, x = dims_of(x, dim), x.to(out.dtype).widened()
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
