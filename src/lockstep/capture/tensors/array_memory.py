"""Decides whether a NumPy array may be read or written ahead of the program, by what else is on its memory.

Guards run before the program, and must change nothing that outlives a miss. So they write only to arrays that they have
made themselves and that no tensor shares, and they read no array that the program would have written first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lockstep import torch_private
from lockstep.capture.expressions import Apply, Attribute, Guard, Label, List
from lockstep.capture.registry import Break

if TYPE_CHECKING:
    from lockstep.capture.tensors.recording import TensorRecording

NUMERIC = "biufc"  # the kinds of dtype whose elements run no Python
_WRITTEN_FIRST = "it reads a NumPy array whose memory a tensor may have written"
_SAMPLED = 1 << 16


def _span(holder: np.ndarray | torch.Tensor) -> tuple[int, int]:
    """The addresses of all the memory that an array or a tensor is a view of."""
    while isinstance(holder, np.ndarray) and isinstance(holder.base, np.ndarray | torch.Tensor):
        holder = holder.base
    if isinstance(holder, torch.Tensor):
        storage = holder.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    start = holder.__array_interface__["data"][0]
    reaches = [(size - 1) * stride for size, stride in zip(holder.shape, holder.strides, strict=True)]
    return start + sum(min(each, 0) for each in reaches), start + sum(max(each, 0) for each in reaches) + 1


def overlap(these: Sequence[Any], those: Sequence[Any]) -> bool:
    spans = list(map(_span, these))
    return any(start < high and low < end for low, high in map(_span, those) for start, end in spans)


class Arrays:
    """What a recording knows of NumPy's objects. Keys are `id`s."""

    def __init__(self) -> None:
        self.made: set[int] = set()  # the arrays and generators that the guards make
        self.borrowed: dict[int, np.ndarray] = {}  # the other arrays that they read
        self.views: dict[int, tuple[torch.Tensor, np.ndarray, Any]] = {}  # tensors on arrays, with `_marks` at first
        self.of_tensors: dict[int, torch.Tensor] = {}  # for each result of `.numpy()`, the tensor under it
        self.generators: dict[int, tuple[Any, Any]] = {}  # by bit generator: the copy, and the effect that adopts it
        self.apart: Guard | None = None  # that no borrowed array is on the memory of an input tensor

    def unwritable(self) -> list[np.ndarray]:
        return [*self.borrowed.values(), *(array for _, array, _ in self.views.values())]


def _marks(rec: TensorRecording, view: torch.Tensor, array: np.ndarray) -> Any:
    """What a write through `view` changes. One through `.data`, or to running statistics, leaves the version alone."""
    version = object() if view.is_inference() else torch_private.version_of(view)
    return version, len(rec.trace.data_owners), array.flat[:_SAMPLED].tobytes()


def share(rec: TensorRecording, array: np.ndarray) -> torch.Tensor:
    """The guards make a tensor on the array's memory, which is then one more input."""
    ref = rec.guards.operand(array)
    view = rec.guards.read(Apply(torch.from_numpy, ref), rec.native(torch.from_numpy, array), ref)
    rec.arrays.views[id(view)] = view, array, _marks(rec, view, array)
    return view


def expect_apart(rec: TensorRecording, arrays: Sequence[Any], others: Sequence[Any], reason: str) -> Guard | None:
    if not (arrays and others):
        return None
    if overlap(arrays, others):
        raise Break(reason)
    these, those = (List(*map(rec.guards.operand, each)) for each in (arrays, others))
    return rec.guards.expect(Apply(overlap, these, those), False, Label("whether a NumPy array shares its memory"))


def read_early(rec: TensorRecording, arrays: Sequence[np.ndarray]) -> None:
    """Guard that these arrays hold the same before the program as at this point in it."""
    known = rec.arrays
    for array in arrays:
        if id(array) not in known.made and id(array) not in known.borrowed:
            rec.guards.expect_equal(Attribute(rec.guards.operand(array), "dtype"), array.dtype)
            known.borrowed[id(array)] = array
    if arrays:
        used = [each for each in known.views.values() if rec.trace.knows(each[0])]
        written = [array for view, array, marks in used if marks != _marks(rec, view, array)]
        expect_apart(rec, arrays, written, _WRITTEN_FIRST)
        inputs = [tensor for tensor, _, _ in rec.inputs.entries if id(tensor) not in known.views]
        earlier, known.apart = known.apart, expect_apart(rec, list(known.borrowed.values()), inputs, _WRITTEN_FIRST)
        if earlier:  # the new guard covers all that it did
            rec.script.guards.remove(earlier)
