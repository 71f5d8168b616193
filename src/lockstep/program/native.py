"""The `fuse` backend's programs: tables of native launches, with a return to Python only for a library call."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from lockstep.errors import Rerun
from lockstep.fuse.ir import Launch
from lockstep.fuse.text import fused_text
from lockstep.graph import run
from lockstep.graph.ir import Graph, Node, Op, Value, View
from lockstep.graph.loops import Bernoulli, Matmul, Partition
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import OVERLAP, Binder, int64_array
from lockstep.plan.memory import Region, plan_memory
from lockstep.program import driver, memory
from lockstep.program.link import Linked
from lockstep.trace.ir import Number


class _Table(NamedTuple):
    words: ctypes.Array[ctypes.c_int64]
    draws: bool


class _LibraryCalls(NamedTuple):
    calls: list[tuple[Op, list[int]]]  # each with the returned tensors that are no longer needed before it


class NativeProgram:
    def __init__(self, lowered: Lowered, graph: Graph, pools: Sequence[memory.ResultPool] = ()) -> None:
        """`graph` is `lowered.graph` after fusion. Programs that differ only in their sizes share `pools`."""
        self.lowered = lowered
        self.graph = graph
        self.pinned = lowered.pinned
        self.kernels = sum(isinstance(node, Launch | Bernoulli | Partition) for node in graph.nodes)
        self.library_calls = sum(isinstance(node, Op | Matmul) for node in graph.nodes)
        self.plan = plan_memory(graph)
        self.linked = Linked(graph, self.plan)
        self.constants = torch.empty(self.plan.constant_bytes, dtype=torch.uint8, device="cpu")
        for value, tensor in graph.constants.items():
            _typed(self.constants, self.plan.places[value].where, value).copy_(tensor)
        self._binder = Binder([value.nbytes for value in graph.tensors], [v in graph.updates for v in graph.tensors])
        self._numbers = struct.Struct("".join("d" if value.dtype.is_floating_point else "q" for value in graph.numbers))
        self._pools = list(zip(pools or [memory.ResultPool() for _ in graph.outputs], graph.outputs, strict=True))
        self._stages = self._split(graph.nodes, self._releases())
        self._calls_library = any(isinstance(stage, _LibraryCalls) for stage in self._stages)
        self._idle: list[_Call] = []

    def _releases(self) -> dict[Node, list[int]]:
        dying = sorted(range(len(self.plan.last_uses)), key=lambda index: -self.plan.last_uses[index])
        releases: dict[Node, list[int]] = {}
        for position, node in enumerate(self.graph.nodes):
            while isinstance(node, Op) and dying and self.plan.last_uses[dying[-1]] < position:
                releases.setdefault(node, []).append(dying.pop())
        return releases

    def _split(self, nodes: Sequence[Node], releases: dict[Node, list[int]]) -> list[_Table | _LibraryCalls]:
        stages: list[_Table | _LibraryCalls] = []
        for native, stretch in groupby(nodes, lambda node: not isinstance(node, Op)):
            members = list(stretch)
            if native:
                words = driver.encode([self.linked.entries[node] for node in members])
                stages.append(_Table(words, any(isinstance(node, Bernoulli) for node in members)))
            else:
                stages.append(_LibraryCalls([(op, releases.get(op, [])) for op in members if isinstance(op, Op)]))
        return stages

    def describe(self) -> str:
        return f"arena: {self.plan.arena_bytes} bytes\n{fused_text(self.graph)}"

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        call = self._begin(tensors, numbers)
        bases = call.bases
        random_state = torch.get_rng_state() if self._calls_library else None
        try:
            for stage in self._stages:
                call.run(stage)
        except Rerun:
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        finally:
            self._end(call)
        return self.lowered.interface.finish(bases)

    def steps(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]
    ) -> Iterator[tuple[Node, dict[Value, torch.Tensor]]]:
        """Run a node at a time, to inspect or time it. Yields each with its values as flat tensors.

        Those are valid until the next node runs. Inputs are written, and `Interface.finish` is left out.
        """
        call = self._begin(tensors, numbers)
        try:
            for node in self.graph.nodes:
                call.run(*self._split([node], {}))
                yield node, {value: call.tensor_of(value.flat()) for value in node.defines}
        finally:
            self._end(call)

    def _begin(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> _Call:
        try:
            call = self._idle.pop()
        except IndexError:
            call = _Call(self)
        bases = [*tensors, *[pool.take(view) for pool, view in self._pools]]
        if not self._binder.bind(bases, call.tensor_words):
            raise Rerun(OVERLAP)
        if numbers:
            try:
                self._numbers.pack_into(call.frame, 8 * driver.NAMED_WORDS, *numbers)
            except struct.error as error:
                raise Rerun("an integer is too large for 64 bits") from error
        call.bases = bases
        if self.plan.arena_bytes:
            call.arena = memory.borrow_arena(self.plan.arena_bytes)
            call.frame[driver.ARENA] = call.arena.address
        return call

    def _end(self, call: _Call) -> None:
        if call.arena is not None:
            memory.return_arena(call.arena)
        call.arena, call.bases = None, []
        call.returned.clear()
        self._idle.append(call)


class _Call:
    """The state of one running call, which is kept for later ones."""

    def __init__(self, program: NativeProgram) -> None:
        linked = self.linked = program.linked
        self.constants = program.constants
        self.frame = int64_array([0] * linked.frame_words)
        self.frame[driver.ONE] = 1
        self.frame[driver.FRAME] = ctypes.addressof(self.frame)
        self.frame[driver.CONSTANTS] = program.constants.data_ptr()
        self.tensor_words = ctypes.addressof(self.frame) + 8 * linked.first_tensor
        self.arguments = int64_array([0] * max((len(entry.arguments) for entry in linked.entries.values()), default=0))
        self.walk = driver.walker()
        self.arena: memory.Arena | None = None
        self.bases: list[torch.Tensor] = []
        self.returned: dict[int, torch.Tensor] = {}

    def run(self, stage: _Table | _LibraryCalls) -> None:
        if isinstance(stage, _LibraryCalls):
            with run.below_autograd():
                for node, released in stage.calls:
                    for index in released:
                        del self.returned[index]
                    self._call_library(node)
            return
        if stage.draws:
            state = torch.get_rng_state()
            self.frame[driver.RANDOM_STATE] = state.data_ptr()
        if status := self.walk(stage.words, self.frame, self.arguments):
            self.frame[driver.STATUS] = 0
            raise Rerun(*self.linked.failures[status - 1])
        if stage.draws:
            torch.set_rng_state(state)

    def _call_library(self, node: Op) -> None:
        for view, tensor in run.call(node, self.tensor_of):
            region, index = self.linked.places[view.value]
            if region is Region.RETURNED:
                self.returned[index] = run.laid_out(tensor, view)
                self.frame[self.linked.first_returned + index] = self.returned[index].data_ptr()
            else:
                self.tensor_of(view).copy_(tensor)

    def tensor_of(self, view: View) -> torch.Tensor:
        region, index = self.linked.places[view.value]
        match region:
            case Region.ARENA:
                assert self.arena is not None
                base = _typed(self.arena.bytes, index, view.value)
            case Region.CONSTANT:
                base = _typed(self.constants, index, view.value)
            case Region.NUMBER:
                base = torch.frombuffer(self.frame, dtype=view.dtype, count=1, offset=8 * (driver.NAMED_WORDS + index))
            case Region.TENSOR:
                base = run.real_data(self.bases[index])
            case Region.RETURNED:
                base = self.returned[index]
                if base.dtype is not view.dtype:  # a kernel has taken over its memory
                    base = base.as_strided((view.value.size,), (1,)).view(view.dtype)
        return base.as_strided(view.shape, view.strides, base.storage_offset() + view.offset)


def _typed(raw: torch.Tensor, start: int, value: Value) -> torch.Tensor:
    return raw[start : start + value.nbytes].view(value.dtype)
