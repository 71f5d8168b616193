"""Programs whose results still need `backward()`: a compiled forward, and an autograd node for each piece of it."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import EagerWarning, Rerun, Unsupported, describe_fault
from lockstep.graph import layout, randomness, run, schema
from lockstep.graph.ir import Op, Value
from lockstep.graph.signature import Binding
from lockstep.graph.sizes import Undecided
from lockstep.graph.writes import write_only
from lockstep.lower.history import Edge, Piece
from lockstep.lower.interface import ANCHOR, Result, with_spent_history
from lockstep.lower.lowering import Lowered
from lockstep.lower.pairs import as_real
from lockstep.lower.pending import PendingBackward, Spent
from lockstep.passes import partition
from lockstep.passes.channels_last import channels_last_in_forward
from lockstep.program.repeat import RepeatableCall
from lockstep.program.sized import Bindings, at
from lockstep.trace.ir import Number, Program, TensorType, Timing, Trace, timings_of
from lockstep.trace.replay import current_mode

Compiler = Callable[[Lowered], Program]

_Order = tuple[int, ...]  # the dimensions of a gradient that aren't broadcast, outermost first

_MOST_BACKWARDS = 8  # for one piece, by which gradients are defined, how they are laid out, and autocast


class DifferentiableProgram:
    """The compiled forward returns the results, then what the pieces save, then what written inputs held before."""

    def __init__(self, trace: Trace, lowered: Lowered, compiler: Compiler, channels_last: bool) -> None:
        assert lowered.pending is not None
        self.trace = trace
        self.pending: PendingBackward = lowered.pending
        self.compiler = compiler
        graph = partition.narrow_masks(lowered.graph)
        graph, lay_out = channels_last_in_forward(graph) if channels_last else (graph, lambda backward: backward)
        self.graph, self.lay_out = graph, lay_out
        self.lock = threading.Lock()
        self._warned = False
        self._draws = any(isinstance(node, Op) and schema.draws_random_numbers(node.op) for node in graph.nodes)

        known, pending = partition.forward_values(graph), self.pending
        fullest = [lay_out(pending.lower(p, list(map(pending.tangent_type, p.outputs)), ())[0]) for p in pending.pieces]
        read = [[v for node in backward.nodes for v in node.reads if v in known] for backward in fullest]
        # Memory that the caller can reach may be saved as it is only if eager saves it too: then writing to it is an
        # error either way. It is saved even if it isn't needed, so that it is the same error.
        visible = {*graph.tensors, *(view.value for view in graph.outputs)} - graph.updates.keys()
        as_is = visible.intersection(value for values in read for value in values)
        chosen = partition.choose_saved(graph, [value for values in read for value in values], as_is) | as_is
        saved = [
            list(dict.fromkeys([*partition.recompute(graph, b, chosen)[1], *filter(as_is.__contains__, r)]))
            for b, r in zip(fullest, read, strict=True)
        ]
        unread = write_only(graph, (value for values in read for value in values))  # a repeat needs no copy of these
        overwritten = [value for value in graph.updates if value not in unread]
        extras = list(dict.fromkeys([*(value for values in saved for value in values), *overwritten]))
        first = len(lowered.interface.outputs)
        place = {value: first + position for position, value in enumerate(extras)}
        self._nodes = [
            _PieceBackward(self, piece, values, [place[v] for v in values])
            for piece, values in zip(pending.pieces, saved, strict=True)
        ]
        self._overwritten = [(graph.tensors.index(value), place.get(value)) for value in graph.updates]
        # Lowering the backwards may have assumed more of the sizes.
        self.signature = lowered.signature and replace(lowered.signature, guards=pending.assumptions())
        self._bindings = self.signature and Bindings(self.signature)
        self.forward = compiler(_returning(replace(lowered, graph=graph, signature=self.signature), extras, as_is))
        self.pinned = pending.pinned
        self.kernels, self.library_calls = self.forward.kernels, self.forward.library_calls

    def _programs(self) -> list[Program]:
        return [self.forward, *(program for node in self._nodes for program in node.programs.values() if program)]

    @property
    def timings(self) -> list[Timing]:
        return timings_of(*self._programs())

    def describe(self) -> str:
        return "\n\nbackward:\n".join(program.describe() for program in self._programs())

    def warn_of_repeat(self, reason: str) -> None:
        if not self._warned:
            self._warned, where = True, self.trace.nodes[0].where
            message = f"{where}: Lockstep repeats the forward that starts here, and runs its backward eagerly: {reason}"
            warnings.warn_explicit(message, EagerWarning, where.file, where.line)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        random_state = randomness.save() if self._draws else None
        binding = self._bindings(tensors) if self._bindings else None
        outputs = at(self.forward, binding)(tensors, numbers)
        before = {n: run.real_data(tensors[n]) if copy is None else outputs[copy] for n, copy in self._overwritten}
        call = RepeatableCall(self.trace, self.pending, tensors, before, numbers, random_state)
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
                    base, shape, strides, offset = pending.aliases[edge]
                    shape, strides, (offset,) = (_sized(each, binding) for each in (shape, strides, (offset,)))
                    whole = as_real(carriers[base])
                    carriers[edge] = whole.as_strided(shape, strides, whole.storage_offset() + offset)
            return carriers[edge]

        with torch.enable_grad():
            for node in self._nodes:
                inputs = list(map(carrier, node.piece.inputs)) or [ANCHOR]
                made = _CompiledBackward.apply((node, call, binding, outputs), *inputs)
                carriers.update(zip(node.piece.outputs, made, strict=True))
            for edge, position in pending.results.items():
                results[position] = carrier(edge)
        for position, live in pending.live_behind.items():
            results[position] = with_spent_history(results[position], [results[each] for each in (position, *live)])
        return results[: len(self.trace.outputs)]


def _sized(sizes: tuple[int, ...], binding: Binding | None) -> tuple[int, ...]:
    return sizes if binding is None else tuple(map(binding.size, sizes))


def _placeholder(kind: TensorType, binding: Binding | None) -> torch.Tensor:
    """Carries an edge whose values nothing reads, and so needs no memory."""
    return torch.empty((), dtype=kind.dtype, device=kind.device).expand(_sized(kind.shape, binding)).data


def _returning(lowered: Lowered, extras: Sequence[Value], as_is: set[Value]) -> Lowered:
    """The forward with more outputs, each a tensor that starts where one of `extras` does."""
    graph, interface = lowered.graph, lowered.interface
    bases = {value: n for n, value in enumerate((*graph.tensors, *(view.value for view in graph.outputs)))}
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


class _PieceBackward:
    """The backward of one piece, compiled when it is first needed."""

    def __init__(self, owner: DifferentiableProgram, piece: Piece, saved: list[Value], places: list[int]) -> None:
        self.owner = owner
        self.piece = piece
        self.saved = saved
        self.places = places
        self.programs: dict[tuple[tuple[_Order | None, ...], Any], Program | None] = {}
        self._types = [owner.pending.tangent_type(edge) for edge in piece.outputs]

    def results(self, outputs: list[Any], binding: Binding | None) -> tuple[torch.Tensor, ...]:
        positions = self.owner.pending.results
        return tuple(
            outputs[positions[edge]].detach() if edge in positions else _placeholder(kind, binding)
            for edge, kind in zip(self.piece.outputs, self._types, strict=True)
        )

    def run(
        self,
        saved: Sequence[torch.Tensor],
        tangents: Sequence[torch.Tensor | None],
        numbers: Sequence[Number],
        binding: Binding | None,
    ) -> list[Any] | None:
        """None if it takes eager to run this backward."""
        defined = [tangent for tangent in tangents if tangent is not None]
        if not defined:  # DDP sends these to the results that the loss didn't use
            return [None] * len(self.piece.inputs)
        if not all(map(torch_private.is_plain, (*defined, *saved))):
            return None
        defined = [each if _is_dense(each) else each.contiguous() for each in defined]
        orders = map(_order, defined)
        key = tuple(None if tangent is None else next(orders) for tangent in tangents), current_mode().autocast
        with self.owner.lock:
            if key not in self.programs and len(self.programs) < _MOST_BACKWARDS:
                self.programs[key] = self._compile(*key)
        program = self.programs.get(key)
        try:
            return None if program is None else at(program, binding)([*defined, *saved], numbers)
        except Rerun:
            return None

    def _compile(self, orders: Sequence[_Order | None], autocast: Any) -> Program | None:
        owner = self.owner
        tangents: list[TensorType | None] = [
            None if each is None else replace(kind, strides=layout.dense_strides(kind.shape, each))
            for kind, each in zip(self._types, orders, strict=True)
        ]
        try:
            graph, interface = owner.pending.lower(self.piece, tangents, self.saved, autocast)
            graph, _ = partition.recompute(owner.graph, owner.lay_out(graph), set(self.saved))
            guarded = owner.signature.guards if owner.signature else ()
            if (owner.pending.pinned, owner.pending.assumptions()) != (owner.pinned, guarded):
                return None  # it assumes something that the forward's guards don't check
            return owner.compiler(Lowered(graph, interface, signature=owner.signature))
        except (Unsupported, Undecided):
            return None
        except Exception as fault:
            owner.warn_of_repeat(describe_fault(fault))
            return None


def _order(tensor: torch.Tensor) -> _Order:
    return tuple(dim for dim in layout.memory_order(tensor.stride()) if tensor.stride(dim) and tensor.shape[dim] != 1)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has no gaps. It may be broadcast."""
    order = _order(tensor)
    return all(tensor.stride(dim) == layout.dense_strides(tensor.shape, order)[dim] for dim in order)


class _CompiledBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: tuple[_PieceBackward, RepeatableCall, Binding | None, list[Any]], *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.piece, ctx.call, ctx.binding, outputs = state
        ctx.numbers = ctx.call.numbers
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
        if not torch_private.backward_keeps_graph():
            ctx.call = None
        as_saved = ctx.strides == [tensor.stride() for tensor in saved]  # saved-tensor hooks can change them
        compiled = as_saved and not torch.is_grad_enabled()
        grads = piece.run(saved, tangents, ctx.numbers, ctx.binding) if compiled else None
        if grads is None:
            if call is None:
                raise RuntimeError(
                    "Trying to backward through the graph a second time: pass retain_graph=True to the first call"
                )
            unfit = "no compiled backward fits these gradients and saved tensors"
            piece.owner.warn_of_repeat("it is given create_graph=True" if torch.is_grad_enabled() else unfit)
            grads = call.backward(piece.piece, tangents)
        return None, *(grads or [None])
