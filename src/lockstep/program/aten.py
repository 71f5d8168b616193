"""The `aten` backend: the lowered graph, one ATen call a node. It is the reference for generated code."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lockstep.errors import Rerun
from lockstep.graph import randomness, run, schema, uses
from lockstep.graph.ir import Op, Require, Value, View
from lockstep.graph.text import graph_text
from lockstep.graph.writes import partial_writes
from lockstep.lower.lowering import Lowered
from lockstep.native.tensors import OVERLAP, binder
from lockstep.program.memory import rerun_if_out_of_memory
from lockstep.trace.ir import Number


class AtenProgram:
    kernels = 0

    def __init__(self, lowered: Lowered) -> None:
        self.graph = graph = lowered.graph
        self.interface = lowered.interface
        self.pinned = lowered.pinned
        self._calls = {node: run.Call(node) for node in graph.nodes if isinstance(node, Op)}
        self.library_calls = len(self._calls)
        self._bind = binder([value.nbytes for value in graph.tensors], [v in graph.updates for v in graph.tensors])
        self._addresses = array("q", [0] * len(graph.tensors))
        self._draws = any(isinstance(node, Op) and schema.draws_random_numbers(node.op) for node in graph.nodes)
        last_use = uses.last_uses(graph.nodes)
        self.writes = partial_writes(graph)
        self.operands = {v: None for writes in self.writes.values() for write in writes for v in write.operands}
        self._dying: dict[object, list[Value]] = {}
        for value in last_use.keys() - graph.escaping - self.operands.keys():
            self._dying.setdefault(graph.nodes[last_use[value]], []).append(value)

    def describe(self) -> str:
        return graph_text(self.graph)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        if not self._bind(list(tensors), self._addresses.buffer_info()[0]):
            raise Rerun(OVERLAP)
        memory: dict[Value, torch.Tensor] = {}
        state = randomness.save() if self._draws else None
        with run.below_autograd():
            try:
                for _ in self.steps(tensors, numbers, memory):
                    pass
                # What a write reads of an input must outlast the writes to that input.
                memory |= {value: memory[value].clone() for value in self.operands if value in self.graph.updates}
            except BaseException as error:
                randomness.restore(state)
                rerun_if_out_of_memory(error)
                raise
            with torch.inference_mode():  # in which an input may have been made
                self._commit(tensors, memory)
            outputs = [_view(memory[view.value], view) for view in self.graph.outputs]
        return self.interface.finish([*tensors, *outputs])

    def _commit(self, tensors: Sequence[torch.Tensor], memory: dict[Value, torch.Tensor]) -> None:
        """A write to part of an input has succeeded on a copy, and is now repeated on the input itself."""
        for value, tensor in zip(self.graph.tensors, tensors, strict=True):
            if value in self.graph.updates and value not in self.writes:
                run.flat(tensor, value).copy_(memory[self.graph.updates[value]])
            for write in self.writes.get(value, ()):
                target = _view(run.flat(tensor, value), write.target)
                if write.source:
                    target.copy_(_view(memory[write.source.value], write.source))
                else:
                    run.call_on(write.first, target, lambda view: _view(memory[view.value], view))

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
                for view, tensor in self._calls[node](tensor_of):
                    memory[view.value] = run.flat(run.laid_out(tensor, view), view.value)
                yield node
            elif isinstance(node, Require) and not tensor_of(node.condition).all():
                raise Rerun(*node.failure)
            for value in self._dying.get(node, ()):
                memory.pop(value, None)


def _view(flat: torch.Tensor, view: View) -> torch.Tensor:
    return flat.as_strided(view.shape, view.strides, flat.storage_offset() + view.offset).data
