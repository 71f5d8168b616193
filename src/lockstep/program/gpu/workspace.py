"""The memory that all programs on a stream share: one arena, and one pool for their captured graphs.

Nothing in either outlives a call, and calls on one stream don't overlap, so graphs may be replayed in any order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from lockstep.program.gpu.device import Captured, Device

MOST_STEPS = 1 << 16
"""Launches and library calls in all of a workspace's graphs. The driver keeps memory for each."""

_GRAIN = 1 << 21


class Capture(NamedTuple):
    """A program's graphs, for one set of addresses."""

    stages: list[Captured | dict[int, torch.Tensor]]  # for an uncaptured call, the returned tensors that it uses
    returned: np.ndarray  # the address of each tensor that a library call returns
    steps: int
    pool_bytes: int


class Workspace:
    def __init__(self, device: Device) -> None:
        self._where = device.where
        self.arena = self._allocate(0)
        self.captures: WeakKeyDictionary[object, dict[Hashable, Capture]] = WeakKeyDictionary()

    def _allocate(self, size: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._where)

    def reserve(self, size: int) -> None:
        """Graphs hold the arena's address, so they go with it. It grows in steps, so that this is rare."""
        if size > len(self.arena):
            spare = size // 8 if self.captures else 0
            self.captures.clear()
            self.arena = self._allocate(0)
            self.arena = self._allocate(size + spare + -(size + spare) % _GRAIN)

    def all_captures(self) -> list[Capture]:
        return [capture for kept in self.captures.values() for capture in kept.values()]


_idle: dict[Hashable, list[Workspace]] = defaultdict(list)

free_workspaces = _idle.clear


@contextmanager
def borrowed(device: Device) -> Iterator[Workspace]:
    """The current stream's. There is another only for a call that starts while one is being launched."""
    idle = _idle[device, device.stream()]
    try:
        workspace = idle.pop()
    except IndexError:
        workspace = Workspace(device)
    try:
        yield workspace
    finally:
        idle.append(workspace)
