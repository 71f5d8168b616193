"""How a graph's real values stand for tensors that are complex, lazily conjugated or negated, or of another dtype.

A complex stand-in's storage holds a real value of twice the size, so `view_as_real` and `view_as_complex` are views.
"""

from __future__ import annotations

from typing import Any

import torch

from lockstep import torch_private

Form = tuple[torch.dtype, bool, bool]
"""A tensor's dtype, and whether it is lazily conjugated and lazily negated."""


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's memory in the units in which a graph counts it, with no lazy conjugation or negation."""
    tensor = torch_private.negated_lazily(tensor) if tensor.is_neg() else tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor


def form_of(tensor: torch.Tensor, held: torch.dtype) -> Form | None:
    """None for a tensor that reads memory of the dtype `held` as plain reals."""
    form = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return None if form == (held.to_real(), False, False) else form


def viewed(root: torch.Tensor, start: torch.Tensor, place: Any, form: Form | None) -> torch.Tensor:
    """A view of `root`, at a `place` that `StandIns.place` has given and that counts from `start`'s first element."""
    dtype, is_conj, is_neg = form or (root.dtype.to_real(), False, False)
    root, start, (shape, strides, offset) = as_real(root), as_real(start), place
    if root.dtype is not dtype.to_real() or start.dtype is not root.dtype:
        root, start = (each.as_strided((0,), (1,)).view(dtype.to_real()) for each in (root, start))
    tensor = root.as_strided(shape, strides, int(start.storage_offset()) + offset)
    tensor = torch.view_as_complex(tensor) if dtype.is_complex else tensor
    tensor = tensor.conj() if is_conj else tensor
    return torch_private.negated_lazily(tensor) if is_neg else tensor
