"""The `fuse` backend's programs: tables of native launches, with a return to Python only for a library call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from lockstep import torch_private
from lockstep.errors import Rerun
from lockstep.fuse.chunks import in_chunks
from lockstep.graph import run
from lockstep.graph.ir import CPU, Graph, Node, Op, Value
from lockstep.graph.loops import Bernoulli
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import int64_array
from lockstep.plan.memory import plan_memory
from lockstep.program import costs, driver, memory
from lockstep.program.link import Linked
from lockstep.program.planned import CallMemory, PlannedProgram
from lockstep.trace.ir import Number, Timing


class _Table(NamedTuple):
    words: ctypes.Array[ctypes.c_int64]
    draws: bool


class _LibraryCalls(NamedTuple):
    calls: list[tuple[Op, list[int]]]  # each with the returned tensors that are no longer needed before it


class NativeProgram(PlannedProgram):
    def __init__(self, lowered: Lowered, graph: Graph, pools: Sequence[memory.ResultPool] = ()) -> None:
        graph = in_chunks(graph)
        super().__init__(lowered, graph, plan_memory(graph), pools)
        self.linked = Linked(graph, self.plan)
        self.constants = self.load_constants(CPU)
        self._stages = self._split(graph.nodes, self.releases)
        self._calls_library = any(isinstance(stage, _LibraryCalls) for stage in self._stages)
        self._idle: list[_Call] = []
        self.timings: Sequence[Timing] = ()  # of the latest profiled call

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

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        call = self._begin(tensors, numbers)
        bases, profiled = call.bases, torch_private.profiler_enabled()
        random_state = torch.get_rng_state() if self._calls_library or profiled else None
        try:
            if profiled:
                self._profile(call)
            else:
                for stage in self._stages:
                    call.run(stage)
        except Rerun:
            if random_state is not None:
                torch.set_rng_state(random_state)
            raise
        finally:
            self._end(call)
        return self.lowered.interface.finish(bases)

    def _profile(self, call: _Call) -> None:
        """Run a node at a time, each in a profiler range of its name."""
        timings = []
        for node in self.graph.nodes:
            (stage,), live = self._split([node], self.releases), getattr(node, "live", None)
            with torch.profiler.record_function(f"lockstep::{costs.name_of(node)}"):
                start = time.perf_counter()
                call.run(stage)
                seconds = time.perf_counter() - start
            share = call.frame[self.linked.word(live.length)] / live.rows if live else 1
            timings.append(costs.timing(node, seconds, share))
        self.timings = timings

    def steps(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]
    ) -> Iterator[tuple[Node, dict[Value, torch.Tensor]]]:
        """Run a node at a time, to inspect it. Yields each with its values as flat tensors.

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
        if numbers:
            self.pack(numbers, call.frame, 8 * driver.NAMED_WORDS)
        call.frame[driver.THREADS] = torch.get_num_threads()
        call.bases = self.bind(tensors, call.tensor_words)
        if self.plan.arena_bytes:
            call.borrowed = memory.borrow_arena(self.plan.arena_bytes)
            call.arena, call.frame[driver.ARENA] = call.borrowed.bytes, call.borrowed.address
        return call

    def _end(self, call: _Call) -> None:
        if call.borrowed is not None:
            memory.return_arena(call.borrowed)
        call.borrowed = None
        call.clear()
        self._idle.append(call)


class _Call(CallMemory):
    """The state of one running call, which is kept for later ones."""

    def __init__(self, program: NativeProgram) -> None:
        linked = self.linked = program.linked
        self.frame = int64_array([0] * linked.frame_words)
        with torch.inference_mode(False):
            numbers = torch.frombuffer(self.frame, dtype=torch.uint8)[8 * driver.NAMED_WORDS :]
        super().__init__(program.plan, program.constants, numbers)
        self.frame[driver.ONE] = 1
        self.frame[driver.FRAME] = ctypes.addressof(self.frame)
        self.frame[driver.CONSTANTS] = program.constants.data_ptr()
        self.tensor_words = ctypes.addressof(self.frame) + 8 * linked.first_tensor
        self.arguments = int64_array([0] * max((len(entry.arguments) for entry in linked.entries.values()), default=0))
        self.walk = driver.walker()
        self.borrowed: memory.Arena | None = None

    def run(self, stage: _Table | _LibraryCalls) -> None:
        if isinstance(stage, _LibraryCalls):
            with run.below_autograd():
                for node, released in stage.calls:
                    for index, address in self.call_library(node, released):
                        self.frame[self.linked.first_returned + index] = address
            return
        if stage.draws:
            state = torch.get_rng_state()
            self.frame[driver.RANDOM_STATE] = state.data_ptr()
        if status := self.walk(stage.words, self.frame, self.arguments):
            self.frame[driver.STATUS] = 0
            raise Rerun(*self.linked.failures[status - 1])
        if stage.draws:
            torch.set_rng_state(state)
