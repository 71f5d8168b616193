"""A segment's trace: the guard on its input tensors, and the program that a backend makes of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.recording import pin_step
from lockstep.capture.script import Script
from lockstep.capture.segment import BreakInfo, describe_fault
from lockstep.capture.steps import Ref
from lockstep.errors import Unsupported
from lockstep.trace.eager import EagerProgram
from lockstep.trace.ir import Backend, Check, NumberVar, Program, TensorType, Trace
from lockstep.trace.text import format_trace

_is_negated, _is_conjugated, _is_leaf = torch.Tensor.is_neg, torch.Tensor.is_conj, attrgetter("is_leaf")


class InputGuard:
    """Checks all of a segment's input tensors at once."""

    def __init__(self, refs: Sequence[Ref], types: Sequence[TensorType], leaves: Sequence[bool]) -> None:
        self.refs, self.types = refs, types
        self.differentiable = [position for position, kind in enumerate(types) if kind.requires_grad]
        self.leaves = [leaves[position] for position in self.differentiable]
        self.complex = [position for position, kind in enumerate(types) if kind.dtype.is_complex]
        # A lazily negated tensor is the imaginary part of a conjugate, so none of its strides is 1.
        self.spaced = [position for position, kind in enumerate(types) if 1 not in kind.strides]
        self.first_difference = _type_checker(types)

    def __call__(self, tensors: list[torch.Tensor]) -> bool:
        if self.first_difference(tensors) >= 0:
            return False
        if self.spaced and any(map(_is_negated, map(tensors.__getitem__, self.spaced))):
            return False
        if self.complex and any(map(_is_conjugated, map(tensors.__getitem__, self.complex))):
            return False
        return not self.leaves or [*map(_is_leaf, map(tensors.__getitem__, self.differentiable))] == self.leaves

    def explain(self, _: Any, tensors: list[torch.Tensor]) -> str:
        leaves = dict(zip(self.differentiable, self.leaves, strict=True))
        for position, (ref, old, tensor) in enumerate(zip(self.refs, self.types, tensors, strict=True)):
            if not is_ordinary(tensor):
                return f"{ref.describe()} is no longer an ordinary strided tensor"
            new = TensorType.of(tensor)
            for part in ("dtype", "device", "shape", "strides", "requires_grad"):
                if getattr(old, part) != getattr(new, part):
                    return f"{ref.describe()}.{part} was {getattr(old, part)}, and is now {getattr(new, part)}"
            if leaves.get(position, tensor.is_leaf) != tensor.is_leaf:
                return f"{ref.describe()}.is_leaf was {not tensor.is_leaf}, and is now {tensor.is_leaf}"
        return "an input tensor changed"


def is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj()
    return tensor.layout is torch.strided and not special and (tensor.is_cpu or tensor.is_cuda)


def _type_checker(types: Sequence[TensorType]) -> Callable[[list[torch.Tensor]], int]:
    from lockstep.native.tensors import TensorChecker

    def in_python(tensors: list[torch.Tensor]) -> int:
        same = (
            is_ordinary(tensor) and TensorType.of(tensor) == kind for tensor, kind in zip(tensors, types, strict=True)
        )
        return next((position for position, matches in enumerate(same) if not matches), -1)

    try:
        return TensorChecker(types)
    except Unsupported:
        return in_python


class TraceGraph:
    def __init__(self, trace: Trace, backend: Backend, numbers: dict[NumberVar, Ref], ranges: list[Any]) -> None:
        self.trace = trace
        self.backend = backend
        self.numbers = numbers
        self.ranges = ranges
        self.size = len(trace.nodes)
        self.checks = [(node.where, node.number.example) for node in trace.nodes if isinstance(node, Check)]
        self.kernels = self.library_calls = 0
        self.fallback: BreakInfo | None = None
        self.program: Program | None = None

    def compile(self, script: Script) -> None:
        if self.program is not None:
            return
        try:
            program = self.backend(self.trace)
        except Unsupported as refusal:
            self.fallback = BreakInfo(refusal.where or self.trace.nodes[0].where, refusal.reason)
            program = EagerProgram(self.trace)
        except Exception as fault:
            self.fallback = BreakInfo(self.trace.nodes[0].where, describe_fault(fault))
            program = EagerProgram(self.trace)
        script.guards += [pin_step(self.numbers[var], var.example, None) for var in program.pinned]
        self.program, self.kernels, self.library_calls = program, program.kernels, program.library_calls

    def run(self, tensors: list[torch.Tensor], numbers: list[Any]) -> list[Any]:
        program: Any = self.program
        if not torch_private.profiler_enabled():
            return program(tensors, numbers)
        # Fused code has no boundary between one range's work and the next's, so each range spans all of it.
        with ExitStack() as stack:
            for name, args in (*self.ranges, ("lockstep::program", None)):
                stack.enter_context(torch.profiler.record_function(name, args))
            return program(tensors, numbers)

    def describe(self) -> str:
        return format_trace(self.trace) if self.program is None else self.program.describe()
