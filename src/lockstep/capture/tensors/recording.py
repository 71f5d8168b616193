"""What a rule for torch is handed: a recording with the parts that build a trace."""

from __future__ import annotations

import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lockstep import torch_private
from lockstep.capture.expressions import Apply, Item, List, Ref, describe
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.policy import Hint, Policy
from lockstep.capture.rebuild import Unbuildable
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break
from lockstep.capture.tensors import decoding, function_modes, numbers
from lockstep.capture.tensors.array_memory import Arrays
from lockstep.capture.tensors.builder import TraceBuilder
from lockstep.capture.tensors.function_modes import ModeStack
from lockstep.capture.tensors.graph import TraceGraph, any_has
from lockstep.capture.tensors.inputs import TENSORS, Inputs
from lockstep.capture.tensors.job import guarded_job
from lockstep.capture.tensors.offload import Offload
from lockstep.capture.tensors.thread_state import ThreadState
from lockstep.trace import tensor_state
from lockstep.trace.ir import Backend, Call, Handle, NumberVar, Trace, Var, walk


@dataclass
class StepCounts:
    lists: list[list[Any]] = field(default_factory=list)  # into which optimizers gather step counts and the like
    first: dict[int, list[float] | None] = field(default_factory=dict)  # for each count, the first read from its list


@dataclass
class Registration:
    """Python that autograd holds, to run during a backward."""

    hint: Hint
    reason: str
    holder: weakref.ref[Any]  # an object that lives as long as autograd holds it
    freed: bool = False  # by a backward that has run it and not kept the graph
    saves_tensors: bool = False  # by itself, as a custom Function or a checkpoint does
    pieces: int = 1  # that handing it over adds to a later backward
    hand_over: Callable[[TensorRecording], bool] | None = None  # lets a later backward run it, and says if that worked

    def may_run(self) -> bool:
        return not self.freed and self.holder() is not None


@dataclass
class Produced:
    """In the arguments of an effect, what the program gives for a variable or a handle."""

    var: Var | Handle


class TensorRecording(Recording):
    def __init__(
        self,
        backend: Backend,
        frames: list[Frame],
        policy: Policy,
        dynamic: bool | None = None,
        offload: Offload | None = None,
    ) -> None:
        super().__init__(frames, policy)
        self.backend = backend
        self.offload = offload
        self.thread = ThreadState(self.guards, self.effects)
        self.modes = ModeStack(self.guards, self.effects)
        self.attempt.on_abandon = function_modes.put_back
        self.inputs = Inputs(self.guards, self.attempt, dynamic)
        self.trace = TraceBuilder(self.attempt, self.symbols, self.effects, self.thread, self.inputs)
        self.job = guarded_job(self)
        self.forwarded: list[Any] = []  # the DDP wrappers whose forward is in this segment
        self.step_counts = StepCounts()
        self.arrays = Arrays()
        self.generator_states: dict[int, torch.Tensor] = {}  # the latest of each one that is not the default
        self.registered: list[Registration] = []
        self.transforms: list[Hint] = []  # for each use of torch.func, the hint to run it natively
        self.backward_calls: Counter[object] = Counter()  # by line, and by the frame of an optimizer's step
        self.spent_before = 0  # autograd's sequence number at the latest backward, which has likely freed older nodes
        self._results = self.script.variable()
        self._round_ends: dict[Hashable, tuple[int, ...]] = {}
        self._outputs: list[tuple[Var | Handle, Ref]] = []

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        for find in function_modes.FINDERS_UNDER_MODES if self.modes.stack else ():
            if handler := find(function):
                return handler(self, function, *args, **(kwargs or {}))
        return Recording.call(self, function, args, kwargs)

    def obstacle(self) -> str | None:
        active = (what for what, (probe, *args) in torch_private.THREAD_HOOKS.items() if probe(*args))
        return next((f"{what} is active" for what in active), None)

    def entry_grad(self, tensor: torch.Tensor) -> None:
        """Guard an input's `.grad`. Call this before anything reads or changes it."""
        var = self.trace.variable(tensor, for_values=False)
        if id(tensor) in self.outside and var not in self.inputs.grads:
            if not tensor.is_leaf:
                raise Break("it uses the .grad of a tensor that is not a leaf")
            grad = self.inputs.read_grad(tensor)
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
        if type(value) is Produced:
            return self._result(value.var)
        if id(value) in self.trace.handles and type(value) is RemovableHandle:  # its hook can't run any more
            return self.script.bind_effect(Apply(RemovableHandle, Apply(OrderedDict)))
        if id(value) in self.trace.handles:
            reason = f"the {type(value).__name__} that this line makes is used after the graph has ended"
            self.attempt.abandon_for({self.trace.handles[id(value)][1]: reason})
            raise Unbuildable(value)
        if type(value) in TENSORS and id(value) not in self.outside and torch_private.is_transformed(value):
            self.attempt.abandon_for(dict.fromkeys(self.transforms, "a tensor from inside this transform outlives it"))
            raise Unbuildable(value)
        var = symbol.var if symbol else None if id(value) in self.outside else self.trace.variables.get(id(value))
        result = None if var is None else self._result(var)
        if result and not symbol and value.grad_fn:
            is_spent = torch_private.sequence_number(value.grad_fn) < self.spent_before
            self.attempt.work.spent_results += is_spent
            self.attempt.work.results_with_history += not is_spent
        if result and not symbol and value.is_leaf and value.grad is not None:
            self._give_grad(value, result)
        return result

    def _give_grad(self, leaf: torch.Tensor, result: Ref) -> None:
        """A program sets `.grad` only on its inputs, so for a leaf that it makes, an effect does."""
        grad: Any = leaf.grad
        if not torch_private.is_ordinary_view(grad):
            raise Unbuildable(grad)
        if not self.trace.knows(grad):
            var = self.trace.result_variable(grad)
            self.trace.add_call(tensor_state.get_attribute, (self.trace.variable(leaf), "grad"), {}, var)
        self.script.effects.append(Apply(setattr, result, "grad", self.output(grad) or self.guards.operand(grad)))

    def _result(self, var: Var | Handle) -> Ref:
        self._outputs.append((var, ref := self.script.bind_effect(Item(self._results, len(self._outputs)))))
        return ref

    def is_decoding(self, loop: Hashable, rounds: int) -> bool:
        ends = self._round_ends[loop] = (*self._round_ends.get(loop, ())[-2:], len(self.trace.nodes))
        return min(rounds, len(ends)) >= 3 and decoding.is_decoding(self.trace.nodes, ends, self.inputs.variables)

    def close(self) -> None:
        if self.attempt.scopes:
            self.attempt.abandon_scopes("the call ends")
        if not self.attempt.abandoned and (unfinished := self._unfinished()):
            self.attempt.abandon_for(unfinished)
        self.attempt.work.inputs_with_grad = sum(var.type.requires_grad for _, var, _ in self.inputs.entries)
        self.thread.log_changes()
        self.modes.log_changes()
        self._extend_histories()
        self.inputs.log_changes(self.effects)
        for tensor, var, leaf in self.inputs.entries:
            # An effect makes this change, so the program must not.
            if leaf and tensor.is_leaf and tensor.requires_grad != var.type.requires_grad:
                self.trace.add_call(torch.Tensor.requires_grad_, (var, var.type.requires_grad), {}, var)
        if hint := self.inputs.needs_backward:  # the program's results would have no autograd graph back to that input
            self.attempt.abandon("an input starts to require grad, and backward is not in the same graph", hint)

    def _extend_histories(self) -> None:
        for tensor, var in () if self.attempt.abandoned else self.inputs.rewritten():
            if not self.trace.has_live_views(tensor):
                self.trace.write_through_alias(var)
                self.effects.defer(_take_history, tensor, Produced(var))

    def _unfinished(self) -> dict[Hint, str]:
        """What the segment has begun, and only code after it could finish."""
        switched, settings = self.thread.switched, self.thread.settings
        changed = {
            hint: "it changes a setting for the code that follows"
            for getter, hint in switched.items()
            if getter() != settings[(getter,)]
        }
        waiting = [each for each in self.registered if each.may_run()]
        self.attempt.work.results_with_history += sum(each.pieces for each in waiting)
        self.attempt.handed_over = {each.hint: each.reason for each in waiting}
        return changed | {each.hint: each.reason for each in waiting if not (each.hand_over and each.hand_over(self))}

    def graph(self) -> TraceGraph | None:
        built, inputs, tensors = self.trace, self.inputs, self.inputs.guard()
        if not built.nodes:
            return None
        differentiates = inputs.grads or any(isinstance(node, Call) and node.mode.grad for node in walk(built.nodes))
        self._outputs.sort(key=lambda output: output[0].id)  # so variants with other effects have equal traces
        for position, (_, ref) in enumerate(self._outputs):
            ref.source = Item(self._results, position)
        trace = Trace(
            tuple(var for _, var, _ in inputs.entries),
            tuple(built.numbers),
            inputs.grads,
            tuple(built.nodes),
            tuple(var for var, _ in self._outputs),
            inputs.varying,
            self.job,
            inputs.guard_grad_dtypes() if differentiates else {},
            lambda position: describe(tensors.source.operands[position]),
            tuple(built.repeatable),
        )
        thread = self.thread
        graph = TraceGraph(
            trace, self.backend, built.numbers, thread.ranges, built.sizes, thread.began_in_inference_mode
        )
        self._results.source = Apply(graph.run, tensors, self.guards.bind(List(*built.numbers.values())))
        self.script.effects.insert(0, self._results)
        return graph


class _TakeHistory(torch.autograd.Function):
    """Gives a tensor the history of the alias through which a program has written to it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, alias: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.is_view = torch_private.base_of(tensor) is not None
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        # For a view, autograd takes None to mean that the rest of the base gets no gradient either.
        return torch.zeros_like(grad) if ctx.is_view and grad is not None else None, grad


def _take_history(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    with torch.enable_grad():
        _TakeHistory.apply(tensor, alias)
