"""Writes a kernel as an LLVM function `(first unit, end unit, arguments)`, the form that PyTorch's thread pool calls.

The arguments are 64-bit words: the first axis's length, the number of bands, the address of the status word, the
number to write there for the kernel's first check, each buffer's address, and each size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

import torch

from lockstep.fuse.ir import Instruction, Kernel, size_number
from lockstep.graph import sizes
from lockstep.graph.layout import dense_strides
from lockstep.graph.loops import Const
from lockstep.graph.sizes import Size
from lockstep.kernels.cpu import elements
from lockstep.kernels.cpu.elements import IN_MEMORY, IN_REGISTERS
from lockstep.kernels.cpu.schedule import BLOCK, COLUMNS, Schedule, Varies
from lockstep.native.ir import F32, F64, I32, I64, PTR, VOID, Module, Reg, Type, Variable
from lockstep.native.scratch import Scratch

_LONGEST_FLOAT32_SUM = 128  # terms in a lane. A sum that may be longer moves to float64 at such intervals
_MOST_ON_STACK = 1 << 11  # elements of scratch rows


def generate(module: Module, name: str, schedule: Schedule, vector_bits: int) -> None:
    _Writer(module, name, schedule, vector_bits).write()


class _Writer:
    """`values` holds what is computed for the current row, or for the current vector within a pass."""

    def __init__(self, module: Module, name: str, schedule: Schedule, vector_bits: int) -> None:
        self.f = module.function(name, VOID, I64, I64, PTR)
        self.schedule = schedule
        self.kernel: Kernel = schedule.kernel
        self.body = self.kernel.body
        self.vector_bits = vector_bits
        self.main_lanes = schedule.lanes(vector_bits)
        self.arguments = self.f.parameters[2]
        self.buffers = [self.arguments.load(PTR, 4 + number) for number in range(self.kernel.buffers)]
        self.sizes = [self.arguments.load(I64, 4 + self.kernel.buffers + number) for number in range(self.kernel.sizes)]
        large = schedule.kept and len(schedule.kept) * self.kernel.width > _MOST_ON_STACK
        take = Scratch(self.f).take if large else self.f.stack
        self.scratch = {n: take(IN_MEMORY[self._scratch_dtype(n)], self.kernel.width) for n in schedule.kept}
        self.values: dict[int, Reg] = {}
        self.row_indices: list[Reg] = []
        self.row_starts: dict[tuple[int, ...], Reg] = {}
        self.inner_indices: list[Reg] = []
        self.band_start = self.f.constant(0)
        self.lanes = 1
        self.current_pass = 0

    def _scratch_dtype(self, number: int) -> torch.dtype:
        dtype = self.body[number].dtype
        return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype

    def _size(self, size: int) -> Reg:
        if type(size) is not Size:
            return self.f.constant(size)
        return sizes.evaluate(size.terms, lambda each: self.sizes[size_number(each)])

    def write(self) -> None:
        f, kernel = self.f, self.kernel
        width = self._size(kernel.width)
        blocks = (width + (BLOCK - 1)) / BLOCK if self.schedule.in_blocks else f.constant(1)
        first, end, _ = f.parameters
        length = self.arguments.load(I64, 0)
        self._run_scalars(Varies.NEVER, 0)
        if not kernel.inner:
            self._row((first * BLOCK, (end * BLOCK).intrinsic("smin", length)))
            return
        rows = length * self._size(prod(kernel.outer))
        if self.schedule.by_columns:
            with f.loop(0, rows) as row:
                self._row_at(row, (first * COLUMNS, (end * COLUMNS).intrinsic("smin", width)))
            return
        if kernel.in_slabs:
            with f.loop(*(edge * self._size(prod(kernel.outer)) for edge in (first, end))) as row:
                self._row_at(row, None)
            return
        with f.loop(first, end) as unit:
            band, start = unit / blocks, unit % blocks * BLOCK
            columns = (start, (start + BLOCK).intrinsic("smin", width)) if self.schedule.in_blocks else None
            with self._rows_of(band, rows, columns) as row:
                self._row_at(row, columns)

    def _row_at(self, row: Reg, columns: tuple[Reg, Reg] | None) -> None:
        outer = self.kernel.outer
        places = list(map(self._size, dense_strides((1, *outer))))
        self.row_indices = [row / places[0]]
        self.row_indices += [row / place % self._size(size) for place, size in zip(places[1:], outer, strict=True)]
        self._row(columns)

    @contextmanager
    def _rows_of(self, band: Reg, rows: Reg, columns: tuple[Reg, Reg] | None) -> Iterator[Reg]:
        sums = [instruction for instruction in self.body if instruction.op == "accumulate"]
        if not sums:
            yield band
            return
        self.band_start = band * self._size(self.kernel.width)

        def clear() -> None:
            for each in sums:
                empty = self.f.constant(
                    elements.identity(each.detail, each.dtype), IN_MEMORY[each.dtype].times(self.lanes)
                )
                self.buffers[each.buffer].store(empty, self.band_start + self._column())

        self._along_row(columns, clear)
        bands = self.arguments.load(I64, 1)
        with self.f.loop(band * rows / bands, (band + 1) * rows / bands) as row:
            yield row

    def _row(self, columns: tuple[Reg, Reg] | None) -> None:
        outer = len(self.row_indices)
        self.row_starts = {
            each.strides: self._dot(self.row_indices, each.strides[:outer]) for each in self.body if each.strides
        }
        for number, goals in enumerate(self.schedule.passes):
            self.current_pass = number
            self._run_scalars(Varies.BY_ROW, number)
            self._pass(goals, columns)
        self._run_scalars(Varies.BY_ROW, len(self.schedule.passes))

    def _run_scalars(self, varies: Varies, after: int) -> None:
        self.lanes, self.inner_indices = 1, []
        for number in range(len(self.body)):
            if self.schedule.varies[number] is varies and self.schedule.after[number] == after:
                self._value(number)

    def _pass(self, goals: Sequence[int], columns: tuple[Reg, Reg] | None) -> None:
        totals = {number: _Total(self, self.body[number]) for number in goals if self.body[number].op == "reduce"}
        kept = [number for number, writer in self.schedule.kept.items() if writer == self.current_pass]
        of_row = self.values

        def step() -> None:
            self.values = dict(of_row)
            for number in (*kept, *(arg for goal in goals for arg in self.body[goal].args)):
                self._value(number)  # every load comes before any store
            for number in kept:
                self.scratch[number].store(self._stored(number, self._scratch_dtype(number)), self._column())
            for number in goals:
                if number in totals:
                    totals[number].include(self._value(self.body[number].args[0]).splat(self.lanes))
                else:
                    self._value(number)

        self._along_row(columns, step)
        self.values = of_row | {number: total.result() for number, total in totals.items()}

    def _along_row(self, columns: tuple[Reg, Reg] | None, step: Callable[[], None]) -> None:
        """Call `step` inside a loop of whole vectors, and again for what is left."""
        f, lanes = self.f, self.main_lanes

        def at(index: Reg, count: int) -> None:
            self.inner_indices, self.lanes = [*leading, index], count
            step()

        with ExitStack() as nest:
            leading = [nest.enter_context(f.loop(0, self._size(size))) for size in self.kernel.inner[:-1]]
            if columns is None and type(self.kernel.inner[-1]) is not Size:
                rest = self.kernel.inner[-1] % lanes
                whole = self.kernel.inner[-1] - rest
                with f.loop(0, whole, lanes) as index:
                    at(index, lanes)
                if rest:
                    at(f.constant(whole), rest)
            else:
                start, stop = columns or (f.constant(0), self._size(self.kernel.inner[-1]))
                boundary = stop - ((stop - start) & (lanes - 1))
                with f.loop(start, boundary, lanes) as index:
                    at(index, lanes)
                with f.loop(boundary, stop) as index:
                    at(index, 1)

    def _dot(self, indices: Sequence[Reg], strides: Sequence[int]) -> Reg:
        terms = [index * self._size(stride) for index, stride in zip(indices, strides, strict=True) if stride]
        return sum(terms[1:], terms[0]) if terms else self.f.constant(0)

    def _column(self) -> Reg:
        return self._dot(self.inner_indices, dense_strides(self.kernel.inner or (1,)))

    def _offset(self, strides: tuple[int, ...]) -> Reg:
        """Of the first lane."""
        start = self.row_starts.get(strides) or self.f.constant(0)
        if not self.inner_indices:
            return start
        return start + self._dot(self.inner_indices, strides[len(self.row_indices) :])

    def _lane_offsets(self, strides: tuple[int, ...]) -> Reg:
        return self.f.constant_vector(range(self.lanes), I64) * self._size(strides[-1])

    def _stored(self, number: int, dtype: torch.dtype) -> Reg:
        return elements.to_memory(self._value(number).splat(self.lanes), dtype)

    def _value(self, number: int) -> Reg:
        """Operands come first, depth first. A chain of them may be longer than Python's stack."""
        waiting = [number]
        while waiting:
            if (each := waiting[-1]) in self.values:
                waiting.pop()
            elif self.schedule.kept.get(each, self.current_pass) < self.current_pass:
                self.values[each] = self._load(self.scratch[each], self._column(), self._scratch_dtype(each))
            elif missing := [operand for operand in self.body[each].args if operand not in self.values]:
                waiting += reversed(missing)
            else:
                self.values[each] = self._compute(self.body[each])
        return self.values[number]

    def _load(self, buffer: Reg, offset: Reg, dtype: torch.dtype) -> Reg:
        return elements.from_memory(buffer.load(IN_MEMORY[dtype].times(self.lanes), offset), dtype)

    def _compute(self, instruction: Instruction) -> Reg:
        op, dtype, operands, buffer, strides, detail = instruction
        args = [self._value(operand) for operand in operands]
        match op:
            case "const":
                return self.f.constant(Const(detail, dtype).number, IN_REGISTERS[dtype])
            case "position":
                start = self._offset(strides) + int(detail)
                return start + self._lane_offsets(strides) if self.lanes > 1 and strides[-1] else start
            case "size":
                return self.sizes[buffer]
            case "load":
                return self._gather(instruction, *args)
            case "load_bit":
                return elements.load_bits(self.buffers[buffer], sum(args, self._offset(strides)), self.lanes)
            case "cast":
                return elements.cast(args[0], self.body[operands[0]].dtype, dtype)
            case "store" | "store_row":
                self.buffers[buffer].store(self._stored(operands[0], dtype), self._offset(strides))
            case "store_if":
                self._store_if(instruction, self._stored(operands[0], dtype), args[1].splat(self.lanes))
            case "accumulate":
                self._update(instruction, args[0].splat(self.lanes), self.band_start + self._column())
            case "scatter":
                self._scatter(instruction, *args)
            case "check":
                lanes = Type(f"i{args[0].type.lanes}")
                with self.f.when(args[0].reinterpret(lanes).test("ne", -1)):
                    self.arguments.load(PTR, 2).store(self.arguments.load(I64, 3) + buffer)
            case _:
                return elements.operate(op, args, self.body[operands[-1]].dtype, self.vector_bits)
        return args[0]

    def _gather(self, load: Instruction, shift: Reg | None = None) -> Reg:
        buffer, kind, stride = self.buffers[load.buffer], IN_MEMORY[load.dtype], load.strides[-1]
        offset = self._offset(load.strides) if shift is None else self._offset(load.strides) + shift
        if offset.type.lanes == 1 and (stride in (0, 1) or self.lanes == 1):
            return elements.from_memory(buffer.load(kind.times(self.lanes if stride else 1), offset), load.dtype)
        offsets = [offset.lane(lane) + self._size(lane * stride) for lane in range(self.lanes)]
        return elements.from_memory(self.f.vector([buffer.load(kind, each) for each in offsets]), load.dtype)

    def _scatter(self, scatter: Instruction, value: Reg, shift: Reg | None = None) -> None:
        stride = scatter.strides[-1]
        offset = self._offset(scatter.strides) if shift is None else self._offset(scatter.strides) + shift
        if offset.type.lanes == 1 and stride == 1:
            self._update(scatter, value.splat(self.lanes), offset)
            return
        for lane in range(self.lanes):
            self._update(scatter, value.lane(lane), offset.lane(lane) + self._size(lane * stride))

    def _store_if(self, store: Instruction, value: Reg, mask: Reg) -> None:
        start, stride = self.buffers[store.buffer].at(value.type, self._offset(store.strides)), store.strides[-1]
        if stride == 1 and self.lanes > 1:
            self.f.call(f"llvm.masked.store.{value.type.mangled}.p0", VOID, value, start, self.f.constant(1, I32), mask)
            return
        for lane in range(self.lanes):
            with self.f.when(mask.lane(lane)):
                start.store(value.lane(lane), self._size(lane * stride))

    def _update(self, write: Instruction, value: Reg, offset: Reg) -> None:
        buffer, dtype = self.buffers[write.buffer], write.dtype
        if write.detail:
            present = elements.from_memory(buffer.load(IN_MEMORY[dtype].times(value.type.lanes), offset), dtype)
            value = elements.operate(write.detail, (present, value), dtype)
        buffer.store(elements.to_memory(value, dtype), offset)


class _Total:
    """A reduction over a row, kept as a vector of partial results until the row ends."""

    def __init__(self, writer: _Writer, reduction: Instruction) -> None:
        self.writer, self.combine, self.dtype = writer, reduction.detail, reduction.dtype
        self.lanes, width = writer.main_lanes, writer.kernel.width
        self.empty = elements.identity(self.combine, self.dtype)
        self.partial = Variable(writer.f.constant(self.empty, IN_REGISTERS[self.dtype].times(self.lanes)))
        is_long = type(width) is Size or width > _LONGEST_FLOAT32_SUM * self.lanes
        is_sum = self.combine == "add" and self.dtype is torch.float32
        self.wide = Variable(writer.f.constant(0, F64.times(self.lanes))) if is_long and is_sum else None

    def include(self, value: Reg) -> None:
        f, given = value.function, value.type.lanes
        if self.wide:
            with f.when((self.writer.inner_indices[-1] & (_LONGEST_FLOAT32_SUM * self.lanes - 1)).test("eq", 0)):
                self.wide.set(self.wide.get() + self.partial.get().cast("fpext", F64))
                self.partial.set(self.partial.get().like(0))
        if given < self.lanes:
            padding = [f.constant(self.empty, value.type.times(1))] * (self.lanes - given)
            value = f.vector([*map(value.lane, range(given)), *padding])
        self.partial.set(elements.operate(self.combine, (self.partial.get(), value), self.dtype))

    def result(self) -> Reg:
        if self.wide is None:
            return elements.combine_lanes(self.combine, self.partial.get(), self.dtype)
        total = self.wide.get() + self.partial.get().cast("fpext", F64)
        return elements.combine_lanes("add", total, torch.float64).cast("fptrunc", F32)
