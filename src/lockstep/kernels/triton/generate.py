"""Writes a kernel as Triton code for one tile.

A value is a scalar, a column of the tile's rows, a row of its columns, or the whole tile. Lanes outside the kernel's
space are masked wherever memory is touched or lanes are combined, and hold anything in between.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch

from lockstep.fuse.ir import Instruction, Kernel, size_number
from lockstep.fuse.text import kernel_name
from lockstep.graph import layout
from lockstep.graph.loops import Const
from lockstep.graph.sizes import Size
from lockstep.kernels.cpu.elements import ON_BOOLS, identity
from lockstep.kernels.cpu.schedule import WRITES, Schedule, Varies
from lockstep.kernels.triton import elements
from lockstep.kernels.triton.code import STATUS, Access, Code
from lockstep.kernels.triton.tiling import Tile, holds_row, peeled_columns


class KernelForm(NamedTuple):
    """Its words are the length over `unit`, the bands, the number of its first check, the sizes and the buffers."""

    kernel: Kernel
    tile: Tile
    buffers: tuple[Access, ...]
    unit: int  # divides the length. Triton needs to know that to use wide loads under a mask.
    wide: bool  # indices need 64 bits

    @property
    def name(self) -> str:
        return kernel_name(self.kernel)

    @property
    def warps(self) -> int:
        return self.tile.warps

    def write(self, code: Code, block: str) -> None:
        _Writer(self, code).write(block)


class _Axis(NamedTuple):
    """The tile's place among the rows or the columns. There is no mask where every lane is inside."""

    lanes: str
    mask: str | None = None


class _Writer:
    def __init__(self, form: KernelForm, code: Code) -> None:
        self.form, self.code, self.tile = form, code, form.tile
        self.kernel = kernel = form.kernel
        self.body = kernel.body
        self.schedule = Schedule(kernel)
        self.index_type = "tl.int64" if form.wide else "tl.int32"
        self.shape = f"({self.tile.rows}, {self.tile.columns})"
        self.row_axes = len(kernel.outer) + 1 if kernel.inner else 0
        self.looped = kernel.has("reduce") and not holds_row(kernel, self.tile)

        self.length = code.variable(f"{code.word()}.to({self.index_type}) * {form.unit}")
        self.bands, self.first_check = code.word(), code.word()
        self.sizes = [code.variable(code.word()) for _ in range(kernel.sizes)]
        dtypes = {each.buffer: each.dtype for each in self.body if each.op in ("load", "store_row", *WRITES)}
        self.buffers = [code.buffer(access, elements.IN_MEMORY[dtypes[n]]) for n, access in enumerate(form.buffers)]
        self.width = self._size(kernel.width) if kernel.inner else self.length

        self.peeled = peeled_columns(kernel, self.tile)

        self.row, self.column = _Axis("0"), _Axis("0")
        self.values: dict[int, str] = {}
        self.sums: dict[int, str] = {}  # each `accumulate` that is kept in registers
        self.band_start = "0"
        self.spans: list[tuple[bool, bool]] = []  # whether each value differs between rows, and between columns
        for each in self.body:
            parts = [(any(each.strides[: self.row_axes]), any(each.strides[self.row_axes :]))]
            by_row, by_column = map(any, zip(*parts, *(self.spans[arg] for arg in each.args), strict=True))
            self.spans.append((True, False) if each.op == "reduce" else (by_row, by_column))

    def _size(self, size: int) -> str:
        if type(size) is not Size:
            return str(size)
        terms = [
            " * ".join([*(f"{self.sizes[size_number(each)]}.to({self.index_type})" for each in monomial), str(scale)])
            for monomial, scale in size.terms
        ]
        return self.code.let(" + ".join(terms))

    def write(self, block: str) -> None:
        self._scalars(Varies.NEVER, 0)
        code, tile_columns = self.code, self.tile.columns
        block = code.let(f"{block}.to({self.index_type})")
        if not self.kernel.inner:
            self._enter_columns(f"{block} * {tile_columns}")
            self._passes()
            return
        rows = code.let(f"{self.length} * {self._size(prod(self.kernel.outer))}")
        if holds_row(self.kernel, self.tile):
            self._enter_columns("0")
        if holds_row(self.kernel, self.tile) or self.looped:
            self._rows(block, rows)
            return
        across = f"(({self.width} + {tile_columns - 1}) // {tile_columns})"
        start, block = code.let(f"{block} % {across} * {tile_columns}"), code.let(f"{block} // {across}")
        if not self.peeled:
            self._enter_columns(start)
            self._rows(block, rows)
            return
        outside = self.values
        for header, whole in ((f"if {start} < {self.peeled}:", True), ("else:", False)):
            self.values = dict(outside)
            with code.under(header):
                self._enter_columns(start, whole)
                self._rows(block, rows)

    def _rows(self, block: str, rows: str) -> None:
        if self.kernel.has("accumulate"):
            self._band(block, rows)
        else:
            self._enter_rows(f"{block} * {self.tile.rows}", rows)
            self._passes()

    def _lanes(self, start: str, count: int, placed: str) -> str:
        return self.code.let(f"{start} + tl.arange(0, {count}).to({self.index_type})[{placed}]")

    def _enter_rows(self, start: str, end: str) -> None:
        index = self._lanes(start, self.tile.rows, ":, None")
        self.row = _Axis(index, self.code.let(f"{index} < {end}") if self.tile.rows > 1 else None)

    def _enter_columns(self, start: str, whole: bool = False) -> None:
        index = self._lanes(start, self.tile.columns, "None, :")
        whole |= self.tile.columns == 1 or (self.width.isdigit() and int(self.width) % self.tile.columns == 0)
        self.column = _Axis(index, None if whole else self.code.let(f"{index} < {self.width}"))

    def _along_row(self) -> Iterator[None]:
        """Yields wherever the work on a tile of the row has to be written."""
        if not self.looped:
            yield
            return
        of_row = dict(self.values)
        with self.code.loop(0, self.peeled or self.width, self.tile.columns) as start:
            self._enter_columns(start, whole=bool(self.peeled))
            yield
        if self.peeled:
            self.values = dict(of_row)
            with self.code.loop(self.peeled, self.width, self.tile.columns) as start:
                self._enter_columns(start)
                yield
        self.values = of_row

    def _band(self, band: str, rows: str) -> None:
        """Column sums stay in registers, unless the row doesn't fit there. Then they are updated in memory."""
        code = self.code
        sums = {number: each for number, each in enumerate(self.body) if each.op == "accumulate"}
        first, end = (
            code.let(f"({edge}.to(tl.int64) * {rows} // {self.bands}).to({self.index_type})")
            for edge in (band, f"({band} + 1)")
        )
        self.band_start = code.let(f"{band} * {self.width}")
        if self.looped:
            for _ in self._along_row():
                for each in sums.values():
                    self._store_sum(each, self._empty(each))
            code.line("tl.debug_barrier()")
        else:
            self.sums = {number: self._start_total(each) for number, each in sums.items()}
        with code.loop(first, end, self.tile.rows) as start:
            self._enter_rows(start, end)
            self._passes()
        for number, total in self.sums.items():
            self._store_sum(sums[number], self._combine_lanes(sums[number], total, 0))

    def _sum_address(self, each: Instruction) -> str:
        return self.code.let(f"{self.buffers[each.buffer]} + ({self.band_start} + {self.column.lanes})")

    def _store_sum(self, each: Instruction, value: str) -> None:
        stored = elements.to_memory(value, each.dtype)
        self.code.line(f"tl.store({self._sum_address(each)}, {stored}, mask={self.column.mask})")

    def _passes(self) -> None:
        for number, goals in enumerate(self.schedule.passes):
            self._scalars(Varies.BY_ROW, number)
            self._pass(goals)
        self._scalars(Varies.BY_ROW, len(self.schedule.passes))

    def _scalars(self, varies: Varies, after: int) -> None:
        for number in range(len(self.body)):
            if self.schedule.varies[number] is varies and self.schedule.after[number] == after:
                self._value(number)

    def _pass(self, goals: Sequence[int]) -> None:
        reductions = {number: self.body[number] for number in goals if self.body[number].op == "reduce"}
        writes = sum(self.body[number].op in WRITES for number in goals)
        totals = {number: self._start_total(each) for number, each in reductions.items() if self.looped}
        for _ in self._along_row():
            for arg in (arg for goal in goals for arg in self.body[goal].args):
                self._value(arg)
            if writes > 1 or (writes and self.kernel.has("reduce")):
                # A result may replace an operand, and Triton may have had another thread load that element.
                self.code.line("tl.debug_barrier()")
            for number in goals:
                if number in totals:
                    self._include(totals[number], reductions[number], self.column.mask)
                elif number in reductions:
                    totals[number] = self._operand(reductions[number], self.column.mask)
                else:
                    self._value(number)
        for number, each in reductions.items():
            self.values[number] = self._combine_lanes(each, totals[number], 1)

    def _empty(self, each: Instruction) -> str:
        return self.code.let(elements.constant(identity(each.detail, each.dtype), each.dtype))

    def _start_total(self, each: Instruction) -> str:
        return self.code.variable(f"tl.broadcast_to({self._empty(each)}, {self.shape})")

    def _operand(self, each: Instruction, mask: str | None) -> str:
        """What a reduction takes from the tile."""
        value = self.code.let(f"tl.broadcast_to({self._value(each.args[0])}, {self.shape})")
        return value if mask is None else self.code.let(f"tl.where({mask}, {value}, {self._empty(each)})")

    def _include(self, total: str, each: Instruction, mask: str | None) -> None:
        self.code.line(f"{total} = {elements.operate(each.detail, (total, self._operand(each, mask)), each.dtype)}")

    def _combine_lanes(self, each: Instruction, tile: str, axis: int) -> str:
        if each.dtype is not torch.bool:
            return self.code.variable(f"reduce({tile}, {axis}, combine_{each.detail}, keep_dims=True)")
        combine = ON_BOOLS.get(each.detail, each.detail)
        return self.code.variable(f"reduce({tile}.to(tl.int32), {axis}, combine_{combine}, keep_dims=True) != 0")

    def _mask(self, by_row: bool = True, by_column: bool = True) -> str | None:
        masks = [axis.mask for axis, used in ((self.row, by_row), (self.column, by_column)) if used and axis.mask]
        return self.code.let(" & ".join(masks)) if masks else None

    def _steps(self, strides: tuple[int, ...], widen: Callable[[str], str] = str) -> list[str]:
        """The terms of an offset. The first axis's extent isn't known, and only has to differ from 1."""
        kernel, terms = self.kernel, []
        rows = ((2, *kernel.outer), strides[: self.row_axes]) if kernel.inner else ((), ())
        for axis, (shape, steps) in ((self.row, rows), (self.column, (kernel.inner or (2,), strides[self.row_axes :]))):
            shape, steps = layout.merge_dims(shape, steps)
            for dim, (place, step) in enumerate(zip(layout.dense_strides(shape), steps, strict=True)):
                if step:
                    index = axis.lanes if place == 1 else f"{axis.lanes} // {self._size(place)}"
                    index = widen(self.code.let(f"{index} % {self._size(shape[dim])}" if dim else index))
                    terms.append(self.code.let(index if step == 1 else f"{index} * {self._size(step)}"))
        return terms

    def _address(self, each: Instruction, shift: Sequence[str]) -> str:
        steps = self._steps(each.strides)
        offset = [self.code.let(" + ".join(steps))] if steps else []
        return self.code.let(" + ".join([self.buffers[each.buffer], *offset, *shift]))

    def _value(self, number: int) -> str:
        """Operands come first, from left to right. A chain of them may be longer than Python's stack."""
        waiting = [] if number in self.values else [number]
        while waiting:
            missing = next((each for each in self.body[waiting[-1]].args if each not in self.values), None)
            if missing is None:
                ready = waiting.pop()
                self.values[ready] = self._compute(ready)
            else:
                waiting.append(missing)
        return self.values[number]

    def _compute(self, number: int) -> str:
        code, each = self.code, self.body[number]
        op, dtype, operands, buffer, strides, detail = each
        args = [self._value(operand) for operand in operands]
        match op:
            case "const":
                return code.let(elements.constant(Const(detail, dtype).number, dtype))
            case "position":
                steps = self._steps(strides, "{}.to(tl.int64)".format)
                return code.let(" + ".join([elements.constant(int(detail), dtype), *steps]))
            case "size":
                return self.sizes[buffer]
            case "load":
                loaded = f"tl.load({self._address(each, args)}, mask={self._mask(*self.spans[number])})"
                return code.let(elements.from_memory(loaded, dtype))
            case "cast":
                return code.let(elements.cast(args[0], self.body[operands[0]].dtype, dtype))
            case "store" | "store_row" | "scatter":
                self._write(each, args[0], args[1:])
            case "store_if":
                self._write(each, args[0], (), args[1])
            case "accumulate" if number in self.sums:
                self._include(self.sums[number], each, self.row.mask)
            case "accumulate":
                part = self._combine_lanes(each, self._operand(each, self.row.mask), 0)
                present = f"tl.load({self._sum_address(each)}, mask={self.column.mask})"
                both = (code.variable(elements.from_memory(present, dtype)), part)
                self._store_sum(each, code.variable(elements.operate(detail, both, dtype)))
                code.line("tl.debug_barrier()")
            case "check":
                mask = self._mask(*self.spans[number])
                failed = f"~{args[0]} & {mask}" if mask else f"~{args[0]}"
                shape = f"({self.tile.rows}, {self.tile.columns if self.spans[number][1] else 1})"
                status = f"tl.broadcast_to(words + {STATUS}, {shape})"
                code.line(f"tl.atomic_min({status}, {self.first_check} + {buffer}, mask={failed}, sem='relaxed')")
            case _:
                return code.let(elements.operate(op, args, self.body[operands[-1]].dtype))
        return args[0]

    def _write(self, each: Instruction, value: str, shift: Sequence[str], condition: str | None = None) -> None:
        code, by_column = self.code, each.op != "store_row"
        shape = self.shape if by_column else f"({self.tile.rows}, 1)"
        address = code.let(f"tl.broadcast_to({self._address(each, shift)}, {shape})")
        mask = self._mask(True, by_column)
        if condition:
            mask = code.let(f"{mask} & {condition}") if mask else condition
        if each.detail and self.kernel.serial:
            assert each.detail == "add"
            code.line(f"tl.atomic_add({address}, {value}, mask={mask}, sem='relaxed')")
            return
        if each.detail:
            present = code.variable(elements.from_memory(f"tl.load({address}, mask={mask})", each.dtype))
            value = code.variable(elements.operate(each.detail, (present, value), each.dtype))
        code.line(f"tl.store({address}, {elements.to_memory(value, each.dtype)}, mask={mask})")
