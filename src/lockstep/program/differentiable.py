"""Programs whose results still need `backward()`: a compiled forward, and an autograd node for each piece of it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from lockstep import progress, torch_private
from lockstep.errors import EagerWarning, Misfit, OverBudget, Rerun, Unsupported, describe_fault
from lockstep.graph import layout, randomness, run, schema
from lockstep.graph.ir import Graph, Measure, Op, Value, View
from lockstep.graph.signature import Binding
from lockstep.graph.sizes import Undecided, hint
from lockstep.graph.writes import write_only
from lockstep.lower import history
from lockstep.lower.history import Edge, Piece
from lockstep.lower.interface import ANCHOR, Result, with_spent_history
from lockstep.lower.lowering import Lowered
from lockstep.lower.pairs import viewed
from lockstep.lower.pending import PendingBackward, PendingForward, Spent
from lockstep.native import jit
from lockstep.passes import partition
from lockstep.passes.channels_last import channels_last, channels_last_in_forward
from lockstep.program.python_nodes import PythonPiece
from lockstep.program.repeat import RepeatableBackward, RepeatableCall
from lockstep.program.sized import Bindings, at
from lockstep.trace import tensor_state
from lockstep.trace.ir import Call, Number, Program, TensorType, Trace
from lockstep.trace.replay import current_mode
from lockstep.trace.saved_hooks import UNPACK, unpacking

Compiler = Callable[[Lowered], Program]

_Order = tuple[int, ...]  # the dimensions of a gradient that aren't broadcast, outermost first
_Call = RepeatableCall | RepeatableBackward

_NOTHING = nullcontext()
_MOST_BACKWARDS = 8  # for one piece, by which gradients are defined, how they are laid out, and autocast
_WORTHS = (0, 64, 128, 256, 512, 1024, math.inf)  # in multiplications, of a byte that is not saved. A budget tries each


class _Differentiable:
    """A forward, or a backward that is given `create_graph=True`.

    Its compiled program returns the results, then what the pieces save, then what written inputs held before. `moved`
    has the values that earlier programs keep with their channels innermost, or is None if none may be.
    """

    def __init__(
        self,
        trace: Trace,
        lowered: Lowered,
        compiler: Compiler,
        moved: Mapping[Value, View] | None,
        worths: Sequence[float] = _WORTHS,
    ) -> None:
        assert lowered.pending is not None
        self.trace, self.compiler = trace, compiler
        self.pending: PendingBackward = lowered.pending
        graph = partition.narrow_masks(lowered.graph)
        graph, moved = (graph, None) if moved is None else channels_last_in_forward(graph, moved)
        self.graph, self.moved = graph, moved
        self.backward_seconds = 0.0  # spent compiling, after the forward
        self._warned: list[str] = []  # shared with the programs for higher derivatives

        known, pending = partition.forward_values(graph), self.pending
        pieces = [piece for piece in pending.pieces if piece.outputs[0][0] not in pending.functions]
        fullest = [self.lay_out(pending.lower(p, list(map(pending.tangent_type, p.outputs)), ())[0]) for p in pieces]
        read = [[v for node in backward.nodes for v in node.reads if v in known] for backward in fullest]
        # Memory that the caller can reach may be saved as it is only if eager saves it too: then writing to it is an
        # error either way. It is saved even if it isn't needed, so that it is the same error.
        visible = {*graph.tensors, *(view.value for view in graph.outputs)} - graph.updates.keys()
        # Backward reads what is in an input by then, if the forward has written it and advanced no version.
        bumped = {graph.tensors[position] for position in (*lowered.interface.bumped, *_aliased(trace, graph))}
        visible.update(final for initial, final in graph.updates.items() if initial not in bumped)
        as_is = visible.intersection(value for values in read for value in values)
        self.budget, needed = lowered.budget, [value for values in read for value in values]
        # Half of a budget is left for the backward's own values, and more where the next batch may be larger.
        room = self.budget // (3 if lowered.signature else 2)
        for worth in worths if self.budget else (0,):
            chosen = partition.choose_saved(graph, needed, as_is, worth) | as_is
            self.saved_bytes = sum(value.nbytes for value in chosen - as_is)
            if hint(self.saved_bytes) <= room:
                break
        self.recomputes_all, self.costly = worth == _WORTHS[-1], bool(worth)
        saved = [
            list(
                dict.fromkeys([*partition.recompute(graph, b, chosen, self.costly)[1], *filter(as_is.__contains__, r)])
            )
            for b, r in zip(fullest, read, strict=True)
        ]
        unread = write_only(graph, (value for values in read for value in values))  # a repeat needs no copy of these
        overwritten = [value for value in graph.updates if value not in unread]
        counts = {name: node.count for node in graph.nodes if isinstance(node, Measure) for name in node.names}
        extras = list(dict.fromkeys([*(value for values in saved for value in values), *overwritten, *counts.values()]))
        first = len(lowered.interface.outputs)
        place = {value: first + position for position, value in enumerate(extras)}
        compiled = {
            piece: _PieceBackward(self, piece, values, [place[v] for v in values], _unpacks(backward))
            for piece, values, backward in zip(pieces, saved, fullest, strict=True)
        }
        self._nodes = [compiled.get(piece) or PythonPiece(pending, piece) for piece in pending.pieces]
        self._overwritten = [(graph.tensors.index(value), place.get(value)) for value in graph.updates]
        self._counts = {name: place[count] for name, count in counts.items()}
        # Lowering the backwards may have assumed more of the sizes.
        self.signature = lowered.signature and replace(lowered.signature, guards=pending.assumptions())
        self.bindings = self.signature and Bindings(self.signature)
        self.pinned = pending.pinned
        for each in compiled.values() if self.budget else ():  # once the forward has run, it is too late to refuse
            each.compile_usual()
        self.forward = self.compile(_returning(replace(lowered, graph=graph, signature=self.signature), extras, as_is))

    def compile(self, lowered: Lowered) -> Program:
        program = self.compiler(replace(lowered, budget=self.budget, saved_bytes=self.saved_bytes))
        jit.release_pages()  # a backward is compiled outside any compiled call
        return program

    def lay_out(self, backward: Graph) -> Graph:
        return backward if self.moved is None else channels_last(backward, self.moved)

    def programs(self) -> list[Program]:
        found = [self.forward]
        for node in self._nodes:
            for each in node.programs.values() if isinstance(node, _PieceBackward) else ():
                found += each.programs() if isinstance(each, _Differentiable) else [each] if each else []
        return found

    def warn_of_repeat(self, reason: str) -> None:
        if not self._warned:
            self._warned.append(reason)
            where = self.trace.nodes[0].where.origin or self.trace.nodes[0].where
            message = f"{where}: Lockstep repeats the forward that starts here, and runs its backward eagerly: {reason}"
            warnings.warn_explicit(message, EagerWarning, where.file, where.line)

    def with_history(
        self, tensors: Sequence[torch.Tensor], outputs: list[Any], call: _Call, binding: Binding | None
    ) -> list[Any]:
        """The results among the program's `outputs`, with autograd nodes that lead back to its inputs."""
        pending, results = self.pending, outputs[: len(self.pending.outputs)]
        carriers = {edge: tensors[position] for edge, position in pending.leaves.items()}

        def carrier(edge: Edge) -> torch.Tensor:
            if edge in carriers:
                return carriers[edge]
            match pending.spent.get(edge):
                case int(position):
                    carriers[edge] = results[position]
                case Spent(kind, inputs, earlier):
                    sources = [*map(tensors.__getitem__, inputs), *map(results.__getitem__, earlier)]
                    carriers[edge] = with_spent_history(_placeholder(kind, binding), sources)
                case None:
                    base, shape, strides, offset, form = pending.aliases[edge]
                    shape, strides, (offset,) = (_sized(each, binding) for each in (shape, strides, (offset,)))
                    carriers[edge] = viewed(carriers[base], carriers[base], (shape, strides, offset), form)
            return carriers[edge]

        with torch.enable_grad():
            for node in self._nodes:
                if isinstance(node, PythonPiece):
                    made = node.apply(carrier, results, partial(_placeholder, binding=binding))
                else:
                    inputs = list(map(carrier, node.piece.inputs)) or [ANCHOR]
                    made = _CompiledBackward.apply((node, call, binding, outputs), *inputs)
                carriers.update(zip(node.piece.outputs, made, strict=True))
            for edge, position in pending.results.items():
                results[position] = carrier(edge)
        for position, live in pending.live_behind.items():
            results[position] = with_spent_history(results[position], [results[each] for each in (position, *live)])
        return results


class DifferentiableProgram(_Differentiable):
    pending: PendingForward

    def __init__(self, trace: Trace, lowered: Lowered, compiler: Compiler, channels_last: bool) -> None:
        try:
            super().__init__(trace, lowered, compiler, {} if channels_last else None)
        except OverBudget:
            if self.recomputes_all:
                raise
            super().__init__(trace, lowered, compiler, {} if channels_last else None, _WORTHS[-1:])
        self._draws = any(isinstance(node, Op) and schema.draws_random_numbers(node.op) for node in self.graph.nodes)
        last = {id(output): position for position, output in enumerate(self.pending.outputs)}  # one may come twice
        self._positions = [last[id(output)] for output in self.pending.outputs[: len(trace.outputs)]]
        self.kernels, self.library_calls = self.forward.kernels, self.forward.library_calls

    def describe(self) -> str:
        return "\n\nbackward:\n".join(program.describe() for program in self.programs())

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        random_state = randomness.save() if self._draws else None
        binding = self.bindings(tensors) if self.bindings else None
        if self.budget and binding and not self.recomputes_all and 2 * binding.size(self.saved_bytes) > self.budget:
            raise Misfit("at these sizes, what the forward saves would take over half of the memory budget")
        outputs = at(self.forward, binding)(tensors, numbers)
        if binding and self._counts:
            binding = binding.with_symbols({name: int(outputs[place]) for name, place in self._counts.items()})
        before = {n: run.real_data(tensors[n]) if copy is None else outputs[copy] for n, copy in self._overwritten}
        if any(tensors[n].grad_fn for n in before):  # its caller is about to give it a new history
            with torch.enable_grad():
                tensors = [
                    tensor_state.writable_alias(t) if n in before and t.grad_fn else t for n, t in enumerate(tensors)
                ]
        call = RepeatableCall(self.trace, self.pending, tensors, before, numbers, random_state)
        results = self.with_history(tensors, outputs, call, binding)
        for position, block in call.blocks.items():
            results[position] = block
        return [results[position] for position in self._positions]


def _aliased(trace: Trace, graph: Graph) -> list[int]:
    """The inputs that are written through an alias. An effect advances their versions."""
    calls = [node for node in trace.nodes if isinstance(node, Call) and node.target is tensor_state.writable_alias]
    return [trace.tensors.index(call.args[0]) for call in calls if graph.updates]


def _unpacks(backward: Graph) -> bool:
    return any(isinstance(node, Op) and node.op is UNPACK for node in backward.nodes)


def _sized(sizes: tuple[int, ...], binding: Binding | None) -> tuple[int, ...]:
    return sizes if binding is None else tuple(map(binding.size, sizes))


def _placeholder(kind: TensorType, binding: Binding | None) -> torch.Tensor:
    """Carries an edge whose values nothing reads, and so needs no memory."""
    return torch.empty((), dtype=kind.dtype, device=kind.device).expand(_sized(kind.shape, binding)).data


def _returning(lowered: Lowered, extras: Sequence[Value], as_is: set[Value]) -> Lowered:
    """The forward with more outputs, each a tensor that starts where one of `extras` does."""
    graph, interface = lowered.graph, lowered.interface
    bases = {value: n for n, value in enumerate((*graph.tensors, *(view.value for view in graph.outputs)))}
    bases |= {final: bases[initial] for initial, final in graph.updates.items()}
    nodes, outputs, results = list(graph.nodes), list(graph.outputs), list(interface.results)
    reachable = graph.given | graph.escaping
    for value in extras:
        if value in as_is:
            results.append(Result(bases[value]))
            continue
        if value in reachable:
            original, value = value, Value(value.dtype, value.size, value.device)
            nodes.append(Op(torch.ops.aten.clone.default, (original.flat(),), {}, (value.flat(),), (), nodes[-1].where))
        results.append(Result(len(graph.tensors) + len(outputs)))
        outputs.append(value.flat())
    positions = (*interface.outputs, *range(len(interface.results), len(results)))
    graph = replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
    interface = replace(interface, results=tuple(results), outputs=positions)
    return Lowered(graph, interface, signature=lowered.signature)


class _Variant(NamedTuple):
    """What one compiled backward of a piece is for."""

    orders: tuple[_Order | None, ...]  # None for a gradient that is not defined
    autocast: Any
    tracked: tuple[bool, ...] | None = None  # under `create_graph=True`, which gradients require grad
    wanted: tuple[bool, ...] = ()  # which of the piece's inputs the caller has a use for, where that matters


class _PieceBackward:
    """The backward of one piece, compiled when it is first needed."""

    def __init__(
        self, owner: _Differentiable, piece: Piece, saved: list[Value], places: list[int], unpacks: bool
    ) -> None:
        self.owner = owner
        self.piece = piece
        self.saved = saved
        self.places = places
        self.programs: dict[_Variant, Any] = {}  # a `Program`, a `_Differentiable`, or None if it can't be compiled
        self.unpacks = unpacks
        self._types = [owner.pending.tangent_type(edge) for edge in piece.outputs]

    def results(self, outputs: list[Any], binding: Binding | None) -> tuple[torch.Tensor, ...]:
        positions = self.owner.pending.results
        return tuple(
            outputs[positions[edge]].detach() if edge in positions else _placeholder(kind, binding)
            for edge, kind in zip(self.piece.outputs, self._types, strict=True)
        )

    def run(self, ctx: Any, saved: Sequence[torch.Tensor], tangents: Sequence[torch.Tensor | None]) -> list[Any] | None:
        """None if it takes eager to run this backward."""
        defined = [tangent.resolve_conj().resolve_neg() for tangent in tangents if tangent is not None]
        if not defined:  # DDP sends these to the results that the loss didn't use
            return [None] * len(self.piece.inputs)
        if not all(map(torch_private.is_plain, (*defined, *saved))):
            return None
        # An empty tensor has no address, so a program that took it for a broadcast would have no element to read.
        defined = [each if each.numel() else each.new_empty(each.shape) for each in defined]
        defined = [each if _is_dense(each) else each.contiguous() for each in defined]
        orders = map(_order, defined)
        key = _Variant(tuple(None if each is None else next(orders) for each in tangents), current_mode().autocast)
        if torch.is_grad_enabled():
            has_measured_sizes = self.owner.signature and self.owner.signature.measured
            if has_measured_sizes or ctx.call is None or not _still_lead_to(ctx.inputs, ctx.next_functions):
                return None
            key = key._replace(tracked=tuple(map(history.is_differentiable, tangents)))
        if self.unpacks or key.tracked is not None:
            wanted = [torch_private.is_wanted(node) for node, _ in ctx.next_functions[: len(self.piece.inputs)]]
            key = key._replace(wanted=tuple(wanted))
        if key not in self.programs:
            with self.owner.pending.lock, progress.compiling():
                if key not in self.programs and len(self.programs) < _MOST_BACKWARDS:
                    started = time.perf_counter()
                    self.programs[key] = self._compile(key)
                    self.owner.backward_seconds += time.perf_counter() - started
        if (program := self.programs.get(key)) is None:
            return None
        try:
            if key.tracked is None:
                return at(program, ctx.binding)([*defined, *saved], ctx.numbers)
            return self._run_differentiably(program, ctx, [*defined, *saved], tangents)
        except Rerun:
            return None

    def _run_differentiably(
        self, program: _Differentiable, ctx: Any, given: list[torch.Tensor], tangents: Any
    ) -> list[Any]:
        binding = program.bindings(ctx.call.tensors) if program.bindings else None  # it may assume more of the sizes
        outputs = at(program.forward, binding)(given, ctx.numbers)
        call = RepeatableBackward(ctx.call, self.piece, tangents, program.pending)
        return program.with_history([*given, *ctx.inputs], outputs, call, binding)

    def compile_usual(self) -> None:
        """Compile for a dense gradient of each result."""
        orders = [
            tuple(d for d in layout.memory_order(kind.strides) if hint(kind.shape[d]) != 1) for kind in self._types
        ]
        usual = _Variant(tuple(orders), current_mode().autocast)
        self.programs[usual] = self._compile(usual)

    def _compile(self, variant: _Variant) -> Any:
        owner, tracked = self.owner, variant.tracked or [False] * len(self._types)
        tangents: list[TensorType | None] = [
            None
            if order is None
            else replace(kind, strides=layout.dense_strides(kind.shape, order), requires_grad=grad)
            for kind, order, grad in zip(self._types, variant.orders, tracked, strict=True)
        ]
        try:
            if variant.tracked is not None:
                return self._compile_differentiably(variant, tangents)
            graph, interface = owner.pending.lower(self.piece, tangents, self.saved, variant.autocast, variant.wanted)
            graph, _ = partition.recompute(owner.graph, owner.lay_out(graph), set(self.saved), owner.costly)
            guarded = owner.signature.guards if owner.signature else ()
            if (owner.pending.pinned, owner.pending.assumptions()) != (owner.pinned, guarded):
                return None  # it assumes something that the forward's guards don't check
            return owner.compile(Lowered(graph, interface, signature=owner.signature))
        except (Unsupported, Undecided):
            return None
        except OverBudget:
            raise
        except Exception as fault:
            owner.warn_of_repeat(describe_fault(fault))
            return None

    def _compile_differentiably(self, variant: _Variant, tangents: Sequence[TensorType | None]) -> Any:
        owner = self.owner
        graph, interface, pending = owner.pending.lower_differentiably(
            self.piece, variant.wanted, tangents, self.saved, variant.autocast
        )
        # The next backward may read any of the forward's values that this one could.
        graph = replace(graph, nodes=(*partition.derivable(owner.graph, self.saved, owner.costly), *graph.nodes))
        lowered = Lowered(graph, interface, pending=pending, signature=owner.signature, budget=owner.budget)
        program = _Differentiable(owner.trace, lowered, owner.compiler, owner.moved)
        program._warned = owner._warned
        return program if program.pinned == owner.pinned else None


def _still_lead_to(tensors: Sequence[torch.Tensor], edges: Sequence[Edge]) -> bool:
    """A write in place gives a tensor another edge."""
    pairs = zip(tensors, edges, strict=True)
    return all(tensor.requires_grad and history.edge_of(tensor) == edge for tensor, edge in pairs)


def _order(tensor: torch.Tensor) -> _Order:
    return tuple(dim for dim in layout.memory_order(tensor.stride()) if tensor.stride(dim) and tensor.shape[dim] != 1)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has no gaps. It may be broadcast."""
    order = _order(tensor)
    return all(tensor.stride(dim) == layout.dense_strides(tensor.shape, order)[dim] for dim in order)


class _CompiledBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: tuple[_PieceBackward, _Call, Binding | None, list[Any]], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.piece, ctx.call, ctx.binding, outputs = state
        ctx.numbers, ctx.inputs = ctx.call.numbers, inputs
        saved = [outputs[place].detach() for place in ctx.piece.places]
        ctx.strides = [tensor.stride() for tensor in saved]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return ctx.piece.results(outputs, ctx.binding)

    @staticmethod
    @torch_private.hide_from_dynamo
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        piece, call = ctx.piece, ctx.call
        saved = ctx.saved_tensors if piece.saved else ()  # as in eager, a node that saved nothing can run twice
        as_saved = ctx.strides == [tensor.stride() for tensor in saved]  # saved-tensor hooks can change them
        with unpacking(call.blocks) if call and call.blocks else _NOTHING:
            grads = piece.run(ctx, saved, tangents) if as_saved and (call or not piece.unpacks) else None
        if not torch_private.backward_keeps_graph():
            ctx.call = ctx.inputs = None
        if grads is None:
            if call is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time: pass retain_graph=True to the first call"
                )
            piece.owner.warn_of_repeat("no compiled backward fits these gradients and saved tensors")
            grads = history.backward_through(call.repeat(piece.piece), tangents, torch.is_grad_enabled())
        return None, *(grads or [None])
