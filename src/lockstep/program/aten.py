"""The `aten` backend: the lowered graph, one ATen call a node. It is the reference for generated code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lockstep.errors import Rerun
from lockstep.graph import randomness, run, schema
from lockstep.graph.ir import Op, Require, Value, View
from lockstep.graph.text import graph_text
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import OVERLAP, Binder
from lockstep.trace.ir import Number


class AtenProgram:
    kernels = 0

    def __init__(self, lowered: Lowered) -> None:
        self.graph = graph = lowered.graph
        self.interface = lowered.interface
        self.pinned = lowered.pinned
        self.library_calls = sum(isinstance(node, Op) for node in graph.nodes)
        self._binder = Binder([value.nbytes for value in graph.tensors], [v in graph.updates for v in graph.tensors])
        self._draws = any(isinstance(node, Op) and schema.draws_random_numbers(node.op) for node in graph.nodes)
        last_use = {value: node for node in graph.nodes for value in (*node.defines, *node.reads)}
        self._dying: dict[object, list[Value]] = {}
        for value in last_use.keys() - graph.escaping:
            self._dying.setdefault(last_use[value], []).append(value)

    def describe(self) -> str:
        return graph_text(self.graph)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        if not self._binder.bind(list(tensors), self._binder.new_table()):
            raise Rerun(OVERLAP)
        memory: dict[Value, torch.Tensor] = {}
        state = randomness.save() if self._draws else None
        with run.below_autograd():
            try:
                for _ in self.steps(tensors, numbers, memory):
                    pass
            except BaseException:
                randomness.restore(state)
                raise
            with torch.inference_mode():  # in which an input may have been made
                for value, tensor in zip(self.graph.tensors, tensors, strict=True):
                    if value in self.graph.updates:
                        run.flat(tensor, value).copy_(memory[self.graph.updates[value]])
            outputs = [_view(memory[view.value], view) for view in self.graph.outputs]
        return self.interface.finish([*tensors, *outputs])

    def load(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number], memory: dict[Value, torch.Tensor]
    ) -> None:
        """Put the graph's inputs and constants in `memory`, as flat tensors."""
        graph = self.graph
        memory.update(graph.constants)
        memory.update((value, run.flat(tensor, value)) for value, tensor in zip(graph.tensors, tensors, strict=True))
        for value, number in zip(graph.numbers, numbers, strict=True):
            try:
                memory[value] = torch.tensor([number], dtype=value.dtype, device=value.device)
            except (RuntimeError, ValueError, OverflowError) as error:
                raise Rerun(f"{number} is not a machine number") from error

    def steps(
        self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number], memory: dict[Value, torch.Tensor]
    ) -> Iterator[Op]:
        """Run the nodes, writing to no input. After each operator, `memory` has its values as flat tensors."""
        graph = self.graph
        self.load(tensors, numbers, memory)

        def tensor_of(view: View) -> torch.Tensor:
            if view.value not in memory:
                memory[view.value] = torch.empty(view.value.size, dtype=view.dtype, device=view.value.device)
            return _view(memory[view.value], view)

        for node in graph.nodes:
            if isinstance(node, Op):
                for view, tensor in run.call(node, tensor_of):
                    memory[view.value] = run.flat(run.laid_out(tensor, view), view.value)
                yield node
            elif isinstance(node, Require) and not tensor_of(node.condition).all():
                raise Rerun(*node.failure)
            for value in self._dying.get(node, ()):
                memory.pop(value, None)


def _view(flat: torch.Tensor, view: View) -> torch.Tensor:
    return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset).data
