"""The part of a recording that builds the trace: the variables of tensors and run-time numbers, and the nodes."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import count
from math import prod
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.capture.attempt import Attempt
from lockstep.capture.effects import EffectLog
from lockstep.capture.expressions import Ref
from lockstep.capture.interpreter.machine import call_for_program
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.registry import Break
from lockstep.capture.tensors.inputs import Inputs
from lockstep.capture.tensors.thread_state import ThreadState
from lockstep.capture.values import Symbols
from lockstep.errors import Location
from lockstep.spill import trim_heap
from lockstep.trace import tensor_state
from lockstep.trace.ir import (
    Arithmetic,
    Call,
    Callback,
    Check,
    Handle,
    Item,
    Mode,
    Node,
    NumberVar,
    Query,
    Region,
    TensorType,
    TensorVar,
    variables_in,
)
from lockstep.trace.numbers import takes_runtime_numbers

MOST_NODES = 500_000
_ELEMENTS_PER_TRIM = 1 << 25
_NOWHERE = Location("<compiled call>", 0)


class TraceBuilder:
    def __init__(
        self, attempt: Attempt, symbols: Symbols, effects: EffectLog, thread: ThreadState, inputs: Inputs
    ) -> None:
        self._attempt, self._symbols, self._effects = attempt, symbols, effects
        self._thread, self._inputs = thread, inputs
        self.nodes: list[Node] = []
        self.numbers: dict[NumberVar, Ref] = {}  # those that are inputs
        self.repeatable: list[Callback] = []
        self.sizes: set[NumberVar] = set()  # computed only from sizes and constants
        self.varying_tensors: set[TensorVar] = set()  # inputs whose sizes vary, and what may take its shape from them
        self.answers: dict[TensorVar, dict[tuple[Any, ...], Any]] = {}  # to the queries made so far
        self.data_owners: dict[TensorVar, TensorVar] = {}  # from `x.data` to `x`
        self.as_number: dict[int, NumberVar | float | None] = {}  # what stands for each symbol
        self.as_size: dict[int, NumberVar | float] = {}  # the same, where it is used as a size
        self.recipes: dict[NumberVar, tuple[Any, Any]] = {}  # for numbers computed from sizes and numbers from outside
        self.variables: dict[int, TensorVar] = {}
        self.handles: dict[int, tuple[Handle, Hint]] = {}  # each with the hint to break where it was made
        self.regions: list[Region] | None = None  # those of the call that is being made, if one is
        self.dirty_views: set[int] = set()  # each `ctx` that has marked a view as dirty, which hides it from lowering
        self.size = self._elements_since_trim = 0
        self._ids = count()
        self._sequence_number = torch_private.next_sequence_number()  # of autograd's nodes
        self._queried: dict[NumberVar, tuple[int, ...]] = {}  # the sizes that each size was computed from
        self._watchers: dict[int, weakref.ref[Any]] = {}

    def here(self) -> Location:
        return self._attempt.where() or (self.nodes[-1].where if self.nodes else _NOWHERE)

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.variables

    def variable(self, tensor: Any, *, for_values: bool = True) -> TensorVar:
        """The variable of a tensor, which becomes an input if this is its first use."""
        if for_values and id(tensor) in self._inputs.new_data:
            raise Break("it uses a tensor whose data it has just set")
        var = self.variables.get(id(tensor))
        if var is None:
            var = self.variables[id(tensor)] = self._inputs.add(tensor, next(self._ids))
            if var in self._inputs.varying:
                self.varying_tensors.add(var)
        return var

    def result_variable(self, tensor: torch.Tensor) -> TensorVar:
        key, variables = id(tensor), self.variables
        if key not in variables:
            variables[key] = TensorVar(next(self._ids), TensorType.of(tensor))
            # Held weakly, so that recording needs no more memory than eager does.
            self._watchers[key] = weakref.ref(tensor, lambda _: variables.pop(key, None))
        return variables[key]

    def handle(self, obj: Any, hint: Hint) -> Handle:
        key, handles = id(obj), self.handles
        if key not in handles:
            handles[key] = Handle(next(self._ids)), hint
            self._watchers[key] = weakref.ref(obj, lambda _: handles.pop(key, None))
        return handles[key][0]

    def has_live_views(self, tensor: torch.Tensor) -> bool:
        """Whether the recorded code still holds a tensor that it made on the same memory."""
        made = (watcher() for key, watcher in self._watchers.items() if key in self.variables)
        dense = (torch_private.unwrapped(each) for each in made if each is not None and not each.is_sparse)
        return any(torch_private.shares_storage(each, tensor) for each in dense)

    def write_through_alias(self, var: TensorVar) -> None:
        """Make an input's variable stand for an alias of it, so that the program leaves the real history alone."""
        self._inputs.rename(var, entry := TensorVar(next(self._ids), var.type))
        self.nodes.insert(0, Call(tensor_state.writable_alias, (entry,), {}, var, Mode(grad=True), self.nodes[0].where))

    def new_callback(self) -> Callback:
        return Callback(next(self._ids))

    def may_vary(self, template: Any) -> None:
        """For tensors that native code hands over, whose shapes may follow those of any tensor so far."""
        if self.varying_tensors:
            inputs = self._inputs.variables
            self.varying_tensors.update(var for var in variables_in(template) if var.type.shape and var not in inputs)

    def varies(self, tensor: torch.Tensor) -> bool:
        return self.variable(tensor) in self.varying_tensors

    def add_call(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        regions: Sequence[Region] = (),
        stopped: bool = False,
    ) -> None:
        self._attempt.policy.uses_tensors.update([frame.code for frame in self._attempt.frames])
        self._count_work(target, args, result)
        while self._effects.last_outputs:
            self._effects.last_outputs.pop().ends_segment = False
        self.nodes.append(Call(target, args, kwargs, result, self._thread.mode(), self.here(), tuple(regions), stopped))
        self.size += 1
        if regions or (args and type(args[0]) is Handle):
            self.may_vary(result)
        if self.varying_tensors or self.sizes:
            used = list(variables_in((args, tuple(kwargs.values()))))
            sized = not takes_runtime_numbers(target) and not self.sizes.isdisjoint(used)
            if sized or not self.varying_tensors.isdisjoint(used):
                if getattr(target, "__name__", "") == "unbind":
                    self.needs_exactly([len(result)], len(result))
                made = variables_in(result)
                self.varying_tensors.update(var for var in made if var.type.shape and var not in used)
        if self.size > MOST_NODES:
            self._attempt.abandon(f"it makes over {MOST_NODES} torch calls in a row")

    def _count_work(self, target: Any, args: tuple[Any, ...], result: Any) -> None:
        before, self._sequence_number = self._sequence_number, torch_private.next_sequence_number()
        elements = sum([prod(var.type.shape) for var in variables_in((result, args)) if type(var) is TensorVar])
        self._elements_since_trim += elements
        if self._elements_since_trim > _ELEMENTS_PER_TRIM:  # a recording's own objects pin the gaps between tensors
            self._elements_since_trim = 0
            trim_heap()
        is_layer = result and getattr(target, "__name__", "") in properties.RUNS_STEPS
        steps = prod(result[0].type.shape) // max(prod(result[1].type.shape[1:]), 1) if is_layer else 0
        self._attempt.work.count(self._attempt.frames, self._sequence_number - before, elements, steps)

    def needs_exactly(self, sizes: Iterable[int], length: int) -> None:
        """Note that the current line has fixed some sizes that vary, and made so many things of them."""
        self._inputs.exact_sizes.update(sizes)
        self._attempt.lengths[self._attempt.where(), None] = length

    def new_number(self, example: Any) -> NumberVar:
        return NumberVar(next(self._ids), example + 0 if type(example) is int else example)

    def add_arithmetic(self, name: str, operands: tuple[Any, ...], value: Any) -> NumberVar:
        var = self.new_number(value)
        self.nodes.append(Arithmetic(name, operands, var, self.here()))
        if self.sizes and all(type(each) is not NumberVar or each in self.sizes for each in operands):
            self.sizes.add(var)
            self._queried[var] = tuple({size for each in operands for size in self._queried.get(each, ())})
        return var

    def item(self, tensor: torch.Tensor) -> Any:
        source = self.variable(tensor)
        if tensor.dtype.is_complex:
            raise Break("it takes the value of a complex tensor")
        if tensor.dtype is torch.bool:
            self._may_speculate(bool)
        var = self.new_number(call_for_program(tensor.item))
        self.nodes.append(Item(source, var, self.here()))
        return self._from_program(var)

    def measure(self, count: torch.Tensor, bound: NumberVar | int, typical: int | None) -> int:
        """The value of an integer tensor, as a size."""
        var = self.new_number(call_for_program(count.item))
        self.sizes.add(var)
        self.nodes.append(Item(self.variable(count), var, self.here(), bound, typical))
        return self._from_program(var)

    def may_measure(self, tensor: torch.Tensor | None = None) -> bool:
        if tensor is not None and (
            self.variable(tensor).type.device.type != "cpu" or torch_private.is_transformed(tensor)
        ):
            return False
        hints = self._attempt.policy.hints
        refused = any(self._attempt.hint(kind) in hints for kind in (Kind.TENSOR_BRANCH, Kind.REFUSED_CALL))
        return self._inputs.dynamic is not False and not refused

    def query(self, tensor: torch.Tensor, method: str, *args: Any) -> Any:
        """A size, or a fact that follows from sizes, of a tensor that varies."""
        source, varying = self.variable(tensor), self._inputs.varying
        known = self.answers.setdefault(source, {})
        if (method, *args) not in known:
            options = {"memory_format": args[0]} if method == "is_contiguous" and args else {}
            answer = getattr(tensor, method)(*args[len(options) :], **options)
            if method != "size" or source not in varying or args[0] in varying[source]:
                var = self.new_number(answer)
                self.sizes.add(var)
                self._queried[var] = (answer,)
                self.nodes.append(Query(source, method, args, var, self.here()))
                answer = self._from_program(var)
            known[method, *args] = answer
        return known[method, *args]

    def check(self, var: NumberVar) -> None:
        if var not in self.sizes:
            if type(var.example) is float:
                raise Break("it needs the exact value of a float that comes from a tensor")
            self._may_speculate(type(var.example))
        elif type(var.example) is int:
            self.needs_exactly(self._queried.get(var, ()), var.example)
        self.nodes.append(Check(var, self.here()))

    def _from_program(self, var: NumberVar) -> Any:
        """The value that the recorded code goes on with. A boolean can't be a symbol, so it is checked at once."""
        if type(var.example) is not bool:
            return self._symbols.add(var.example, var=var)
        self.check(var)
        return var.example

    def _may_speculate(self, kind: type) -> None:
        if self._attempt.hint(Kind.TENSOR_BRANCH) in self._attempt.policy.hints:
            if kind is int:
                raise Break("it needs the exact value of an integer from a tensor, which is new too often")
            raise Break("a branch on a tensor's value keeps going a new way")
