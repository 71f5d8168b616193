"""Programs for sizes that vary. The code is compiled once, and each shape gets its own offsets in memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch

from lockstep.errors import Location, Unsupported
from lockstep.fuse.ir import Kernel
from lockstep.fuse.text import fused_text
from lockstep.graph.ir import Graph
from lockstep.graph.signature import Binding, Signature, Template
from lockstep.lower.lowering import Lowered
from lockstep.trace.ir import Number, Program, is_atomic

T = TypeVar("T")

MOST_SHAPES = 256


class Recent(Generic[T]):
    """Keeps what was made for the shapes that were used last.

    It has no lock for a fork to inherit. Each step is atomic, and two threads at worst both make the same thing.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[Any], T], argument: Any) -> T:
        try:
            self._kept.move_to_end(key)
            return self._kept[key]
        except KeyError:
            pass
        made = self._kept.setdefault(key, make(argument))
        if len(self._kept) > MOST_SHAPES:
            self._kept.popitem(last=False)
        return made

    def latest(self) -> T:
        return list(self._kept.values())[-1]


class Bindings:
    """Finds a call's binding, or raises `Misfit`."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._recent: Recent[Binding] = Recent()

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Binding:
        geometry = self._signature.geometry(tensors)
        return self._recent.get(geometry, self._signature.bind, geometry)


def at(program: Program, binding: Binding | None) -> Program:
    return program.at(binding) if isinstance(program, SizedProgram) and binding is not None else program


class SizedProgram:
    """`instantiate` makes the program for one shape of `graph`."""

    def __init__(self, lowered: Lowered, graph: Graph, instantiate: Callable[[Binding], Program]) -> None:
        assert lowered.signature is not None
        self.graph = graph
        self.pinned = lowered.pinned
        self._signature = lowered.signature
        self._bind = Bindings(lowered.signature)
        self._instantiate = instantiate
        self._instances: Recent[Program] = Recent()
        self._example = self.at(lowered.signature.bind(lowered.signature.example))  # it keeps the kernels loaded
        self.kernels, self.library_calls = self._example.kernels, self._example.library_calls
        self.is_atomic = is_atomic(self._example)

    def at(self, binding: Binding) -> Program:
        return self._instances.get(binding.key, self._instantiate, binding)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        return self.at(self._bind(tensors))(tensors, numbers)

    def programs(self) -> list[Program]:
        return [self._instances.latest()]

    def describe(self) -> str:
        inputs = [f"t{each.position}: {each.shape} by {each.strides}" for each in self._signature.patterns]
        return "\n".join(
            [*inputs, f"where {', '.join(self._signature.guards) or 'nothing varies'}", fused_text(self.graph)]
        )


def refuse_measured_sizes(lowered: Lowered) -> None:
    if lowered.signature and lowered.signature.measured:
        raise Unsupported("only the fuse backend compiles that, on a CPU and without `check`")


def for_each_shape(lowered: Lowered, build: Callable[[Lowered], Program]) -> Program:
    refuse_measured_sizes(lowered)
    if lowered.signature is None:
        return build(lowered)
    template = Template(Lowered(lowered.graph, lowered.interface), opaque=(Kernel, Location))
    return SizedProgram(lowered, lowered.graph, lambda binding: build(template.at(binding)))
