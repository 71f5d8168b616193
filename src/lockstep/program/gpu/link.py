"""Turns each launch or batch of a replay plan into a function and its arguments, once.

The frame holds the named words, the small results for the host, the host's small inputs, the numbers, and then
addresses: of the frame itself, of the constants, of each position, and of each tensor that a library call returns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from lockstep.fuse.ir import Launch
from lockstep.graph.gpu import Philox
from lockstep.graph.ir import Failure, Op, Value
from lockstep.kernels.triton import code, philox, tiling
from lockstep.kernels.triton.code import ALIGNMENT, NAMED_WORDS, Access, Form, Source
from lockstep.kernels.triton.generate import KernelForm
from lockstep.plan.memory import Region
from lockstep.plan.replay import Launches, ReplayPlan
from lockstep.program.gpu.device import Device, Launcher

WORD = 8
_NARROW = (1 << 31) - (1 << 20)  # below this, indices fit in 32 bits, with room for a tile's masked lanes


class WorkItem(NamedTuple):
    """The blocks and arguments of one kernel or mask, which runs alone or in a batch."""

    form: Form
    blocks: int
    words: list[int]


class Bound(NamedTuple):
    launcher: Launcher
    blocks: int
    words: tuple[int, ...]
    table: torch.Tensor | None = None  # a batch's, which its words point to

    def start(self, frame: int, arena: int) -> None:
        self.launcher(self.blocks, (frame, arena, *self.words))


def item_of(launch: Launch, form: KernelForm, first_check: int, buffers: Sequence[int]) -> WorkItem:
    words = [launch.length // form.unit, launch.bands, first_check, *launch.sizes, *buffers]
    return WorkItem(form, tiling.blocks(launch, form.tile), words)


class Linked:
    def __init__(self, replay: ReplayPlan, device: Device, tune: Callable[[Launch, KernelForm], KernelForm]) -> None:
        self._places, self._device, self._tune = replay.memory.places, device, tune
        self.carried: dict[int, int] = {}  # the byte in the frame at which each of those positions starts
        end = self._carry(replay, replay.carried & replay.written, NAMED_WORDS * WORD)
        self.download_words = end // WORD
        self.first_number = self._carry(replay, replay.carried - replay.written, end) // WORD
        self.frame_word = self.first_number + replay.memory.numbers
        self.constants_word = self.frame_word + 1
        self.first_tensor = self.constants_word + 1
        self.first_returned = self.first_tensor + len(replay.values)
        self.words = self.first_returned + len(replay.memory.last_uses)

        self.failures: list[Failure] = []  # the status is a position in this list
        self.aligned: set[int] = set()  # the positions whose addresses kernels take to be aligned
        self.advances: list[int] = []  # for each stage, how far its masks move the generator's offset
        items: dict[Launches, list[WorkItem]] = {}
        for stage in replay.stages:
            self.advances.append(0)
            for step in stage.steps:
                if not isinstance(step, Op):
                    items[step] = [each for node in step if (each := self._item(node, len(step) == 1)).blocks]
        self.sources = {step: _source(each) for step, each in items.items() if each}
        launchers = device.load(list(self.sources.values()))
        self.launches = {
            step: self._bound(items[step], each) for step, each in zip(self.sources, launchers, strict=True)
        }

    def _carry(self, replay: ReplayPlan, positions: set[int], start: int) -> int:
        for position in sorted(positions):
            self.carried[position] = start = start + -start % ALIGNMENT
            start += replay.values[position].nbytes
        return start + -start % WORD

    def _address(self, value: Value, elements: int, wants_alignment: bool) -> tuple[Access, list[int]]:
        region, where = self._places[value]
        offset = elements * value.dtype.itemsize
        match region:
            case Region.ARENA:
                words = [where + offset]
            case Region.CONSTANT:
                words = [self.constants_word, where + offset]
            case Region.NUMBER:
                words = [self.frame_word, (self.first_number + where) * WORD]
            case Region.TENSOR:
                words = [self.first_tensor + where, offset]
            case Region.RETURNED:
                words = [self.first_returned + where, offset]
        aligned = wants_alignment and words[-1] % ALIGNMENT == 0
        if aligned and region is Region.TENSOR:
            self.aligned.add(where)
        return Access(region is Region.ARENA, aligned), words

    def _item(self, node: Launch | Philox, alone: bool) -> WorkItem:
        if isinstance(node, Philox):
            return self._mask(node)
        kernel, tile = node.kernel, tiling.choose(node)
        dense = {each.buffer for each in kernel.body if each.op == "accumulate" or each.strides[-1:] == (1,)}
        buffers = [self._address(*buffer, tile.columns > 1 and n in dense) for n, buffer in enumerate(node.buffers)]
        rows, width = tiling.extents(node)
        form = KernelForm(
            kernel,
            tile,
            tuple(access for access, _ in buffers),
            unit=16 if not kernel.inner and node.length % 16 == 0 else 1,
            wide=max(rows * width, *(value.size for value, _ in node.buffers), 0) >= _NARROW,
        )
        first_check = len(self.failures)
        self.failures += node.failures
        words = [word for _, words in buffers for word in words]
        return item_of(node, self._tune(node, form) if alone else form, first_check, words)

    def _mask(self, node: Philox) -> WorkItem:
        draw = philox.draw_of(node, self._device.resident_threads)
        access, mask = self._address(node.result, 0, True)
        limit = philox.threshold(node.probability, node.compared_in)
        words = [node.result.size, draw.threads, limit, self.advances[-1], *mask]
        self.advances[-1] += draw.advance
        return WorkItem(philox.MaskForm(draw.lanes, access, draw.counters >= _NARROW), draw.blocks, words)

    def _bound(self, items: Sequence[WorkItem], launcher: Launcher) -> Bound:
        if len(items) == 1:
            return Bound(launcher, items[0].blocks, tuple(items[0].words))
        numbers = {form: number for number, form in enumerate(_forms(items))}
        words, shift, blocks = code.batch_table([(each.blocks, numbers[each.form], each.words) for each in items])
        table = torch.tensor(words, dtype=torch.int64, device=self._device.where)
        return Bound(launcher, blocks, (table.data_ptr(), shift), table)


def _forms(items: Sequence[WorkItem]) -> tuple[Form, ...]:
    return tuple(dict.fromkeys(item.form for item in items))


def _source(items: Sequence[WorkItem]) -> Source:
    return code.single(items[0].form) if len(items) == 1 else code.batch(_forms(items))
