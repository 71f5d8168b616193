"""The fixed native loop that walks a table of launches.

A call's *frame* is an array of 64-bit words: the named ones below, and then the addresses that differ between calls.
Each argument in a table is a word of the frame plus a constant, so a table is built once for all calls of one shape.
"""

from __future__ import annotations

import ctypes
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from lockstep.native import jit
from lockstep.native.ir import I32, I64, PTR, VOID, Module, Variable

ZERO, ONE, THREADS, FRAME, STATUS, ARENA, CONSTANTS, NAMED_WORDS = range(8)
"""`FRAME` holds the frame's own address. A kernel whose check fails writes a nonzero `STATUS`, which ends the walk."""

Argument = tuple[int, int]


class Entry(NamedTuple):
    address: int  # of a function (first unit, end unit, arguments)
    units: int
    grain: int  # the fewest units worth giving a thread
    arguments: list[Argument]
    times: int = ONE  # a word of the frame that multiplies `units`

    @property
    def words(self) -> list[int]:
        return [self.address, self.units, self.times, self.grain, len(self.arguments), *chain(*self.arguments)]


@cache
def walker() -> Any:
    """A function `(table, first word, entries, frame, room for one entry's arguments)` that returns the status.

    It releases the GIL.
    """
    module = Module()
    f = module.function("walk", I64, PTR, I32, I32, PTR, PTR)
    table, start, entries, frame, arguments = f.parameters
    cursor = Variable(table.at(I64, start.cast("sext", I64)))
    with f.loop(0, entries.cast("sext", I64)):
        entry = cursor.get()
        routine, units, times, grain, count = (entry.load(kind, n) for n, kind in enumerate((PTR, I64, I64, I64, I64)))
        units *= frame.load(I64, times)
        with f.loop(0, count) as index:
            pair = entry.at(I64, index * 2 + 5)
            arguments.store(frame.load(I64, pair.load(I64)) + pair.load(I64, 1), index)
        shared = units >= grain * 2
        with f.when(shared):
            f.call("torch_parallel_for", I32, f.constant(0), units, grain, routine, arguments)
        with f.when(~shared):
            f.call(routine, VOID, f.constant(0), units, arguments)
        with f.when(frame.load(I64, STATUS).test("ne", 0)):
            f.leave(frame.load(I64, STATUS))
        cursor.set(entry.at(I64, count * 2 + 5))
    f.leave(0)
    library = jit.Library(module)
    walk = ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("walk"))  # takes arrays, which pass fastest undeclared
    walk.library = library  # type: ignore[attr-defined]
    return walk
