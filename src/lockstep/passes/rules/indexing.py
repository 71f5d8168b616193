"""Rules for operators that move data: lookups, scatters, joins and padding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lockstep.graph import layout
from lockstep.graph.ir import View
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.terms import Decline, Operand, Term, as_term, broadcast, constant, gather, position, where


def _indexed(out: Emitter, view: View, indices: Sequence[Term | None], wraps: bool) -> tuple[View, Term]:
    """Advanced indexing: the view to use where every index is 0, and how far the indices move it."""
    used = {dim: index for dim, index in enumerate(indices) if index is not None}
    kept = [dim for dim in range(len(view.shape)) if dim not in used]
    lookup = broadcast(*(index.shape for index in used.values()))
    start = min(used) if max(used) - min(used) == len(used) - 1 else 0
    rest = layout.permute(view, kept)
    shape = (*rest.shape[:start], *lookup, *rest.shape[start:])
    strides = (*rest.strides[:start], *(0,) * len(lookup), *rest.strides[start:])
    first, *others = (out.index(index, view.shape[dim], wraps) * view.strides[dim] for dim, index in used.items())
    shift = sum(others, first).expand(lookup).place(range(start, start + len(lookup)), len(shape))
    return View(view.value, shape, strides, view.offset), shift


def _along(out: Emitter, view: View, dim: int, index: Term) -> tuple[View, Term]:
    """As `_indexed`, for `gather` and `scatter`, whose index has an entry for each element."""
    if not view.shape or not index.shape:
        raise Decline
    dim %= index.ndim
    strides = tuple(0 if each == dim else stride for each, stride in enumerate(view.strides))
    return View(view.value, index.shape, strides, view.offset), out.index(index, view.shape[dim]) * view.strides[dim]


def _one_dim(x: Term, dim: int, index: Term) -> list[Term | None]:
    if not x.ndim:
        raise Decline
    return [*[None] * (dim % x.ndim), index.expand((index.numel,))]


def _narrow(view: View, dim: int, start: int, size: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = size, strides[dim] * step
    return View(view.value, tuple(shape), tuple(strides), view.offset + start * view.strides[dim])


@rule("embedding")
def _embedding(out: Emitter, table: Term, ids: Term, *options: object) -> Term:
    return gather(*_indexed(out, table.view, [ids], wraps=False))


@rule("index.Tensor")
def _index(out: Emitter, x: Term, indices: list[Term | None]) -> Term:
    return gather(*_indexed(out, x.view, indices, wraps=True))


@rule("index_select")
def _index_select(out: Emitter, x: Term, dim: int, index: Term) -> Term:
    return gather(*_indexed(out, x.view, _one_dim(x, dim, index), wraps=False))


@rule("gather")
def _gather(out: Emitter, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    return gather(*_along(out, x.view, dim, index))


@rule("flip")
def _flip(out: Emitter, x: Term, dims: list[int]) -> Term:
    view, shift = x.view, constant(0, torch.int64)
    for dim in dims if x.ndim else []:
        shift += (x.shape[dim] - 1 - position(x.shape, dim)) * view.strides[dim]
    flipped = {dim % max(x.ndim, 1) for dim in dims}
    return gather(view._replace(strides=tuple(0 if d in flipped else s for d, s in enumerate(view.strides))), shift)


@rule("embedding_dense_backward")
def _embedding_backward(out: Emitter, grad: Term, ids: Term, rows: int, padding: int, by_frequency: bool) -> Term:
    if by_frequency:
        raise Decline
    target, shift = _indexed(out, out.fresh(constant(0, out.dtype)), [ids], wraps=False)
    if padding >= 0:
        grad = where(ids.to(torch.int64).eq(padding).place(range(ids.ndim), grad.ndim), 0, grad)
    return out.filled(out.scatter(target, grad, shift, "add"))


@rule("index_put", "_index_put_impl")
def _index_put(
    out: Emitter, x: Term, indices: list[Term | None], values: Term, accumulate: bool = False, unsafe: bool = False
) -> Term:
    first = indices[0]
    if len(indices) == 1 and first is not None and first.dtype is torch.bool and not values.ndim and not accumulate:
        return where(first.place(range(first.ndim), x.ndim), values.to(x.dtype), x)
    target, shift = _indexed(out, out.fresh(x), indices, wraps=True)
    values = values.drop(range(values.ndim - len(target.shape)))
    return out.filled(out.scatter(target, values, shift, "add" if accumulate else None))


@rule("index_add")
def _index_add(out: Emitter, x: Term, dim: int, index: Term, source: Term, alpha: Operand = 1) -> Term:
    target, shift = _indexed(out, out.fresh(x), _one_dim(x, dim, index), wraps=False)
    scaled = source.widened() * as_term(alpha, source.widened().dtype)
    return out.filled(out.scatter(target, scaled, shift, "add"))


@rule("scatter.src", "scatter.value")
def _scatter(out: Emitter, x: Term, dim: int, index: Term, source: Operand, combine: str | None = None) -> Term:
    target, shift = _along(out, out.fresh(x), dim, index)
    values = as_term(source, x.dtype).restride(index.shape, lambda view: view._replace(shape=index.shape))
    return out.filled(out.scatter(target, values, shift, combine))


@rule("scatter_add")
def _scatter_add(out: Emitter, x: Term, dim: int, index: Term, source: Term) -> Term:
    return _scatter(out, x, dim, index, source, "add")


@rule("cat")
def _cat(out: Emitter, parts: list[Term], dim: int = 0) -> Term:
    whole, start = out.fresh(), 0
    for part in parts:
        value = out.scatter(_narrow(whole, dim, start, part.shape[dim]), part)
        whole, start = whole._replace(value=value), start + part.shape[dim]
    return out.filled(whole.value)


@rule("stack")
def _stack(out: Emitter, parts: list[Term], dim: int = 0) -> Term:
    ndim = parts[0].ndim + 1
    dims = [each for each in range(ndim) if each != dim % ndim]
    return _cat(out, [part.place(dims, ndim) for part in parts], dim)


@rule("as_strided_scatter")
def _as_strided_scatter(
    out: Emitter, x: Term, source: Term, shape: list[int], strides: list[int], offset: int | None = None
) -> Term:
    if not layout.covers(x.view) or x.view.strides != out.out.strides:
        raise Decline
    return out.filled(out.scatter(View(out.fresh(x).value, tuple(shape), tuple(strides), offset or 0), source))


@rule("slice_backward")
def _slice_backward(out: Emitter, grad: Term, shape: list[int], dim: int, start: int, end: int, step: int) -> Term:
    first = slice(start, end, step).indices(shape[dim])[0]
    zeros = out.fresh(constant(0, out.dtype))
    return out.filled(out.scatter(_narrow(zeros, dim, first, grad.shape[dim], step), grad))


@rule("select_backward")
def _select_backward(out: Emitter, grad: Term, shape: list[int], dim: int, index: int) -> Term:
    dims = [each for each in range(len(shape)) if each != dim % len(shape)]
    return where(position(shape, dim).eq(index % shape[dim]), grad.place(dims, len(shape)), 0)


@rule("constant_pad_nd")
def _pad(out: Emitter, x: Term, pads: list[int], value: float = 0) -> Term:
    source, target = x.view, out.fresh(constant(value, out.dtype))
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        size = x.shape[-back] + min(before, 0) + min(after, 0)
        if size <= 0:
            raise Decline
        source, target = _narrow(source, -back, max(-before, 0), size), _narrow(target, -back, max(before, 0), size)
    return out.filled(out.scatter(target, Term.of(source)))
