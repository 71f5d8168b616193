"""What the CPU's and the GPU's programs share: binding a call's tensors, and library calls on planned memory."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from lockstep.errors import Rerun
from lockstep.graph import run
from lockstep.graph.ir import Graph, Node, Op, Value, View
from lockstep.graph.loops import Matmul
from lockstep.native.tensors import OVERLAP, Binder
from lockstep.plan.memory import Place, Plan, Region
from lockstep.program.memory import ResultPool
from lockstep.trace.ir import Number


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
        self._binder = Binder([value.nbytes for value in inputs], written)
        self._pools = list(zip(pools, outputs, strict=True))

    def bind(self, tensors: Sequence[torch.Tensor], addresses: Any) -> list[torch.Tensor]:
        """The inputs followed by new outputs. A word for the address of each is written to `addresses`."""
        bases = [*tensors, *[pool.take(view) for pool, view in self._pools]]
        if not self._binder.bind(bases, addresses):
            raise Rerun(OVERLAP)
        return bases


class CallMemory:
    """One running call's values as tensors. `constants`, `numbers` and `arena` are bytes."""

    def __init__(self, places: Mapping[Value, Place], constants: torch.Tensor, numbers: torch.Tensor) -> None:
        self.places = places
        self.constants = constants
        self.numbers = numbers
        self.arena: torch.Tensor | None = None
        self.bases: list[torch.Tensor] = []
        self.returned: dict[int, torch.Tensor] = {}

    def clear(self) -> None:
        self.arena, self.bases = None, []
        self.returned.clear()

    def call_library(self, node: Op, released: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Yields the position and address of each returned tensor that kernels are to read where it is."""
        for index in released:
            del self.returned[index]
        for view, tensor in run.call(node, self.tensor_of):
            region, index = self.places[view.value]
            if region is Region.RETURNED:
                self.returned[index] = run.laid_out(tensor, view)
                yield index, self.returned[index].data_ptr()
            else:
                self.tensor_of(view).copy_(tensor)

    def tensor_of(self, view: View) -> torch.Tensor:
        region, index = self.places[view.value]
        match region:
            case Region.ARENA:
                assert self.arena is not None
                base = self.arena.view(view.dtype)
                view = View(view.value, view.shape, view.strides, view.offset + index // base.itemsize)
            case Region.CONSTANT:
                base = typed(self.constants, index, view.value)
            case Region.NUMBER:
                base = typed(self.numbers, 8 * index, view.value)
            case Region.TENSOR:
                base = run.real_data(self.bases[index])
            case Region.RETURNED:
                base = self.returned[index]
                if base.dtype is not view.dtype:  # a kernel has taken over its memory
                    base = base.as_strided((view.value.size,), (1,)).view(view.dtype)
        return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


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
