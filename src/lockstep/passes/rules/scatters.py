"""Rules for operators that write or combine at given indices."""

from __future__ import annotations

import math

import torch

from lockstep.graph.ir import View
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.indexing import along, indexed, one_dim
from lockstep.passes.rules.pointwise import converted
from lockstep.passes.rules.registry import rule
from lockstep.passes.rules.shapes import running_total
from lockstep.passes.terms import Decline, Operand, Term, apply, as_term, constant, position, where

_COMBINES = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _start(out: Emitter, x: Term, combine: str | None) -> View:
    return out.target or (out.fresh(x) if combine is None else running_total(out, x))


@rule("embedding_dense_backward")
def _embedding_backward(out: Emitter, grad: Term, ids: Term, rows: int, padding: int, by_frequency: bool) -> Term:
    if by_frequency:
        raise Decline
    target, shift = indexed(out, running_total(out, constant(0, out.dtype)), [ids], wraps=False)
    if padding >= 0:
        grad = where(ids.to(torch.int64).eq(padding).place(range(ids.ndim), grad.ndim), 0, grad)
    return out.filled(out.scatter(target, grad, shift, "add", regroups=True))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    out: Emitter, x: Term, indices: list[Term | None], values: Term, accumulate: bool = False, unsafe: bool = False
) -> Term:
    values, combine = values.to(x.dtype), "add" if accumulate else None
    (first, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if mask.dtype is torch.bool and not others and values.numel == 1:
        value = values.drop(range(values.ndim))
        value = (x.widened() + value.widened()).to(x.dtype) if accumulate else value
        return where(mask.place(range(first, first + mask.ndim), x.ndim), value, x)
    target, shift = indexed(out, _start(out, x, combine), indices, wraps=True)
    values = values.drop(range(values.ndim - len(target.shape)))
    return out.filled(out.scatter(target, values, shift, combine, apart=True))


@rule("index_add")
def _index_add(out: Emitter, x: Term, dim: int, index: Term, source: Term, alpha: Operand = 1) -> Term:
    target, shift = indexed(out, _start(out, x, "add"), one_dim(x, dim, index), wraps=False)
    scaled = source.widened() * (alpha if alpha == 1 else as_term(alpha, x.widened().dtype))
    return out.filled(out.scatter(target, scaled, shift, "add", apart=True))


@rule("unfold_backward")
def _overlap_and_add(out: Emitter, windows: Term, shape: list[int], dim: int, size: int, step: int) -> Term:
    if not shape:
        raise Decline
    total, dim = running_total(out, constant(0, out.dtype)), dim % len(shape)
    stride = total.strides[dim]
    target = View(total.value, windows.shape, (*total.strides[:dim], 0, *total.strides[dim + 1 :], stride))
    return out.filled(out.scatter(target, windows, position(windows.shape, dim) * (step * stride), "add"))


@rule("index_copy")
def _index_copy(out: Emitter, x: Term, dim: int, index: Term, source: Term) -> Term:
    target, shift = indexed(out, _start(out, x, None), one_dim(x, dim, index), wraps=False)
    return out.filled(out.scatter(target, source, shift))


@rule("index_fill")
def _index_fill(out: Emitter, x: Term, dim: int, index: Term, value: Operand) -> Term:
    target, shift = indexed(out, _start(out, x, None), one_dim(x, dim, index), wraps=True)
    return out.filled(out.scatter(target, converted(out, value, x.dtype), shift))


def _leading(source: Term, index: Term) -> Term:
    """A source may be larger than the index."""
    return source.restride(index.shape, lambda view: view._replace(shape=index.shape))


@rule("scatter")
def _scatter(out: Emitter, x: Term, dim: int, index: Term, source: Operand, reduce: str | None = None) -> Term:
    combine = reduce and _COMBINES[reduce]
    target, shift = along(out, _start(out, x, combine), dim, index)
    return out.filled(out.scatter(target, _leading(converted(out, source, x.dtype), index), shift, combine, apart=True))


@rule("scatter_add")
def _scatter_add(out: Emitter, x: Term, dim: int, index: Term, source: Term) -> Term:
    return _scatter(out, x, dim, index, source, "add")


def _identity(combine: str, dtype: torch.dtype) -> float:
    if combine in ("add", "mul") or dtype is torch.bool:
        return combine in ("mul", "min")
    if dtype.is_floating_point:
        return math.inf if combine == "min" else -math.inf
    return torch.iinfo(dtype).max if combine == "min" else torch.iinfo(dtype).min


def _reduce_into(out: Emitter, target: View, shift: Term, source: Term, reduce: str, include_self: bool) -> Term:
    combine = _COMBINES[reduce]
    if not include_self:
        target = target._replace(
            value=out.scatter(target, constant(_identity(combine, target.dtype), target.dtype), shift)
        )
    total = out.filled(out.scatter(target, source, shift, combine, apart=True))
    if reduce != "mean":
        return total
    if not total.dtype.is_floating_point:
        raise Decline
    counts = target._replace(value=running_total(out, constant(include_self, total.dtype)).value)
    return total / apply("max", out.filled(out.scatter(counts, constant(1, total.dtype), shift, "add")), 1)


@rule("scatter_reduce")
def _scatter_reduce(
    out: Emitter, x: Term, dim: int, index: Term, source: Term, reduce: str, include_self: bool = True
) -> Term:
    target, shift = along(out, _start(out, x, reduce), dim, index)
    return _reduce_into(out, target, shift, _leading(source, index), reduce, include_self)


@rule("index_reduce")
def _index_reduce(
    out: Emitter, x: Term, dim: int, index: Term, source: Term, reduce: str, include_self: bool = True
) -> Term:
    target, shift = indexed(out, _start(out, x, reduce), one_dim(x, dim, index), wraps=False)
    return _reduce_into(out, target, shift, source, reduce, include_self)
