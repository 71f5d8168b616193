"""A segment's trace: the guard on its input tensors, and the program that a backend makes of it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any

import torch

from lockstep import progress, torch_private
from lockstep.capture import interrupts
from lockstep.capture.expressions import Ref, describe
from lockstep.capture.guards import exact_value
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.script import Script
from lockstep.capture.segment import BreakInfo, Effort
from lockstep.capture.tensors.effort import effort_of
from lockstep.errors import Location, OverBudget, Unsupported, describe_fault
from lockstep.graph.layout import gaps
from lockstep.torch_private import is_ordinary
from lockstep.trace.eager import EagerProgram
from lockstep.trace.ir import Backend, Call, Check, NumberVar, Program, TensorType, Trace, is_atomic, walk
from lockstep.trace.text import format_trace

_MOST_CALLS_AVOIDED = 200  # beyond this, a break for each call is worse than running the segment eagerly
_FEWEST_SHARED_NODES = 256  # a smaller graph is quicker to compile than to record again, if the program doesn't fit


def dynamic_dim(ref: Ref, dim: int) -> Hint:
    return Hint(Kind.DYNAMIC_DIM, subject=(describe(ref), dim))


class InputGuard:
    """Checks all of a segment's input tensors at once. Each has a type, a value of `is_leaf`, and dims that vary.

    Eager refuses to save or write a tensor made in inference mode, so one passes only where one was recorded.
    """

    def __init__(
        self,
        refs: Sequence[Ref],
        expected: Sequence[tuple[TensorType, bool, tuple[int, ...]]],
        inference: Sequence[bool],
    ) -> None:
        self.refs, self.expected, self.inference = refs, expected, inference
        self.varying = [position for position, (_, _, dims) in enumerate(expected) if dims]
        self.fixed = [position for position, (_, _, dims) in enumerate(expected) if not dims]
        types, leaves = [expected[each][0] for each in self.fixed], [expected[each][1] for each in self.fixed]
        self.first_difference = _type_checker(types, leaves, [inference[each] for each in self.fixed])

    def __call__(self, tensors: list[torch.Tensor]) -> bool:
        if any(self._change(position, tensors[position]) for position in self.varying):
            return False
        return self.first_difference([*map(tensors.__getitem__, self.fixed)]) < 0

    def _change(self, position: int, tensor: torch.Tensor) -> tuple[str, Any, Any] | None:
        """The first attribute that differs, with its old and new values."""
        kind, leaf, dims = self.expected[position]
        if not is_ordinary(tensor):
            return "layout", "an ordinary one", "not"
        shape = tuple(tensor.shape)
        same_shape = len(shape) == len(kind.shape) and set(_resized(kind, shape)).issubset(dims)
        facts = (
            ("dtype", kind.dtype, tensor.dtype),
            ("device", kind.device, tensor.device),
            ("shape", kind.shape, kind.shape if same_shape else shape),
            ("stride()", kind.strides, kind.strides if dims else tensor.stride()),
            ("requires_grad", kind.requires_grad, tensor.requires_grad),
            ("is_leaf", leaf, tensor.is_leaf),
            ("is_inference()", False, tensor.is_inference() and not self.inference[position]),
        )
        return next((fact for fact in facts if fact[1] != fact[2]), None)

    def explain(self, _: Any, tensors: list[torch.Tensor]) -> str:
        for position, tensor in enumerate(tensors):
            if change := self._change(position, tensor):
                return f"{describe(self.refs[position])}.{change[0]} was {change[1]}, and is now {change[2]}"
        return "an input tensor changed"

    def hints(self, _: Any, tensors: list[torch.Tensor]) -> list[Hint]:
        """Mark the dims that changed as dynamic. Dim 0 goes with any other, since an epoch's last batch is short."""
        hints = []
        for ref, (kind, _, dims), tensor in zip(self.refs, self.expected, tensors, strict=True):
            comparable = type(tensor) is torch.Tensor and is_ordinary(tensor) and tensor.ndim == len(kind.shape)
            changed = set(_resized(kind, tensor.shape)).difference(dims) if comparable else set()
            if changed or (comparable and not dims and _is_slice_of_another_length(kind, tensor)):
                hints += [Hint(Kind.DYNAMIC_SHAPES), *(dynamic_dim(ref, dim) for dim in (0, *changed))]
        return hints


def _is_slice_of_another_length(kind: TensorType, tensor: torch.Tensor) -> bool:
    """`x[:, 0]` keeps its shape while the length of `x` changes. Only an input that varies may have other strides."""
    both = kind.strides, tensor.stride()
    return both[0] != both[1] and all(max(gaps(kind.shape, each).values(), default=0) > 0 for each in both)


def _resized(kind: TensorType, shape: Sequence[int]) -> list[int]:
    return [dim for dim, size in enumerate(shape) if size != kind.shape[dim]]


def _type_checker(
    types: Sequence[TensorType], leaves: Sequence[bool], inference: Sequence[bool]
) -> Callable[[list[torch.Tensor]], int]:
    from lockstep.native.tensors import tensor_checker

    def in_python(tensors: list[torch.Tensor]) -> int:
        same = (
            is_ordinary(t) and TensorType.of(t) == kind and t.is_leaf == leaf and (allowed or not t.is_inference())
            for t, kind, leaf, allowed in zip(tensors, types, leaves, inference, strict=True)
        )
        return next((position for position, matches in enumerate(same) if not matches), -1)

    try:
        return tensor_checker(types, leaves, inference)
    except Unsupported:
        return in_python


@cache
def any_has(name: str) -> Callable[[list[torch.Tensor]], bool]:
    """Says whether any of a list of tensors has something in its `__dict__`, or in one of its tables of hooks."""
    from lockstep.native.tensors import finder_of

    try:
        return finder_of(name)
    except Unsupported:
        return lambda tensors: any(getattr(tensor, name) for tensor in tensors)


@cache
def grad_getter() -> Callable[[torch.Tensor], torch.Tensor | None]:
    from lockstep.native import tensors

    try:
        return tensors.grad_getter()
    except Unsupported:
        return operator.attrgetter("grad")


class TraceGraph:
    def __init__(
        self,
        trace: Trace,
        backend: Backend,
        numbers: dict[NumberVar, Ref],
        ranges: list[Any],
        sizes: set[NumberVar],
        began_in_inference_mode: bool,
    ) -> None:
        self.trace = trace
        self.backend = backend
        self.numbers = numbers
        self.ranges = ranges
        nodes = list(walk(trace.nodes))
        self.size = len(nodes)
        self.checks = [(n.where, n.number.id, n.number.example) for n in nodes if isinstance(n, Check)]
        self.branches = [(n.where, n.number.example) for n in nodes if isinstance(n, Check) and n.number not in sizes]
        leaves = any(isinstance(node, Call) and not node.mode.inference for node in nodes)
        self.leaves_inference_mode = leaves and began_in_inference_mode
        self.kernels = self.library_calls = 0
        self.is_atomic = False
        self.avoidable: Location | None = None
        self.fallback: BreakInfo | None = None
        self.program: Program | None = None
        self._pinned: list[int] = []  # the positions of the numbers whose values the program depends on
        self._settings: Any = None  # under which it was compiled, if it may be shared

    @cached_property
    def _outline(self) -> str | None:
        from lockstep.cache import keys

        return keys.outline(self.trace)

    def borrow(self, other: TraceGraph, script: Script) -> bool:
        """Take the program of a variant that differs only in its guards and effects, if `other` is one."""
        if self.program or other._settings is None or other.size != self.size or other._settings != _settings():
            return False
        if self._outline is None or self._outline != other._outline:
            return False
        if any(repr(self.trace.numbers[at].example) != repr(other.trace.numbers[at].example) for at in other._pinned):
            return False
        self._use(other.program, other._pinned, script)
        return True

    def _use(self, program: Any, pinned: list[int], script: Script) -> None:
        script.guards += [
            exact_value(self.numbers[v], v.example, None) for v in (self.trace.numbers[n] for n in pinned)
        ]
        self.program, self.kernels, self.library_calls = program, program.kernels, program.library_calls
        self._pinned, self.is_atomic = pinned, is_atomic(program)
        if self.size >= _FEWEST_SHARED_NODES and not self.fallback:
            self._settings = _settings()

    def compile(self, script: Script) -> None:
        if self.program is not None:
            return
        try:
            with progress.compiling():
                program = self.backend(self.trace)
        except Unsupported as refusal:
            self.fallback = BreakInfo(refusal.where or self.trace.nodes[0].where, refusal.reason)
            on_the_line = [
                node for node in walk(self.trace.nodes) if isinstance(node, Call) and node.where == refusal.where
            ]
            if 0 < len(on_the_line) <= _MOST_CALLS_AVOIDED:
                self.avoidable = refusal.where
            program = EagerProgram(self.trace)
        except OverBudget:
            raise
        except Exception as fault:
            self.fallback = BreakInfo(self.trace.nodes[0].where, describe_fault(fault))
            program = EagerProgram(self.trace)
        self._use(program, list(map(self.trace.numbers.index, program.pinned)), script)

    def run(self, tensors: list[torch.Tensor], numbers: list[Any]) -> list[Any]:
        program: Any = self.program
        if not (self.leaves_inference_mode or torch_private.profiler_enabled()):
            return program(tensors, numbers)
        with ExitStack() as stack:
            if held := interrupts.hold(ctrl_c=True):  # a profiled program runs a node at a time
                stack.callback(held.release)
            if self.leaves_inference_mode:  # its results must be fit for autograd
                stack.enter_context(torch.inference_mode(False))
            # Fused code has no boundary between one range's work and the next's, so each range spans all of it.
            for name, args in (*self.ranges, ("lockstep::program", None)):
                stack.enter_context(torch.profiler.record_function(name, args))
            return program(tensors, numbers)

    def effort(self) -> Effort:
        return effort_of(self.trace)

    def describe(self) -> str:
        return format_trace(self.trace) if self.program is None else self.program.describe()


def _settings() -> Any:
    from lockstep.cache import keys  # which loads LLVM

    return keys.settings()
