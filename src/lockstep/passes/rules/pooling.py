"""Rules for pooling and nearest-neighbour upsampling.

A small window is unrolled into one strided load for each of its taps, so that vectors run along the output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import torch

from lockstep.graph import layout
from lockstep.graph.ir import View
from lockstep.graph.sizes import hint
from lockstep.passes.emitter import Emitter
from lockstep.passes.rules.registry import rule
from lockstep.passes.rules.shapes import add_at, merged, narrow, running_total, split, stretched
from lockstep.passes.terms import Decline, Operand, Term, apply, constant, position, where

_MOST_TAPS = 27
_FEWEST_LANES = 8
_LARGEST_EXACT_FACTOR = 8  # eager finds a pixel's source in float32, which first errs at some larger factors

Sizes = int | Sequence[int]


class _Axis(NamedTuple):
    dim: int  # counted from the end
    size: int
    windows: int
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil: bool = False

    @property
    def excess(self) -> int:
        """How far the last window reaches past the padding."""
        reach = (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(reach - self.size - 2 * self.padding, 0) if self.ceil else 0

    @property
    def tiles(self) -> bool:
        abutting = self.stride == self.kernel or self.windows == 1
        return abutting and self.kernel * self.windows == self.size and not self.padding and self.dilation == 1

    def starts(self, shape: Sequence[int]) -> Term:
        return position(shape, self.dim) * self.stride - self.padding


def _axes(
    rank: int, large: Sequence[int], small: Sequence[int], kernel: Sizes, stride: Sizes, *rest: Sizes
) -> list[_Axis]:
    def each(sizes: Sizes) -> Sequence[Any]:
        return [*sizes] * (rank // len(sizes)) if isinstance(sizes, Sequence) else [sizes] * rank

    settings = map(each, (kernel, stride or kernel, *rest))
    return [_Axis(*row) for row in zip(range(-rank, 0), large[-rank:], small[-rank:], *settings, strict=True)]


def _tiling(rank: int, large: Sequence[int], small: Sequence[int]) -> list[_Axis]:
    kernel = [size // windows for size, windows in zip(large[-rank:], small[-rank:], strict=True)]
    axes = _axes(rank, large, small, kernel, kernel)
    if not all(axis.tiles for axis in axes):
        raise Decline
    return axes


def _inside(out: Emitter, x: Term, filler: float, places: Sequence[tuple[_Axis, int, int, int]]) -> View:
    """A buffer of `filler` that holds `x`. Each place is an axis, the buffer's size, and `x`'s start and step."""
    shape = (*x.shape[: -len(places)], *(size for _, size, _, _ in places))
    whole = part = out.store(
        constant(filler, x.dtype), layout.new_dense(x.dtype, shape, layout.memory_order(out.out.strides))
    )
    for axis, _, start, step in places:
        part = narrow(part, axis.dim, start, x.shape[axis.dim], step)
    return whole._replace(value=out.scatter(part, x))


def _padded(out: Emitter, x: Term, axes: Sequence[_Axis], filler: float) -> View:
    if not any(axis.padding or axis.excess for axis in axes):
        return x.view
    return _inside(
        out, x, filler, [(axis, axis.size + 2 * axis.padding + axis.excess, axis.padding, 1) for axis in axes]
    )


def _taps(padded: View, axes: Sequence[_Axis]) -> Iterator[tuple[tuple[int, ...], Term]]:
    """Each place in a window, in eager's order: how far it is along each axis, and what every window has there."""
    if math.prod(axis.kernel for axis in axes) > _MOST_TAPS:
        raise Decline
    for steps in product(*(range(0, axis.kernel * axis.dilation, axis.dilation) for axis in axes)):
        view = padded
        for axis, step in zip(axes, steps, strict=True):
            view = narrow(view, axis.dim, step, axis.windows, axis.stride)
        yield steps, Term.of(view).widened()


def _window_sums(out: Emitter, padded: View, axes: Sequence[_Axis]) -> Term:
    if math.prod(axis.kernel for axis in axes) <= _MOST_TAPS:
        return reduce(Term.__add__, (tap for _, tap in _taps(padded, axes)))
    starts = reduce(lambda view, axis: narrow(view, axis.dim, 0, axis.windows, axis.stride), axes, padded)
    shape, strides = (*starts.shape, *(axis.kernel for axis in axes)), starts.strides + padded.strides[-len(axes) :]
    within = range(len(starts.shape), len(shape))
    return out.sum(Term.of(View(padded.value, shape, strides, padded.offset)).widened(), within).drop(within)


def _spread(out: Emitter, x: Term, axes: Sequence[_Axis]) -> Term:
    """The transpose of `_window_sums`: each element adds up the windows that it lies in."""
    if all(axis.tiles for axis in axes):
        if out.out.strides[-1] == 1 and 1 < axes[-1].kernel < _FEWEST_LANES:
            x = stretched(out, x, -1, axes[-1].kernel)
            axes = [*axes[:-1], axes[-1]._replace(windows=axes[-1].size, kernel=1)]
        batch = x.ndim - len(axes)
        shape = (*x.shape[:batch], *(size for axis in axes for size in (axis.windows, axis.kernel)))
        return merged(out, x.place([*range(batch), *range(batch, len(shape), 2)], len(shape)).expand(shape))
    places = [
        (axis, axis.size + axis.padding + axis.kernel - 1 + axis.excess, axis.kernel - 1, axis.stride) for axis in axes
    ]
    view = _inside(out, x, 0, places)
    view = view._replace(offset=sum(axis.padding * view.strides[axis.dim] for axis in axes))
    sliding = [_Axis(axis.dim, view.shape[axis.dim], axis.size, axis.kernel, 1) for axis in axes]
    return reduce(Term.__add__, (tap for _, tap in _taps(view, sliding)))


def _averaged(x: Term, axes: Sequence[_Axis], count_padding: bool = True, divisor: int | None = None) -> Term:
    if divisor is not None:
        return x / divisor
    whole, cut_short = 1, list[Term]()
    for axis in axes:
        margin = axis.padding if count_padding else 0
        if axis.padding == margin and not axis.excess:
            whole *= axis.kernel
        else:
            start = axis.starts(x.shape).to(torch.int32)
            cut_short.append(apply("min", start + axis.kernel, axis.size + margin) - apply("max", start, -margin))
    return x / (reduce(Term.__mul__, cut_short) * whole).to(x.dtype) if cut_short else x / whole


def _average_pool(
    rank: int,
    out: Emitter,
    x: Term,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil: bool = False,
    *counting: Any,
) -> Term:
    axes = _axes(rank, x.shape, out.out.shape, kernel, stride, padding, 1, ceil)
    return _averaged(_window_sums(out, _padded(out, x, axes, 0), axes), axes, *counting)


def _average_pool_backward(
    rank: int,
    out: Emitter,
    grad: Term,
    x: Term,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil: bool,
    *counting: Any,
) -> Term:
    axes = _axes(rank, x.shape, grad.shape, kernel, stride, padding, 1, ceil)
    return _spread(out, _averaged(grad.widened(), axes, *counting), axes)


def _adaptive_average_pool(rank: int, out: Emitter, x: Term, size: Sizes) -> Term:
    axes = _tiling(rank, x.shape, out.out.shape)
    return _averaged(_window_sums(out, x.view, axes), axes)


def _adaptive_average_pool_backward(rank: int, out: Emitter, grad: Term, x: Term) -> Term:
    axes = _tiling(rank, x.shape, grad.shape)
    return _spread(out, _averaged(grad.widened(), axes), axes)


def _maxima(out: Emitter, x: Term, axes: Sequence[_Axis]) -> tuple[Term, Term]:
    """Each window's maximum and its place in the input plane. Eager picks the first maximum, but the last NaN."""
    if hint(math.prod(axis.size for axis in axes)) >= 1 << 31 or any(
        axis.padding and axis.dilation > 1 for axis in axes
    ):
        raise Decline  # in the second case a window can miss the input altogether
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    taps = list(_taps(_padded(out, x, axes, lowest), axes))
    best = Term.of(out.store(reduce(partial(apply, "max"), (tap for _, tap in taps)), out.fresh()))
    plane = layout.dense_strides([axis.size for axis in axes])
    starts = [axis.starts(best.shape).to(torch.int32) for axis in axes]

    def distance(steps: Sequence[Operand]) -> Any:
        return reduce(
            lambda total, part: total + part, (step * stride for step, stride in zip(steps, plane, strict=True))
        )

    place = constant(0, torch.int32)
    for steps, tap in reversed(taps):
        place = where(tap.eq(best.widened()), distance(steps), place)
    for steps, tap in taps if x.dtype.is_floating_point else ():
        place = where(tap.ne(tap), distance(steps), place)
    place += distance(starts)
    if any(axis.padding for axis in axes):  # the padding ties with a window that has nothing but the lowest value
        place = where(best.widened().eq(lowest), distance([apply("max", start, 0) for start in starts]), place)
    return best, place


def _max_pool(
    rank: int,
    out: Emitter,
    x: Term,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil: bool = False,
) -> tuple[Term, Term]:
    return _maxima(out, x, _axes(rank, x.shape, out.out.shape, kernel, stride, padding, dilation, ceil))


def _adaptive_max_pool(rank: int, out: Emitter, x: Term, size: Sizes) -> tuple[Term, Term]:
    return _maxima(out, x, _tiling(rank, x.shape, out.out.shape))


def _max_pool_backward(rank: int, out: Emitter, grad: Term, x: Term, *settings: Any) -> Term:
    places, total = settings[-1], running_total(out, constant(0, out.dtype))
    plane = layout.reshape(total, (*x.shape[:-rank], size := math.prod(x.shape[-rank:])))
    if plane is None:
        raise Decline
    valid = (places >= 0) & (places < size)
    target = View(total.value, grad.shape, plane.strides[:-1] + (0,) * rank)
    return add_at(out, target, where(valid, grad, 0), where(valid, places, 0) * plane.strides[-1])


def _whole_factors(
    rank: int, large: Sequence[int], small: Sequence[int], scales: Sequence[float | None]
) -> list[_Axis]:
    axes = _tiling(rank, large, small)
    if any(scale not in (None, axis.kernel) for axis, scale in zip(axes, scales, strict=False)):
        raise Decline
    if any(axis.kernel > _LARGEST_EXACT_FACTOR for axis in axes):
        raise Decline
    return axes


def _upsample(rank: int, out: Emitter, x: Term, size: Sizes, *scales: float | None) -> Term:
    return _spread(out, x, _whole_factors(rank, out.out.shape, x.shape, scales))


def _upsample_backward(rank: int, out: Emitter, grad: Term, size: Sizes, shape: Sizes, *scales: float | None) -> Term:
    return _window_sums(out, grad.view, _whole_factors(rank, grad.shape, out.out.shape, scales))


for _rank in (2, 3):
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))
    rule(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_average_pool, _rank))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_pool_backward, _rank))
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(
        partial(_max_pool_backward, _rank)
    )
for _rank in (1, 2, 3):
    rule(f"upsample_nearest{_rank}d.default")(partial(_upsample, _rank))
    rule(f"upsample_nearest{_rank}d_backward")(partial(_upsample_backward, _rank))


@rule("pixel_shuffle")
def _pixel_shuffle(out: Emitter, x: Term, factor: int) -> Term:
    *batch, channels, height, width = x.shape
    blocks, first = split(x.view, (*batch, channels // factor**2, factor, factor, height, width)), len(batch)
    return merged(out, Term.of(layout.permute(blocks, [*range(first), *(first + dim for dim in (0, 3, 1, 4, 2))])))


@rule("pixel_unshuffle")
def _pixel_unshuffle(out: Emitter, x: Term, factor: int) -> Term:
    *batch, channels, height, width = x.shape
    blocks, first = split(x.view, (*batch, channels, height // factor, factor, width // factor, factor)), len(batch)
    return merged(out, Term.of(layout.permute(blocks, [*range(first), *(first + dim for dim in (0, 2, 4, 1, 3))])))
