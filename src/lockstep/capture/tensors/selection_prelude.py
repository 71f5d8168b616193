"""The operators of `selection.py` in Python, for the interpreter to run. They also work natively."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lockstep import torch_private

assert_later = torch_private.assert_later


def measure(count: Tensor) -> int:
    return int(count)


def positions(mask: Tensor) -> Tensor:
    return torch.nonzero(mask)


def nonzero(input: Tensor, as_tuple: bool = False) -> Any:
    by_dim = positions(input).t().clone(memory_format=torch.contiguous_format)
    return by_dim.unbind() if as_tuple else by_dim.t()


def where(condition: Tensor) -> Any:
    return nonzero(condition, True)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    input = input.long()
    bins = minlength if (input < minlength).all() else measure(input.max() + 1)
    if weights is None or not len(input):  # eager ignores the weights' dtype then
        weights = torch.ones_like(input)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(bins).index_add_(0, input, weights)


def repeat_interleave(input: Tensor, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> Tensor:
    if repeats is None:
        input, repeats = torch.arange(len(input), dtype=input.dtype), input
    if dim is None:
        input, dim = input.flatten(), 0
    repeats = repeats.reshape(-1).expand(input.size(dim))
    total = repeats.sum()
    size = measure(total) if output_size is None else output_size
    assert_later((repeats >= 0).all() & (total == size))
    return input.index_select(dim, torch.searchsorted(repeats.cumsum(0), torch.arange(size), right=True))


def unique_consecutive(input: Tensor, return_inverse: Any = False, return_counts: Any = False, dim: None = None) -> Any:
    flat, places = input.flatten(), torch.arange(input.numel())
    starts = (places == 0) | (flat != flat[places - 1])
    values, groups = flat[starts], starts.cumsum(0) - 1
    counts = groups.new_zeros(len(values)).index_add_(0, groups, torch.ones_like(groups))
    return values, groups.view(input.shape), counts


def unique(input: Tensor, sorted: Any = True, return_inverse: Any = False, return_counts: Any = False) -> Any:
    ordered, order = input.flatten().sort(stable=True)
    values, groups, counts = unique_consecutive(ordered)
    return values, torch.empty_like(groups).scatter_(0, order, groups).view(input.shape), counts


def ctc_loss(
    scores: Tensor, targets: Tensor, lengths: Tensor, sizes: Tensor, blank: int, reduction: int, zero_infinity: bool
) -> Tensor:
    if torch.is_autocast_enabled("cpu") and scores.dtype is not torch.float64:
        scores = scores.float()
    losses = _Alignment.apply(scores, targets, lengths, sizes, blank, zero_infinity)
    if zero_infinity:
        losses = torch.where(losses == math.inf, 0, losses)
    if reduction == _MEAN:
        return (losses / sizes.clamp_min(1)).mean()
    return losses.sum() if reduction else losses


_MEAN = 1


class _Alignment(torch.autograd.Function):
    """The table that CTC's forward leaves for its backward has a size that depends on data, so one call does both."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        losses, slopes = torch.ops.lockstep.ctc_loss(*args, ctx.needs_input_grad[0])
        ctx.save_for_backward(slopes)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad[:, None], None, None, None, None, None


def _ctc_kernel(scores: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    if scores.is_meta:
        return scores.new_empty(scores.shape[1]), scores.new_empty(scores.shape)
    *given, blank, zero_infinity, needs_slopes = args
    losses, table = torch_private.ctc_forward(scores, *given, blank, zero_infinity)
    if not needs_slopes:
        return losses, scores.new_zeros(scores.shape)
    slopes = torch_private.ctc_backward(torch.ones_like(losses), scores, *given, losses, table, blank, zero_infinity)
    return losses, slopes.contiguous()


_library = torch.library.Library("lockstep", "FRAGMENT")
_library.define(
    "ctc_loss(Tensor scores, Tensor targets, Tensor lengths, Tensor sizes, int blank, bool zero_infinity, bool slopes)"
    " -> (Tensor, Tensor)"
)
_library.impl("ctc_loss", _ctc_kernel, "CPU")
_library.impl("ctc_loss", _ctc_kernel, "Meta")
