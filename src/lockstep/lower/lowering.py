"""From a trace to its graph, and to the graphs of its backward where that happens later."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout
from lockstep.graph.ir import Graph, Value, View
from lockstep.lower import history
from lockstep.lower.history import Edge, EdgeName, Piece
from lockstep.lower.interface import Interface, Results
from lockstep.lower.rehearsal import Rehearsal
from lockstep.trace.ir import Call, Mode, Node, NumberVar, TensorType, Trace
from lockstep.trace.replay import in_mode


@dataclass(frozen=True, slots=True)
class Lowered:
    graph: Graph
    interface: Interface
    pinned: tuple[NumberVar, ...] = ()
    pending: PendingBackward | None = None


def lower(trace: Trace) -> Lowered:
    with _fresh_modes():
        rehearsal = Rehearsal(trace)
        with rehearsal.recorder:
            outputs = rehearsal.run()
            live = [out for out in outputs if isinstance(out, torch.Tensor) and _is_live(out, rehearsal)]
            if any(tensor.grad is not None and tensor.grad.requires_grad for tensor in rehearsal.inputs):
                raise Unsupported("a `.grad` is left with a history", rehearsal.builder.where)
        pending = PendingBackward(rehearsal, outputs, live) if live else None

        results = Results(rehearsal.stand_ins, rehearsal.inputs, pending.attached if pending else ())
        positions = tuple(map(results.position, pending.outputs if pending else outputs))
        updates, grads, bumped = {}, [], []
        for position, (var, tensor) in enumerate(zip(trace.tensors, rehearsal.inputs, strict=True)):
            if TensorType.of(tensor) != var.type or tensor.storage_offset():
                reason = "an input's shape, strides or requires_grad is changed in place"
                raise Unsupported(reason, rehearsal.builder.where)
            if (final := rehearsal.stand_ins.memory(tensor).value) is not rehearsal.initial[position]:
                updates[rehearsal.initial[position]] = final
            if torch_private.version_of(tensor):
                bumped.append(position)
            entry = trace.grads.get(var)
            if tensor.grad is not (None if entry is None else rehearsal.values[entry]):
                grads.append((position, None if tensor.grad is None else results.position(tensor.grad)))
        graph = rehearsal.take_graph(rehearsal.initial, updates, results.buffers)
        interface = Interface(tuple(results.made), positions, tuple(grads), tuple(bumped))
        return Lowered(graph, interface, tuple(rehearsal.pinned), pending)


@contextmanager
def _fresh_modes() -> Iterator[None]:
    torch.clear_autocast_cache()
    try:
        with in_mode(Mode(grad=True)):
            yield
    finally:
        torch.clear_autocast_cache()


def _is_live(output: torch.Tensor, rehearsal: Rehearsal) -> bool:
    """Whether a result has a history that can still be used. Going through one that backward has freed raises."""
    if output.grad_fn is None or not any(map(_runs_backward, rehearsal.trace.nodes)):
        return output.grad_fn is not None
    nodes = history.reachable([history.edge_of(output)])
    leaves = [node.variable for each in nodes for node, _ in each.next_functions if history.is_leaf(node)]
    count = len(rehearsal.builder.nodes)
    try:
        if leaves:
            torch.autograd.grad(output, leaves, torch.empty_like(output), retain_graph=True)
    except RuntimeError as error:
        if "a second time" not in str(error):
            raise Unsupported(str(error).partition("\n")[0], rehearsal.builder.where) from error
        return False
    finally:
        del rehearsal.builder.nodes[count:]
    return True


def _runs_backward(node: Node) -> bool:
    name = getattr(node.target, "__name__", "") if isinstance(node, Call) else ""
    return "backward" in name or name == "grad"


class PendingBackward:
    """The stand-ins' autograd graph, kept so that its backward can be lowered for whichever gradients arrive.

    `outputs` are the trace's, followed by the bases of those that are views of one another or of an input. Such a
    view is remade from its base with autograd watching, so that writing to one still changes the history of all.
    """

    def __init__(self, rehearsal: Rehearsal, outputs: list[torch.Tensor | View], live: list[torch.Tensor]) -> None:
        self._rehearsal = rehearsal
        self.outputs = list(outputs)
        self.views: dict[int, tuple[int, tuple[int, ...], tuple[int, ...], int]] = {}  # base: among inputs and outputs
        differentiable = {id(tensor): tensor for tensor in live}
        escaping = [*rehearsal.inputs, *(out for out in outputs if isinstance(out, torch.Tensor))]
        sharers = Counter(map(torch_private.storage_id, escaping))
        for position, view in enumerate(outputs):
            base = (
                torch_private.base_of(view) if isinstance(view, torch.Tensor) and id(view) in differentiable else None
            )
            if base is not None and sharers[torch_private.storage_id(base)] > 1:
                self._remake(position, base, differentiable)
        self.results = {
            history.edge_of(out): n
            for n, out in enumerate(self.outputs)
            if isinstance(out, torch.Tensor) and id(out) in differentiable
        }
        self.leaves = {history.edge_of(tensor): n for n, tensor in enumerate(rehearsal.inputs) if tensor.requires_grad}
        self.pieces = [
            self._without_lost_leaves(piece)
            for piece in history.cut(list(self.results), rehearsal.next_sequence_numbers)
        ]
        used = {edge for piece in self.pieces for edge in (*piece.inputs, *piece.outputs)}
        self.names: dict[Edge, EdgeName] = {
            edge: name for name, edge in reversed(rehearsal.edges.items()) if edge in used
        }
        hidden = {history.edge_of(view) for n in self.views if isinstance(view := outputs[n], torch.Tensor)}
        if any(edge in hidden for node in history.reachable(list(self.results)) for edge in node.next_functions):
            raise Unsupported("two results share memory, and a third is computed from one", rehearsal.builder.where)

    def _remake(self, position: int, base: torch.Tensor, differentiable: dict[int, torch.Tensor]) -> None:
        view = differentiable.pop(id(self.outputs[position]))
        known = [id(each) for each in (*self._rehearsal.inputs, *self.outputs)]
        if id(base) not in known:
            self.outputs.append(base)
            differentiable[id(base)] = base
        where = [*known, id(base)].index(id(base))
        self.views[position] = (
            where,
            tuple(view.shape),
            view.stride(),
            int(view.storage_offset() - base.storage_offset()),
        )

    def _without_lost_leaves(self, piece: Piece) -> Piece:
        """Nothing can see the gradient of a leaf that the trace made and didn't return."""
        made = [
            node.variable
            for node, number in piece.inputs
            if history.is_leaf(node) and (node, number) not in self.leaves
        ]
        if any(leaf is out for leaf in made for out in self.outputs):
            raise Unsupported(
                "a result is computed from a new leaf that is also returned", self._rehearsal.builder.where
            )
        inputs = tuple(edge for edge in piece.inputs if edge in self.leaves or not history.is_leaf(edge[0]))
        return Piece(inputs, piece.outputs)

    def tangent_type(self, edge: Edge) -> TensorType:
        """How the gradient for a piece's output is expected to arrive."""
        shape, dtype, device = torch_private.gradient_metadata(*edge)
        result = self.outputs[self.results[edge]] if edge in self.results else None
        order = layout.memory_order(result.stride()) if isinstance(result, torch.Tensor) else None
        return TensorType(shape, layout.dense_strides(shape, order), dtype, device, False)

    @property
    def attached(self) -> list[torch.Tensor | View]:
        """The outputs that are given a history when the forward has run."""
        return [self.outputs[position] for position in (*self.results.values(), *self.views)]

    @property
    def pinned(self) -> tuple[NumberVar, ...]:
        return tuple(self._rehearsal.pinned)

    def lower_backward(self, piece: Piece, tangents: Sequence[TensorType | None], saved: Sequence[Value]) -> Lowered:
        """A graph from `saved` and the defined tangents to a gradient, or None, for each of the piece's inputs.

        It still reads the forward's values wherever eager's backward would, whether they are among `saved` or not.
        """
        rehearsal = self._rehearsal
        with _fresh_modes():
            stand_ins = [kind and rehearsal.stand_in(kind) for kind in tangents]
            defined = [tensor for tensor in stand_ins if tensor is not None]
            values = [rehearsal.stand_ins.memory(tensor).value for tensor in defined]
            try:
                with rehearsal.recorder:
                    grads = history.backward_through(piece, stand_ins)
            except RuntimeError as error:
                raise Unsupported(str(error).partition("\n")[0], rehearsal.builder.where) from error
            results = Results(rehearsal.stand_ins, defined, (), len(saved))
            positions = tuple(None if grad is None else results.position(grad) for grad in grads)
            graph = rehearsal.take_graph([*values, *saved], {}, results.buffers)
        return Lowered(graph, Interface(tuple(results.made), positions))
