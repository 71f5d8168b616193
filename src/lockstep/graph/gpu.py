"""The nodes that only graphs for a GPU have."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from lockstep.errors import Location
from lockstep.graph.ir import Op, Value


@dataclass(frozen=True, slots=True, eq=False)
class Philox:
    """Booleans that are true with `probability`, drawn from the device's generator as `native_dropout` draws them.

    That depends on the dtype that it computes in, and on how many elements it may load at once.
    """

    probability: float
    compared_in: torch.dtype
    most_lanes: int
    result: Value
    where: Location

    @property
    def reads(self) -> list[Value]:
        return []

    @property
    def defines(self) -> list[Value]:
        return [self.result]


@dataclass(frozen=True, slots=True, eq=False)
class HostOp(Op):
    """An operator call that in eager has some tensors on the host. `on_host` has a flag for each of its `views`."""

    on_host: tuple[bool, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """The `count` nodes before this one run at the same time, as one launch.

    It reads what they use, so that the memory plan gives none of that to another of them.
    """

    count: int
    reads: tuple[Value, ...]
    where: Location

    @property
    def defines(self) -> list[Value]:
        return []
