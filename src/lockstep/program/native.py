"""The `fuse` backend's programs: tables of native launches, with a return to Python only for a library call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep import torch_private
from lockstep.errors import Location, Rerun
from lockstep.fuse.chunks import chunk_counts, in_chunks
from lockstep.fuse.ir import Kernel
from lockstep.fuse.text import fused_text
from lockstep.graph import run
from lockstep.graph.ir import CPU, Graph, Node, Op, Value
from lockstep.graph.loops import Bernoulli
from lockstep.graph.signature import Binding, Template
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import int64_array, version_bumper
from lockstep.plan.allocator import DeferredAllocator
from lockstep.plan.memory import plan_memory
from lockstep.program import costs, driver, memory
from lockstep.program.formulas import Words
from lockstep.program.link import Linked
from lockstep.program.planned import Bases, CallMemory, PlannedGraph
from lockstep.program.sized import Recent
from lockstep.trace.ir import Number, Timing


class _Entries(NamedTuple):
    start: int  # a word of the table
    number: int
    draws: bool


class _LibraryCalls(NamedTuple):
    calls: list[tuple[Op, list[int]]]  # each with the returned tensors that are no longer needed before it


_Stage = _Entries | _LibraryCalls


class NativeShapes:
    """Makes a program for each shape. Shapes that cut the logits into as many chunks share their code."""

    def __init__(self, lowered: Lowered, graph: Graph) -> None:
        self.lowered, self.graph = lowered, graph
        self.pools = [memory.ResultPool() for _ in graph.outputs]
        self._codes: Recent[_Code] = Recent()

    def link(self, binding: Binding) -> NativeProgram:
        counts = chunk_counts(self.graph, binding.size)
        return NativeProgram(self._codes.get(counts, self._code, counts), binding, self.pools)

    def _code(self, counts: Sequence[int]) -> _Code:
        return _Code(self.lowered, in_chunks(self.graph, counts))


class _Code(PlannedGraph):
    """All of a program that doesn't depend on the values of its sizes."""

    def __init__(self, lowered: Lowered, graph: Graph) -> None:
        self.lowered = lowered
        self._offsets = None if lowered.signature is None else DeferredAllocator()
        super().__init__(graph, plan_memory(graph, deferred=self._offsets))
        self.linked = Linked(graph, self.plan)
        self.constants = self.load_constants(CPU)
        words, self._starts = list[int](), dict[Node, int]()
        for node, entry in self.linked.entries.items():
            self._starts[node] = len(words)
            words += entry.words
        self.table = Words(words)
        self.most_arguments = max((len(entry.arguments) for entry in self.linked.entries.values()), default=0)
        self.linked.entries.clear()  # the table has them in a tenth of the memory
        calls = [node for node in graph.nodes if isinstance(node, Op)]
        self.calls_library = bool(calls)
        self.bump = version_bumper(lowered.interface.bumped) if lowered.interface.bumped else None
        interface = replace(lowered.interface, bumped=())
        self.for_python = self.template(
            calls, self.split(graph.nodes), graph.tensors, graph.outputs, interface, self.plan.arena_bytes
        )
        self.idle: list[_Call] = []

    def split(self, nodes: Sequence[Node]) -> list[_Stage]:
        stages: list[_Stage] = []
        for native, stretch in groupby(nodes, lambda node: not isinstance(node, Op)):
            members = list(stretch)
            if native:
                draws = any(isinstance(node, Bernoulli) for node in members)
                stages.append(_Entries(self._starts[members[0]], len(members), draws))
            else:
                stages.append(_LibraryCalls([(op, self.releases.get(op, [])) for op in members if isinstance(op, Op)]))
        return stages

    def template(self, nodes: Sequence[Node], *parts: Any) -> Template:
        """Gives the places of the nodes' values and then `parts`, for a binding that `complete` has been given."""
        places = {value: self.plan.places[value] for node in nodes for value in (*node.reads, *node.defines)}
        return Template((places, *parts), opaque=(Kernel, Location), varies=self._offsets is not None)

    def complete(self, binding: Binding) -> Binding:
        if self._offsets is None:
            return binding
        return binding.with_symbols(self._offsets.offsets(binding.size) | self.linked.formulas.at(binding))


class NativeProgram:
    """Code with the values of its sizes."""

    def __init__(self, code: _Code, binding: Binding, pools: Sequence[memory.ResultPool]) -> None:
        self._code, self._binding = code, binding
        self.lowered, self.graph, self.pinned = code.lowered, code.graph, code.lowered.pinned
        self.kernels, self.library_calls = code.kernels, code.library_calls
        binding = code.complete(binding)
        self._places, self._stages, inputs, outputs, self._interface, self._arena_bytes = code.for_python.at(binding)
        self._bump = code.bump
        self._bases = Bases(inputs, code.written, outputs, pools)
        self._sizes = code.table.values(binding)
        self.timings: Sequence[Timing] = ()  # of the latest profiled call

    def describe(self) -> str:
        return f"arena: {self._arena_bytes} bytes\n{fused_text(self.graph)}"

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        call = self._begin(tensors, numbers)
        bases, profiled = call.bases, torch_private.profiler_enabled()
        random_state = torch.get_rng_state() if self._code.calls_library or profiled else None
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
        if self._bump:
            self._bump(bases)
        return self._interface.finish(bases)

    def _one_by_one(self, call: _Call) -> Iterator[tuple[Node, _Stage]]:
        code, nodes = self._code, self.graph.nodes
        template = code.template(nodes, nodes, [code.split([node])[0] for node in nodes])
        call.places, sized, stages = template.at(code.complete(self._binding))
        return zip(sized, stages, strict=True)

    def _profile(self, call: _Call) -> None:
        """Run a node at a time, each in a profiler range of its name."""
        timings = []
        for node, stage in self._one_by_one(call):
            with torch.profiler.record_function(f"lockstep::{costs.name_of(node)}"):
                start = time.perf_counter()
                call.run(stage)
                seconds = time.perf_counter() - start
            live = getattr(node, "live", None)
            share = call.frame[call.linked.word(live.length)] / live.rows if live else 1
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
            for node, stage in self._one_by_one(call):
                call.run(stage)
                yield node, {value: call.tensor_of(value.flat()) for value in node.defines}
        finally:
            self._end(call)

    def _begin(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> _Call:
        code = self._code
        try:
            call = code.idle.pop()
        except IndexError:
            call = _Call(code)
        if call.sizes is not self._sizes:
            call.sizes = None  # in case of Ctrl-C
            code.table.fill(call.words, self._sizes)
            call.sizes = self._sizes
        if numbers:
            code.pack(numbers, call.frame, 8 * driver.NAMED_WORDS)
        call.frame[driver.THREADS] = torch.get_num_threads()
        call.places, call.bases = self._places, self._bases.bind(tensors, call.tensor_words)
        if self._arena_bytes:
            call.borrowed = memory.borrow_arena(self._arena_bytes)
            call.arena, call.frame[driver.ARENA] = call.borrowed.bytes, call.borrowed.address
        return call

    def _end(self, call: _Call) -> None:
        if call.borrowed is not None:
            memory.return_arena(call.borrowed)
        call.borrowed = None
        call.clear()
        self._code.idle.append(call)


class _Call(CallMemory):
    """The state of one running call, which is kept for later ones. Its table is filled in for `sizes`."""

    def __init__(self, code: _Code) -> None:
        linked = self.linked = code.linked
        self.frame = int64_array([0] * linked.frame_words)
        with torch.inference_mode(False):
            numbers = torch.frombuffer(self.frame, dtype=torch.uint8)[8 * driver.NAMED_WORDS :]
        super().__init__({}, code.constants, numbers)
        self.frame[driver.ONE] = 1
        self.frame[driver.FRAME] = ctypes.addressof(self.frame)
        self.frame[driver.CONSTANTS] = code.constants.data_ptr()
        self.tensor_words = ctypes.addressof(self.frame) + 8 * linked.first_tensor
        self.words = code.table.fixed.copy()
        self.sizes: np.ndarray | None = None
        self.table = (ctypes.c_int64 * len(self.words)).from_buffer(self.words.data)
        self.arguments = int64_array([0] * code.most_arguments)
        self.walk = driver.walker()
        self.borrowed: memory.Arena | None = None

    def run(self, stage: _Stage) -> None:
        if isinstance(stage, _LibraryCalls):
            with run.below_autograd():
                for node, released in stage.calls:
                    for index, address in self.call_library(node, released):
                        self.frame[self.linked.first_returned + index] = address
            return
        start, number, draws = stage
        if draws:
            state = torch.get_rng_state()
            self.frame[driver.RANDOM_STATE] = state.data_ptr()
        if status := self.walk(self.table, start, number, self.frame, self.arguments):
            self.frame[driver.STATUS] = 0
            raise Rerun(*self.linked.failures[status - 1])
        if draws:
            torch.set_rng_state(state)
