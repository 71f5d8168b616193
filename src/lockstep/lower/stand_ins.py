"""Tensors with a shape, strides and a device but no data, and the graph value that each one's storage holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph.ir import Node, Value, View
from lockstep.graph.layout import span
from lockstep.lower import blanks
from lockstep.lower.probe import Outcome, Probe, require_plain
from lockstep.torch_private import Operator
from lockstep.trace.ir import NumberVar, TensorType, TensorVar

NO_DATA = "PyTorch reads a tensor's data to decide what to run"


@dataclass(slots=True)
class Memory:
    """One storage. `value` is what it holds now."""

    value: Value
    reservation: Any  # keeps the storage's identity from being reused
    shared: bool = False  # whether something else may be writing the parts that the trace leaves alone


class StandIns:
    """Reading a stand-in's data raises, so native code that peeks at values can't go wrong in silence.

    Sizes are plain numbers here. `SymbolicStandIns` is the subclass for sizes that vary.
    """

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}
        self._probe = Probe()

    def blank(self, type: TensorType) -> torch.Tensor:
        """A tensor on a new storage that holds a new value. For a complex tensor, that is a real value of pairs."""
        dtype, size = type.dtype, span(type.shape, type.strides)
        require_plain(dtype)
        if dtype.is_complex:
            dtype, size = dtype.to_real(), 2 * size
        return self.create(View(Value(dtype, size, type.device), type.shape, type.strides), type.dtype)

    def create(self, view: View, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A tensor on a new storage that holds `view.value`."""
        tensor = self._empty(view, dtype or view.dtype)
        # While the recorder is active it makes this a stand-in itself, and a GPU's data can't be dropped twice.
        kept = self.memory(tensor).reservation if self.knows(tensor) else torch_private.drop_data(tensor, NO_DATA)
        self._memories[torch_private.storage_id(tensor)] = Memory(view.value, kept)
        return tensor

    def _empty(self, view: View, dtype: torch.dtype) -> torch.Tensor:
        return blanks.empty(view.shape, view.strides, dtype, view.value.device)

    def set_data(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        """The only way in which a stand-in's sizes may be changed."""
        tensor.data = source

    def input_type(self, var: TensorVar) -> TensorType:
        return var.type

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(*self.geometry(tensor)[:2], tensor.dtype, tensor.device, tensor.requires_grad)

    def shape(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        return tuple(numbers)

    def size(self, number: Any) -> Any:
        """A size as the graph has it."""
        return number

    def geometry(self, tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())

    def measure(self, number: NumberVar, bound: int) -> tuple[Any, tuple[str, ...]]:
        """What to use for a size that depends on data, and the names that its value is to be given."""
        raise Unsupported("the size of a result depends on the data")

    def vouches_for(self, op: str, args: list[Any], recorded: Any) -> bool:
        """Whether arithmetic on sizes has been guarded to give what it gave in the recording."""
        return False

    def assumptions(self) -> tuple[str, ...]:
        """What has been assumed of sizes so far, as Python conditions."""
        return ()

    def settle(self, nodes: list[Node], inputs: Sequence[Value]) -> None:
        """Once the trace has run, give one name to sizes that have turned out to be equal."""

    def stays_strided(self, tensor: torch.Tensor) -> None:
        """The program has found that `tensor` is not contiguous, and counts on that."""

    def calling(self, target: Any, args: Callable[[], Any]) -> AbstractContextManager[Any]:
        """The context for one of the trace's calls."""
        return nullcontext()

    def run_composite(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return torch_private.run_composite(op, args, kwargs)

    def run_view(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        return op(*args, **kwargs)

    def outcome(self, op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
        return self._probe.outcome(op, args, kwargs)

    def knows(self, tensor: torch.Tensor) -> bool:
        return torch_private.storage_id(tensor) in self._memories

    def memory(self, tensor: torch.Tensor) -> Memory:
        memory = self._memories.get(torch_private.storage_id(tensor))
        if memory is None:
            raise Unsupported("a tensor that the step never read from Python reached an operator")
        return memory

    def view(self, tensor: torch.Tensor) -> View:
        """The elements that an operator may read for a tensor."""
        view = self.place(tensor)
        if view.dtype is not tensor.dtype.to_real() or tensor.is_neg():
            raise Unsupported(f"a {view.dtype} tensor is viewed as {tensor.dtype}, or lazily negated")
        return view

    def place(self, tensor: torch.Tensor) -> View:
        """Where a tensor lies in its value, counted in elements of its own dtype, or in the parts of complex ones."""
        require_plain(tensor.dtype)
        shape, strides, offset = self.geometry(tensor)
        if tensor.is_complex():
            shape, strides, offset = (*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset
        return View(self.memory(tensor).value, shape, strides, offset)
