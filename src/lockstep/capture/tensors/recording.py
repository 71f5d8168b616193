"""What a rule for torch is handed: a recording with the parts that build a trace."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.expressions import Apply, Attribute, Item, List, Ref, describe
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.policy import Policy
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break
from lockstep.capture.tensors import numbers
from lockstep.capture.tensors.builder import TraceBuilder
from lockstep.capture.tensors.graph import TraceGraph, any_has
from lockstep.capture.tensors.inputs import TENSORS, Inputs
from lockstep.capture.tensors.job import guarded_job
from lockstep.capture.tensors.thread_state import ThreadState
from lockstep.errors import Location
from lockstep.trace.ir import Backend, Call, NumberVar, Trace


@dataclass
class StepCounts:
    lists: list[list[Any]] = field(default_factory=list)  # into which optimizers gather step counts and the like
    first: dict[int, list[float] | None] = field(default_factory=dict)  # for each count, the first read from its list


class TensorRecording(Recording):
    def __init__(self, backend: Backend, frames: list[Frame], policy: Policy, dynamic: bool | None = None) -> None:
        super().__init__(frames, policy)
        self.backend = backend
        self.thread = ThreadState(self.guards, self.effects)
        self.inputs = Inputs(self.guards, policy, dynamic)
        self.trace = TraceBuilder(self.attempt, self.symbols, self.effects, self.thread, self.inputs)
        self.job = guarded_job(self)
        self.step_counts = StepCounts()
        self.backward_calls: Counter[Location | None] = Counter()
        self._results = self.script.variable()

    def obstacle(self) -> str | None:
        active = (what for what, (probe, *args) in torch_private.THREAD_HOOKS.items() if probe(*args))
        return next((f"{what} is active" for what in active), None)

    def entry_grad(self, tensor: torch.Tensor) -> None:
        """Guard an input's `.grad`. Call this before anything reads or changes it."""
        var = self.trace.variable(tensor, for_values=False)
        if id(tensor) in self.outside and var not in self.inputs.grads:
            if not tensor.is_leaf:
                raise Break("it uses the .grad of a tensor that is not a leaf")
            grad = self.guards.read(Attribute(self.outside[id(tensor)], "grad"), tensor.grad)
            self.inputs.grads[var] = None if grad is None else self.trace.variable(grad)

    def check(self, var: NumberVar) -> None:
        self.trace.check(var)

    def arithmetic(self, function: Any, args: Sequence[Any], value: Any) -> NumberVar | None:
        return numbers.arithmetic(self, function, args, value)

    def is_tensor(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def has_no_attributes(self, value: Any) -> bool:
        if type(value) not in TENSORS or (id(value), "__dict__") in self.heap.fields or any_has("__dict__")([value]):
            return False
        if id(value) in self.outside:
            self.inputs.bare[id(value)] = self.outside[id(value)]
        return True

    def output(self, value: Any) -> Ref | None:
        symbol = self.symbols.varying(value)
        var = symbol.var if symbol else None if id(value) in self.outside else self.trace.variables.get(id(value))
        if var is None:
            return None
        self.trace.outputs.append(var)
        return self.script.bind_effect(Item(self._results, len(self.trace.outputs) - 1))

    def close(self) -> None:
        self.thread.log_changes()
        self.inputs.log_changes(self.effects)
        for tensor, var, leaf in self.inputs.entries:
            # An effect makes this change, so the program must not.
            if leaf and tensor.is_leaf and tensor.requires_grad != var.type.requires_grad:
                self.trace.add_call(torch.Tensor.requires_grad_, (var, var.type.requires_grad), {}, var)
        if hint := self.inputs.needs_backward:  # the program's results would have no autograd graph back to that input
            self.attempt.abandon("an input starts to require grad, and backward is not in the same graph", hint)

    def graph(self) -> TraceGraph | None:
        built, inputs, tensors = self.trace, self.inputs, self.inputs.guard()
        if not built.nodes:
            return None
        differentiates = inputs.grads or any(isinstance(node, Call) and node.mode.grad for node in built.nodes)
        trace = Trace(
            tuple(var for _, var, _ in inputs.entries),
            tuple(built.numbers),
            inputs.grads,
            tuple(built.nodes),
            tuple(built.outputs),
            inputs.varying,
            self.job,
            inputs.guard_grad_dtypes() if differentiates else {},
            lambda position: describe(tensors.source.operands[position]),
        )
        thread = self.thread
        graph = TraceGraph(
            trace, self.backend, built.numbers, thread.ranges, built.sizes, thread.began_in_inference_mode
        )
        self._results.source = Apply(graph.run, tensors, self.guards.bind(List(*built.numbers.values())))
        self.script.effects.insert(0, self._results)
        return graph
