"""The inner parts of a matrix product: tables of offsets, copies into panels, and the tile that stays in registers.

An *axis* is the rows, columns, depth or batch of a product, and may be made of several dimensions. It is described by
its number of dimensions and then, innermost first, each one's size and its strides in the left, right and result.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import torch

from lockstep.kernels.cpu import lookahead
from lockstep.kernels.cpu.elements import IN_MEMORY, from_memory
from lockstep.native.ir import F32, I16, I32, I64, PTR, VOID, Module, Reg, Type, Variable

LEFT, RIGHT, OUT = range(3)
TABLE_SLACK = 32  # entries past a table's end, which repeat its last so that a whole panel can always be read
_MOST_DIMS = 8
UNROLL = 4


class Left(IntEnum):
    """How a tile reads the left operand."""

    PANEL = 0
    STEPS = 1  # where it lies, with an offset for each step of depth
    RUNS = 2  # the same, where each `UNROLL` steps are contiguous


class Tiling(NamedTuple):
    """A tile is `rows` by one or two vectors of `lanes`. The right operand's `dtype` may be narrower than `element`.

    With a `pairing` of 2 both operands are bfloat16, and each element of a panel holds two steps of depth. With
    `by_lane` the CPU multiplies by one lane of a register, as NEON does, so rows' factors are loaded as whole vectors.
    """

    element: Type
    lanes: int
    rows: int
    dtype: torch.dtype
    pairing: int = 1
    by_lane: bool = False

    def words(self, depth: Reg) -> Reg:
        """How many elements of a panel hold so many steps of depth."""
        return depth if self.pairing == 1 else (depth + 1) >> 1

    @property
    def stored(self) -> Type:
        return IN_MEMORY[self.dtype]

    def load_right(self, address: Reg, lanes: int, index: Reg | int = 0) -> Reg:
        return from_memory(address.load(self.stored.times(lanes), index), self.dtype)

    @property
    def reads_in_place(self) -> bool:
        """Whether a tile can take the left operand an element at a time, from where it lies."""
        return self.pairing == 1 and not self.by_lane

    @property
    def stored_left(self) -> Type:
        return self.stored if self.pairing == 2 else self.element

    @property
    def columns(self) -> int:
        return 2 * self.lanes

    @property
    def row_pitch(self) -> int:
        return -(-self.rows // 4) * 4

    @property
    def piece(self) -> int:
        """Columns packed at once. Reading more streams than the cache has ways would evict them."""
        return max(min(self.lanes, 8), 4)


def write_offsets(module: Module) -> None:
    """`offsets(table, axis, operand, start, count)` lists where `count` steps along an axis lie in an operand."""
    f = module.function("offsets", VOID, PTR, PTR, I64, I64, I64)
    table, axis, operand, start, count = f.parameters
    dims, digits = axis.load(I64), f.stack(I64, _MOST_DIMS)

    def size(dim: Reg) -> Reg:
        return axis.load(I64, dim * 4 + 1).intrinsic("smax", 1)  # a measured depth may be 0

    def stride(dim: Reg) -> Reg:
        return axis.load(I64, dim * 4 + operand + 2)

    rest, offset, done = Variable(start), Variable(f.constant(0)), Variable(f.constant(0))
    with f.loop(0, dims) as dim:
        digit, laps = Variable(rest.get()), Variable(f.constant(0))
        with f.when(rest.get() >= size(dim)):
            laps.set(rest.get() / size(dim))
            digit.set(rest.get() - laps.get() * size(dim))
        digits.store(digit.get(), dim)
        offset.set(offset.get() + digit.get() * stride(dim))
        rest.set(laps.get())
    first = f.constant(0)
    step = stride(first)
    steps = f.constant_vector(range(4), I64) * step
    with f.forever() as finished:
        run = (size(first) - digits.load(I64)).intrinsic("smin", count - done.get())
        with f.loop(0, run, 4) as index:
            table.store(steps + (offset.get() + index * step), done.get() + index)
        done.set(done.get() + run)
        f.exit_unless(done.get() < count, finished)
        offset.set(offset.get() - digits.load(I64) * step)
        digits.store(first)
        carrying = Variable(f.constant(1))
        with f.forever() as carried:
            dim = carrying.get()
            advanced = digits.load(I64, dim) + 1
            digits.store(advanced, dim)
            offset.set(offset.get() + stride(dim))
            f.exit_unless(advanced >= size(dim), carried)
            offset.set(offset.get() - advanced * stride(dim))
            digits.store(first, dim)
            carrying.set(dim + 1)
    table.store(table.load(I64, (count - 1).intrinsic("smax", 0)).splat(TABLE_SLACK), count)


def consecutive(table: Reg, count: int) -> Reg:
    """Whether a table's first `count` offsets go up by one."""
    f = table.function
    first, wrong = table.load(I64), f.constant(0, I64.times(min(count, 4)))
    for start in sorted({*range(0, count - 3, 4), max(count - 4, 0)}):
        expected = f.constant_vector(range(start, start + wrong.type.lanes), I64) + first
        wrong |= table.load(wrong.type, start) ^ expected
    return wrong.reinterpret(Type(f"i{64 * wrong.type.lanes}")).test("eq", 0)


def write_pack(module: Module, name: str, tiling: Tiling, width: int, is_narrow: bool) -> None:
    """`name(panel, pitch, matrix, across, along, depth)` copies `width` offsets `across` by `depth` offsets `along`.

    The panel gets one group of `width` for each step of depth, or pair of steps, `pitch` elements apart.
    """
    f = module.function(name, VOID, PTR, I64, PTR, PTR, PTR, I64)
    panel, pitch, matrix, across, along, depth = f.parameters
    element, pairing = tiling.element, tiling.pairing
    stored = tiling.stored if is_narrow else element

    def run(line: Reg, lanes: int, offset: Reg) -> Reg:
        """Consecutive elements as the panel holds them."""
        if pairing == 2 or not is_narrow:
            return line.at(stored, offset).load(element.times(lanes))
        return tiling.load_right(line, lanes, offset)

    def at_step(line: Reg, lanes: int, step: Reg) -> Reg:
        if pairing == 1:
            return run(line, lanes, along.load(I64, step))
        low, high = (line.load(I16.times(lanes), along.load(I64, step + n)).cast("zext", I32) for n in range(2))
        return (low | (step + 1 < depth).select(high << 16, 0)).cast("bitcast", F32)

    with f.when(consecutive(across, width)):
        first = matrix.at(stored, across.load(I64))
        with f.loop(0, depth, pairing) as step:
            panel.store(at_step(first, width, step), tiling.words(step) * pitch)
        f.leave()
    lines = [matrix.at(stored, across.load(I64, lane)) for lane in range(width)]
    done, ahead = Variable(f.constant(0)), [pitch * steps for steps in range(4)]
    with f.forever() as finished:
        step = done.get()
        target = panel.at(element, tiling.words(step) * pitch)
        f.exit_unless(step < depth, finished)
        whole = (step + 4 * pairing <= depth) & consecutive(along.at(I64, step), 4 * pairing)
        with f.when(whole):
            offset = along.load(I64, step)
            for distance, group in zip(ahead, _transposed([run(line, 4, offset) for line in lines]), strict=True):
                target.store(group, distance)
            done.set(step + 4 * pairing)
        with f.when(~whole):
            target.store(f.vector([at_step(line, 1, step) for line in lines]))
            done.set(step + pairing)


def _transposed(quads: list[Reg]) -> list[Reg]:
    """Four vectors, of which the i-th has each quad's i-th element. No shuffle leaves its own four lanes."""
    quads = quads + quads[-1:] * (-len(quads) % 4)
    width = len(quads)
    a, b, c, d = (_joined(quads[start::4]) for start in range(4))

    def mixed(first: Reg, second: Reg, picks: tuple[int, ...]) -> Reg:
        return first.shuffle(
            [base + pick % 4 + width * (pick // 4) for base in range(0, width, 4) for pick in picks], second
        )

    halves = [[mixed(*pair, picks) for pair in ((a, b), (c, d))] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(near, far, picks) for near, far in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _joined(parts: list[Reg]) -> Reg:
    whole = parts[0]
    for part in parts[1:]:
        lanes = whole.type.lanes
        whole = whole.shuffle(range(lanes + 4), part.shuffle([lane % 4 for lane in range(lanes)]))
    return whole


def write_tile(module: Module, name: str, tiling: Tiling, vectors: int, kind: Left = Left.PANEL) -> None:
    """`name(left, right, depth, left's rows, its steps, result, its rows, height, whether to add to it, lookahead)`.

    Rows and steps are tables of offsets. A panel needs none.
    """
    f = module.function(name, VOID, PTR, PTR, I64, PTR, PTR, PTR, PTR, I64, I64, PTR)
    left, right, depth, left_rows, steps, out, offsets, rows, adds, ahead = f.parameters
    element, lanes = tiling.element, tiling.lanes
    vector = element.times(lanes)
    for row in range(tiling.rows):
        for lane in (0, vectors * lanes - 1):
            f.prefetch(out.at(element, offsets.load(I64, row) + lane))
    sums = [[Variable(f.constant(0, vector)) for _ in range(vectors)] for _ in range(tiling.rows)]
    lines = [left.at(element, left_rows.load(I64, row)) for row in range(tiling.rows) if kind is not Left.PANEL]

    def multiplied(factor: Reg, column: Reg, total: Reg) -> Reg:
        if tiling.pairing == 1:
            return factor.intrinsic("fmuladd", column, total)
        pairs = (each.reinterpret(Type("bfloat", 2 * lanes)) for each in (column, factor))
        return f.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}", vector, total, *pairs)

    def factors(step: Reg, later: int) -> Iterator[Reg]:
        if kind is not Left.PANEL:
            in_run = later if kind is Left.RUNS else 0
            offset = steps.at(I64, step).load(I64, later - in_run)
            yield from (line.at(element, offset).load(element, in_run) for line in lines)
            return
        panel, together = left.at(element, step * tiling.row_pitch), lanes if tiling.by_lane else 1
        for row in range(0, tiling.rows, together):
            yield from map(panel.load(element.times(together), later * tiling.row_pitch + row).lane, range(together))

    def multiply(step: Reg, later: int = 0) -> None:
        columns = right.at(element, step * tiling.columns)
        loaded = [columns.load(vector, later * tiling.columns + each * lanes) for each in range(vectors)]
        for totals, factor in zip(sums, factors(step, later), strict=False):
            for column, total in zip(loaded, totals, strict=True):
                total.set(multiplied(factor.splat(lanes), column, total.get()))

    fetch = lookahead.fetcher(ahead, depth / UNROLL)
    with f.loop(0, depth & -UNROLL, UNROLL) as step:
        fetch()
        for later in range(UNROLL):
            multiply(step, later)
    with f.loop(depth & -UNROLL, depth) as step:
        multiply(step)

    for row, totals in enumerate(sums):
        with f.when(rows <= row):
            f.leave()
        line = out.at(element, offsets.load(I64, row))
        with f.when(adds.test("ne", 0)):
            for each, total in enumerate(totals):
                total.set(total.get() + line.load(vector, each * lanes))
        for each, total in enumerate(totals):
            line.store(total.get(), each * lanes)
