"""Shares attention's backward between threads, even where there are more of them than heads of keys.

Every tile of queries adds to its keys' gradients, and the order of those additions must not depend on the threads. So
a head of keys is normally one unit. With threads to spare, a few of its tiles at a time go through a *round*: first
each tile finds its scores, and then each piece of the keys takes those tiles in order.
"""

from __future__ import annotations

from enum import IntFlag

from lockstep.kernels.cpu import offers
from lockstep.native.ir import I32, I64, PTR, VOID, Function, Module, Reg, Type, Variable

# The words that end the arguments. The program gives the first four, and leaves room for the rest.
_HEADS, _GRAIN, _THREADS, _BOARD, _PHASES, _PARTS, _FIRST_TILE, _FIRST_KEY, _MEMORY, WORDS = range(10)
_PIECE = 12  # keys
_FEWEST_THREADS = 3


class Phase(IntFlag):
    CLEAR = 1  # the keys' gradients
    SCORES = 2  # and the queries' gradients
    KEYS = 4


_ALL = Phase.CLEAR | Phase.SCORES | Phase.KEYS


class Share:
    """What one unit has to do. It is one of several parts of the work for a head of keys."""

    def __init__(self, words: Reg, unit: Reg) -> None:
        self._phases, self._parts, self._first, self._key = (words.load(I64, n) for n in range(_PHASES, _MEMORY))
        self._memory, self.is_whole = words.load(PTR, _MEMORY), self._phases.test("eq", int(_ALL))
        self.head, self._part = unit / self._parts, unit % self._parts

    def does(self, phase: Phase) -> Reg:
        return (self._phases & int(phase)).test("ne", 0)

    def takes_keys_from(self, first: Reg) -> Reg:
        return self.is_whole | first.test("eq", self._key)

    def tiles(self, count: Reg) -> tuple[Reg, Reg]:
        first = self.does(Phase.KEYS).select(self._first, self._first + self._part)
        end = first + self.does(Phase.KEYS).select(self._parts, self.does(Phase.SCORES).cast("zext", I64))
        return first, self.is_whole.select(count, end.intrinsic("smin", count))

    def scores(self, tile: Reg, scratch: Reg, element: Type, size: int) -> Reg:
        """Where a tile keeps its `size` elements."""
        slot = self.head * self._parts + tile - self._first
        return self.is_whole.select(scratch, self._memory.at(element, slot * size))

    def piece(self, keys: Reg, seen: Reg) -> list[Reg]:
        """This unit's range among a block of keys, of which a tile sees the first few."""
        pieces = (keys + (_PIECE - 1)) / _PIECE
        return [(pieces * edge / self._parts * _PIECE).intrinsic("smin", seen) for edge in (self._part, self._part + 1)]


def _write_whole_heads(module: Module, routine: str, start: int) -> None:
    """`whole_heads(first share, end share, arguments)`, where the words of this file begin at `start`."""
    offers.write(module)
    f = module.function("whole_heads", VOID, I64, I64, PTR)
    first, end, arguments = f.parameters
    words = arguments.at(I64, start)
    with f.loop(first, end) as share:
        seat = offers.Seat(words.load(PTR, _BOARD), share, _shares(words), arguments.cast("ptrtoint", I64))
        heads, grain = (words.load(I64, n) for n in (_HEADS, _GRAIN))
        offers.run_share(seat, heads, grain, lambda *units: f.call(routine, VOID, *units, arguments))


def _shares(words: Reg) -> Reg:
    heads, grain, threads = (words.load(I64, n) for n in (_HEADS, _GRAIN, _THREADS))
    return (heads / grain).intrinsic("smin", threads).intrinsic("smax", 1)


def write(f: Function, routine: str, start: int, tiles: Reg, keys: Reg, block: int, tile_bytes: int) -> None:
    """Fills `f` with calls of `routine`. A head has at most so many keys, and so many tiles worth sharing."""
    _write_whole_heads(f.module, routine, start)
    words = f.parameters[2].at(I64, start)
    heads, threads = (words.load(I64, n) for n in (_HEADS, _THREADS))
    zero, one, memory = f.constant(0), f.constant(1), Variable(f.constant(0, PTR))

    def run(phases: Phase, parts: Reg, tile: Reg, key: Reg) -> None:
        for index, word in enumerate((f.constant(int(phases)), parts, tile, key, memory.get()), _PHASES):
            words.store(word, index)
        name, units = ("whole_heads", _shares(words)) if phases == _ALL else (routine, heads * parts)
        f.call("torch_parallel_for", I32, zero, units, one, Reg(f, f"@{name}", PTR), f.parameters[2])

    with f.when((threads >= (heads * 2).intrinsic("smax", _FEWEST_THREADS)) & (heads > 0) & (tiles > 1)):
        memory.set(f.call("aligned_alloc", PTR, f.constant(64), threads * tile_bytes))
    with f.when(memory.get().cast("ptrtoint", I64).test("eq", 0)):
        run(_ALL, one, zero, zero)
        f.leave()
    parts = threads / heads
    run(Phase.CLEAR, one, zero, zero)
    with f.loop(0, tiles, parts) as tile, f.loop(0, keys, block) as key:
        run(Phase.SCORES, parts, tile, key)
        run(Phase.KEYS, parts, tile, key)
    f.call("free", VOID, memory.get())
