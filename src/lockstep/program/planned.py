"""What the CPU's and the GPU's programs share: binding a call's tensors, and library calls on planned memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from lockstep.errors import Rerun
from lockstep.graph import paired, run
from lockstep.graph.ir import Graph, Node, Op, Value, View
from lockstep.graph.loops import Matmul
from lockstep.native.tensors import OVERLAP, binder
from lockstep.plan.memory import Place, Plan, Region
from lockstep.program.memory import ResultPool
from lockstep.trace.ir import Number

_MOST_VIEWS = 4096


class PlannedGraph:
    """A fused graph with a place for each value. Its sizes may vary."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph = graph
        self.plan = plan
        self.library_calls = sum(isinstance(node, Op | Matmul) for node in graph.nodes)
        self.kernels = len(graph.nodes) - self.library_calls
        self.releases = _releases(graph.nodes, plan.last_uses)
        self.written = [value in graph.updates for value in graph.tensors]
        self._numbers = struct.Struct("".join("d" if value.dtype.is_floating_point else "q" for value in graph.numbers))

    def load_constants(self, device: torch.device) -> torch.Tensor:
        constants = torch.empty(self.plan.constant_bytes, dtype=torch.uint8, device=device)
        for value, tensor in self.graph.constants.items():
            typed(constants, self.plan.places[value].where, value).copy_(tensor)
        return constants

    def pack(self, numbers: Sequence[Number], buffer: Any, offset: int) -> None:
        """Write a word for each number."""
        try:
            self._numbers.pack_into(buffer, offset, *numbers)
        except struct.error as error:
            raise Rerun("an integer is too large for 64 bits") from error


class Bases:
    """The tensors of calls of one shape: inputs, which hold the values `inputs`, and then outputs."""

    def __init__(
        self, inputs: Sequence[Value], written: Sequence[bool], outputs: Sequence[View], pools: Sequence[ResultPool]
    ) -> None:
        self._bind = binder([value.nbytes for value in inputs], written)
        self._pools = list(zip(pools, outputs, strict=True))

    def bind(self, tensors: Sequence[torch.Tensor], addresses: Any) -> list[torch.Tensor]:
        """The inputs followed by new outputs. A word for the address of each is written to `addresses`."""
        bases = [*tensors, *[pool.take(view) for pool, view in self._pools]]
        if not self._bind(bases, addresses):
            raise Rerun(OVERLAP)
        return bases


class CallMemory:
    """One running call's values as tensors. `constants`, `numbers` and `arena` are bytes."""

    def __init__(self, places: Mapping[Value, Place], constants: torch.Tensor, numbers: torch.Tensor) -> None:
        self.places = places
        self.constants = constants
        self.numbers = numbers
        self.arena: torch.Tensor | None = None
        self.views: dict[Any, torch.Tensor] = {}  # of the arena, which owns this table
        self.bases: list[torch.Tensor] = []
        self.returned: dict[int, torch.Tensor] = {}

    def clear(self) -> None:
        self.arena, self.views, self.bases = None, {}, []
        self.returned.clear()

    def tensor_of(self, view: View) -> torch.Tensor:
        return _reader(self.places[view.value], view)(self)


class LibraryCall:
    """An operator's call on planned memory of one shape. With `keeps`, its views of the arena are made only once."""

    __slots__ = ("_call", "_places")

    def __init__(self, node: Op, places: Mapping[Value, Place], keeps: bool = False) -> None:
        def reader_of(view: View, form: str) -> run.Reader:
            read, (region, start) = _reader(places[view.value], view), places[view.value]
            if keeps and region is Region.ARENA and (form == "r" or view.offset % 2 == 0):
                return partial(_kept, (start, view.dtype, *view[1:], form), read)
            return read if form == "r" else lambda memory: paired.joined(read(memory), form)

        self._call, self._places = run.Call(node, reader_of), places

    def __call__(self, memory: CallMemory) -> list[int]:
        """Returns the positions of the returned tensors, which kernels are to read where they are."""
        positions = []
        for view, tensor in self._call(memory):
            region, index = self._places[view.value]
            if region is Region.RETURNED:
                memory.returned[index] = run.laid_out(tensor, view)
                positions.append(index)
            else:
                memory.tensor_of(view).copy_(tensor)
        return positions


def _kept(key: tuple[Any, ...], read: run.Reader, memory: CallMemory) -> torch.Tensor:
    if (tensor := memory.views.get(key)) is None:
        if len(memory.views) >= _MOST_VIEWS:
            memory.views.clear()
        tensor = memory.views[key] = paired.joined(read(memory), key[-1])
    return tensor


def _reader(place: Place, view: View) -> Callable[[Any], torch.Tensor]:
    (region, index), (value, shape, strides, offset) = place, view

    def within(base: torch.Tensor) -> torch.Tensor:
        return base.as_strided(shape, strides, base.storage_offset() + offset if offset else None)

    def returned(memory: CallMemory) -> torch.Tensor:
        base = memory.returned[index]
        if base.dtype is not value.dtype:  # a kernel has taken over its memory
            base = base.as_strided((value.size,), (1,)).view(value.dtype)
        return within(base)

    match region:
        case Region.ARENA:
            offset += index // value.dtype.itemsize
            return lambda memory: within(memory.arena.view(value.dtype))
        case Region.CONSTANT:
            return lambda memory: within(typed(memory.constants, index, value))
        case Region.NUMBER:
            return lambda memory: within(typed(memory.numbers, 8 * index, value))
        case Region.TENSOR:
            return lambda memory: within(run.real_data(memory.bases[index]))
        case Region.RETURNED:
            return returned


def typed(raw: torch.Tensor, start: int, value: Value) -> torch.Tensor:
    """The flat tensor for a value that lies in `raw` from byte `start` on."""
    return raw[start : start + value.nbytes].view(value.dtype)


def _releases(nodes: Sequence[Node], last_uses: Sequence[int]) -> dict[Node, list[int]]:
    """For each library call, the returned tensors that are no longer needed before it."""
    dying = sorted(range(len(last_uses)), key=lambda index: -last_uses[index])
    releases: dict[Node, list[int]] = {}
    for position, node in enumerate(nodes):
        while isinstance(node, Op) and dying and last_uses[dying[-1]] < position:
            releases.setdefault(node, []).append(dying.pop())
    return releases
