"""Cuts the autograd graph behind a trace's results into pieces, each of which becomes one autograd node.

One node for the whole trace would hide the way from one result to another, which hooks, `retain_grad` and
`autograd.grad` can all see. So the graph is cut after each call whose result both escapes and is used again. Parts
that don't touch are separate pieces too, so that running backward through one doesn't free another.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Container, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.trace.ir import Call, Node, TensorVar, Trace, variables_in
from lockstep.trace.replay import Replay

Edge = tuple[Any, int]
"""An autograd node, and which of its forward call's results the gradient is for."""

EdgeName = tuple[int, TensorVar, bool]
"""The same edge in any run of a trace: that of a variable, or of its base, after so many nodes."""


def edge_of(tensor: torch.Tensor) -> Edge:
    edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class LoggingReplay(Replay):
    """Names the edges that a run makes, and notes which autograd nodes each of the trace's nodes made."""

    def __init__(self, trace: Trace, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        super().__init__(trace, tensors, numbers)
        self.edges: dict[EdgeName, Edge] = {}
        self.next_sequence_numbers: list[int] = []

    def run(self) -> list[Any]:
        outputs = super().run()
        self._name_edges(self.trace.outputs)
        return outputs

    def step(self, node: Node) -> None:
        super().step(node)
        if isinstance(node, Call) and node.mode.grad:
            self._name_edges((node.args, tuple(node.kwargs.values()), node.result))
        self.next_sequence_numbers.append(torch_private.next_sequence_number())

    def _name_edges(self, template: Any) -> None:
        for var in variables_in(template):
            if not isinstance(var, TensorVar):
                continue
            tensor = self.values[var]
            for of_base, each in enumerate((tensor, torch_private.base_of(tensor))):
                if each is not None and each.grad_fn is not None:
                    self.edges[len(self.next_sequence_numbers), var, bool(of_base)] = each.grad_fn, each.output_nr


@dataclass(frozen=True, slots=True, eq=False)
class Piece:
    """Gradients come in at `outputs` and leave at `inputs`, which are leaves or outputs of earlier pieces."""

    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]


def reachable(roots: Sequence[Edge], stops: Container[Edge]) -> list[Any]:
    """The nodes between `roots` and the leaves or `stops`, in the order in which they were made."""
    seen: dict[Any, None] = {}
    pending = [node for node, _ in roots]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and not is_leaf(node):
            seen[node] = None
            pending += [edge[0] for edge in node.next_functions if edge not in stops]
    return sorted(seen, key=torch_private.sequence_number)


def is_leaf(node: Any) -> bool:
    return hasattr(node, "variable")


def cut(results: Sequence[Edge], aliases: Mapping[Edge, Edge], next_sequence_numbers: Sequence[int]) -> list[Piece]:
    """Pieces in an order in which each one's inputs come before it.

    `aliases` gives the base of each view that is made outside the pieces. They may take one as an input.
    """

    def step(node: Any) -> int:
        return -1 if is_leaf(node) else bisect_right(next_sequence_numbers, torch_private.sequence_number(node))

    nodes = reachable(results, aliases)
    links = [(node, edge) for node in nodes for edge in node.next_functions if edge[0] is not None]
    escaping = {*results, *aliases}
    cuts = sorted({step(edge[0]) for _, edge in links if edge in escaping})
    level = {node: bisect_left(cuts, step(node)) for node in nodes}
    if any(edge in aliases and step(edge[0]) == step(node) for node, edge in links):
        raise Unsupported("one call both makes and uses a result that shares memory with another")

    leader = {node: node for node in nodes}

    def find(node: Any) -> Any:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node, (earlier, _) in links:
        if level.get(earlier) == level[node]:
            leader[find(node)] = find(earlier)
    inputs: dict[Any, dict[Edge, None]] = {find(node): {} for node in nodes}
    outputs: dict[Any, dict[Edge, None]] = {piece: {} for piece in inputs}
    for edge in results:
        outputs[find(edge[0])][edge] = None
    for node, edge in links:
        if level.get(edge[0]) != level[node]:
            inputs[find(node)][edge] = None
            if not is_leaf(edge[0]) and edge not in aliases:
                outputs[find(edge[0])][edge] = None
    return [Piece(tuple(inputs[piece]), tuple(outputs[piece])) for piece in inputs]


def backward_through(
    piece: Piece, tangents: Sequence[torch.Tensor | None], create_graph: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """The gradient that this piece alone sends to each of its inputs."""
    given = [
        (GradientEdge(*edge), tangent)
        for edge, tangent in zip(piece.outputs, tangents, strict=True)
        if tangent is not None
    ]
    if not given or not piece.inputs:
        return (None,) * len(piece.inputs)
    with ExitStack() as hooks:
        for node in {node for node, _ in piece.inputs if not is_leaf(node)}:
            # Autograd would go on through one input to reach another, and that is an earlier piece's work.
            hooks.callback(node.register_prehook(lambda grads: (None,) * len(grads)).remove)
        roots, grads = zip(*given, strict=True)
        inputs = [GradientEdge(*edge) for edge in piece.inputs]
        return torch.autograd.grad(
            roots, inputs, grads, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
