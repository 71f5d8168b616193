"""Rules for operators that move data: lookups, joins and padding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch

from lockstep.graph import layout
from lockstep.graph.ir import View
from lockstep.graph.sizes import Size
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import clamp, converted, sigmoid
from lockstep.passes.rules.registry import rule
from lockstep.passes.rules.shapes import add_at, narrow, running_total
from lockstep.passes.terms import Decline, Operand, Term, broadcast, constant, gather, position, where


def indexed(out: Emitter, view: View, indices: Sequence[Term | None], wraps: bool) -> tuple[View, Term]:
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


def along(out: Emitter, view: View, dim: int, index: Term) -> tuple[View, Term]:
    """As `indexed`, for `gather` and `scatter`, whose index has an entry for each element."""
    if not view.shape or not index.shape:
        raise Decline
    dim %= index.ndim
    strides = tuple(0 if each == dim else stride for each, stride in enumerate(view.strides))
    return View(view.value, index.shape, strides, view.offset), out.index(index, view.shape[dim]) * view.strides[dim]


def one_dim(x: Term, dim: int, index: Term) -> list[Term | None]:
    if not x.ndim:
        raise Decline
    return [*[None] * (dim % x.ndim), index.expand((index.numel,))]


@rule("embedding")
def _embedding(out: Emitter, table: Term, ids: Term, *options: object) -> Term:
    return gather(*indexed(out, table.view, [ids], wraps=False))


@rule("index.Tensor", "_unsafe_index")
def _index(out: Emitter, x: Term, indices: list[Term | None]) -> Term:
    return gather(*indexed(out, x.view, indices, wraps=True))


@rule("index_select")
def _index_select(out: Emitter, x: Term, dim: int, index: Term) -> Term:
    return gather(*indexed(out, x.view, one_dim(x, dim, index), wraps=False))


@rule("gather")
def _gather(out: Emitter, x: Term, dim: int, index: Term, sparse_grad: bool = False) -> Term:
    return gather(*along(out, x.view, dim, index))


@rule("searchsorted.Tensor")
def _search_sorted(out: Emitter, bounds: Term, x: Term, right: bool = False, **options: object) -> Term:
    """A binary search with its steps written out. It counts the bounds that come before each element."""
    count = bounds.shape[0]
    if bounds.ndim != 1 or type(count) is Size or {bounds.dtype, x.dtype} != {torch.int64}:
        raise Decline
    if options.get("side") or options.get("sorter") or not out.abilities.searches:
        raise Decline
    if count > 1:
        earlier, later = (Term.of(narrow(bounds.view, 0, start, count - 1)) for start in (0, 1))
        out.require(earlier <= later, "a sequence is not sorted")
    found = constant(0, torch.int64, x.shape)
    while count:
        step = max(count // 2, 1)
        bound = gather(
            View(bounds.view.value, x.shape, (0,) * x.ndim, bounds.view.offset),
            (found + (step - 1)) * bounds.view.strides[0],
        )
        found = Term.of(out.store(found + (bound <= x if right else bound < x).to(torch.int64) * step))
        count -= step
    return found


def _remapped(view: View, shape: Sequence[int], sources: dict[int, Term]) -> tuple[View, Term]:
    """As `indexed`, where `sources` gives the index to use along some dimensions, and is known to be in range."""
    strides = tuple(0 if dim in sources else stride for dim, stride in enumerate(view.strides))
    shift = sum((source * view.strides[dim] for dim, source in sources.items()), constant(0, torch.int64))
    return View(view.value, tuple(shape), strides, view.offset), shift


@rule("flip")
def _flip(out: Emitter, x: Term, dims: list[int]) -> Term:
    sources = {dim % x.ndim: x.shape[dim] - 1 - position(x.shape, dim) for dim in dims if x.ndim}
    return gather(*_remapped(x.view, x.shape, sources))


@rule("roll")
def _roll(out: Emitter, x: Term, shifts: list[int], dims: Sequence[int] = ()) -> Term:
    if not dims or not x.ndim:
        raise Decline
    sources: dict[int, Term] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        moved = sources.get(dim % x.ndim, position(x.shape, dim)) - shift % x.shape[dim]
        sources[dim % x.ndim] = where(moved < 0, moved + x.shape[dim], moved)
    return gather(*_remapped(x.view, x.shape, sources))


def _edge_sources(reflect: bool, inner: Sequence[int], outer: Sequence[int], pads: list[int]) -> dict[int, Term]:
    sources = {}
    for dim, before in zip(reversed(range(len(inner))), pads[::2], strict=False):
        source, last = position(outer, dim) - before, inner[dim] - 1
        sources[dim] = last - abs(last - abs(source)) if reflect else clamp(source, 0, last)
    return sources


def _edge_pad(reflect: bool, out: Emitter, x: Term, pads: list[int]) -> Term:
    return gather(*_remapped(x.view, out.out.shape, _edge_sources(reflect, x.shape, out.out.shape, pads)))


def _edge_pad_backward(reflect: bool, out: Emitter, grad: Term, x: Term, pads: list[int]) -> Term:
    total = running_total(out, constant(0, out.dtype))
    target, shift = _remapped(total, grad.shape, _edge_sources(reflect, x.shape, grad.shape, pads))
    return add_at(out, target, grad, shift)


for _mode, _rank in product(("reflection", "replication"), (1, 2, 3)):
    rule(f"{_mode}_pad{_rank}d")(partial(_edge_pad, _mode == "reflection"))
    rule(f"{_mode}_pad{_rank}d_backward")(partial(_edge_pad_backward, _mode == "reflection"))


@rule("cat", takes_empty=True)
def _cat(out: Emitter, parts: list[Term], dim: int = 0) -> Term:
    parts = [part for part in parts if part.numel]
    if len(parts) == 1:  # a cache that starts empty
        return parts[0]
    whole, start = out.fresh(), 0
    for part in parts:
        value = out.scatter(narrow(whole, dim, start, part.shape[dim]), part)
        whole, start = whole._replace(value=value), start + part.shape[dim]
    return out.filled(whole.value)


def _halves(x: Term, dim: int) -> list[Term]:
    half = x.shape[dim] // 2
    return [Term.of(narrow(x.view, dim, start, half)).widened() for start in (0, half)]


@rule("glu")
def _glu(out: Emitter, x: Term, dim: int = -1) -> Term:
    value, gate = _halves(x, dim)
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(out: Emitter, grad: Term, x: Term, dim: int) -> Term:
    value, gate = _halves(x, dim)
    opened, grad = sigmoid(gate), grad.widened()
    return _cat(out, [opened * grad, (1 - opened) * opened * value * grad], dim)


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


@rule("slice_scatter")
def _slice_scatter(
    out: Emitter, x: Term, source: Term, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Term:
    first = max(start + x.shape[dim], 0) if start and start < 0 else start or 0
    return out.filled(out.scatter(narrow(out.fresh(x), dim, first, source.shape[dim], step), source))


@rule("select_scatter")
def _select_scatter(out: Emitter, x: Term, source: Term, dim: int, index: int) -> Term:
    dims = [each for each in range(x.ndim) if each != dim % x.ndim]
    index = index + x.shape[dim] if index < 0 else index
    return where(position(x.shape, dim).eq(index), source.to(x.dtype).place(dims, x.ndim), x)


@rule("slice_backward", takes_empty=True)
def _slice_backward(out: Emitter, grad: Term, shape: list[int], dim: int, start: int, end: int, step: int) -> Term:
    if not grad.numel:
        return constant(0, out.dtype)
    return _slice_scatter(out, constant(0, out.dtype, tuple(shape)), grad, dim, start, end, step)


@rule("select_backward")
def _select_backward(out: Emitter, grad: Term, shape: list[int], dim: int, index: int) -> Term:
    return _select_scatter(out, constant(0, out.dtype, tuple(shape)), grad, dim, index)


@rule("constant_pad_nd")
def _pad(out: Emitter, x: Term, pads: list[int], value: Operand = 0) -> Term:
    source, target = x.view, out.fresh(converted(out, value, out.dtype))
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), 1):
        size = x.shape[-back] + min(before, 0) + min(after, 0)
        if size <= 0:
            raise Decline
        source, target = narrow(source, -back, max(-before, 0), size), narrow(target, -back, max(before, 0), size)
    return out.filled(out.scatter(target, Term.of(source)))
