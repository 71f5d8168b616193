"""Where the device finds each of a call's tensors: where it is, in the frame, or in a copy after the arena's values.

Kernels read addresses from the frame, so they need no copy of a tensor that moves. A library call in a captured graph
does. It gets one if the tensor keeps moving, as a batch does. A parameter that moves gets a new graph instead.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lockstep.errors import Rerun
from lockstep.graph import run
from lockstep.graph.ir import Op
from lockstep.kernels.triton.code import ALIGNMENT
from lockstep.plan.allocator import padded
from lockstep.plan.memory import Region
from lockstep.plan.replay import ReplayPlan
from lockstep.program.gpu.link import Linked
from lockstep.program.planned import typed

_CHEAP_TO_COPY = 1 << 20
_MOVES_OF_A_LARGE_TENSOR = 3  # the allocator takes a few steps to settle


class _Parts(NamedTuple):
    positions: np.ndarray
    starts: np.ndarray
    sizes: list[int]


class Placement:
    def __init__(self, replay: ReplayPlan, linked: Linked, inputs: int) -> None:
        self._replay, self._linked, self._inputs = replay, linked, inputs
        self._homes = np.array(replay.homes, dtype=np.int64)
        self._watched = self._flags(replay.static)
        self._aligned = self._flags((linked.aligned | replay.static) - replay.carried)
        self._moves_left = np.array(
            [1 if v.nbytes < _CHEAP_TO_COPY else _MOVES_OF_A_LARGE_TENSOR for v in replay.values]
        )
        self._carried_in = self._parts(sorted(replay.carried - replay.written))
        self._carried_out = self._parts(sorted(replay.carried & replay.written))
        self._dropped_out = {
            place.where
            for stage in replay.stages
            for step in stage.steps
            if isinstance(step, Op) and step.op is torch.ops.aten.native_dropout.default
            if (place := replay.memory.places[step.args[0].value]).region is Region.TENSOR
        }
        self.addresses: np.ndarray | None = None  # of the caller's tensors in this call
        self.copies: dict[int, int] = {}  # the byte in the arena at which each copied position starts
        self.arena_bytes = replay.memory.arena_bytes
        self._copy(sorted(replay.uploaded))

    def _flags(self, positions: Iterable[int]) -> np.ndarray:
        flags = np.zeros(len(self._replay.values), dtype=bool)
        flags[list(positions)] = True
        return flags

    def _parts(self, positions: list[int]) -> _Parts:
        starts = np.array([self._linked.carried[position] for position in positions], dtype=np.int64)
        return _Parts(np.array(positions, dtype=np.int64), starts, [self._replay.values[n].nbytes for n in positions])

    def _copy(self, positions: Iterable[int]) -> None:
        for position in positions:
            self.copies[position] = self.arena_bytes
            self.arena_bytes += padded(self._replay.values[position].nbytes)
            self._watched[position] = self._aligned[position] = False

    def update(self, bases: Sequence[torch.Tensor], addresses: np.ndarray, for_graphs: bool) -> bool:
        """Take note of a call's tensors. Returns whether more are copied than before, which outdates any graph."""
        before, self.addresses = self.addresses, addresses[self._homes]
        misaligned = self.addresses % ALIGNMENT != 0
        if any(misaligned[position] for position in self._dropped_out):
            raise Rerun("dropout is given an input that is not aligned, and its mask depends on that")
        more = self._aligned & misaligned
        if for_graphs and before is not None:
            for position in np.flatnonzero(self._watched & (before != self.addresses)).tolist():
                if not isinstance(bases[position], torch.nn.Parameter):
                    self._moves_left[position] -= 1
                    more[position] |= self._moves_left[position] <= 0
        self._copy(np.flatnonzero(more).tolist())
        return bool(more.any())

    def static_addresses(self) -> bytes:
        assert self.addresses is not None
        return self.addresses[self._watched].tobytes()

    def write_addresses(self, words: np.ndarray, frame: torch.Tensor, arena: torch.Tensor) -> None:
        for parts in (self._carried_in, self._carried_out):
            words[parts.positions] = parts.starts + frame.data_ptr()
        for position, start in self.copies.items():
            words[position] = arena.data_ptr() + start

    def on_device(self, bases: Sequence[torch.Tensor], frame: torch.Tensor, arena: torch.Tensor) -> list[torch.Tensor]:
        """A tensor for each position, for library calls."""
        tensors = [bases[home] for home in self._replay.homes]
        for raw, starts in ((frame, self._linked.carried), (arena, self.copies)):
            for position, start in starts.items():
                tensors[position] = typed(raw, start, self._replay.values[position])
        return tensors

    def bring_in(self, bases: Sequence[torch.Tensor], host_frame: int, arena: torch.Tensor) -> None:
        for tensor, slot, size in zip(*self._carried_parts(self._carried_in, host_frame), strict=True):
            ctypes.memmove(slot, tensor, size)
        for position in self.copies:
            if position < self._inputs:
                theirs, ours = self._pair(position, bases, arena)
                ours.copy_(theirs)

    def take_out(self, bases: Sequence[torch.Tensor], downloaded: int, arena: torch.Tensor) -> None:
        for tensor, slot, size in zip(*self._carried_parts(self._carried_out, downloaded), strict=True):
            ctypes.memmove(tensor, slot, size)
        for position in self._replay.written.intersection(self.copies):
            theirs, ours = self._pair(position, bases, arena)
            with torch.inference_mode():  # in which an input may have been made
                theirs.copy_(ours)

    def _carried_parts(self, parts: _Parts, frame: int) -> tuple[list[int], list[int], list[int]]:
        """The addresses of some carried tensors, their addresses in a host's copy of the frame, and their sizes."""
        assert self.addresses is not None
        return self.addresses[parts.positions].tolist(), (parts.starts + frame).tolist(), parts.sizes

    def _pair(self, position: int, bases: Sequence[torch.Tensor], arena: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value = self._replay.values[position]
        return run.flat(bases[self._replay.homes[position]], value), typed(arena, self.copies[position], value)
