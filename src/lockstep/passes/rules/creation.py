"""Rules for operators that make, fill, copy or cast a tensor."""

from __future__ import annotations

from typing import Any

import torch

from lockstep.graph.ir import Value
from lockstep.graph.loops import Bernoulli
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.pointwise import converted
from lockstep.passes.rules.registry import rule, undefined
from lockstep.passes.rules.shapes import merged
from lockstep.passes.terms import Decline, Operand, Term, as_term, constant, fixed, position, where

rule("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")(undefined)


@rule("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor", takes_empty=True)
def _zeros(out: Emitter, *args: Any, **options: Any) -> Term:
    return constant(0, out.dtype)


@rule("ones", "ones_like", "new_ones", takes_empty=True)
def _ones(out: Emitter, *args: Any, **options: Any) -> Term:
    return constant(1, out.dtype)


@rule("full", "full_like", "new_full", "fill", "scalar_tensor", takes_empty=True)
def _full(out: Emitter, *args: Any, **options: Any) -> Term:
    return converted(out, args[-1], out.dtype)


@rule("clone", "_to_copy")
def _copy_of(out: Emitter, x: Operand, **options: Any) -> Term:
    return as_term(x, out.dtype)


@rule("copy")
def _copy(out: Emitter, target: Term, source: Operand, non_blocking: bool = False) -> Term:
    return as_term(source, out.dtype)


@rule("arange")
def _arange(out: Emitter, *bounds: Operand, **options: Any) -> Term:
    start, step = map(fixed, (0, 1) if len(bounds) == 1 else (bounds[0], bounds[2] if len(bounds) > 2 else 1))
    index = position(out.out.shape, 0)
    if out.dtype.is_floating_point:
        return index.to(torch.float64) * step + start
    if isinstance(start, float) or isinstance(step, float):
        raise Decline
    return index * step + start if start else index * step


@rule("eye")
def _eye(out: Emitter, *sizes: int, **options: Any) -> Term:
    return position(out.out.shape, 0).eq(position(out.out.shape, 1))


@rule("tril")
def _tril(out: Emitter, x: Term, diagonal: int = 0) -> Term:
    return where(position(x.shape, -1) - position(x.shape, -2) <= diagonal, x, 0)


@rule("triu")
def _triu(out: Emitter, x: Term, diagonal: int = 0) -> Term:
    return where(position(x.shape, -1) - position(x.shape, -2) >= diagonal, x, 0)


@rule("repeat")
def _repeat(out: Emitter, x: Term, repeats: list[int]) -> Term:
    sizes = (1,) * (len(repeats) - x.ndim) + x.shape
    tiled = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    return merged(out, x.expand(sizes).place(range(1, len(tiled), 2), len(tiled)).expand(tuple(tiled)))


@rule("bernoulli.float")
def _bernoulli(out: Emitter, x: Term, p: float = 0.5, generator: str | None = None) -> Term:
    if generator is not None:
        raise Decline
    mask = Value(torch.bool, x.numel)
    out.nodes.append(Bernoulli(p, mask, out.where))
    return out.filled(mask)
