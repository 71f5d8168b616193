"""The `fuse` backend's programs: tables of native launches, with a return to Python only for a library call."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from lockstep import torch_private
from lockstep.errors import Location, Rerun, is_strict
from lockstep.fuse.check import verify_launches
from lockstep.fuse.chunks import chunk_counts, in_chunks
from lockstep.fuse.commit import can_fail
from lockstep.fuse.ir import Kernel
from lockstep.fuse.text import fused_text
from lockstep.fuse.waves import in_waves
from lockstep.graph import run, schema
from lockstep.graph.ir import CPU, Graph, Measure, Node, Op, Value
from lockstep.graph.loops import Bernoulli, takes
from lockstep.graph.signature import Binding, Template
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import int64_array, version_bumper
from lockstep.plan.allocator import DeferredAllocator
from lockstep.plan.budget import Fitter
from lockstep.plan.check import verify_plan, with_poison
from lockstep.plan.memory import Place, plan_memory
from lockstep.program import costs, driver, memory
from lockstep.program.formulas import Words
from lockstep.program.link import Linked, can_join_wave
from lockstep.program.measured import Late, patches
from lockstep.program.planned import Bases, CallMemory, LibraryCall, PlannedGraph
from lockstep.program.sized import Recent
from lockstep.trace.ir import Number, Timing


class _Entries(NamedTuple):
    start: int  # a word of the table
    number: int
    undo: int | None  # the word at which the entry starts that reverses the first one's write


class _LibraryCalls(NamedTuple):
    """Each with the returned tensors that are no longer needed before it."""

    calls: list[tuple[Any, list[int]]]  # an `Op`, and once its sizes are known a `LibraryCall`


_Stage = _Entries | _LibraryCalls | Measure


def _prepared(stage: _Stage, places: Mapping[Value, Place]) -> _Stage:
    if not isinstance(stage, _LibraryCalls):
        return stage
    return _LibraryCalls([(LibraryCall(node, places, keeps=True), released) for node, released in stage.calls])


class NativeShapes:
    """Makes a program for each shape. Shapes that cut the logits into as many chunks share their code."""

    def __init__(self, lowered: Lowered, graph: Graph) -> None:
        self.lowered, self.graph = lowered, graph
        self.pools = [memory.ResultPool() for _ in graph.outputs]
        self._codes: Recent[_Code] = Recent()
        self._fitters: Recent[Fitter] = Recent()

    def link(self, binding: Binding) -> NativeProgram:
        counts = chunk_counts(self.graph, binding.size)
        if self.lowered.budget:
            graph = self._fitters.get(counts, self._fitter, counts).fit(binding.size)
            return NativeProgram(self._codes.get(graph, partial(_Code, self.lowered), graph), binding, self.pools)
        return NativeProgram(self._codes.get(counts, self._code, counts), binding, self.pools)

    def _fitter(self, counts: Sequence[int]) -> Fitter:
        return Fitter(in_chunks(self.graph, counts), self.lowered.budget, self.lowered.saved_bytes)

    def _code(self, counts: Sequence[int]) -> _Code:
        return _Code(self.lowered, in_chunks(self.graph, counts))


class _Code(PlannedGraph):
    """All of a program that doesn't depend on the values of its sizes."""

    def __init__(self, lowered: Lowered, graph: Graph) -> None:
        self.lowered = lowered
        varies = lowered.signature is not None or any(isinstance(node, Measure) for node in graph.nodes)
        self._offsets = DeferredAllocator(tight=bool(lowered.budget)) if varies else None
        graph, with_next = in_waves(graph, can_join_wave, 1 if lowered.budget else torch.get_num_threads())
        super().__init__(graph, plan_memory(graph, deferred=self._offsets, with_next=with_next))
        self._strict, self._verified = is_strict(), False
        nodes = with_poison(graph, self.plan) if self._strict else graph.nodes
        self.linked = Linked(graph, self.plan, (*nodes, *graph.undo.values()))
        self.constants = self.load_constants(CPU)
        words, self._starts = list[int](), dict[Node, int]()
        for node, entry in self.linked.entries.items():
            self._starts[node] = len(words)
            words += entry.words
        self.table = Words(words)
        self.patches = patches(
            nodes, lowered.signature.guards if lowered.signature else (), words, self.linked.formulas
        )
        self.most_arguments = max((len(entry.arguments) for entry in self.linked.entries.values()), default=0)
        self.linked.entries.clear()  # the table has them in a tenth of the memory
        calls = [node for node in graph.nodes if isinstance(node, Op | Measure)]
        self.has_operators = any(isinstance(node, Op) for node in calls)
        self.may_rewind = any(map(_draws, graph.nodes)) and any(map(can_fail, graph.nodes))
        self.bump = version_bumper(lowered.interface.bumped) if lowered.interface.bumped else None
        interface = replace(lowered.interface, bumped=())
        stages = self.split(nodes)
        self.for_python = self.template(calls, stages, graph.tensors, graph.outputs, interface, self.plan.arena_bytes)
        self.late = [Template(part, opaque=(Location,)) for part in (*stages, interface)] if self.patches else []
        self.idle: list[_Call] = []
        self.is_atomic = len(stages) == 1 and not (calls or graph.undo or interface.grads)

    def split(self, nodes: Sequence[Node]) -> list[_Stage]:
        stages: list[_Stage] = []
        for kind, stretch in groupby(nodes, lambda node: isinstance(node, Op | Measure) and type(node)):
            members: list[Any] = list(stretch)
            if kind is Measure:
                stages += members
                continue
            if kind is Op:
                stages.append(_LibraryCalls([(op, self.releases.get(op, [])) for op in members]))
                continue
            undo = {
                n: self.graph.undo[v] for n, node in enumerate(members) for v in takes(node) if v in self.graph.undo
            }
            for first, end in pairwise(sorted({0, *undo, len(members)})):
                reverse = self._starts[undo[first]] if first in undo else None
                stages.append(_Entries(self._starts[members[first]], end - first, reverse))
        return stages

    def template(self, nodes: Sequence[Node], *parts: Any) -> Template:
        """Gives the places of the nodes' values and then `parts`, for a binding that `complete` has been given."""
        places = {value: self.plan.places[value] for node in nodes for value in (*node.reads, *node.defines)}
        return Template((places, *parts), opaque=(Kernel, Location), varies=self._offsets is not None)

    def complete(self, binding: Binding) -> Binding:
        """Adds the offsets and shares of work. The plan is verified for the first shape, or if strict for each."""
        if self._offsets is not None:
            binding = binding.with_symbols(self._offsets.offsets(binding.size) | self.linked.formulas.at(binding))
        if self._strict or not self._verified:
            verify_plan(self.graph, self.plan, binding.size)
            self._verified = True
        if self._strict and not self.patches and binding.has(getattr(self.lowered.signature, "measured", ())):
            verify_launches(self.graph, binding.size)
        return binding


def _draws(node: Node) -> bool:
    if isinstance(node, Op):
        return schema.draws_random_numbers(node.op) or run.is_foreign(node)
    return isinstance(node, Bernoulli)


class NativeProgram:
    """Code with the values of its sizes."""

    def __init__(self, code: _Code, binding: Binding, pools: Sequence[memory.ResultPool]) -> None:
        self._code, self._binding = code, binding
        self.lowered, self.graph, self.pinned = code.lowered, code.graph, code.lowered.pinned
        self.kernels, self.library_calls = code.kernels, code.library_calls
        self.is_atomic = code.is_atomic
        binding, values = code.complete(binding), dict[Value, Value]()
        places, stages, inputs, outputs, self._interface, self._arena_bytes = code.for_python.at(binding, values)
        self._places, self._stages = places, [_prepared(stage, places) for stage in stages]
        self._patches = {
            node: (each.places, Late(binding, each.names, each.values)) for node, each in code.patches.items()
        }

        def measured(template: Template, known: Binding) -> Any:
            return _prepared(template.at(known, values), places)

        late = [Late(binding, t.measured, partial(measured, t)) if t.measured else None for t in code.late]
        *self._late_stages, self._late_interface = late or [None]
        names = [name for node in code.patches for name in node.names]
        self._verified = is_strict() and Late(binding, names, lambda known: verify_launches(code.graph, known.size))
        self._bump = code.bump
        self._bases = Bases(inputs, code.written, outputs, pools)
        self._sizes = code.table.values(binding)
        self.timings: Sequence[Timing] = ()  # of the latest profiled call

    def planned(self) -> tuple[PlannedGraph, Binding]:
        return self._code, self._code.complete(self._binding)

    def describe(self) -> str:
        return f"arena: {self._arena_bytes} bytes\n{fused_text(self.graph)}"

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        call = self._begin(tensors, numbers)
        code, bases, bump = self._code, call.bases, self._bump
        random_state = torch.get_rng_state() if code.may_rewind else None
        try:
            if self.is_atomic and not torch_private.profiler_enabled():
                call.launch(self._stages[0], bump)
                bump = None
            elif code.has_operators:
                with run.below_autograd():
                    self._run(call)
            else:
                self._run(call)
            interface = self._late_interface.at(call.measured) if self._late_interface else self._interface
        except Exception as error:
            if call.uncommitted:
                call.undo_writes()
                if random_state is not None:
                    torch.set_rng_state(random_state)
                memory.rerun_if_out_of_memory(error)
            raise
        finally:
            self._end(call)
        if bump:
            bump(bases)
        return interface.finish(bases)

    def _run(self, call: _Call) -> None:
        if torch_private.profiler_enabled():
            self._profile(call)
        elif self._patches:
            self._run_measuring(call)
        else:
            for stage in self._stages:
                call.run(stage)

    def _run_measuring(self, call: _Call) -> None:
        for stage, late in zip(self._stages, self._late_stages, strict=True):
            if isinstance(stage, Measure):
                self._measure(call, stage)
            else:
                call.run(late.at(call.measured) if late else stage)
        if self._verified:
            self._verified.at(call.measured)

    def _measure(self, call: _Call, node: Measure) -> None:
        count, (places, values) = call.read(node.count), self._patches[node]
        if node.window:
            count = min(max(count - node.window[0], 0), node.window[1])
        call.measured.update(dict.fromkeys(node.names, count))
        call.uncommitted = True
        call.words[places] = values.at(call.measured)
        call.uncommitted = False

    def _one_by_one(self, call: _Call) -> Iterator[tuple[Node, _Stage]]:
        """Each node with its true sizes, and the stage that runs it. The caller has to run that before it goes on."""
        code, binding, values = self._code, self._code.complete(self._binding), dict[Value, Value]()
        (call.places,) = code.template(self.graph.nodes).at(binding, values)
        ready: list[tuple[Node, _Stage]] = []  # in advance, or the threads would fall asleep between launches
        for node in self.graph.nodes:
            if isinstance(node, Measure):
                yield from ready
                ready = []
                self._measure(call, node)
                binding = binding.with_symbols({name: call.measured[name] for name in node.names})
            else:
                sized, stage = (Template(part, (Kernel, Location)) for part in (node, code.split([node])[0]))
                prepared = _prepared(stage.at(binding, values), call.places)
                ready.append((sized.at(binding, None if self._patches else values), prepared))
        yield from ready

    def _profile(self, call: _Call) -> None:
        """Run a node at a time, each in a profiler range of its name."""
        timings = []
        for node, stage in self._one_by_one(call):
            with torch.profiler.record_function(f"lockstep::{costs.name_of(node)}"):
                start = time.perf_counter()
                call.run(stage)
                seconds = time.perf_counter() - start
            timings.append(costs.timing(node, seconds))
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
                with run.below_autograd():
                    call.run(stage)
                yield node, {value: call.tensor_of(value.flat()) for value in node.defines if value in call.places}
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
        try:
            call.places, call.bases = self._places, self._bases.bind(tensors, call.tensor_words)
            if self._arena_bytes:
                call.borrowed = memory.borrow_arena(self._arena_bytes)
                call.arena, call.frame[driver.ARENA] = call.borrowed.bytes, call.borrowed.address
                call.views = call.borrowed.views
        except Exception as error:
            self._end(call)
            memory.rerun_if_out_of_memory(error)
            raise
        return call

    def _end(self, call: _Call) -> None:
        if call.borrowed is not None:
            memory.return_arena(call.borrowed)
        call.borrowed, call.undo, call.uncommitted = None, (), False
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
        self.arguments = int64_array([0] * code.most_arguments)
        addresses = self.words.ctypes.data, ctypes.addressof(self.frame), ctypes.addressof(self.arguments)
        self.walk = partial(driver.walker(), *addresses)
        self.borrowed: memory.Arena | None = None
        self.measured: dict[str, int] = {}  # the sizes found so far, over those of earlier calls
        self.undo: tuple[int, ...] = ()  # where the entries start that reverse the writes so far, latest first
        self.uncommitted = False  # whether an exception now would come before the commit point

    def run(self, stage: _Stage) -> None:
        if isinstance(stage, _LibraryCalls):
            self.uncommitted = True
            for call, released in stage.calls:
                for index in released:
                    del self.returned[index]
                for index in call(self):
                    self.frame[self.linked.first_returned + index] = self.returned[index].data_ptr()
            self.uncommitted = False
        else:
            self.launch(stage)

    def launch(self, entries: Any, bump: Callable[[list[torch.Tensor]], Any] | None = None) -> None:
        start, number, undo = entries
        if undo is not None:
            self.undo = (undo, *self.undo)
        if status := self.walk(start, number, bump, self.bases):
            self.uncommitted = True
            raise Rerun(*self.linked.failures[status - 1])

    def read(self, count: Value) -> int:
        word, offset = self.linked.address_of(self.places[count])
        return ctypes.c_int64.from_address(self.frame[word] + offset).value

    def undo_writes(self) -> None:
        for start in self.undo:
            self.walk(start, 1, None, None)
