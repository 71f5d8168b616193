"""Lockstep's own matrix product, for operands with any strides, and with several dimensions to an axis.

Threads divide the result and never the depth, so the bits don't depend on their number. `blocks.py` does their parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from lockstep.graph.loops import Matmul
from lockstep.kernels.cpu import offers
from lockstep.kernels.cpu.panels import LEFT, OUT, RIGHT, TABLE_SLACK, Tiling
from lockstep.native.ir import I64, PTR, VOID, Module, Reg, Variable

NAME = "product"

# The arguments, as 64-bit words: three addresses, each axis's length, whether to add to the result, the number of
# units, the board if they share one, room for this one's offer, the caller's own lookahead if it has one, and the word
# at which each axis's description starts.
BATCH, ROWS, COLUMNS, DEPTH, ADDS, WORKERS, BOARD, OFFER, AHEAD, AXES = range(3, 13)
_FIRST_AXIS = AXES + 4
PLAIN_WORDS = _FIRST_AXIS + 4 * 5

_PACKING_COST = 8  # of one element, in multiplications
_WORK_PER_THREAD = 1 << 18  # multiplications

Dim = tuple[int, ...]  # a size and three strides


def describe(node: Matmul) -> list[int]:
    """The arguments that follow the three addresses."""
    axes = [_merged(axis) for axis in node.axes()]
    lengths = [prod(dim[0] for dim in axis) for axis in axes]
    return _words(axes, lengths, int(node.onto is not None))


def threads_worth_waking(batch: int, rows: int, columns: int, depth: int) -> int:
    """A few rows take as long as reading the right operand does."""
    return batch * max(rows, _PACKING_COST // 2) * columns * depth // _WORK_PER_THREAD


def write_plain(
    arguments: Reg, matrices: Sequence[tuple[Reg, ...]], sizes: Sequence[Reg], adds: Reg, ahead: Reg
) -> None:
    """Fill in the arguments for one unit to do one product, from each matrix's address and two strides."""
    (left, left_row, left_depth), (right, right_depth, right_column), (out, out_row, out_column) = matrices
    strides = ((0, 0, 0), (left_row, 0, out_row), (0, right_column, out_column), (left_depth, right_depth, 0))
    axes = [[(size, *each)] for size, each in zip((1, *sizes), strides, strict=True)]
    for index, word in enumerate([left, right, out, *_words(axes, (1, *sizes), adds, ahead)]):
        arguments.at(I64, index).store(word if isinstance(word, Reg) else arguments.function.constant(word))


def _words(axes: Sequence[Sequence[tuple[Any, ...]]], lengths: Sequence[Any], adds: Any, ahead: Any = 0) -> list[Any]:
    starts, descriptions = [], list[Any]()
    for axis in axes:
        starts.append(_FIRST_AXIS + len(descriptions))
        descriptions += [len(axis), *(word for dim in axis for word in dim)]
    return [*lengths, adds, 1, 0, 0, ahead, *starts, *descriptions]


def _merged(axis: Sequence[Dim]) -> list[Dim]:
    """The fewest dimensions that make the same steps, innermost first."""
    dims: list[Dim] = []
    for size, *strides in reversed(axis):
        if dims and strides == [dims[-1][0] * stride for stride in dims[-1][1:]]:
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        elif size != 1:
            dims.append((size, *strides))
    return dims or [(1, 0, 0, 0)]


def parts(length: Reg, part: Reg | int) -> Reg:
    return (length + part - 1) / part


def axis_of(arguments: Reg, word: int) -> Reg:
    return arguments.at(I64, arguments.load(I64, AXES + word - BATCH))


def write(module: Module, tiling: Tiling) -> None:
    """A *job* is a whole matrix if those go round evenly, and otherwise one of the pieces that leave least to do."""
    offers.write(module, tiling.rows)
    f = module.function(NAME, VOID, I64, I64, PTR)
    first, end, arguments = f.parameters
    batch, rows, columns, workers = (arguments.load(I64, word) for word in (BATCH, ROWS, COLUMNS, WORKERS))
    with f.when((batch * rows * columns).test("eq", 0)):
        f.leave()
    pieces, down = Variable(f.constant(1)), Variable(f.constant(1))
    row_tiles, column_tiles = parts(rows, tiling.rows), parts(columns, tiling.columns)
    with f.when((workers > 1) & (batch < workers * 8)):
        with f.forever() as even:
            f.exit_unless((batch * pieces.get() % workers).test("ne", 0), even)
            pieces.set(pieces.get() + 1)
        least = Variable(f.constant(2**62))
        with f.loop(1, pieces.get() + 1) as count, f.when((pieces.get() % count).test("eq", 0)):
            height = parts(row_tiles, count) * tiling.rows
            width = parts(column_tiles, pieces.get() / count) * tiling.columns
            cost = height * width + (width + height * parts(width, 256)) * _PACKING_COST
            with f.when(cost < least.get()):
                least.set(cost)
                down.set(count)
    jobs, across = batch * pieces.get(), pieces.get() / down.get()
    table = f.stack(I64, 4 + TABLE_SLACK)

    def bounds(part: Reg, count: Reg, tiles: Reg, size: int, length: Reg) -> list[Reg]:
        return [(tiles * edge / count * size).intrinsic("smin", length) for edge in (part, part + 1)]

    def matrices(index: Reg) -> list[Reg]:
        found = []
        for operand in (LEFT, RIGHT, OUT):
            f.call("offsets", VOID, table, axis_of(arguments, BATCH), f.constant(operand), index, f.constant(1))
            element = (tiling.stored_left, tiling.stored, tiling.element)[operand]
            found.append(arguments.load(PTR, operand).at(element, table.load(I64)))
        return found

    zero = f.constant(0)
    with f.when((batch | workers).test("eq", 1)):  # the smallest products would notice the divisions
        f.call("block", VOID, arguments, *(arguments.load(PTR, n) for n in range(3)), zero, rows, zero, columns)
        f.leave()
    is_shared, unshared = arguments.load(I64, BOARD).test("ne", 0) & (workers > 1), f.stack(I64, offers.WORDS)
    unshared.store(zero, offers.LOCK)
    board = is_shared.select(arguments.load(PTR, BOARD), unshared)
    seat = offers.Seat(board, is_shared.select(first, 0), is_shared.select(workers, 1), arguments.load(I64, OUT))
    with offers.jobs(seat, jobs * first / workers, jobs * end / workers) as own:
        arguments.store(is_shared.select(own.words, 0), OFFER)
        job = own[offers.JOB]
        piece = job % pieces.get()
        top, bottom = bounds(piece / across, down.get(), row_tiles, tiling.rows, rows)
        vertical = top.intrinsic("smax", own[offers.FIRST]), bottom.intrinsic("smin", own[offers.END])
        horizontal = bounds(piece % across, across, column_tiles, tiling.columns, columns)
        f.call("block", VOID, arguments, *matrices(job / pieces.get()), *vertical, *horizontal)
