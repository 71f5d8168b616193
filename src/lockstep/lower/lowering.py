"""From a trace to its graph."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph.ir import Graph
from lockstep.lower import history
from lockstep.lower.interface import Interface, Results
from lockstep.lower.pending import PendingBackward
from lockstep.lower.rehearsal import Rehearsal, fresh_modes
from lockstep.trace.ir import Call, Node, NumberVar, TensorType, Trace


@dataclass(frozen=True, slots=True)
class Lowered:
    graph: Graph
    interface: Interface
    pinned: tuple[NumberVar, ...] = ()
    pending: PendingBackward | None = None


def lower(trace: Trace) -> Lowered:
    with fresh_modes():
        rehearsal = Rehearsal(trace)
        with rehearsal.recorder:
            outputs = rehearsal.run()
            live = [out for out in outputs if isinstance(out, torch.Tensor) and _is_live(out, rehearsal)]
            if any(tensor.grad is not None and tensor.grad.requires_grad for tensor in rehearsal.inputs):
                raise Unsupported("a `.grad` is left with a history", rehearsal.builder.where)
        pending = PendingBackward(rehearsal, outputs, live) if live else None

        results = Results(
            rehearsal.stand_ins, rehearsal.inputs, live + pending.outputs[len(outputs) :] if pending else ()
        )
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


def _is_live(output: torch.Tensor, rehearsal: Rehearsal) -> bool:
    """Whether a result has a history that can still be used. Going through one that backward has freed raises."""
    if output.grad_fn is None or not any(map(_runs_backward, rehearsal.trace.nodes)):
        return output.grad_fn is not None
    nodes = history.reachable([history.edge_of(output)], ())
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
