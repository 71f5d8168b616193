"""One thread's part of a matrix product.

A block of the right operand stays in the second-level cache, and strips of the left one pass over it a tile at a time,
while the next ones are fetched. Both are copied into panels, unless the left one suits the cache where it lies.
A product with only a few rows goes to `thin.py` instead.
"""

from __future__ import annotations

from lockstep.kernels.cpu import lookahead, offers, panels, thin
from lockstep.kernels.cpu.panels import LEFT, OUT, RIGHT, TABLE_SLACK, Left, Tiling
from lockstep.kernels.cpu.products import ADDS, AHEAD, COLUMNS, DEPTH, OFFER, ROWS, axis_of, parts
from lockstep.native.ir import I8, I64, PTR, VOID, Module, Reg, Variable
from lockstep.native.scratch import Scratch

_BLOCK_BYTES = 1 << 18
_DEPTH_BYTES = 1280
_NEON_DEPTH_BYTES = 512  # on ARM eager sums a convolution's gradient an image at a time, so it rounds less
# Eager takes a few long sums as dot products, each in many parts. Short blocks round as little, and cost little there.
_FEW_RESULTS, _SHORT_DEPTH = 64, 48
_NARROWEST_SUMS = 16  # columns. Fewer get the short blocks, even where vectors are narrow enough for `thin`
_MOST_COLUMNS = 1024
_STRIP = 48
_LEAD = 3  # strips, during which the next block of the right operand is fetched
_CACHED = 1 << 16  # elements of an operand that is likely to be in the cache already
_WAY_BYTES = 4096  # rows so far apart compete for one set of the first-level cache
_CHUNK = 16  # steps of depth that are packed across a whole block, where each is a row in memory
_NEAR = 1 << 15  # elements from the first step of depth to the last


def write(module: Module, tiling: Tiling) -> None:
    panels.write_offsets(module)
    panels.write_pack(module, "pack_left", tiling, tiling.rows, is_narrow=tiling.pairing == 2)
    panels.write_pack(module, "pack_right", tiling, tiling.piece, is_narrow=True)
    for vectors in _tile_widths(tiling):
        for kind in _kinds(tiling, vectors):
            panels.write_tile(module, f"tile{vectors}_{kind.name}", tiling, vectors, kind)
    if tiling.pairing == 1:
        thin.write(module, tiling)
    _Block(module, tiling).write()


def _tile_widths(tiling: Tiling) -> tuple[int, ...]:
    return (2, 1) if tiling.lanes >= tiling.piece else (2,)


def _kinds(tiling: Tiling, vectors: int) -> list[Left]:
    """A narrow tile is too rare to repay compiling the last, for which the one before can stand in."""
    return [*Left][: vectors + 1 if tiling.reads_in_place else 1]


class _Block:
    """Writes `block(arguments, left, right, result, first row, end row, first column, end column)`."""

    def __init__(self, module: Module, tiling: Tiling) -> None:
        f = self.f = module.function("block", VOID, PTR, PTR, PTR, PTR, I64, I64, I64, I64)
        self.tiling, self.element = tiling, tiling.element
        self.arguments, self.matrices = f.parameters[0], f.parameters[1:4]
        itemsize = tiling.element.bits // 8
        depth_bytes = _NEON_DEPTH_BYTES if tiling.by_lane else _DEPTH_BYTES
        most_words, self.room = depth_bytes // itemsize, _BLOCK_BYTES // itemsize
        self.most_depth = most_words * tiling.pairing
        scratch = Scratch(f, inner=True)
        self.left_panels = scratch.take(tiling.element, _STRIP // tiling.rows * tiling.row_pitch * most_words)
        self.right_panels = scratch.take(tiling.element, self.room)
        self.ahead = lookahead.Lookahead(scratch)
        self.ahead.clear()
        self.is_led = self.arguments.load(I64, AHEAD).test("ne", 0)
        self.fetched = self.is_led.select(self.arguments.load(PTR, AHEAD), self.ahead.words)
        self.spare = f.stack(tiling.element, tiling.rows * tiling.columns)
        self.spare_rows = f.stack(I64, tiling.rows)
        self.unbroken = f.stack(I8, _MOST_COLUMNS)  # at each tile's first column: whether its rows are contiguous

    def _table(self, axis: int, operand: int, start: Reg, count: Reg) -> Reg:
        most = {ROWS: _STRIP, COLUMNS: _MOST_COLUMNS, DEPTH: self.most_depth}[axis]
        table = self.f.stack(I64, most + TABLE_SLACK)
        self.f.call("offsets", VOID, table, axis_of(self.arguments, axis), self.f.constant(operand), start, count)
        return table

    def _evenly(self, length: Reg, most: Reg, multiple: int) -> Reg:
        """The size of the fewest equal blocks that cover `length`."""
        size = Variable(length.intrinsic("smax", 1))
        with self.f.when(length > most):
            size.set((parts(length, parts(length, most)) + (multiple - 1)) & -multiple)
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
        thickness = self._evenly(
            length, few.select(f.constant(_SHORT_DEPTH), self.most_depth), panels.UNROLL * tiling.pairing
        )
        fitting = (f.constant(self.room) / tiling.words(thickness)).intrinsic("smin", _MOST_COLUMNS) & -tiling.columns
        breadth = self._evenly(end_column - first_column, fitting, tiling.columns)
        is_large = (end_row - first_row + end_column - first_column) * length > _CACHED
        self.rows = offers.Rows(self.arguments.load(PTR, OFFER), first_row, end_row)
        at_column, at_step, steps = Variable(first_column), Variable(f.constant(0)), length.intrinsic("smax", 1)
        with f.when(self.rows.is_offered):
            down = parts(steps, thickness)
            skipped = self.rows.put_on_offer(parts(end_column - first_column, breadth) * down, breadth * thickness)
            at_column.set(first_column + skipped / down * breadth)
            at_step.set(skipped % down * thickness)
        with f.loop(at_column.get(), end_column, breadth) as column:
            self._enter_columns(column, breadth.intrinsic("smin", end_column - column))
            with f.loop(at_step.get(), steps, thickness) as start:  # a product of no depth is zeros
                self._enter_depth(start, thickness.intrinsic("smin", length - start))
                with self.rows.one_pass(_STRIP) as (row, rows):
                    with f.when(is_large & ~self.is_led):
                        self._look_ahead(row, column, breadth, start, thickness)
                        tiles = parts(rows, tiling.rows) * parts(self.columns, tiling.columns)
                        self.ahead.spread_over(tiles * (tiling.words(self.depth) / panels.UNROLL))
                    self._strip(row, rows, adding | start)
            at_step.set(f.constant(0))

    def _enter_columns(self, first: Reg, count: Reg) -> None:
        f, tiling = self.f, self.tiling
        self.right_columns, self.out_columns = (self._table(COLUMNS, each, first, count) for each in (RIGHT, OUT))
        self.columns = count
        with f.loop(0, count, tiling.columns) as index:
            runs = (
                panels.consecutive(self.out_columns.at(I64, index), each) for each in (tiling.lanes, tiling.columns)
            )
            self.unbroken.store(self._is_narrow(count - index).select(*runs).cast("zext", I8), index)

    def _enter_depth(self, start: Reg, depth: Reg) -> None:
        self.depth, self.left_steps = depth, self._table(DEPTH, LEFT, start, depth)
        self.left = self._left_kind() if self.tiling.reads_in_place else self.f.constant(Left.PANEL)
        self.in_place = self.left > Left.PANEL
        self._pack_right(self._table(DEPTH, RIGHT, start, depth))

    def _left_kind(self) -> Reg:
        """Steps that lie far apart would not stay in the cache, nor would rows that all fall in one of its sets."""
        f, steps, axis = self.f, self.left_steps, axis_of(self.arguments, DEPTH)
        span = steps.load(I64, (self.depth - 1).intrinsic("smax", 0)) - steps.load(I64)
        dims, size, stride = (axis.load(I64, word) for word in (0, 1, 2 + LEFT))
        suits = (stride.test("eq", 1) & (size >= panels.UNROLL)) | (span < _NEAR)
        pitch = axis_of(self.arguments, ROWS).load(I64, 2 + LEFT) * (self.element.bits // 8)
        suits &= (pitch & (_WAY_BYTES - 1)).test("ne", 0)
        in_runs = stride.test("eq", 1) & (dims.test("eq", 1) | (size & (panels.UNROLL - 1)).test("eq", 0))
        return suits.select(in_runs.select(f.constant(Left.RUNS), Left.STEPS), Left.PANEL)

    def _look_ahead(self, row: Reg, column: Reg, breadth: Reg, start: Reg, thickness: Reg) -> None:
        """List the left operand's next strip, and in the last few strips a part of the right one's next block."""
        f, tiling, length = self.f, self.tiling, self.arguments.load(I64, DEPTH)
        first_row, end_row, end_column = self.rows.first.get(), self.rows.end.get(), f.parameters[-1]
        wraps, strips = start + thickness >= length, parts(end_row - row, _STRIP)
        next_start, next_column = wraps.select(f.constant(0), start + thickness), wraps.select(column + breadth, column)

        def add(operand: int, axis: int, first: Reg, count: Reg, step: Reg, part: Reg, of: Reg) -> None:
            depth = thickness.intrinsic("smin", length - step)
            across, along = self._table(axis, operand, first, count), self._table(DEPTH, operand, step, depth)
            by_steps = panels.consecutive(across, 4)
            runs, within = by_steps.select(along, across), by_steps.select(across, along)
            low, high = (by_steps.select(depth, count) * edge / of for edge in (part, part + 1))
            element = (tiling.stored_left, tiling.stored)[operand]

            def address(run: Reg, index: Reg) -> Reg:
                return self.matrices[operand].at(element, runs.load(I64, low + run) + within.load(I64, index))

            self.ahead.add(high - low, by_steps.select(count, depth), element, address)

        self.ahead.clear()
        with f.when((strips > 1) | (next_column < end_column)):
            next_row, step = (strips > 1).select(row + _STRIP, first_row), (strips > 1).select(start, next_start)
            add(LEFT, ROWS, next_row, (end_row - next_row).intrinsic("smin", _STRIP), step, *map(f.constant, (0, 1)))
        with f.when((strips <= _LEAD) & (next_column < end_column)):
            lead = parts(end_row - first_row, _STRIP).intrinsic("smin", _LEAD)
            columns = breadth.intrinsic("smin", end_column - next_column)
            add(RIGHT, COLUMNS, next_column, columns, next_start, lead - strips, lead)

    def _thin(self, first_row: Reg, end_row: Reg, first_column: Reg, end_column: Reg) -> Reg:
        """Do the columns that `thin` can, and return the first of the rest."""
        f, tiling, arguments = self.f, self.tiling, self.arguments
        axes = [axis_of(arguments, word) for word in (ROWS, COLUMNS, DEPTH)]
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
            is_wide = arguments.load(I64, COLUMNS) >= _NARROWEST_SUMS
            with f.when(~by_columns & is_wide & right_column.test("eq", 1) & out_column.test("eq", 1)):
                multiply("sums", right_step, (end_column - first_column) & -tiling.columns)
        return rest.get()

    def _is_narrow(self, remaining: Reg) -> Reg:
        return remaining <= (self.tiling.lanes if 1 in _tile_widths(self.tiling) else 0)

    def _chunk(self, across: Reg) -> Reg:
        return panels.consecutive(across, 4).select(self.f.constant(_CHUNK * self.tiling.pairing), self.depth)

    def _right_panel(self, column: Reg) -> Reg:
        return self.right_panels.at(self.element, column * self.tiling.words(self.depth))

    def _pack_right(self, along: Reg) -> None:
        f, tiling, across, chunk = self.f, self.tiling, self.right_columns, self._chunk(self.right_columns)
        with f.loop(0, self.depth, chunk) as step, f.loop(0, self.columns, tiling.columns) as column:
            width = self._is_narrow(self.columns - column).select(f.constant(tiling.lanes), tiling.columns)
            with f.loop(0, width, tiling.piece) as lane:
                panel = self._right_panel(column).at(self.element, tiling.words(step) * tiling.columns + lane)
                source = (self.matrices[RIGHT], across.at(I64, column + lane), along.at(I64, step))
                depth = chunk.intrinsic("smin", self.depth - step)
                f.call("pack_right", VOID, panel, f.constant(tiling.columns), *source, depth)

    def _left_panel(self, row: Reg) -> Reg:
        tiling = self.tiling
        return self.left_panels.at(self.element, row / tiling.rows * tiling.row_pitch * tiling.words(self.depth))

    def _pack_left(self, across: Reg, rows: Reg) -> None:
        f, pitch, chunk = self.f, self.f.constant(self.tiling.row_pitch), self._chunk(across)
        with f.loop(0, self.depth, chunk) as step, f.loop(0, rows, self.tiling.rows) as row:
            panel = self._left_panel(row).at(self.element, self.tiling.words(step) * pitch)
            source = (self.matrices[LEFT], across.at(I64, row), self.left_steps.at(I64, step))
            f.call("pack_left", VOID, panel, pitch, *source, chunk.intrinsic("smin", self.depth - step))

    def _strip(self, first: Reg, rows: Reg, adds: Reg) -> None:
        """A tile whose rows are not contiguous in the result is computed aside."""
        f, tiling, element = self.f, self.tiling, self.element
        left_rows, out_rows = (self._table(ROWS, each, first, rows) for each in (LEFT, OUT))
        with f.when(~self.in_place):
            self._pack_left(left_rows, rows)
        with f.loop(0, rows, tiling.rows) as row:
            height = (rows - row).intrinsic("smin", tiling.rows)
            left = self.in_place.select(self.matrices[LEFT], self._left_panel(row))
            tables = left_rows.at(I64, row), self.left_steps
            with f.loop(0, self.columns, tiling.columns) as column:
                direct = self.unbroken.load(I8, column).test("ne", 0)
                target = direct.select(self.matrices[OUT].at(element, self.out_columns.load(I64, column)), self.spare)
                result = target, direct.select(out_rows.at(I64, row), self.spare_rows), height, direct.select(adds, 0)
                operands = left, self._right_panel(column), tiling.words(self.depth), *tables
                self._tile(self._is_narrow(self.columns - column), *operands, *result, self.fetched)
                with f.when(~direct):
                    self._move_spare(out_rows.at(I64, row), height, column, adds)

    def _tile(self, narrow: Reg, *arguments: Reg) -> None:
        for vectors in _tile_widths(self.tiling):
            for kind in (kinds := _kinds(self.tiling, vectors)):
                applies = self.left.test("ge" if kind is kinds[-1] else "eq", kind)
                with self.f.when(applies & (narrow if vectors == 1 else ~narrow)):
                    self.f.call(f"tile{vectors}_{kind.name}", VOID, *arguments)

    def _move_spare(self, out_rows: Reg, height: Reg, column: Reg, adds: Reg) -> None:
        """Four columns at a time where they are contiguous, and otherwise one."""
        f, element, done = self.f, self.element, Variable(self.f.constant(0))
        with f.forever() as finished:
            lane = done.get()
            f.exit_unless(lane < (self.columns - column).intrinsic("smin", self.tiling.columns), finished)
            offsets = self.out_columns.at(I64, column + lane)
            is_run = (lane + 4 <= self.tiling.columns) & panels.consecutive(offsets, 4)
            for lanes, applies in ((4, is_run), (1, ~is_run)):
                with f.when(applies):
                    with f.loop(0, height) as line:
                        target = self.matrices[OUT].at(element, out_rows.load(I64, line) + offsets.load(I64))
                        thin.put(target, self.spare.load(element.times(lanes), line * self.tiling.columns + lane), adds)
                    done.set(lane + lanes)
