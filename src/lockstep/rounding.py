"""How far apart two tensors are, and how much of that rounding can explain."""

from __future__ import annotations

import math
from typing import Any

import torch

FACTOR = 10
FLOOR = 1e-4
"""The share of a tensor's change that is always allowed, for sums that are added up in another order."""


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The root mean square of the difference. Equal infinities, and NaNs, agree."""
    wide = torch.complex128 if a.is_complex() else torch.float64
    a, b = a.to_dense(), b.to_dense()
    if a.dtype == b.dtype == torch.float32:  # the usual case takes a fraction of the memory and time
        total = torch.linalg.vector_norm(a - b, dtype=wide).item()
        if math.isfinite(total):
            return total / math.sqrt(max(a.numel(), 1))
    a, b = a.to(wide), b.to(wide)
    gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs()).nan_to_num(math.inf, math.inf)
    return torch.linalg.vector_norm(gaps).item() / math.sqrt(max(a.numel(), 1))


def size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite values."""
    dense = tensor.to_dense()
    return distance(dense.nan_to_num(0, 0, 0), torch.zeros_like(dense))


def allowance(before: Any, expected: torch.Tensor, perturbed: Any, floor: float = FLOOR) -> float:
    """The `distance` from `expected` that is no fault, given what a run with other rounding errors left."""
    noise = distance(perturbed, expected) if alike(perturbed, expected) else 0.0
    allowed = FACTOR * noise if math.isfinite(noise) else 0.0
    if expected.is_floating_point() or expected.is_complex():
        change = min(distance(before, expected), size(expected)) if alike(before, expected) else size(expected)
        allowed += floor * change + torch.finfo(expected.dtype).eps * size(expected)
    return allowed


def alike(a: Any, b: torch.Tensor) -> bool:
    return isinstance(a, torch.Tensor) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
