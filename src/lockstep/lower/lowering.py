"""Runs a trace on stand-ins under the recorder. Autograd and autocast then arrive as plain ATen calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout
from lockstep.graph.ir import NUMBER_DTYPES, Failure, Graph, Value, View
from lockstep.lower.builder import GraphBuilder
from lockstep.lower.interface import Interface, Results
from lockstep.lower.numbers import Numbers, Symbol
from lockstep.lower.recorder import Recorder
from lockstep.lower.stand_ins import require_plain
from lockstep.trace import ir as trace_ir
from lockstep.trace.ir import Mode, NumberVar, TensorType, TensorVar, Trace
from lockstep.trace.replay import Replay, in_mode


@dataclass(frozen=True, slots=True)
class Lowered:
    graph: Graph
    interface: Interface
    pinned: tuple[NumberVar, ...]


def lower(trace: Trace) -> Lowered:
    torch.clear_autocast_cache()
    try:
        with in_mode(Mode(grad=True)):
            return _Lowering(trace).lower()
    finally:
        torch.clear_autocast_cache()


class _Lowering(Replay):
    """A number's value here is the 0-dim view that holds it."""

    def __init__(self, trace: Trace) -> None:
        self.builder = GraphBuilder()
        self.stand_ins = self.builder.stand_ins
        self.numbers = Numbers(self.builder)
        self.pinned: dict[NumberVar, None] = {}
        self.inputs = [self._stand_in(var.type) for var in trace.tensors]
        self.initial = [self.stand_ins.memory(tensor).value for tensor in self.inputs]
        held = [View(Value(NUMBER_DTYPES[type(var.example)], 1), (), ()) for var in trace.numbers]
        super().__init__(trace, self.inputs, held)
        for var, grad in trace.grads.items():
            self.values[var].grad = None if grad is None else self.values[grad]

    def _stand_in(self, type: TensorType) -> torch.Tensor:
        require_plain(type.dtype)
        value = Value(type.dtype, layout.span(type.shape, type.strides), type.device)
        return self.stand_ins.create(View(value, type.shape, type.strides)).requires_grad_(type.requires_grad)

    def lower(self) -> Lowered:
        with Recorder(self.builder):
            outputs = self.run()
            for tensor in (*outputs, *(tensor.grad for tensor in self.inputs)):
                if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                    self._require_spent(tensor)
        results = Results(self.stand_ins, self.inputs)
        positions = tuple(map(results.position, outputs))
        updates, grads, bumped = {}, [], []
        for position, (var, tensor) in enumerate(zip(self.trace.tensors, self.inputs, strict=True)):
            if TensorType.of(tensor) != var.type or tensor.storage_offset():
                raise Unsupported("an input's shape, strides or requires_grad is changed in place", self.builder.where)
            if (final := self.stand_ins.memory(tensor).value) is not self.initial[position]:
                updates[self.initial[position]] = final
            if torch_private.version_of(tensor):
                bumped.append(position)
            entry = self.trace.grads.get(var)
            if tensor.grad is not (None if entry is None else self.values[entry]):
                grads.append((position, None if tensor.grad is None else results.position(tensor.grad)))
        numbers = tuple(self.values[var].value for var in self.trace.numbers)
        builder = self.builder
        graph = Graph(
            tuple(self.initial), numbers, builder.constants, tuple(builder.nodes), updates, tuple(results.buffers)
        )
        return Lowered(
            graph, Interface(tuple(results.made), positions, tuple(grads), tuple(bumped)), tuple(self.pinned)
        )

    def _require_spent(self, output: torch.Tensor) -> None:
        """Autograd itself tells whether backward has freed an output's history: going through it again raises."""
        leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        count = len(self.builder.nodes)
        try:
            if leaves:
                torch.autograd.grad(output, leaves, torch.empty_like(output), retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            if "a second time" in str(error):
                return
        finally:
            del self.builder.nodes[count:]
        raise Unsupported("a result still needs backward(), and the step doesn't call it", self.builder.where)

    def step(self, node: trace_ir.Node) -> None:
        self.builder.where = node.where
        try:
            super().step(node)
        except Unsupported as error:
            raise Unsupported(error.reason, node.where) from error

    def call(self, node: trace_ir.Call) -> Any:
        self._refuse_absolute_offsets(node)
        try:
            return super().call(node)
        except RuntimeError as error:
            raise Unsupported(str(error).partition("\n")[0]) from error

    def _refuse_absolute_offsets(self, node: trace_ir.Call) -> None:
        """A stand-in starts at offset 0 of its storage, and the real input may not."""
        if getattr(node.target, "__name__", "").startswith("as_strided") and isinstance(node.args[0], TensorVar):
            explicit = node.kwargs.get("storage_offset") is not None or len(node.args) > 3
            memory = self.stand_ins.memory(self.values[node.args[0]])
            if explicit and any(self.stand_ins.memory(tensor) is memory for tensor in self.inputs):
                raise Unsupported("as_strided gives an input an absolute storage offset")

    def resolve(self, template: Any) -> Any:
        if type(template) is not NumberVar:
            return super().resolve(template)
        if template in self.pinned:
            return template.example
        return Symbol(self.values[template].value, template.example, lambda: self._pin(template)).as_argument()

    def _pin(self, var: NumberVar) -> None:
        if var not in self.pinned and var not in self.trace.numbers:
            failure = Failure(f"a number whose exact value {self.builder.where} needs has changed")
            self.numbers.require_equal(self.values[var], var.example, failure)
        self.pinned[var] = None

    def bind(self, template: Any, value: Any) -> None:
        if isinstance(template, TensorVar) and template not in self.values:
            _check_against_recording(template.type, value)
        super().bind(template, value)

    def item(self, node: trace_ir.Item) -> View:
        element = self.stand_ins.view(self.values[node.tensor])
        return self.numbers.copy(element, NUMBER_DTYPES[type(node.result.example)])

    def arithmetic(self, node: trace_ir.Arithmetic) -> View:
        args = [self.values[arg] if isinstance(arg, NumberVar) else arg for arg in node.args]
        return self.numbers.apply(node.op, args, type(node.result.example))

    def check(self, node: trace_ir.Check) -> None:
        failure = Failure(f"the branch at {node.where} went the other way", self.checks_passed)
        self.numbers.require_equal(self.values[node.number], node.number.example, failure)


def _check_against_recording(recorded: TensorType, tensor: torch.Tensor) -> None:
    """Capture has already acted on the recorded type, so a stand-in that differs would make the graph wrong."""
    lowered = TensorType.of(tensor)
    if lowered == recorded:
        return
    if (lowered.shape, lowered.dtype) == (recorded.shape, recorded.dtype):
        strides = zip(lowered.shape, lowered.strides, recorded.strides, strict=True)
        if 0 in lowered.shape or all(size == 1 or ours == theirs for size, ours, theirs in strides):
            return
    raise Unsupported(f"lowering gives {lowered} where eager gave {recorded}")
