"""Finds how much of each result's history can still be used after the trace has run a backward of its own.

An edge is *spent* if a gradient sent along it would raise, because saved tensors have been freed or overwritten.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout
from lockstep.lower import history
from lockstep.lower.history import Edge
from lockstep.lower.rehearsal import Rehearsal
from lockstep.trace.callbacks import runs_callback
from lockstep.trace.ir import Call, TensorType, TensorVar, variables_in, walk


class Histories:
    """Sorts the results that have a history into `live` and `spent`. Make it under the recorder.

    A live result can be differentiated with respect to some leaf. `edges` has the spent edges that were met on the way.
    """

    def __init__(self, rehearsal: Rehearsal, outputs: Sequence[object]) -> None:
        self._rehearsal = rehearsal
        self.leaves = {history.edge_of(tensor): n for n, tensor in enumerate(rehearsal.inputs) if tensor.requires_grad}
        self.live = [each for each in outputs if isinstance(each, torch.Tensor) and each.grad_fn is not None]
        self.spent: dict[Edge, torch.Tensor] = {}
        self.edges: set[Edge] = set()
        self._usable: set[Edge] = set()
        calls = [
            node for node in walk(rehearsal.trace.nodes) if isinstance(node, Call) and node.target in history.BACKWARDS
        ]
        if not (calls and self.live):
            return
        roots = [
            rehearsal.values[var] for call in calls for var in variables_in(call.args[:1]) if type(var) is TensorVar
        ]
        self._passed = set(history.reachable([history.edge_of(root) for root in roots if root.requires_grad], ()))
        for result in sorted(self.live, key=lambda each: torch_private.sequence_number(each.grad_fn)):
            if not self._is_live(edge := history.edge_of(result)):
                self.spent[edge] = result
                self.edges.add(edge)
        self.live = [each for each in self.live if history.edge_of(each) not in self.spent]

    def sources(self, edge: Edge) -> tuple[list[int], list[torch.Tensor]]:
        """What lies behind a spent edge: inputs, by position, and the nearest spent results."""
        ends = history.ends([edge], self.spent)
        return [self.leaves[end] for end in ends if end in self.leaves], [
            self.spent[e] for e in ends if e in self.spent
        ]

    def _is_live(self, root: Edge) -> bool:
        nodes, leaves, spent, waiting, seen = [], set(), [], [root], set()
        while waiting:
            if (edge := waiting.pop()) in seen or (node := edge[0]) is None:
                continue
            seen.add(edge)
            if history.is_leaf(node):
                leaves.add(edge)
            elif self._is_spent(edge):
                spent.append(edge)
            else:
                nodes.append(node)
                waiting += node.next_functions
        if not spent:
            return True
        # A loss such as `(x @ w + b).sum()` still leads to `b`. Keeping that path would copy every weight at each step.
        if root[0] in self._passed and not any(map(torch_private.saves_tensors, nodes)):
            return False
        return bool(leaves and leaves.difference(history.ends(spent, ())))

    def _is_spent(self, edge: Edge) -> bool:
        if edge not in self.edges and edge not in self._usable:
            (self.edges if self._raises(*edge) else self._usable).add(edge)
        return edge in self.edges

    def _raises(self, node: Any, number: int) -> bool:
        """Autograd has no way to ask a node, other than to run it."""
        if runs_callback(node):  # capture has seen the trace's own backward free it
            return True
        if torch_private.is_python_node(node):
            return False
        rehearsal, count = self._rehearsal, len(self._rehearsal.builder.nodes)
        shape, dtype, device = torch_private.gradient_metadata(node, number)
        shape = rehearsal.stand_ins.shape(shape)
        tangent = rehearsal.stand_in(TensorType(shape, layout.dense_strides(shape), dtype, device, False))
        try:
            with torch.no_grad():
                torch_private.run_node(node, number, tangent)
        except (RuntimeError, Unsupported) as error:  # any other failure comes again if this backward is lowered
            return torch_private.says_saved_tensor_is_lost(error)
        finally:
            del rehearsal.builder.nodes[count:]
        return False
