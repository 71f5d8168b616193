"""Tensors for lowering that cost no memory until they are written. An input may be a file far larger than memory."""

from __future__ import annotations

import mmap
import sys

import torch

from lockstep import torch_private
from lockstep.graph.ir import CPU
from lockstep.graph.layout import span

_WORTH_MAPPING = 1 << 24  # bytes
# Python names it only from 3.13. macOS reserves nothing in any case, and has another use for this bit.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    mapped = _mapped(shape, strides, dtype, device)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device) if mapped is None else mapped


def zeros(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    mapped = _mapped(shape, strides, dtype, device)
    if mapped is None:
        return torch.zeros(span(shape, strides), dtype=dtype, device=device).as_strided(shape, strides)
    return mapped


def _mapped(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    """New pages read as zeros, and take up memory only once they are written."""
    size = span(shape, strides) * dtype.itemsize
    if size < _WORTH_MAPPING or device != CPU or sys.platform not in ("linux", "darwin"):
        return None
    with torch_private.without_dispatch_modes():  # lowering's recorder may be active, and would refuse `set_`
        pages = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE), dtype=dtype)
        return torch.empty(0, dtype=dtype, device=CPU).set_(pages.untyped_storage(), 0, shape, strides).data
