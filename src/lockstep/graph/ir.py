"""Values, views and the nodes that lowering produces.

A `Value` is a flat buffer that never changes once it is computed. Every tensor is a `View` of one, with eager's own
strides, so view operators leave no node behind and a write in place is a new value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, Protocol

import torch

from lockstep.errors import Location
from lockstep.torch_private import Operator

CPU = torch.device("cpu")
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NESTING = frozenset({list, tuple})


class Value:
    """`size` elements of `dtype`, compared by identity. One that nothing defines holds anything, like `torch.empty`."""

    __slots__ = ("device", "dtype", "size")

    def __init__(self, dtype: torch.dtype, size: int, device: torch.device = CPU) -> None:
        self.dtype = dtype
        self.size = size
        self.device = device

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def flat(self) -> View:
        return View(self, (self.size,), (1,), 0)


class View(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def numel(self) -> int:
        return prod(self.shape)


class Scalar(NamedTuple):
    """A run-time Python number as an operator's argument. It promotes types as a number does, not as a tensor."""

    value: Value


class Node(Protocol):
    @property
    def reads(self) -> Sequence[Value]: ...

    @property
    def defines(self) -> Sequence[Value]: ...

    @property
    def where(self) -> Location: ...


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """An operator call, with a view or a scalar for each tensor or run-time number.

    `results` has a view for each new tensor that the operator returns, and None for any other returned item. An
    operator that works in place is given copies: `updates` are those copies after the call, in the order of
    `schema.written_arguments`.
    """

    op: Operator
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[View | None, ...]
    updates: tuple[View, ...]
    where: Location

    @property
    def operands(self) -> list[View | Scalar]:
        return operands((*self.args, *self.kwargs.values()) if self.kwargs else self.args)

    @property
    def views_read(self) -> list[View]:
        return [operand for operand in self.operands if type(operand) is View]

    @property
    def views_made(self) -> list[View]:
        return [view for view in (*self.results, *self.updates) if view is not None]

    @property
    def views(self) -> list[View]:
        return self.views_read + self.views_made

    @property
    def reads(self) -> list[Value]:
        return [operand.value for operand in self.operands]

    @property
    def defines(self) -> list[Value]:
        return [view.value for view in self.views_made]


class Failure(NamedTuple):
    """Why a program gave up before its commit point: the arguments of `Rerun`."""

    reason: str
    check: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Require:
    """Stops the program unless every element of `condition` is true."""

    condition: View
    failure: Failure
    where: Location

    @property
    def reads(self) -> list[Value]:
        return [self.condition.value]

    @property
    def defines(self) -> list[Value]:
        return []


@dataclass(frozen=True, slots=True, eq=False)
class Measure:
    """Gives the measured sizes in `names` the value in `count`. No node that mentions one may come earlier.

    Sizes that PyTorch has found to be equal share a name, which is then measured again. A guard compares the two
    counts, and can do so only if their nodes keep their order.
    """

    count: Value
    names: tuple[str, ...]
    where: Location
    window: tuple[int, int] | None = None  # a start and a length. Only the rows inside it are then counted
    is_padding: bool = False  # it counts the tokens that are not padding, which every layer works on

    @property
    def reads(self) -> list[Value]:
        return [self.count]

    @property
    def defines(self) -> list[Value]:
        return []


@dataclass(frozen=True, slots=True, eq=False)
class Graph:
    """Nodes are in a valid order, which for those that draw random numbers is also eager's.

    `updates` maps an input to the value that its memory holds after the call. `outputs` are dense views of distinct
    values that outlive the call. Once it is fused, `undo` has a node that reverses each write to an input that comes
    before the commit point, by the value that the write defines.
    """

    tensors: tuple[Value, ...]
    numbers: tuple[Value, ...]
    constants: Mapping[Value, torch.Tensor]
    nodes: tuple[Node, ...]
    updates: Mapping[Value, Value]
    outputs: tuple[View, ...]
    undo: Mapping[Value, Node] = field(default_factory=dict)

    @property
    def escaping(self) -> set[Value]:
        return {*self.updates.values(), *(view.value for view in self.outputs)}

    @property
    def given(self) -> set[Value]:
        return {*self.tensors, *self.numbers, *self.constants}

    @property
    def devices(self) -> set[torch.device]:
        made = (value for node in self.nodes for value in node.defines)
        return {value.device for value in (*self.given, *self.escaping, *made)}


Pass = Callable[[Graph], Graph]
"""A pure function: it changes neither its graph nor any node or value in it, and keeps nothing between calls."""


def operands(nested: Any) -> list[View | Scalar]:
    """The views and scalars in an operator's arguments."""
    found = []
    for part in nested:
        kind = type(part)
        if kind is View or kind is Scalar:
            found.append(part)
        elif kind is list or kind is tuple:
            found += operands(part)
    return found


def mapped(nested: Any, change: Callable[[Any], Any]) -> Any:
    """Lists and tuples nested in the same way, with every other part changed."""
    if type(nested) not in _NESTING:
        return change(nested)
    return type(nested)([mapped(part, change) if type(part) in _NESTING else change(part) for part in nested])
