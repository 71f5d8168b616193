"""Lockstep's own matrix product, for operands with any strides, and with several dimensions to an axis.

A block of the right operand is copied into panels that stay in the second-level cache. Strips of the left operand
pass over it a tile at a time, from where they lie if that suits the cache, while the next ones are fetched.
Threads divide the result and never the depth, so the bits don't depend on their number.
A product with only a few rows goes to `thin.py` instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from lockstep.graph.loops import Matmul
from lockstep.kernels.cpu import lookahead, panels, thin
from lockstep.kernels.cpu.panels import LEFT, OUT, RIGHT, TABLE_SLACK, Tiling
from lockstep.native.ir import I1, I8, I64, PTR, VOID, Module, Reg, Variable
from lockstep.native.scratch import Scratch

NAME = "product"

# The arguments, as 64-bit words: three addresses, each axis's length, whether to add to the result, the number of
# units, and the word at which each axis's description starts.
BATCH, ROWS, COLUMNS, DEPTH, ADDS, WORKERS, AXES = range(3, 10)
_FIRST_AXIS = AXES + 4
PLAIN_WORDS = _FIRST_AXIS + 4 * 5

_BLOCK_BYTES = 1 << 18
_DEPTH_BYTES = 1280
# Eager takes a few long sums as dot products, each in many parts. Short blocks round as little, and cost little there.
_FEW_RESULTS, _SHORT_DEPTH = 64, 48
_MOST_COLUMNS = 1024
_STRIP = 48
_LEAD = 3  # strips, during which the next block of the right operand is fetched
_CACHED = 1 << 16  # elements of an operand that is likely to be in the cache already
_WAYS, _WAY_BYTES = 8, 4096  # of the smallest first-level caches
_CHUNK = 16  # steps of depth that are packed across a whole block, where each is a row in memory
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


def write_plain(arguments: Reg, matrices: Sequence[tuple[Reg, ...]], sizes: Sequence[Reg], adds: Reg) -> None:
    """Fill in the arguments for one unit to do one product, from each matrix's address and two strides."""
    (left, left_row, left_depth), (right, right_depth, right_column), (out, out_row, out_column) = matrices
    strides = ((0, 0, 0), (left_row, 0, out_row), (0, right_column, out_column), (left_depth, right_depth, 0))
    axes = [[(size, *each)] for size, each in zip((1, *sizes), strides, strict=True)]
    for index, word in enumerate([left, right, out, *_words(axes, (1, *sizes), adds)]):
        arguments.at(I64, index).store(word if isinstance(word, Reg) else arguments.function.constant(word))


def _words(axes: Sequence[Sequence[tuple[Any, ...]]], lengths: Sequence[Any], adds: Any) -> list[Any]:
    starts, descriptions = [], list[Any]()
    for axis in axes:
        starts.append(_FIRST_AXIS + len(descriptions))
        descriptions += [len(axis), *(word for dim in axis for word in dim)]
    return [*lengths, adds, 1, *starts, *descriptions]


def _merged(axis: Sequence[Dim]) -> list[Dim]:
    """The fewest dimensions that make the same steps, innermost first."""
    dims: list[Dim] = []
    for size, *strides in reversed(axis):
        if dims and strides == [dims[-1][0] * stride for stride in dims[-1][1:]]:
            dims[-1] = (dims[-1][0] * size, *dims[-1][1:])
        elif size != 1:
            dims.append((size, *strides))
    return dims or [(1, 0, 0, 0)]


def write(module: Module, tiling: Tiling) -> None:
    panels.write_offsets(module)
    lookahead.write(module)
    panels.write_pack(module, "pack_left", tiling, tiling.rows, is_narrow=tiling.pairing == 2)
    panels.write_pack(module, "pack_right", tiling, tiling.piece, is_narrow=True)
    for vectors in _tile_widths(tiling):
        panels.write_tile(module, f"tile{vectors}", tiling, vectors)
        if tiling.reads_in_place:
            panels.write_tile(module, f"tile{vectors}_in_place", tiling, vectors, in_place=True)
    if tiling.pairing == 1:
        thin.write(module, tiling)
    _Block(module, tiling).write()
    _write_sharing(module, tiling)


def _tile_widths(tiling: Tiling) -> tuple[int, ...]:
    return (2, 1) if tiling.lanes >= tiling.piece else (2,)


def _parts(length: Reg, part: Reg | int) -> Reg:
    return (length + part - 1) / part


def _axis(arguments: Reg, word: int) -> Reg:
    return arguments.at(I64, arguments.load(I64, AXES + word - BATCH))


def _write_sharing(module: Module, tiling: Tiling) -> None:
    """Each unit takes whole matrices if they go round evenly, and otherwise the pieces that leave least to do."""
    f = module.function(NAME, VOID, I64, I64, PTR)
    first, end, arguments = f.parameters
    batch, rows, columns, workers = (arguments.load(I64, word) for word in (BATCH, ROWS, COLUMNS, WORKERS))
    with f.when((batch * rows * columns).test("eq", 0)):
        f.leave()
    pieces, down = Variable(f.constant(1)), Variable(f.constant(1))
    row_tiles, column_tiles = _parts(rows, tiling.rows), _parts(columns, tiling.columns)
    with f.when((workers > 1) & (batch < workers * 8)):
        with f.forever() as even:
            f.exit_unless((batch * pieces.get() % workers).test("ne", 0), even)
            pieces.set(pieces.get() + 1)
        least = Variable(f.constant(2**62))
        with f.loop(1, pieces.get() + 1) as count, f.when((pieces.get() % count).test("eq", 0)):
            height = _parts(row_tiles, count) * tiling.rows
            width = _parts(column_tiles, pieces.get() / count) * tiling.columns
            cost = height * width + (width + height * _parts(width, 256)) * _PACKING_COST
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
            f.call("offsets", VOID, table, _axis(arguments, BATCH), f.constant(operand), index, f.constant(1))
            element = (tiling.stored_left, tiling.stored, tiling.element)[operand]
            found.append(arguments.load(PTR, operand).at(element, table.load(I64)))
        return found

    zero = f.constant(0)
    with f.when((batch | workers).test("eq", 1)):  # the smallest products would notice the divisions
        f.call("block", VOID, arguments, *(arguments.load(PTR, n) for n in range(3)), zero, rows, zero, columns)
        f.leave()
    with f.loop(jobs * first / workers, jobs * end / workers) as job:
        piece = job % pieces.get()
        vertical = bounds(piece / across, down.get(), row_tiles, tiling.rows, rows)
        horizontal = bounds(piece % across, across, column_tiles, tiling.columns, columns)
        f.call("block", VOID, arguments, *matrices(job / pieces.get()), *vertical, *horizontal)


class _Block:
    """Writes `block(arguments, left, right, result, first row, end row, first column, end column)`."""

    def __init__(self, module: Module, tiling: Tiling) -> None:
        f = self.f = module.function("block", VOID, PTR, PTR, PTR, PTR, I64, I64, I64, I64)
        self.tiling, self.element = tiling, tiling.element
        self.arguments, self.matrices = f.parameters[0], f.parameters[1:4]
        itemsize = tiling.element.bits // 8
        most_words, self.room = _DEPTH_BYTES // itemsize, _BLOCK_BYTES // itemsize
        self.most_depth = most_words * tiling.pairing
        scratch = Scratch(f, inner=True)
        self.left_panels = scratch.take(tiling.element, _STRIP // tiling.rows * tiling.row_pitch * most_words)
        self.right_panels = scratch.take(tiling.element, self.room)
        self.ahead = lookahead.Lookahead(scratch)
        self.spare = f.stack(tiling.element, tiling.rows * tiling.columns)
        self.spare_rows = f.stack(I64, tiling.rows)
        self.unbroken = f.stack(I8, _MOST_COLUMNS)  # at each tile's first column: whether its rows are contiguous

    def _tables(self, axis: int, operands: tuple[int, ...], start: Reg, count: Reg, most: int) -> list[Reg]:
        f = self.f
        tables = [f.stack(I64, most + TABLE_SLACK) for _ in operands]
        for table, operand in zip(tables, operands, strict=True):
            f.call("offsets", VOID, table, _axis(self.arguments, axis), f.constant(operand), start, count)
        return tables

    def _evenly(self, length: Reg, most: Reg, multiple: int) -> Reg:
        """The size of the fewest equal blocks that cover `length`."""
        size = Variable(length.intrinsic("smax", 1))
        with self.f.when(length > most):
            size.set((_parts(length, _parts(length, most)) + (multiple - 1)) & -multiple)
        return size.get()

    def write(self) -> None:
        f, tiling = self.f, self.tiling
        first_row, end_row, first_column, end_column = f.parameters[4:]
        length, adding = self.arguments.load(I64, DEPTH), self.arguments.load(I64, ADDS)
        with f.when((first_row >= end_row) | (length.test("eq", 0) & adding.test("ne", 0))):
            f.leave()
        if tiling.pairing == 1:
            first_column = self._thin(first_row, end_row, first_column, end_column)
        with f.when(first_column >= end_column):
            f.leave()
        self.spare_rows.store(f.constant_vector(range(0, tiling.rows * tiling.columns, tiling.columns), I64))
        few = self.arguments.load(I64, ROWS) * self.arguments.load(I64, COLUMNS) <= _FEW_RESULTS
        thickness = self._evenly(length, few.select(f.constant(_SHORT_DEPTH), self.most_depth), 4 * tiling.pairing)
        fitting = (f.constant(self.room, I64) / tiling.words(thickness)).intrinsic(
            "smin", _MOST_COLUMNS
        ) & -tiling.columns
        breadth = self._evenly(end_column - first_column, fitting, tiling.columns)
        is_large = (end_row - first_row + end_column - first_column) * length > _CACHED
        with f.loop(first_column, end_column, breadth) as column:
            columns = breadth.intrinsic("smin", end_column - column)
            right_columns, out_columns = self._tables(COLUMNS, (RIGHT, OUT), column, columns, _MOST_COLUMNS)
            with f.loop(0, columns, tiling.columns) as index:
                table = out_columns.at(I64, index)
                whole = self._is_narrow(columns - index).select(
                    panels.consecutive(table, tiling.lanes), panels.consecutive(table, tiling.columns)
                )
                self.unbroken.store(whole.cast("zext", I8), index)
            with f.loop(0, length.intrinsic("smax", 1), thickness) as start:  # a product of no depth is zeros
                depth = thickness.intrinsic("smin", length - start)
                adds = adding | start
                left_steps, right_steps = self._tables(DEPTH, (LEFT, RIGHT), start, depth, self.most_depth)
                self._pack_right(right_columns, columns, right_steps, depth)
                in_place = self._reads_in_place(left_steps, depth)
                with f.loop(first_row, end_row, _STRIP) as row:
                    rows = (end_row - row).intrinsic("smin", _STRIP)
                    left_rows, out_rows = self._tables(ROWS, (LEFT, OUT), row, rows, _STRIP)
                    with f.when(~in_place):
                        self._pack_left(left_rows, rows, left_steps, depth)
                    with f.when(is_large):
                        self._look_ahead(row, column, breadth, start, thickness)
                        tiles = _parts(rows, tiling.rows) * _parts(columns, tiling.columns)
                        self.ahead.spread_over(tiles * (tiling.words(depth) / panels.UNROLL))
                    left = in_place, left_rows, left_steps
                    self._multiply(left, out_rows, rows, out_columns, columns, tiling.words(depth), adds)

    def _reads_in_place(self, steps: Reg, depth: Reg) -> Reg:
        """Steps that lie far apart would not stay in the cache, nor would too many rows in one of its sets."""
        if not self.tiling.reads_in_place:
            return self.f.constant(0, I1)
        span = steps.load(I64, (depth - 1).intrinsic("smax", 0)) - steps.load(I64)
        is_near = panels.consecutive(steps, 4) | (span < _CACHED // 2)
        if self.tiling.rows < _WAYS:
            return is_near
        pitch = _axis(self.arguments, ROWS).load(I64, 2 + LEFT) * (self.element.bits // 8)
        return is_near & (pitch & (_WAY_BYTES - 1)).test("ne", 0)

    def _look_ahead(self, row: Reg, column: Reg, breadth: Reg, start: Reg, thickness: Reg) -> None:
        """List the left operand's next strip, and in the last few strips a part of the right one's next block."""
        f, tiling, length = self.f, self.tiling, self.arguments.load(I64, DEPTH)
        first_row, end_row, _, end_column = f.parameters[4:]
        wraps, strips = start + thickness >= length, _parts(end_row - row, _STRIP)
        next_start, next_column = wraps.select(f.constant(0), start + thickness), wraps.select(column + breadth, column)

        def add(operand: int, axis: int, first: Reg, count: Reg, step: Reg, part: Reg, parts: Reg) -> None:
            depth = thickness.intrinsic("smin", length - step)
            (across,) = self._tables(axis, (operand,), first, count, _MOST_COLUMNS if axis == COLUMNS else _STRIP)
            (along,) = self._tables(DEPTH, (operand,), step, depth, self.most_depth)
            by_steps = panels.consecutive(across, 4)
            runs, within = by_steps.select(along, across), by_steps.select(across, along)
            low, high = (by_steps.select(depth, count) * edge / parts for edge in (part, part + 1))
            matrix = self.matrices[operand], (tiling.stored_left, tiling.stored)[operand]
            self.ahead.add(*matrix, runs.at(I64, low), high - low, within, by_steps.select(count, depth))

        self.ahead.clear()
        with f.when((strips > 1) | (next_column < end_column)):
            next_row, step = (strips > 1).select(row + _STRIP, first_row), (strips > 1).select(start, next_start)
            add(LEFT, ROWS, next_row, (end_row - next_row).intrinsic("smin", _STRIP), step, *map(f.constant, (0, 1)))
        with f.when((strips <= _LEAD) & (next_column < end_column)):
            parts = _parts(end_row - first_row, _STRIP).intrinsic("smin", _LEAD)
            columns = breadth.intrinsic("smin", end_column - next_column)
            add(RIGHT, COLUMNS, next_column, columns, next_start, parts - strips, parts)

    def _thin(self, first_row: Reg, end_row: Reg, first_column: Reg, end_column: Reg) -> Reg:
        """Do the columns that `thin` can, and return the first of the rest."""
        f, tiling, arguments = self.f, self.tiling, self.arguments
        axes = [_axis(arguments, word) for word in (ROWS, COLUMNS, DEPTH)]
        (left_row, _, out_row), (_, right_column, out_column), (left_step, right_step, _) = (
            [axis.load(I64, 2 + operand) for operand in (LEFT, RIGHT, OUT)] for axis in axes
        )
        depth, adds, rest = arguments.load(I64, DEPTH), arguments.load(I64, ADDS), Variable(first_column)
        is_plain = (axes[0].load(I64) | axes[1].load(I64) | axes[2].load(I64)).test("eq", 1)
        rows = arguments.load(I64, ROWS)
        with f.when(is_plain & (rows <= thin.MOST_ROWS) & (depth >= tiling.lanes)):
            left = self.matrices[LEFT].at(self.element, first_row * left_row)
            right = self.matrices[RIGHT].at(tiling.stored, first_column * right_column)
            out = self.matrices[OUT].at(self.element, first_row * out_row + first_column * out_column)

            def multiply(name: str, pitch: Reg, columns: Reg) -> None:
                words = left_row, left_step, pitch, out_row, out_column, end_row - first_row, columns, depth, adds
                thin.call(name, thin.Operands(left, right, out, *words), tiling)
                rest.set(first_column + columns)

            is_deep = depth >= rows * rows  # or adding up each result's lanes costs more than packing does
            with f.when(by_columns := left_step.test("eq", 1) & right_step.test("eq", 1) & is_deep):
                multiply("dots", right_column, end_column - first_column)
            with f.when(~by_columns & right_column.test("eq", 1) & out_column.test("eq", 1)):
                multiply("sums", right_step, (end_column - first_column) & -tiling.columns)
        return rest.get()

    def _is_narrow(self, remaining: Reg) -> Reg:
        return remaining <= (self.tiling.lanes if 1 in _tile_widths(self.tiling) else 0)

    def _chunk(self, across: Reg, depth: Reg) -> Reg:
        return panels.consecutive(across, 4).select(self.f.constant(_CHUNK * self.tiling.pairing), depth)

    def _pack_right(self, across: Reg, columns: Reg, along: Reg, depth: Reg) -> None:
        f, tiling = self.f, self.tiling
        chunk = self._chunk(across, depth)
        with f.loop(0, depth, chunk) as step, f.loop(0, columns, tiling.columns) as column:
            pitch = self._is_narrow(columns - column).select(f.constant(tiling.lanes), tiling.columns)
            with f.loop(0, pitch, tiling.piece) as lane:
                panel = self.right_panels.at(
                    self.element, column * tiling.words(depth) + tiling.words(step) * pitch + lane
                )
                source = (self.matrices[RIGHT], across.at(I64, column + lane), along.at(I64, step))
                f.call("pack_right", VOID, panel, pitch, *source, chunk.intrinsic("smin", depth - step))

    def _left_panel(self, row: Reg, depth: Reg) -> Reg:
        return self.left_panels.at(self.element, row / self.tiling.rows * self.tiling.row_pitch * depth)

    def _pack_left(self, across: Reg, rows: Reg, along: Reg, depth: Reg) -> None:
        f, pitch = self.f, self.f.constant(self.tiling.row_pitch)
        chunk = self._chunk(across, depth)
        with f.loop(0, depth, chunk) as step, f.loop(0, rows, self.tiling.rows) as row:
            panel = self._left_panel(row, self.tiling.words(depth)).at(self.element, self.tiling.words(step) * pitch)
            source = (self.matrices[LEFT], across.at(I64, row), along.at(I64, step))
            f.call("pack_left", VOID, panel, pitch, *source, chunk.intrinsic("smin", depth - step))

    def _multiply(
        self, left: Sequence[Reg], out_rows: Reg, rows: Reg, out_columns: Reg, columns: Reg, depth: Reg, adds: Reg
    ) -> None:
        """A tile whose rows are not contiguous in the result is computed aside, and moved an element at a time."""
        f, tiling, out = self.f, self.tiling, self.matrices[OUT]
        in_place, left_rows, left_steps = left
        with f.loop(0, rows, tiling.rows) as row, f.loop(0, columns, tiling.columns) as column:
            height, width = (rows - row).intrinsic("smin", tiling.rows), columns - column
            direct = self.unbroken.load(I8, column).test("ne", 0)
            target = direct.select(out.at(self.element, out_columns.load(I64, column)), self.spare)
            lines = direct.select(out_rows.at(I64, row), self.spare_rows)
            narrow = self._is_narrow(width)
            right = self.right_panels.at(self.element, column * depth)
            common = right, depth, target, lines, height, direct.select(adds, 0), self.ahead.words
            for vectors in _tile_widths(tiling):
                with f.when(narrow if vectors == 1 else ~narrow):
                    with f.when(~in_place):
                        f.call(f"tile{vectors}", VOID, *common, self._left_panel(row, depth))
                    if tiling.reads_in_place:
                        with f.when(in_place):
                            tables = left_rows.at(I64, row), left_steps
                            f.call(f"tile{vectors}_in_place", VOID, *common, self.matrices[LEFT], *tables)
            with f.when(~direct), f.loop(0, height) as line:
                start = out.at(self.element, out_rows.load(I64, row + line))
                with f.loop(0, width.intrinsic("smin", tiling.columns)) as lane:
                    offset = out_columns.load(I64, column + lane)
                    value = Variable(self.spare.load(self.element, line * tiling.columns + lane))
                    with f.when(adds.test("ne", 0)):
                        value.set(value.get() + start.load(self.element, offset))
                    start.store(value.get(), offset)
