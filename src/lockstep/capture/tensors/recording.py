"""A recording that also builds a trace: it gives tensors and run-time numbers their variables."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.interpreter.decode import Code
from lockstep.capture.interpreter.frames import FUNCTION, Frame, user_location
from lockstep.capture.policy import Hint, Kind, Policy
from lockstep.capture.pure import derive
from lockstep.capture.recording import Effect
from lockstep.capture.registry import Break, name_of
from lockstep.capture.steps import EACH, Ref, Step, call_template
from lockstep.capture.tensors.graph import InputGuard, TraceGraph, any_has, dynamic_dim
from lockstep.capture.tensors.job import guarded_job
from lockstep.capture.tensors.leaves import any_accumulator_has_hooks, any_has_another_grad_dtype
from lockstep.capture.tensors.numbers import NumberRecording
from lockstep.capture.values import Symbol
from lockstep.errors import Location
from lockstep.torch_private import is_ordinary
from lockstep.trace.ir import (
    Backend,
    Call,
    Item,
    Mode,
    NumberVar,
    Query,
    TensorType,
    TensorVar,
    Trace,
    variables_in,
)
from lockstep.trace.numbers import takes_runtime_numbers
from lockstep.trace.replay import AUTOCAST_DEVICES

TENSORS = (torch.Tensor, torch.nn.Parameter)
MOST_NODES = 500_000


class TensorRecording(NumberRecording):
    def __init__(self, backend: Backend, frames: list[Frame], policy: Policy, dynamic: bool | None = None) -> None:
        super().__init__(frames, policy)
        self.backend = backend
        self.trains: bool = getattr(backend, "trains", True)
        self.dynamic = dynamic
        self.inputs: list[tuple[torch.Tensor, TensorVar, bool]] = []  # with whether each was a leaf
        self.varying_inputs: dict[TensorVar, tuple[int, ...]] = {}
        self.varying_tensors: set[TensorVar] = set()  # those inputs, and whatever may take its shape from them
        self.answers: dict[TensorVar, dict[tuple[Any, ...], Any]] = {}
        self.grads: dict[TensorVar, TensorVar | None] = {}
        self.discarded: list[torch.Tensor] = []  # inputs whose `.grad` counts as None on entry, whatever it is
        self.outputs: list[Any] = []
        self.needs_backward: Hint | None = None  # where an input began to require grad, if no backward has followed
        self.scalar_state: list[list[Any]] = []  # the lists into which optimizers gather step counts and the like
        self.shared_counts: dict[int, list[float] | None] = {}  # for each of those, the first value read from its list
        self.backward_calls: dict[Location | None, int] = {}  # how many each line has made
        self.inference_modes: dict[int, tuple[Effect, bool]] = {}  # each open one's entry, and the grad mode before it
        self.data_owners: dict[TensorVar, TensorVar] = {}  # from `x.data` to `x`
        self.earlier_nodes: set[Any] = set()  # of autograd, built before the segment
        self.unhooked: dict[int, Ref] = {}
        self.bare: dict[int, Ref] = {}
        self.ranges: list[tuple[str, str | None]] = []
        self.settings: dict[tuple[Any, ...], Any] = {}  # what replays will have, by getter and arguments
        self.setters: dict[tuple[Any, ...], Any] = {}
        self.current_mode: Mode | None = None
        self.began_in_inference_mode = torch.is_inference_mode_enabled()
        self.new_data: dict[int, torch.Tensor] = {}  # for the inputs whose `.data` an effect will set
        self._variables: dict[int, TensorVar] = {}
        self._versions: dict[TensorVar, int] = {}  # of the inputs, on entry
        self._watchers: dict[int, weakref.ref[torch.Tensor]] = {}
        self._results = self.script.bind(Step("", ()), [])
        for what, (probe, *args) in torch_private.THREAD_HOOKS.items():
            self.expect(call_template(len(args)), (probe, *args), probe(*args), f"the use of {what}", "==")
        self.job = guarded_job(self)

    def obstacle(self) -> str | None:
        active = (what for what, (probe, *args) in torch_private.THREAD_HOOKS.items() if probe(*args))
        return next((f"{what} is active" for what in active), None)

    def setting(self, getter: Any, *args: Any) -> Any:
        """Read one of the thread's settings. The first read is guarded, so the rest follow from recorded changes."""
        value = self.native(getter, *args)
        if (getter, *args) not in self.settings:
            self.settings[getter, *args] = value
            self.expect(call_template(len(args)), (getter, *args), value, name_of(getter), "==")
        return value

    def log_settings(self) -> None:
        for (getter, *args), setter in self.setters.items():
            if (value := getter(*args)) != self.settings[getter, *args]:
                self.settings[getter, *args] = value
                self.defer(setter, *args, value)

    def close(self) -> None:
        self.log_settings()
        for tensor, var, leaf in self.inputs:
            if var in self.grads or _version_of(tensor) != self._versions[var]:
                self.changed[id(tensor)] = self.outside[id(tensor)]
            # An effect makes this change, so the program must not.
            if leaf and tensor.is_leaf and tensor.requires_grad != var.type.requires_grad:
                self.add_call(torch.Tensor.requires_grad_, (var, var.type.requires_grad), {}, var)
        if cleared := [tensor for tensor in self.discarded if tensor.grad is None]:  # the program sees no change
            self.defer(_clear_grads, *cleared)
        if self.needs_backward:  # the program's results would have no autograd graph back to that input
            self.abandon("an input starts to require grad, and backward is not in the same graph", self.needs_backward)

    def mode(self) -> Mode:
        if self.current_mode is None:
            self.setting(torch.get_default_dtype)
            self.setting(torch_private.deterministic_algorithms)
            casting = [kind for kind in AUTOCAST_DEVICES if self.setting(torch.is_autocast_enabled, kind)]
            self.current_mode = Mode(
                self.setting(torch.is_grad_enabled),
                self.setting(torch.is_inference_mode_enabled),
                tuple((kind, self.setting(torch.get_autocast_dtype, kind)) for kind in casting),
                not casting or self.setting(torch.is_autocast_cache_enabled),
            )
        return self.current_mode

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._variables

    def variable(self, tensor: Any, *, for_values: bool = True) -> TensorVar:
        """The variable of a tensor, which becomes an input if this is its first use."""
        if for_values and id(tensor) in self.new_data:
            raise Break("it uses a tensor whose data it has just set")
        var = self._variables.get(id(tensor))
        if var is None:
            if type(tensor) not in TENSORS:
                raise Break(f"it uses a {type(tensor).__name__}, and subclasses of Tensor run eagerly")
            if id(tensor) not in self.outside or not is_ordinary(tensor):
                if id(tensor) in self.outside:  # or ordinary tensors would take this break too
                    self.expect(call_template(1), (is_ordinary, self.outside[id(tensor)]), False)
                raise Break(
                    "it uses a tensor that is sparse, nested, quantized, lazily negated, conjugated or zero, "
                    "or on another kind of device"
                )
            var = self._variables[id(tensor)] = TensorVar(next(self.ids), TensorType.of(tensor))
            self.inputs.append((tensor, var, tensor.is_leaf))
            self._versions[var] = _version_of(tensor)
            self.distinct.update(TENSORS)
            if dims := self._varying_dims(tensor):
                self.varying_inputs[var] = dims
                self.varying_tensors.add(var)
            if not tensor.is_leaf:
                self.earlier_nodes.add(tensor.grad_fn)
        return var

    def result_variable(self, tensor: torch.Tensor) -> TensorVar:
        key, variables = id(tensor), self._variables
        if key not in variables:
            variables[key] = TensorVar(next(self.ids), TensorType.of(tensor))
            # Held weakly, so that recording needs no more memory than eager does.
            self._watchers[key] = weakref.ref(tensor, lambda _: variables.pop(key, None))
        return variables[key]

    def add_call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.policy.uses_tensors.update([frame.code for frame in self.frames])
        while self.last_outputs:
            self.last_outputs.pop().ends_segment = False
        self.nodes.append(Call(target, args, kwargs, result, self.mode(), self.here()))
        if self.varying_tensors:
            used = list(variables_in((args, tuple(kwargs.values()))))
            sized = not takes_runtime_numbers(target) and not self.sizes.isdisjoint(used)
            if sized or not self.varying_tensors.isdisjoint(used):
                made = variables_in(result)
                self.varying_tensors.update(var for var in made if var.type.shape and var not in used)
        if len(self.nodes) > MOST_NODES:
            self.abandon(f"it makes over {MOST_NODES} torch calls in a row")

    def entry_grad(self, tensor: torch.Tensor) -> None:
        """Guard an input's `.grad`. Call this before anything reads or changes it."""
        var = self.variable(tensor, for_values=False)
        if id(tensor) in self.outside and var not in self.grads:
            if not tensor.is_leaf:
                raise Break("it uses the .grad of a tensor that is not a leaf")
            grad = self.read("{0}.grad", (self.outside[id(tensor)],), tensor.grad)
            self.grads[var] = None if grad is None else self.variable(grad)

    def item(self, tensor: torch.Tensor) -> Any:
        source = self.variable(tensor)
        if tensor.dtype.is_complex:
            raise Break("it takes the value of a complex tensor")
        if tensor.dtype is torch.bool:
            self.may_speculate()
        var = self.new_number(self.native(tensor.item))
        self.nodes.append(Item(source, var, self.here()))
        return self.from_program(var)

    def varies(self, tensor: torch.Tensor) -> bool:
        return self.variable(tensor) in self.varying_tensors

    def query(self, tensor: torch.Tensor, method: str, *args: Any) -> Any:
        """A size, or a fact that follows from sizes, of a tensor that varies."""
        source = self.variable(tensor)
        known = self.answers.setdefault(source, {})
        if (method, *args) not in known:
            options = {"memory_format": args[0]} if method == "is_contiguous" and args else {}
            answer = getattr(tensor, method)(*args[len(options) :], **options)
            if method != "size" or source not in self.varying_inputs or args[0] in self.varying_inputs[source]:
                var = self.new_number(answer)
                self.sizes.add(var)
                self.nodes.append(Query(source, method, args, var, self.here()))
                answer = self.from_program(var)
            known[method, *args] = answer
        return known[method, *args]

    def size_equal_to(self, symbol: Symbol) -> NumberVar | None:
        """A size that was read before a break, or passed in beside its tensor, arrives as a plain number."""
        if type(symbol.value) is not int or not self.varying_inputs or not self.is_handed_over(symbol.ref):  # type: ignore[arg-type]
            return None
        for tensor, var, _ in self.inputs:
            for dim in self.varying_inputs.get(var, ()):
                if var.type.shape[dim] == symbol.value:
                    size = self.query(tensor, "size", dim)
                    derive(self, operator.eq, symbol.value, size)
                    return self.size_or_constant(size) if self.varying(size) else None
        return None

    def _varying_dims(self, tensor: torch.Tensor) -> tuple[int, ...]:
        ref = self.outside[id(tensor)]
        if self.dynamic is False or type(tensor) is not torch.Tensor or type(ref) is not Ref:
            return ()
        dims: Any = range(tensor.ndim) if self.dynamic and self.is_handed_over(ref) else ()
        if not dims and tensor.ndim and Hint(Kind.DYNAMIC_SHAPES) in self.policy.hints:
            dims = [dim for dim in range(tensor.ndim) if dynamic_dim(ref, dim) in self.policy.hints]
        return tuple(dim for dim in dims if tensor.shape[dim] > 1)

    def tensor_free_callers(self) -> list[tuple[Code, Hint]]:
        return [
            (frame.code, Hint(Kind.NATIVE_FUNCTION, user_location(self.frames[:depth]), frame.code.title))
            for depth, frame in enumerate(self.frames)
            if depth and frame.state == FUNCTION and not (frame.code.is_own or frame.code in self.policy.uses_tensors)
        ]

    def is_heavy(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def has_no_attributes(self, value: Any) -> bool:
        if type(value) not in TENSORS or (id(value), "__dict__") in self.fields or any_has("__dict__")([value]):
            return False
        if id(value) in self.outside:
            self.bare[id(value)] = self.outside[id(value)]
        return True

    def output(self, value: Any) -> Ref | None:
        symbol = self.varying(value)
        var = symbol.var if symbol else None if id(value) in self.outside else self._variables.get(id(value))
        if var is None:
            return None
        self.outputs.append(var)
        return self.script.bind(Step("{0}[{1}]", (self._results, len(self.outputs) - 1)), self.script.effects)

    def graph(self) -> TraceGraph | None:
        refs = tuple(self.outside[id(tensor)] for tensor, _, _ in self.inputs)
        tensors = self._input_list = self.bind(f"[{EACH}]", refs)
        if refs:
            expected = [(var.type, leaf, self.varying_inputs.get(var, ())) for _, var, leaf in self.inputs]
            guard = InputGuard(refs, expected, [tensor.is_inference() for tensor, _, _ in self.inputs])
            if not guard.varying:
                self.expect("{0}({1})", (guard.first_difference, tensors), -1, test="==", explain=guard.explain)
            else:
                self.expect("{0}({1})", (guard, tensors), True, explain=guard.explain)
            self.script.guards[-1].hints = guard.hints if self.dynamic is not False else None
        self._expect_none(self.bare, [any_has("__dict__")], "has an attribute now")
        self._expect_none(self.unhooked, list(hook_finders()), "has a hook now")
        if not self.nodes:
            return None
        variables = tuple(var for _, var, _ in self.inputs)
        nodes, outputs = tuple(self.nodes), tuple(self.outputs)
        trace = Trace(variables, tuple(self.numbers), self.grads, nodes, outputs, self.varying_inputs, self.job)
        trace = replace(trace, grad_dtypes=self._guard_grad_dtypes(), name_of_input=lambda n: refs[n].describe())
        graph = TraceGraph(trace, self.backend, self.numbers, self.ranges, self.sizes, self.began_in_inference_mode)
        numbers = self.bind(f"[{EACH}]", tuple(self.numbers.values()))
        self.script.effects.insert(0, Step("{0}({1}, {2})", (graph.run, tensors, numbers), target=self._results.name))
        return graph

    def _expect_none(self, tensors: dict[int, Ref], finders: list[Any], complaint: str) -> None:
        refs = tuple(tensors.values())

        def explain(find: Any, values: list[Any]) -> str:
            return next(f"{ref.describe()} {complaint}" for ref, t in zip(refs, values, strict=True) if find([t]))

        if refs:
            listed = self.bind(f"[{EACH}]", refs)
            for find in finders:
                self.expect("{0}({1})", (find, listed), False, explain=explain)

    def claim(self) -> Step:
        """Thousands of tensors may change, so they are picked from the inputs only if there are other threads."""
        positions = {id(tensor): position for position, (tensor, _, _) in enumerate(self.inputs)}
        changed = tuple(positions[key] for key in self.changed if key in positions)
        others = self.bind(f"[{EACH}]", tuple(ref for key, ref in self.changed.items() if key not in positions))
        return Step("turn and turn.claim(*{0}, *map({1}.__getitem__, {2}))", (others, self._input_list, changed))

    def _guard_grad_dtypes(self) -> dict[TensorVar, torch.dtype | None]:
        """Returns those that are not the tensor's own dtype. They matter only where the trace has gradients."""
        usual, unusual = {}, {}
        differentiates = self.grads or any(isinstance(node, Call) and node.mode.grad for node in self.nodes)
        for tensor, var, leaf in self.inputs if differentiates else ():
            if leaf and tensor.is_leaf and (var.type.requires_grad or var in self.grads):
                if tensor.grad_dtype is var.type.dtype:
                    usual[id(tensor)] = self.outside[id(tensor)]
                else:
                    self.expect("{0}.grad_dtype", (self.outside[id(tensor)],), tensor.grad_dtype)
                    unusual[var] = tensor.grad_dtype
        self._expect_none(usual, [any_has_another_grad_dtype], "has another grad_dtype now")
        return unusual


def hook_finders() -> dict[Callable[[list[torch.Tensor]], bool], str]:
    """For each place where a leaf can have hooks, the function that says whether any of a list has one there."""
    on_tensors = dict.fromkeys(map(any_has, torch_private.TENSOR_HOOKS), "a tensor")
    return {any_accumulator_has_hooks: "a parameter's gradient accumulator", **on_tensors}


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


def _clear_grads(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.grad = None
