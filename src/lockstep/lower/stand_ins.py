"""Tensors with a shape, strides and a device but no data, and the graph value that each one's storage holds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph.ir import Value, View
from lockstep.graph.layout import span
from lockstep.trace.ir import TensorType

NO_DATA = "PyTorch reads a tensor's data to decide what to run"


@dataclass(slots=True)
class Memory:
    """One storage. `value` is what it holds now."""

    value: Value
    reservation: Any  # keeps the storage's identity from being reused


class StandIns:
    """Reading a stand-in's data raises, so native code that peeks at values can't go wrong in silence."""

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}

    def blank(self, type: TensorType) -> torch.Tensor:
        """A tensor on a new storage that holds a new value. For a complex tensor, that is a real value of pairs."""
        dtype, size = type.dtype, span(type.shape, type.strides)
        if dtype in (torch.complex64, torch.complex128):
            dtype, size = dtype.to_real(), 2 * size
        require_plain(dtype)
        return self.create(View(Value(dtype, size, type.device), type.shape, type.strides), type.dtype)

    def create(self, view: View, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor on a new storage that holds `view.value`."""
        value = view.value
        tensor = torch.empty_strided(view.shape, view.strides, dtype=dtype or value.dtype, device=value.device)
        self._memories[torch_private.storage_id(tensor)] = Memory(value, torch_private.drop_data(tensor, NO_DATA))
        return tensor

    def knows(self, tensor: torch.Tensor) -> bool:
        return torch_private.storage_id(tensor) in self._memories

    def memory(self, tensor: torch.Tensor) -> Memory:
        memory = self._memories.get(torch_private.storage_id(tensor))
        if memory is None:
            raise Unsupported("a tensor that the step never read from Python reached an operator")
        return memory

    def view(self, tensor: torch.Tensor) -> View:
        value = self.memory(tensor).value
        if tensor.dtype != value.dtype:
            require_plain(tensor.dtype)
            raise Unsupported(f"a {value.dtype} tensor is viewed as {tensor.dtype}")
        return View(value, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def require_plain(dtype: torch.dtype, layout: torch.layout = torch.strided) -> None:
    if layout != torch.strided:
        raise Unsupported(f"tensors of layout {layout} are not compiled")
    if dtype.is_complex or str(dtype).startswith(("torch.qint", "torch.quint")):
        raise Unsupported(f"tensors of {dtype} are not compiled")
