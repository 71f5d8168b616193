"""The fixed native loop that walks a table of launches.

A call's *frame* is an array of 64-bit words: the named ones below, and then the addresses that differ between calls.
Each argument in a table is a word of the frame plus a constant, so a table is built once and shared by all threads.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from lockstep.native import jit
from lockstep.native.ir import I32, I64, PTR, VOID, Module, Variable
from lockstep.native.tensors import int64_array

ZERO, ONE, THREADS, FRAME, STATUS, ARENA, CONSTANTS, RANDOM_STATE, NAMED_WORDS = range(9)
"""`FRAME` holds the frame's own address. A kernel whose check fails writes a nonzero `STATUS`, which ends the walk."""

Argument = tuple[int, int]


class Entry(NamedTuple):
    address: int  # of a function (first unit, end unit, arguments)
    units: int
    grain: int  # the fewest units worth giving a thread
    arguments: list[Argument]
    times: int = ONE  # a word of the frame that multiplies `units`


def encode(entries: Sequence[Entry]) -> ctypes.Array[ctypes.c_int64]:
    words = [len(entries)]
    for address, units, grain, arguments, times in entries:
        words += [address, units, times, grain, len(arguments), *(word for argument in arguments for word in argument)]
    return int64_array(words)


@cache
def walker() -> Any:
    """A function `(table, frame, room for one entry's arguments)` that returns the status. It releases the GIL."""
    module = Module()
    f = module.function("walk", I64, PTR, PTR, PTR)
    table, frame, arguments = f.parameters
    cursor = Variable(table.at(I64, 1))
    with f.loop(0, table.load(I64)):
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
