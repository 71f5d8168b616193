"""The fixed native loop that walks a table of launches.

A call's *frame* is an array of 64-bit words: the named ones below, and then the addresses that differ between calls.
Each argument in a table is a word of the frame plus a constant, so a table is built once for all calls of one shape.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from lockstep.kernels.cpu import offers
from lockstep.native.callables import builtins_of
from lockstep.native.ir import I32, I64, PTR, VOID, Module, Reg, Variable

ZERO, ONE, THREADS, FRAME, STATUS, ARENA, CONSTANTS, BOARD, NAMED_WORDS = range(9)
"""`FRAME` holds the frame's own address. A kernel whose check fails writes a nonzero `STATUS`, which ends the walk."""

Argument = tuple[int, int]

_FINER = 16  # once the threads are awake, a share may be this many times smaller than the grain
_HEADER = 7  # words of an entry before its arguments


class Entry(NamedTuple):
    address: int  # of a function (first unit, end unit, arguments)
    units: int
    grain: int  # the fewest units worth waking a thread for
    arguments: list[Argument]
    times: int = ONE  # a word of the frame that multiplies `units`
    with_next: bool = False  # whether the next entry is in the same wave, so that no barrier need part them
    is_whole: bool = False  # whether a share would be much slower in parts, and so is not cut into jobs

    @property
    def words(self) -> list[int]:
        header = self.address, self.units, self.times, self.grain, len(self.arguments)
        return [*header, int(self.with_next), int(self.is_whole), *chain(*self.arguments)]


class _Reader:
    """Writes the code that reads one entry."""

    def __init__(self, entry: Reg, frame: Reg) -> None:
        self._entry, self._frame, self.routine = entry, frame, entry.load(PTR)
        units, times, self.grain, self.count, with_next, is_whole = (entry.load(I64, n) for n in range(1, _HEADER))
        self.units, self.with_next = units * frame.load(I64, times), with_next.test("ne", 0)
        self.job_grain = is_whole.test("ne", 0).select(self.units, self.grain)
        self.following = entry.at(I64, self.count * 2 + _HEADER)

    def run(self, first: Reg, end: Reg, arguments: Reg) -> None:
        f = arguments.function
        with f.loop(0, self.count) as index:
            pair = self._entry.at(I64, index * 2 + _HEADER)
            arguments.store(self._frame.load(I64, pair.load(I64)) + pair.load(I64, 1), index)
        f.call(self.routine, VOID, first, end, arguments)


def _write_wave(module: Module) -> None:
    """`wave(first thread, end thread, job)` runs those threads' shares of some entries.

    An entry with a share for every thread gives them out in order, so that a thread keeps to the rows in its cache.
    The others' shares go round the threads in turn. Those are smaller than two grains, and so never go on the board.
    """
    offers.write(module)
    f = module.function("wave", VOID, I64, I64, PTR)
    first, end, job = f.parameters
    start, stop, frame, room = (job.load(kind, n) for n, kind in enumerate((PTR, I64, PTR, I64)))
    arguments, threads = f.emit(PTR, f"alloca i64, {room}"), frame.load(I64, THREADS)
    with f.loop(first, end) as thread:
        cursor, turn = Variable(start), Variable(thread)
        with f.forever() as finished:
            f.exit_unless(cursor.get().cast("ptrtoint", I64) < stop, finished)
            entry = _Reader(cursor.get(), frame)
            shares = (entry.units * _FINER / entry.grain).intrinsic("smax", 1).intrinsic("smin", entry.units)
            shares = shares.intrinsic("smin", threads)
            with f.when((share := (shares < threads).select(turn.get(), thread)) < shares):
                seat = offers.Seat(frame.load(PTR, BOARD), share, shares, cursor.get().cast("ptrtoint", I64))
                offers.run_share(seat, entry.units, entry.job_grain, partial(entry.run, arguments=arguments))
            turn.set((turn.get() + threads - shares) % threads)
            cursor.set(entry.following)


@cache
def walker() -> Callable[..., int]:
    """A function that walks some entries with the GIL released, and returns the status.

    It takes the addresses of a table, of the frame and of room for one entry's arguments, the first word and the number
    of entries, and then a function and its argument. Unless that function is None or a check fails, it is called at the
    end, before Python can run a signal handler.

    An entry that is worth waking the threads for takes the rest of its wave with it.
    """
    _write_wave(module := Module())
    f = module.function("walk", I64, PTR, PTR, PTR, I64, I64)
    table, frame, arguments, start, entries = f.parameters
    cursor, remaining = Variable(table.at(I64, start)), Variable(entries)
    zero, threads, job = f.constant(0), frame.load(I64, THREADS), f.stack(I64, 4)
    board_bytes = threads * (offers.WORDS * 8)
    board = f.emit(PTR, f"alloca i8, {board_bytes}, align {offers.WORDS * 8}")
    frame.store(f.call("memset", PTR, board, f.constant(0, I32), board_bytes), BOARD)

    def take() -> _Reader:
        entry = _Reader(cursor.get(), frame)
        cursor.set(entry.following)
        remaining.set(remaining.get() - 1)
        return entry

    with f.forever() as finished:
        f.exit_unless(remaining.get() > 0, finished)
        first, entry = cursor.get(), take()
        with f.when(shared := (entry.units >= entry.grain * 2) & (threads > 1)):
            room, goes_on = Variable(entry.count), Variable(entry.with_next)
            with f.forever() as gathered:
                f.exit_unless(goes_on.get() & (remaining.get() > 0), gathered)
                room.set(room.get().intrinsic("smax", (other := take()).count))
                goes_on.set(other.with_next)
            for index, word in enumerate((first, cursor.get(), frame, room.get())):
                job.store(word, index)
            f.call("torch_parallel_for", I32, zero, threads, f.constant(1), Reg(f, "@wave", PTR), job)
        with f.when(~shared):
            entry.run(zero, entry.units, arguments)
        with f.when(frame.load(I64, STATUS).test("ne", 0)):
            f.leave(frame.load(I64, STATUS))
    f.leave(0)
    _write_launch(module)
    return builtins_of(module, "launch")["launch"]


def _write_launch(module: Module) -> None:
    f = module.function("launch", I64, *[I64] * 5, PTR, PTR)
    *addresses, start, entries, then, argument = f.parameters
    table, frame, arguments = (address.cast("inttoptr", PTR) for address in addresses)
    thread = f.call("PyEval_SaveThread", PTR)
    status = f.call("walk", I64, table, frame, arguments, start, entries)
    f.call("PyEval_RestoreThread", VOID, thread)
    frame.store(f.constant(0), STATUS)
    with f.when(status.test("eq", 0) & f.call("Py_IsNone", I32, then).test("eq", 0)):
        f.call("Py_DecRef", VOID, f.call("PyObject_CallOneArg", PTR, then, argument))
    f.leave(status)
