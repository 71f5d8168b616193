"""Runs a trace on stand-ins under the recorder. Autograd and autocast then arrive as plain ATen calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Rerun, Unsupported, in_place_of
from lockstep.graph import layout
from lockstep.graph.ir import NUMBER_DTYPES, Failure, Graph, Measure, Value, View
from lockstep.graph.sizes import hint, measured
from lockstep.lower import recurrent, sparse
from lockstep.lower.builder import GraphBuilder
from lockstep.lower.functions import Application
from lockstep.lower.history import LoggingReplay
from lockstep.lower.numbers import NumberNode, Numbers
from lockstep.lower.recorder import GraphRecorder
from lockstep.lower.stand_ins import NO_DATA, StandIns
from lockstep.lower.substitutes import SUBSTITUTES
from lockstep.trace import callbacks, tensor_state
from lockstep.trace import ir as trace_ir
from lockstep.trace.ir import Handle, Mode, Number, NumberVar, TensorType, TensorVar, Trace, variables_in
from lockstep.trace.numbers import OPERATORS, takes_runtime_numbers
from lockstep.trace.replay import Replay, in_mode
from lockstep.trace.saved_hooks import UNPACK, SavedHooks

_KEEPING_FORMULAS: dict[str, Any] = {
    "int": torch.sym_int,
    "float": torch.sym_float,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


@contextmanager
def fresh_modes(autocast: tuple[tuple[str, torch.dtype], ...] = ()) -> Iterator[None]:
    """Whatever the caller's modes, with no real weight in autocast's cache before and no stand-in after."""
    torch.clear_autocast_cache()
    try:
        # Backward on a GPU would otherwise be recorded from the device's own thread.
        with in_mode(Mode(grad=True, autocast=autocast)), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.clear_autocast_cache()


class Rehearsal(LoggingReplay):
    """A number's value here is the 0-dim view that holds it, or for a whole number made of sizes, that size."""

    def __init__(self, trace: Trace, stand_ins: StandIns) -> None:
        self.builder = GraphBuilder(stand_ins)
        self.recorder = GraphRecorder(self.builder)
        self.stand_ins = stand_ins
        self.numbers = Numbers(self.builder)
        self.pinned: dict[NumberVar, None] = {}
        self._from_sizes: dict[NumberVar, trace_ir.Arithmetic] = {}  # numbers held in views that sizes went into
        self._measured: dict[trace_ir.Item, Any] = {}
        self._takes_numbers = False
        self._unrolls = recurrent.needs_unrolling(trace)
        self.lock = threading.Lock()  # for lowering a backward, which any thread may be the first to need
        self._later = {var for var in trace.outputs if isinstance(var, Handle)}
        self.lowering: Container[Any] = ()  # the autograd nodes whose backward is being lowered
        self.applications: dict[Handle, Application] = {}  # of the Functions whose backward comes later
        self.inputs = [self.stand_in(stand_ins.input_type(var)) for var in trace.tensors]
        self.initial = [self.stand_ins.memory(tensor).value for tensor in self.inputs]
        for tensor in self.inputs:
            stand_ins.memory(tensor).shared = trace.job is not None
        held = [View(Value(NUMBER_DTYPES[type(var.example)], 1), (), ()) for var in trace.numbers]
        super().__init__(trace, self.inputs, held)
        for var, grad in trace.grads.items():
            self.values[var].grad = None if grad is None else self.values[grad]

    def stand_in(self, type: TensorType) -> torch.Tensor:
        return self.stand_ins.blank(type).requires_grad_(type.requires_grad)

    def run(self) -> list[Any]:
        outputs = super().run()
        for position, block in enumerate(outputs):
            if isinstance(block, SavedHooks):
                block.later = partial(_unpacked, weakref.proxy(self), position, block.types)
        return outputs

    def take_graph(self, tensors: Sequence[Value], updates: Mapping[Value, Value], outputs: Sequence[View]) -> Graph:
        """The nodes recorded since the last graph was taken."""
        nodes, self.builder.nodes = tuple(self.builder.nodes), []
        if self.trace.repeatable and not self.builder.read_only:
            self.builder.read_only.update(tensors, *(node.defines for node in nodes))
        numbers = tuple(self.values[var].value for var in self.trace.numbers)
        return Graph(tuple(tensors), numbers, dict(self.builder.constants), nodes, updates, tuple(outputs))

    def step(self, node: trace_ir.Node) -> None:
        self.builder.where = node.where
        try:
            super().step(node)
            self.recorder.sparse.check(node, self.values)
        except Unsupported as error:
            inner = error.where if isinstance(node, trace_ir.Call) and node.regions else None
            raise type(error)(error.reason, inner or node.where) from error
        except Rerun as error:
            raise Unsupported(str(error), node.where) from error

    def run_region(self, callback: trace_ir.Callback, *args: Any) -> Any:
        where = self.builder.where
        try:
            return super().run_region(callback, *args)
        finally:
            self.builder.where = where

    def call(self, node: trace_ir.Call) -> Any:
        if node.target is callbacks.random_state:
            return self.random_state()
        if node.target is callbacks.set_random_state:
            return self.set_random_state(self.values[node.args[0]])
        if node.target is callbacks.apply_function and (handle := self._context_of(node)):
            return self._apply_for_later(node, handle)
        if node.target is tensor_state.set_attribute and node.args[0] in self.applications:
            self.applications[node.args[0]].note(node.args[1], self.resolve(node.args[2]))
        return self._call_on_stand_ins(node)

    def _context_of(self, node: trace_ir.Call) -> Handle | None:
        """The Function's `ctx`, if its backward comes later. A repeated region's Functions are only there to save."""
        given = variables_in([region.parameters[:1] for region in node.regions], Handle)
        return next((each for each in given if each in self._later and each not in self.applications), None)

    def _apply_for_later(self, node: trace_ir.Call, handle: Handle) -> Any:
        application = self.applications[handle] = Application.of(node.args[0], node.where, self.resolve(node.args[2:]))
        result = self._call_on_stand_ins(node)
        outputs = result if type(result) is tuple else (result,)
        application.outputs = [self.stand_ins.type_of(each) if torch.is_tensor(each) else None for each in outputs]
        application.versions = application.current_versions()
        return result

    def random_state(self) -> int:
        return self.recorder.draws.position

    def set_random_state(self, state: int) -> None:
        self.recorder.draws.seek(state, self.builder.where)

    def repeater(self) -> Callable[[], Replay | None]:
        return weakref.ref(self)

    def _call_on_stand_ins(self, node: trace_ir.Call) -> Any:
        self._refuse_absolute_offsets(node)
        self._takes_numbers = takes_runtime_numbers(node.target)
        try:
            with self.stand_ins.calling(node.target, lambda: self.resolve(node.args)):
                substitute = SUBSTITUTES.get(node.target)
                if node.target in recurrent.LAYERS:
                    how = recurrent.unrolled if node.regions or self._unrolls else recurrent.layers
                    substitute = partial(how, node.target)
                return super().call(replace(node, target=substitute) if substitute else node)
        except (RuntimeError, TypeError) as error:
            if str(error).startswith(torch_private.UNREADABLE):
                raise Unsupported(NO_DATA) from error
            reason = f"{node.target.__name__}() is not compiled for these arguments"
            if "leaf Variable" in str(error):  # the real tensor has a history, and only its stand-in is a leaf
                reason = "it writes in place to a tensor whose history began before this graph"
            raise Unsupported(in_place_of(error, reason)) from error

    def _refuse_absolute_offsets(self, node: trace_ir.Call) -> None:
        """A stand-in starts at offset 0 of its storage, and the real input may not."""
        if getattr(node.target, "__name__", "").startswith("as_strided") and isinstance(node.args[0], TensorVar):
            explicit = node.kwargs.get("storage_offset") is not None or len(node.args) > 3
            memory = self.stand_ins.memory(torch_private.unwrapped(self.values[node.args[0]]))
            if explicit and any(self.stand_ins.memory(tensor) is memory for tensor in self.inputs):
                raise Unsupported("as_strided gives an input an absolute storage offset")

    def resolve(self, template: Any) -> Any:
        if type(template) is not NumberVar:
            return super().resolve(template)
        if type(self.values[template]) is not View or template in self.pinned:
            return self._exact(template)
        if template in self._from_sizes and not self._takes_numbers:
            return self._exact(template)
        return NumberNode(self.values[template].value, template.example, lambda: self._pin(template)).as_argument()

    def _exact(self, number: NumberVar | Number) -> Any:
        """A number in a form that any call takes: a plain one, or a formula in sizes."""
        if not isinstance(number, NumberVar):
            return number
        if type(self.values[number]) is not View:
            return self.values[number]
        if number in self._from_sizes and number not in self.pinned:
            return self._on_sizes(self._from_sizes[number].op, list(map(self._exact, self._from_sizes[number].args)))
        self._pin(number)
        return number.example

    def held(self, number: NumberVar) -> View:
        value = self.values[number]
        if type(value) is View:
            return value
        return self.numbers.convert(self.stand_ins.size(value), NUMBER_DTYPES[type(number.example)])

    def _pin(self, var: NumberVar) -> None:
        if var not in self.pinned and var not in self.trace.numbers:
            failure = Failure(f"a number whose exact value {self.builder.where} needs has changed")
            self.numbers.require_equal(self.values[var], var.example, failure)
        self.pinned[var] = None

    def bind(self, template: Any, value: Any) -> None:
        if isinstance(template, TensorVar) and template not in self.values and not sparse.padding_of(value):
            _check_against_recording(template.type, self.stand_ins.type_of(value))
        super().bind(template, value)

    def item(self, node: trace_ir.Item) -> Any:
        element = self.stand_ins.view(torch_private.unwrapped(self.values[node.tensor]))
        number = self.numbers.copy(element, NUMBER_DTYPES[type(node.result.example)])
        if node.bound is None:
            return number
        if node in self._measured:  # a later backward is recomputing it
            return self._measured[node]
        self._measured[node], names = self.stand_ins.measure(node.result, self.stand_ins.size(self._exact(node.bound)))
        self.builder.add(Measure(number.value, names, node.where))
        return self._measured[node]

    def query(self, node: trace_ir.Query) -> Any:
        if sparse.padding_of(tensor := self.values[node.tensor]):
            return self.stand_ins.view(self.recorder.sparse.count(tensor, node.method))
        answer = super().query(node)
        if node.method == "is_contiguous" and not answer:
            self.stand_ins.stays_strided(torch_private.unwrapped(tensor))
        return bool(answer) if type(node.result.example) is bool else answer

    def arithmetic(self, node: trace_ir.Arithmetic) -> Any:
        variables = [arg for arg in node.args if isinstance(arg, NumberVar)]
        sized = [var for var in variables if type(self.values[var]) is not View]
        if len(sized) == len(variables) and type(node.result.example) is not float:
            return self._on_sizes(node.op, list(map(self._exact, node.args)), node.result.example)
        if sized or any(var in self._from_sizes for var in variables):
            self._from_sizes[node.result] = node
        args = [self.held(arg) if isinstance(arg, NumberVar) else arg for arg in node.args]
        return self.numbers.apply(node.op, args, type(node.result.example))

    def check(self, node: trace_ir.Check) -> None:
        value = self.values[node.number]
        if type(value) is View:
            failure = Failure(f"the branch at {node.where} went the other way", self.checks_passed)
            self.numbers.require_equal(value, node.number.example, failure)
        elif not value == node.number.example:  # noqa: SIM201 (asking a formula this is what guards it)
            raise Unsupported(f"lowering gives {value} where eager gave {node.number.example}")

    def _on_sizes(self, op: str, args: list[Any], recorded: Any = None) -> Any:
        """A comparison is decided now, and guarded."""
        if torch.SymInt in map(type, args):  # PyTorch 2.11 would put SymPy's `true` into the formula
            args = [int(arg) if type(arg) is bool else arg for arg in args]
        if self.stand_ins.vouches_for(op, args, recorded):
            return recorded
        result = _KEEPING_FORMULAS.get(op, OPERATORS[op])(*args)
        return bool(result) if isinstance(result, torch.SymBool) else result


def _unpacked(rehearsal: Rehearsal, block: int, types: Sequence[Any], number: int) -> torch.Tensor:
    """Autograd may also run a node on its way to something else, and then the real hook must not be called."""
    shape, strides, dtype = types[number]
    order = layout.memory_order(rehearsal.stand_ins.shape(strides))
    like = torch.zeros((), dtype=dtype, device="cpu").expand(shape).permute(order)
    tensor = UNPACK(like, block, number, order) if torch_private.running_node() in rehearsal.lowering else like
    return tensor.permute([order.index(dim) for dim in range(len(order))])


def _check_against_recording(recorded: TensorType, lowered: TensorType) -> None:
    """Capture has already acted on the recorded type, so a stand-in that differs would make the graph wrong."""
    if lowered == recorded:
        return
    if measured(*lowered.shape, *lowered.strides) and (len(lowered.shape), lowered.dtype) == (
        len(recorded.shape),
        recorded.dtype,
    ):
        return  # a size of 0 or 1 has another hint
    lowered = replace(lowered, shape=tuple(map(hint, lowered.shape)), strides=tuple(map(hint, lowered.strides)))
    if (lowered.shape, lowered.dtype) == (recorded.shape, recorded.dtype):
        strides = zip(lowered.shape, lowered.strides, recorded.strides, strict=True)
        if 0 in lowered.shape or all(size == 1 or ours == theirs for size, ours, theirs in strides):
            return
    raise Unsupported(f"lowering gives {lowered} where eager gave {recorded}")
