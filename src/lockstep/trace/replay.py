"""Runs a trace's nodes in order. The `eager` backend does so on real tensors, and lowering on stand-ins."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lockstep import torch_private
from lockstep.errors import Rerun
from lockstep.trace import callbacks, generators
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
    TensorVar,
    Trace,
    mentioned,
    variables_in,
    walk,
)
from lockstep.trace.numbers import OPERATORS

AUTOCAST_DEVICES = ("cpu", "cuda")

_UNRECORDED = (
    "Trying to backward through the graph a second time: the compiled step has already run this hook or custom "
    "Function. To use the graph again, pass retain_graph=True to the step's own backward."
)


def current_mode() -> Mode:
    autocast = tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    )
    return Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.is_autocast_cache_enabled())


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    """Unlike `torch.autocast`, this leaves the weight cache alone: clearing it is a node of the trace."""
    with ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if mode.inference != torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(mode.inference))
        torch.set_grad_enabled(mode.grad)
        dtypes = dict(mode.autocast)
        for kind in AUTOCAST_DEVICES:
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, kind in dtypes)
        for kind, dtype in mode.autocast:
            undo.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_dtype(kind, dtype)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(mode.autocast_cache)
        yield


class Replay:
    """One run of a trace. Subclasses change how a kind of node is carried out."""

    def __init__(self, trace: Trace, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        self.trace = trace
        self.values: dict[Any, Any] = dict(zip((*trace.tensors, *trace.numbers), (*tensors, *numbers), strict=True))
        self.checks_passed = 0
        self._regions: list[Region] = []  # those that the running call has yet to run
        self._hooks = ExitStack()  # takes back the hooks that a failed run has put on its inputs
        for var, dtype in trace.grad_dtypes.items():  # a stand-in has to be told what a real input already has
            if self.values[var].is_leaf:
                self.values[var].grad_dtype = dtype

    def run(self) -> list[Any]:
        with torch_private.thread_state_restored_on_error(), self._hooks:
            self._run_nodes(self.trace.nodes)
            self._hooks.pop_all()
        return [self.values[var] for var in self.trace.outputs]

    def _run_nodes(self, nodes: Sequence[Node]) -> None:
        for mode, group in groupby(nodes, lambda node: node.mode if isinstance(node, Call) else None):
            with ExitStack() if mode is None else in_mode(mode):
                for node in group:
                    self.step(node)

    def due(self, callback: Callback) -> Region | None:
        return self._regions[0] if self._regions and self._regions[0].callback is callback else None

    def repeater(self) -> Callable[[], Replay | None]:
        """Gives a replay in which to run a region again after this one has finished."""
        return partial(Replay, replace(self.trace, tensors=(), numbers=(), grad_dtypes={}), (), ())

    def repeat(self, region: Region, values: dict[Any, Any], random_state: Any) -> None:
        outer, self.values, later_state = self.values, dict(values), self.random_state()
        self.set_random_state(random_state)
        try:
            with torch_private.thread_state_restored_on_error():
                self._run_nodes(region.nodes)
        finally:
            self.values = outer
            self.set_random_state(later_state)

    def random_state(self) -> Any:
        return callbacks.random_state()

    def set_random_state(self, state: Any) -> None:
        callbacks.set_random_state(state)

    def run_region(self, callback: Callback, *args: Any) -> Any:
        region = self.due(callback)
        if region is None:
            raise RuntimeError(_UNRECORDED)
        del self._regions[0]
        self.bind(region.parameters, args)
        self._run_nodes(region.nodes)
        if region.stopped:
            raise torch_private.stop_recomputation()
        return self.resolve(region.result)

    def _call_with_regions(self, node: Call) -> None:
        outer, self._regions = self._regions, list(node.regions)
        try:
            try:
                result, stopped = self.call(node), False
            except Exception as error:
                if not (node.stopped and torch_private.stops_recomputation(error)):
                    raise
                result, stopped = None, True
            if stopped is not node.stopped or self._regions:
                raise RuntimeError("torch did not run the Python that it ran in the recording")
            if not stopped and self._replaces_an_argument(node, node.result, result):
                raise Rerun(f"{node.target.__name__}() at {node.where} gave a new tensor this time")
            self.bind(node.result, result)
        finally:
            self._regions = outer

    def _replaces_an_argument(self, node: Call, recorded: Any, result: Any) -> bool:
        """Where a call returned its argument, the trace has one variable for both, which must stay one tensor."""
        if type(recorded) is tuple:
            return any(map(partial(self._replaces_an_argument, node), recorded, result))
        is_other = type(recorded) is TensorVar and self.values.get(recorded, result) is not result
        return is_other and not node.regions and recorded in variables_in((node.args, tuple(node.kwargs.values())))

    def step(self, node: Node) -> None:
        match node:
            case Call():
                self._call_with_regions(node)
            case Item():
                self.values[node.result] = self.item(node)
            case Query():
                self.values[node.result] = self.query(node)
            case Arithmetic():
                self.values[node.result] = self.arithmetic(node)
            case Check():
                self.check(node)
                self.checks_passed += 1

    def call(self, node: Call) -> Any:
        return node.target(
            *self.resolve(node.args), **{k: generators.realised(self.resolve(v)) for k, v in node.kwargs.items()}
        )

    def item(self, node: Item) -> Any:
        return self.values[node.tensor].item()

    def query(self, node: Query) -> Any:
        tensor = self.values[node.tensor]
        if node.method == "is_contiguous" and node.args:
            return tensor.is_contiguous(memory_format=node.args[0])
        return getattr(tensor, node.method)(*node.args)

    def arithmetic(self, node: Arithmetic) -> Any:
        result = OPERATORS[node.op](*self.resolve(node.args))
        if type(result) is not type(node.result.example):
            raise Rerun(f"the arithmetic at {node.where} gave a {type(result).__name__} this time")
        return result

    def check(self, node: Check) -> None:
        if self.values[node.number] != node.number.example:
            raise Rerun(f"the branch at {node.where} went the other way", self.checks_passed)

    def resolve(self, template: Any) -> Any:
        """Replace the variables in `template` by their values."""
        kind = type(template)
        if kind is TensorVar or kind is NumberVar or kind is Handle:
            return self.values[template]
        if kind is Callback and template in self.trace.repeatable:
            return _Repeatable(self, template)
        if kind is Callback:
            return partial(_call_back, weakref.ref(self), template)
        if kind is tuple or kind is list:
            return kind([self.resolve(part) for part in template])
        if kind is slice:
            return slice(*self.resolve((template.start, template.stop, template.step)))
        return template

    def bind(self, template: Any, value: Any) -> None:
        if isinstance(template, TensorVar):
            self.values[template] = value
        elif isinstance(template, Handle):
            self.values[template] = value
            if isinstance(value, RemovableHandle | callbacks.SwappedHooks):
                self._hooks.callback(value.remove)
        elif isinstance(template, tuple | list):
            for part, item in zip(template, value, strict=True):
                self.bind(part, item)


def _call_back(owner: weakref.ref[Replay], callback: Callback, *args: Any) -> Any:
    """Autograd's nodes hold this, and the replay holds them, in a cycle that no collector could see."""
    if (replay := owner()) is None:
        raise RuntimeError(_UNRECORDED)
    return replay.run_region(callback, *args)


class _Repeatable:
    """A checkpointed function that outlives its replay. Like eager's closure, it keeps only what its region reads."""

    def __init__(self, replay: Replay, callback: Callback) -> None:
        self._replay, self._callback, self._repeater = weakref.ref(replay), callback, replay.repeater()
        self._first: tuple[Region, dict[Any, Any], Any] | None = None

    def __call__(self, *args: Any) -> Any:
        replay = self._replay()
        if replay is not None and (region := replay.due(self._callback)):
            if self._first is None:
                read = {var for node in walk(region.nodes) for var in mentioned(node)} & replay.values.keys()
                self._first = region, {var: replay.values[var] for var in read}, replay.random_state()
            return replay.run_region(self._callback, *args)
        if self._first is None or (replay := self._repeater()) is None:
            raise RuntimeError(_UNRECORDED)
        return replay.repeat(*self._first)
