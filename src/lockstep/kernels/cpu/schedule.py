"""How a kernel runs on a CPU: its passes over a row, what it keeps between them, and how threads share it."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from math import prod

import torch

from lockstep.fuse.ir import Kernel, size_number
from lockstep.graph import sizes
from lockstep.graph.loops import MATH_OPS
from lockstep.graph.sizes import Size, hint

BLOCK = 4096
"""Elements of a long row in one unit of work."""

COLUMNS = 64
"""Elements of every row in one unit of a scatter that is shared by columns."""

WRITES = ("store", "store_if", "scatter", "accumulate")

_MATH_COST = 16
_FILLS_REGISTERS = 64
_WORTH_KEEPING = 6  # the cost from which a value is kept for a later pass and not computed again
_SCRATCH_BYTES = 1 << 18
_WORK_PER_THREAD = 1 << 17  # elements times cost. Less takes about as long as waking a thread.
_NEVER_SHARED = 1 << 60
_FEWEST_THREADS_BY_COLUMNS = 4  # Two lose more than they gain, since the kernels around a scatter share by rows.


class Varies(IntEnum):
    NEVER = 0
    BY_ROW = 1
    BY_ELEMENT = 2


class Schedule:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.varies: list[Varies] = []
        self.after: list[int] = []  # how many passes must finish before an instruction can run
        first_inner = len(kernel.outer) + 1 if kernel.inner else 0
        for instruction in kernel.body:
            varies = max((self.varies[arg] for arg in instruction.args), default=Varies.NEVER)
            after = max((self.after[arg] for arg in instruction.args), default=0)
            if instruction.op == "reduce":
                varies, after = Varies.BY_ROW, after + 1
            elif instruction.op in WRITES or any(instruction.strides[first_inner:]):
                varies = Varies.BY_ELEMENT
            elif instruction.op == "store_row" or any(instruction.strides):
                varies = max(varies, Varies.BY_ROW)
            self.varies.append(varies)
            self.after.append(after)
        self.cost = sum(map(self._own_cost, range(len(kernel.body))))
        divisible = len(kernel.inner) == 1 and not kernel.has("reduce", "store_row") and hint(kernel.width) >= 2 * BLOCK
        self.in_blocks = divisible
        self.by_columns = kernel.serial and not kernel.in_slabs and _keeps_to_columns(kernel)

    @cached_property
    def passes(self) -> list[list[int]]:
        """For each pass, the instructions that it exists for. Writes wait for the last, so they may be in place."""
        body = self.kernel.body
        goals = {n: self.after[n] - 1 for n, instruction in enumerate(body) if instruction.op == "reduce"}
        effects = [
            n for n, each in enumerate(body) if each.op in (*WRITES, "check") and self.varies[n] is Varies.BY_ELEMENT
        ]
        last = max([*goals.values(), *(self.after[n] for n in effects)], default=-1)
        goals |= dict.fromkeys(effects, last)
        return [[n for n, number in goals.items() if number == each] for each in range(last + 1)]

    @cached_property
    def kept(self) -> dict[int, int]:
        """The values that go to a scratch row, and the pass that puts each there."""
        body, first_pass, kept = self.kernel.body, dict[int, int](), dict[int, int]()
        if type(self.kernel.width) is Size:
            return {}
        room = _SCRATCH_BYTES
        for number, goals in enumerate(self.passes):
            pending, seen = [arg for goal in goals for arg in body[goal].args], set()
            while pending:
                value = pending.pop()
                if value in seen or value in kept or self.varies[value] is not Varies.BY_ELEMENT:
                    continue
                seen.add(value)
                size = self.kernel.width * max(body[value].dtype.itemsize, 4)
                if (
                    first_pass.setdefault(value, number) < number
                    and size <= room
                    and self._cost_again(value, kept) >= _WORTH_KEEPING
                ):
                    kept[value], room = first_pass[value], room - size
                else:
                    pending += body[value].args
        return kept

    def _own_cost(self, number: int) -> int:
        instruction = self.kernel.body[number]
        if self.varies[number] is not Varies.BY_ELEMENT and instruction.op != "reduce":
            return 0
        scattered = instruction.op == "load" and instruction.strides[-1] not in (0, 1)
        return _MATH_COST if instruction.op in MATH_OPS or scattered else 1

    def _cost_again(self, number: int, kept: dict[int, int]) -> int:
        pending, seen = [number], set()
        while pending:
            if (value := pending.pop()) not in seen and self.varies[value] is Varies.BY_ELEMENT:
                seen.add(value)
                pending += () if value in kept else self.kernel.body[value].args
        return sum(1 if value in kept else self._own_cost(value) for value in seen)

    def lanes(self, vector_bits: int) -> int:
        """Lanes in the main loops. Several registers' worth hide the latency of a reduction or a polynomial."""
        lanes = vector_bits // 32
        if self.kernel.inner and type(self.kernel.inner[-1]) is Size:
            return lanes  # what is left of each row is done an element at a time
        per_pass = self.cost / max(len(self.passes), 1)
        lanes *= (4 if per_pass < 8 else 2 if per_pass < 30 else 1) if self.kernel.has("reduce") else 1
        if self.kernel.has("exp", "erf", "tanh") and not self.kernel.has("reduce") and per_pass < _FILLS_REGISTERS:
            lanes *= 2
        while self.kernel.inner and lanes > self.kernel.inner[-1]:
            lanes //= 2
        return lanes

    def split(self, length: int, bands: int, *numbers: int) -> tuple[int, int]:
        """The units of work in a launch with this length, bands and sizes, and the fewest worth giving a thread."""
        kernel = self.kernel
        rows, width = (
            sizes.evaluate(size.terms, lambda each: numbers[size_number(each)]) if type(size) is Size else size
            for size in (length * prod(kernel.outer), kernel.width)
        )
        elements, blocks = rows * width, -(-width // BLOCK) if self.in_blocks else 1
        units = (bands or rows) * blocks if kernel.inner else -(-rows // BLOCK)
        if self.by_columns:
            units = -(-width // COLUMNS)
        elif kernel.in_slabs and kernel.inner:
            units = length
        by_columns = self.by_columns and torch.get_num_threads() >= _FEWEST_THREADS_BY_COLUMNS
        if kernel.serial and not kernel.in_slabs and not by_columns:
            return units, _NEVER_SHARED
        return units, max(1, _WORK_PER_THREAD * units // max(elements * self.cost, elements, 1))


def _keeps_to_columns(kernel: Kernel) -> bool:
    """Whether a scatter moves only by whole rows, so that each column can be done apart, in the same order."""
    width = kernel.width
    if len(kernel.inner) != 1 or type(width) is Size or width < 2 * COLUMNS or not kernel.has("scatter"):
        return False
    whole: list[bool] = []  # whether each instruction's value is a multiple of the width
    for op, dtype, args, _, _, detail in kernel.body:
        if op == "const":
            whole.append(not dtype.is_floating_point and int(detail) % width == 0)
        elif op in ("add", "sub", "where"):
            whole.append(whole[args[-2]] and whole[args[-1]])
        else:
            whole.append(op == "mul" and any(whole[arg] for arg in args))
    return all(
        each.strides[-1] == 1
        and all(type(stride) is int and stride % width == 0 for stride in each.strides[:-1])
        and all(whole[shift] for shift in each.args[1:])
        for each in kernel.body
        if each.op == "scatter"
    )
