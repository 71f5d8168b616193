"""Matrix products with only a few rows, as in decoding. Reading the right operand once is all that they should cost.

So it is read where it lies, with no copy into panels. `dots` is for one whose columns are contiguous, such as a
`Linear`'s weight, and `sums` for one whose rows are. How threads divide the result changes no rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lockstep.kernels.cpu.panels import Tiling
from lockstep.native.ir import I8, I64, PTR, VOID, Function, Module, Reg, Variable

MOST_ROWS = 16
_STREAMS = 4  # columns that `dots` reads at once
_NEAR, _FAR = 768, 8192  # bytes ahead that each is fetched into the first- and the second-level cache
_BLOCK, _SPAN = 16, 4096  # `sums` takes so many steps of depth across so many columns, whose results stay in cache


class Operands(NamedTuple):
    """The routines' parameters. `right_pitch` is the stride along which the right operand is not contiguous."""

    left: Reg
    right: Reg
    out: Reg
    left_row: Reg
    left_step: Reg
    right_pitch: Reg
    out_row: Reg
    out_column: Reg
    rows: Reg
    columns: Reg
    depth: Reg
    adds: Reg


def _heights(tiling: Tiling) -> list[int]:
    """The numbers of rows that there are routines for."""
    return [height for height in (1, 2, 4, 8) if height <= tiling.rows]


def write(module: Module, tiling: Tiling) -> None:
    for name, write_one in (("dots", _write_dots), ("sums", _write_sums)):
        for height in _heights(tiling):
            f = module.function(f"{name}{height}", VOID, PTR, PTR, PTR, *[I64] * (len(Operands._fields) - 3))
            write_one(f, Operands(*f.parameters), tiling, height)


def call(name: str, operands: Operands, tiling: Tiling) -> None:
    """Call the lowest routine that has room for all the rows, or else the highest."""
    f, heights = operands.rows.function, _heights(tiling)
    for height in heights:
        with f.when(
            (operands.rows > height // 2) & (operands.rows <= (MOST_ROWS if height == heights[-1] else height))
        ):
            f.call(f"{name}{height}", VOID, *operands)


@contextmanager
def _row_groups(f: Function, m: Operands, tiling: Tiling, height: int) -> Iterator[tuple[Reg, list[Reg]]]:
    """Each group's first row, and where its rows start in the left operand. A short group repeats the last row."""
    with f.loop(0, m.rows, height) as first:
        rows = [(first + each).intrinsic("smin", m.rows - 1) for each in range(height)]
        yield first, [m.left.at(tiling.element, row * m.left_row) for row in rows]


def _write_dots(f: Function, m: Operands, tiling: Tiling, height: int) -> None:
    """The columns of a tile lie far apart, so that each is part of one long pass through memory.

    The left operand's rows must be contiguous too, and at least a vector long.
    """
    element, lanes, vector = tiling.element, tiling.lanes, tiling.element.times(tiling.lanes)
    width = min(_STREAMS, tiling.rows * 2 // height)
    results, span = f.stack(element, height * width + lanes), (m.columns + (width - 1)) / width
    with f.loop(0, span) as start, _row_groups(f, m, tiling, height) as (first, rows):
        places = [(start + span * each).intrinsic("smin", m.columns - 1) for each in range(width)]
        columns = [m.right.at(tiling.stored, place * m.right_pitch) for place in places]
        sums = [Variable(f.constant(0, vector)) for _ in range(height * width)]

        def multiply(step: Reg, wanted: Reg | None = None) -> None:
            def masked(loaded: Reg) -> Reg:
                return loaded if wanted is None else wanted.select(loaded, 0)

            weights = [masked(tiling.load_right(column, lanes, step)) for column in columns]
            for at, row in enumerate(rows):
                factor = masked(row.load(vector, step))
                for weight, total in zip(weights, sums[at * width :], strict=False):
                    total.set(factor.intrinsic("fmuladd", weight, total.get()))

        with f.loop(0, m.depth & -lanes, lanes) as step:
            for column in columns:
                f.prefetch(column.at(tiling.stored, step).at(I8, _NEAR))
                f.prefetch(column.at(tiling.stored, step).at(I8, _FAR), locality=2)
            multiply(step)
        with f.when((rest := m.depth & (lanes - 1)) > 0):  # the last vector overlaps the one before
            multiply(m.depth - lanes, f.constant_vector(range(lanes), I64) >= lanes - rest)
        for at, totals in enumerate(_sums_of_lanes([total.get() for total in sums])):
            results.store(totals, at * lanes)
        with f.loop(0, (m.rows - first).intrinsic("smin", height)) as row:
            for each, place in enumerate(places):
                with f.when(start + span * each < m.columns):
                    target = m.out.at(element, (first + row) * m.out_row + place * m.out_column)
                    put(target, results.load(element, row * width + each), m.adds)


def _sums_of_lanes(vectors: list[Reg]) -> list[Reg]:
    """The sum of each vector's lanes, in order, packed into as few vectors as hold them."""
    lanes = vectors[0].type.lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(range(0, 2 * lanes, 2), b) + a.shuffle(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return vectors


def _write_sums(f: Function, m: Operands, tiling: Tiling, height: int) -> None:
    """The columns must be whole tiles, and contiguous in the result too."""
    element, vector = tiling.element, tiling.element.times(tiling.lanes)
    offsets = range(0, tiling.columns, tiling.lanes)
    with (
        f.loop(0, m.columns, _SPAN) as edge,
        f.loop(0, m.depth, _BLOCK) as start,
        f.loop(edge, (edge + _SPAN).intrinsic("smin", m.columns), tiling.columns) as column,
        _row_groups(f, m, tiling, height) as (first, rows),
    ):
        sums = [[Variable(f.constant(0, vector)) for _ in offsets] for _ in rows]
        with f.loop(start, (start + _BLOCK).intrinsic("smin", m.depth)) as step:
            line = m.right.at(tiling.stored, step * m.right_pitch + column)
            for offset in range(0, tiling.columns, 512 // tiling.stored.bits):
                f.prefetch(line.at(tiling.stored, m.right_pitch * _BLOCK + offset), locality=2)
            weights = [tiling.load_right(line, tiling.lanes, offset) for offset in offsets]
            for row, totals in zip(rows, sums, strict=True):
                factor = row.load(element, step * m.left_step)
                for weight, total in zip(weights, totals, strict=True):
                    total.set(factor.intrinsic("fmuladd", weight, total.get()))
        for at, totals in enumerate(sums):
            with f.when(first + at < m.rows):
                for offset, total in zip(offsets, totals, strict=True):
                    put(m.out.at(element, (first + at) * m.out_row + column + offset), total.get(), m.adds | start)


def put(target: Reg, value: Reg, adds: Reg) -> None:
    total = Variable(value)
    with target.function.when(adds.test("ne", 0)):
        total.set(value + target.load(value.type))
    target.store(total.get())
