"""A recording that also builds a trace: it gives tensors and run-time numbers their variables."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.dispatch import BRANCH
from lockstep.capture.interpreter.frames import Frame
from lockstep.capture.pure import derive
from lockstep.capture.recording import Lesson, Recording
from lockstep.capture.registry import Break, name_of
from lockstep.capture.steps import EACH, Ref, Step, call_template
from lockstep.capture.tensors.graph import InputGuard, TraceGraph, is_ordinary
from lockstep.capture.values import Symbol
from lockstep.errors import Location
from lockstep.trace.ir import (
    Arithmetic,
    Backend,
    Call,
    Check,
    Item,
    Mode,
    Node,
    NumberVar,
    TensorType,
    TensorVar,
    Trace,
)
from lockstep.trace.numbers import OPERATORS
from lockstep.trace.replay import AUTOCAST_DEVICES

TENSORS = (torch.Tensor, torch.nn.Parameter)
NUMBERS = (int, float, bool)
MOST_NODES = 500_000

_OPERATOR_NAMES = {function: name for name, function in OPERATORS.items()}
_OPERATOR_NAMES |= {getattr(operator, f"i{name}"): name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")}
_NOWHERE = Location("<compiled call>", 0)
_IDLE = (0, None, -1)


class TensorRecording(Recording):
    def __init__(self, backend: Backend, frames: list[Frame], lessons: Collection[Lesson] = ()) -> None:
        super().__init__(frames, lessons)
        self.backend = backend
        self.nodes: list[Node] = []
        self.inputs: list[tuple[torch.Tensor, TensorVar, bool]] = []  # with whether each was a leaf
        self.numbers: dict[NumberVar, Ref] = {}
        self.grads: dict[TensorVar, TensorVar | None] = {}
        self.outputs: list[Any] = []
        self.earlier_nodes: set[Any] = set()  # of autograd, built before the segment
        self.unhooked: dict[int, Ref] = {}
        self.bare: dict[int, Ref] = {}
        self.ranges: list[tuple[str, str | None]] = []
        self.settings: dict[tuple[Any, ...], Any] = {}  # what replays will have, by getter and arguments
        self.setters: dict[tuple[Any, ...], Any] = {}
        self.current_mode: Mode | None = None
        self._variables: dict[int, TensorVar] = {}
        self._watchers: dict[int, weakref.ref[torch.Tensor]] = {}
        self._number_variables: dict[int, Any] = {}
        self._ids = count()
        self._results = self.script.bind(Step("", ()), [])
        for what, (probe, *args) in torch_private.THREAD_HOOKS.items():
            self.expect(call_template(len(args)), (probe, *args), probe(*args), f"the use of {what}", "==")

    def obstacle(self) -> str | None:
        active = (what for what, (probe, *args) in torch_private.THREAD_HOOKS.items() if probe(*args) not in _IDLE)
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

    close = log_settings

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

    def here(self) -> Location:
        return self.where() or _NOWHERE

    def knows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._variables

    def variable(self, tensor: Any) -> TensorVar:
        """The variable of a tensor, which becomes an input if this is its first use."""
        var = self._variables.get(id(tensor))
        if var is None:
            if type(tensor) not in TENSORS:
                raise Break(f"it uses a {type(tensor).__name__}, and subclasses of Tensor run eagerly")
            if id(tensor) not in self.outside or not is_ordinary(tensor):
                raise Break("it uses a tensor that is sparse, nested, quantized, conjugated or on another device")
            var = self._variables[id(tensor)] = TensorVar(next(self._ids), TensorType.of(tensor))
            self.inputs.append((tensor, var, tensor.is_leaf))
            self.distinct.update(TENSORS)
            if not tensor.is_leaf:
                self.earlier_nodes.add(tensor.grad_fn)
        return var

    def result_variable(self, tensor: torch.Tensor) -> TensorVar:
        key, variables = id(tensor), self._variables
        if key not in variables:
            variables[key] = TensorVar(next(self._ids), TensorType.of(tensor))
            # Held weakly, so that recording needs no more memory than eager does.
            self._watchers[key] = weakref.ref(tensor, lambda _: variables.pop(key, None))
        return variables[key]

    def add_call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.nodes.append(Call(target, args, kwargs, result, self.mode(), self.here()))
        if len(self.nodes) > MOST_NODES:
            self.spoil(f"it makes over {MOST_NODES} torch calls in a row")

    def entry_grad(self, tensor: torch.Tensor) -> None:
        """Guard an input's `.grad`. Call this before anything reads or changes it."""
        var = self.variable(tensor)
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
            self._may_speculate()
        value = self.native(tensor.item)
        var = NumberVar(next(self._ids), value)
        self.nodes.append(Item(source, var, self.here()))
        if type(value) is not bool:
            return self.symbol(value, var=var)
        self.check(Symbol(value, var=var))
        return value

    def number(self, value: Any) -> Any:
        """The variable for a number that varies, the number itself for one that doesn't, or None."""
        symbol = self.varying(value)
        if symbol is None or symbol.var is not None:
            return symbol.var if symbol else value if type(value) in NUMBERS else None
        if id(value) not in self._number_variables:
            self._number_variables[id(value)] = self._new_number(symbol)
        return self._number_variables[id(value)]

    def _new_number(self, symbol: Symbol) -> Any:
        if type(symbol.value) not in NUMBERS:
            return None
        if symbol.ref is not None:
            var = NumberVar(next(self._ids), symbol.value + 0 if type(symbol.value) is int else symbol.value)
            self.numbers[var] = symbol.ref
            return var
        assert symbol.call is not None
        function, args, kwargs = symbol.call
        if function not in (min, max):
            return None if kwargs else self.arithmetic(function, args, symbol.value)
        best, *others = args[0]
        for other in others:  # the program needs this choice after all, so speculate on it
            best = other if derive(self, operator.lt if function is min else operator.gt, other, best) else best
        return self.number(best)

    def arithmetic(self, function: Any, args: Sequence[Any], value: Any) -> NumberVar | None:
        name = _OPERATOR_NAMES.get(function)
        if name is None or type(value) not in NUMBERS or (name == "log" and len(args) > 1):
            return None
        operands = tuple(map(self.number, args))
        if any(operand is None for operand in operands):
            return None
        var = NumberVar(next(self._ids), value)
        self.nodes.append(Arithmetic(name, operands, var, self.here()))
        return var

    def _may_speculate(self) -> None:
        if (self.where(), BRANCH) in self.lessons:
            raise Break(f"{BRANCH} keeps going a new way")

    def check(self, symbol: Symbol) -> None:
        if type(symbol.value) is float:
            raise Break("it needs the exact value of a float that comes from a tensor")
        self._may_speculate()
        self.nodes.append(Check(symbol.var, self.here()))

    def is_heavy(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def has_no_attributes(self, value: Any) -> bool:
        if type(value) not in TENSORS or (id(value), "__dict__") in self.memo or value.__dict__:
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
        tensors = self.bind(f"[{EACH}]", refs)
        if refs:
            guard = InputGuard(refs, [var.type for _, var, _ in self.inputs], [leaf for _, _, leaf in self.inputs])
            self.expect("{0}({1})", (guard, tensors), True, explain=guard.explain)
        self._expect_none(self.bare, "__dict__", "has an attribute now")
        for hooks in torch_private.TENSOR_HOOKS:
            self._expect_none(self.unhooked, hooks, "has a hook now")
        if not self.nodes:
            return None
        variables = tuple(var for _, var, _ in self.inputs)
        trace = Trace(variables, tuple(self.numbers), self.grads, tuple(self.nodes), tuple(self.outputs))
        graph = TraceGraph(trace, self.backend, self.numbers, self.ranges)
        numbers = self.bind(f"[{EACH}]", tuple(self.numbers.values()))
        self.script.effects.insert(0, Step("{0}({1}, {2})", (graph.run, tensors, numbers), target=self._results.name))
        return graph

    def _expect_none(self, tensors: dict[int, Ref], name: str, complaint: str) -> None:
        refs, get = tuple(tensors.values()), operator.attrgetter(name)

        def explain(_: Any, values: tuple[Any, ...]) -> str:
            return next(f"{ref.describe()} {complaint}" for ref, each in zip(refs, values, strict=True) if get(each))

        if refs:
            self.expect("any(map({0}, {1}))", (get, self.bind(f"({EACH})", refs)), False, explain=explain)
