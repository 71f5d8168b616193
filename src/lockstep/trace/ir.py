"""What capture hands to a backend, and what it gets back.

A trace is straight-line code over tensors and run-time numbers. Where torch calls back into Python, as backward does
for a hook, the code that ran is a region nested in that call.

Running its nodes in order on real inputs has every
effect that the recorded code had on tensors: writes in place, `.grad`, the random stream. Effects on other Python
objects are capture's own business.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from lockstep.errors import Location

Number = bool | int | float


@dataclass(frozen=True, slots=True)
class TensorType:
    """All that a program may assume about a tensor. Its address and storage offset are free to change."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


@dataclass(frozen=True, slots=True, eq=False)
class TensorVar:
    """One tensor object, with the type it had when first seen. An in-place call returns the same variable."""

    id: int
    type: TensorType


@dataclass(frozen=True, slots=True, eq=False)
class NumberVar:
    """A Python number known only at run time. It always has the type of `example`, its value in the recording."""

    id: int
    example: Number


@dataclass(frozen=True, slots=True, eq=False)
class Handle:
    """An object that the trace only passes from one call to another, such as a custom Function's `ctx`."""

    id: int


@dataclass(frozen=True, slots=True, eq=False)
class Callback:
    """A Python function that is handed to torch. Each time that torch calls it, it runs the next `Region`."""

    id: int


Var = TensorVar | NumberVar


def variables_in(template: Any, kinds: Any = (TensorVar, NumberVar)) -> list[Any]:
    """The variables in a node's arguments or result."""
    found = []
    for part in template if isinstance(template, (tuple, list)) else (template,):
        if isinstance(part, kinds):
            found.append(part)
        elif isinstance(part, (tuple, list)):
            found += variables_in(part, kinds)
        elif type(part) is slice:
            found += variables_in((part.start, part.stop, part.step), kinds)
    return found


@dataclass(frozen=True, slots=True)
class Mode:
    """The thread's settings that decide what a torch call does."""

    grad: bool
    inference: bool = False
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # the device types that have it on
    autocast_cache: bool = True


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """A call to one of torch's native functions, or to one of `trace.tensor_state` or `trace.callbacks`.

    `args`, `kwargs` and `result` nest variables, handles, callbacks and constants in tuples, lists and slices. In
    `result`, anything but a variable or a handle is ignored. `regions` are the callbacks that run during it, in order.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    mode: Mode
    where: Location
    regions: tuple[Region, ...] = ()
    stopped: bool = False  # by checkpointing, which raises an exception once it has recomputed all that it needs


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    """One run of a callback. Its nodes may use any variable defined so far, and later nodes may use theirs."""

    callback: Callback
    parameters: tuple[Any, ...]
    nodes: tuple[Node, ...]
    result: Any
    stopped: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """`tensor.item()`. With a `bound`, the result is a *measured* size, which can be used as a query's result can."""

    tensor: TensorVar
    result: NumberVar
    where: Location
    bound: NumberVar | int | None = None
    typical: int | None = None  # a value to compile for in place of the recorded one


@dataclass(frozen=True, slots=True, eq=False)
class Query:
    """`getattr(tensor, method)(*args)`, for `size`, `stride`, `numel` or `is_contiguous` of a tensor whose sizes vary.

    The argument of `is_contiguous`, if any, is its memory format. A number computed only from queries and constants may
    be an argument of any `Call`.
    """

    tensor: TensorVar
    method: str
    args: tuple[Any, ...]
    result: NumberVar
    where: Location


@dataclass(frozen=True, slots=True, eq=False)
class Arithmetic:
    """Python arithmetic on numbers, at least one of which came from a tensor. `op` is a key of `numbers.OPERATORS`."""

    op: str
    args: tuple[NumberVar | Number, ...]
    result: NumberVar
    where: Location


@dataclass(frozen=True, slots=True, eq=False)
class Check:
    """The rest of the trace holds only if `number` equals its example."""

    number: NumberVar
    where: Location


Node = Call | Item | Query | Arithmetic | Check


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """The nodes and those of their regions, in the order in which they finish."""
    for node in nodes:
        if isinstance(node, Call):
            for region in node.regions:
                yield from walk(region.nodes)
        yield node


def mentioned(node: Node) -> list[Var | Handle]:
    """What a node reads, and for a call, also what it defines. The nodes of its regions are left out."""
    match node:
        case Call():
            at_edges = [(region.parameters, region.result) for region in node.regions]
            parts: Any = node.args, tuple(node.kwargs.values()), node.result, at_edges
        case Item():
            parts = node.tensor, node.bound
        case Query():
            parts = node.tensor
        case Arithmetic():
            parts = node.args
        case Check():
            parts = node.number
    return variables_in(parts, Var | Handle)


@dataclass(frozen=True, slots=True)
class Job:
    """The trace runs on one rank of a distributed job, so a collective in flight may be writing beside its inputs."""

    bucket_bytes: int | None = None  # under DDP, how much of the gradients it sends at a time


@dataclass(frozen=True, slots=True, eq=False)
class Trace:
    """Input tensors are distinct objects, though their memory may overlap.

    `grads` gives the `.grad` on entry of every input whose `.grad` the trace reads or accumulates into: another
    input, or None. Where the trace begins by clearing it, it is given as None and may really be anything, and if it
    ends as None the caller clears it. Outputs are results of nodes, never inputs.

    `varying` gives the dims of inputs whose sizes may differ from their types. The strides of those inputs are free
    too. A program raises `Misfit` for sizes or strides that it was not compiled for.

    A `Handle` among the outputs is the `ctx` of a custom Function whose backward comes after the trace. A program
    gives None for it if no result leads to that Function. The `repeatable` callbacks are checkpointed functions whose
    backward comes after it: each runs its first region again when it is called for a recomputation.

    `grad_dtypes` gives the `grad_dtype` of the inputs for which it is not their own dtype.
    """

    tensors: tuple[TensorVar, ...]
    numbers: tuple[NumberVar, ...]
    grads: Mapping[TensorVar, TensorVar | None]
    nodes: tuple[Node, ...]
    outputs: tuple[Var | Handle, ...]
    varying: Mapping[TensorVar, tuple[int, ...]] = field(default_factory=dict)
    job: Job | None = None
    grad_dtypes: Mapping[TensorVar, torch.dtype | None] = field(default_factory=dict)
    name_of_input: Callable[[int], str] = field(default="input {}".format, compare=False)  # for messages
    repeatable: tuple[Callback, ...] = ()
    only_aten: bool = False  # set by a backend that needs recurrent layers as PyTorch's own operators

    def measurements(self) -> list[Item]:
        return [node for node in walk(self.nodes) if isinstance(node, Item) and node.bound is not None]


class Timing(NamedTuple):
    """One kernel's part in a profiled call. A program that has these offers them as `timings`."""

    name: str
    where: Location
    seconds: float
    flops: float
    bytes: float


class Program(Protocol):
    """A compiled trace."""

    @property
    def kernels(self) -> int:
        """Generated kernels launched by a call."""

    @property
    def library_calls(self) -> int:
        """Calls to ATen or BLAS made by a call."""

    @property
    def pinned(self) -> Sequence[NumberVar]:
        """Input numbers whose examples were compiled in. The caller must guard their values."""

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        """Run on inputs of the trace's types and return its outputs, or raise `Rerun` with nothing changed."""

    def describe(self) -> str:
        """What was compiled, as text."""


def parts_of(program: object) -> list[Any]:
    """A program and all that it runs. One that wraps others offers them as `programs()`."""
    return [program, *(part for inner in getattr(program, "programs", list)() for part in parts_of(inner))]


def is_atomic(program: object) -> bool:
    """Whether it makes all of its changes in one native call, which no signal handler can cut short."""
    return getattr(program, "is_atomic", False)


Backend = Callable[[Trace], Program]
"""Compiles a trace or raises `Unsupported`. It leaves the random state and the thread's modes as it found them."""
