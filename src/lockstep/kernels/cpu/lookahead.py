"""Fetches the parts of a product's operands that come next into the cache, while its tiles do their arithmetic.

Otherwise the arithmetic waits for memory, and then memory for the arithmetic. A burst of fetches stalls the processor
too, so the cache lines are listed first, and each round of a tile's inner loop fetches one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lockstep.native.ir import I8, I64, PTR, VOID, Module, Reg, Type, Variable
from lockstep.native.scratch import Scratch

# A list's words. The place in it, and the pace that is added to that in each round, have bits of fraction.
_PLACE, _PACE, _COUNT, _LINES = range(4)
_FRACTION = 16
_MOST_LINES = 8192
_LINE_BYTES = 64


def write(module: Module) -> None:
    """`list_lines(list, matrix, item size, runs' offsets, how many, offsets within a run, how many)`."""
    f = module.function("list_lines", VOID, PTR, PTR, I64, PTR, I64, PTR, I64)
    words, matrix, itemsize, runs, count, within, length = f.parameters
    step, listed = f.constant(_LINE_BYTES) / itemsize, Variable(words.load(I64, _COUNT))
    with f.loop(0, count.intrinsic("smin", (_MOST_LINES - listed.get()) / (length / step + 2))) as run:
        start = runs.load(I64, run)
        with f.loop(0, length + step - 1, step) as index:
            offset = start + within.load(I64, index.intrinsic("smin", length - 1))
            words.store(matrix.at(I8, offset * itemsize), listed.get() + _LINES)
            listed.set(listed.get() + 1)
    words.store(listed.get(), _COUNT)


class Lookahead:
    """The list, in the function that calls the tiles."""

    def __init__(self, scratch: Scratch) -> None:
        self.words = scratch.take(I64, _LINES + _MOST_LINES + 1)
        self.clear()
        self.words.store(self.words, _LINES)

    def clear(self) -> None:
        self.words.store(self.words.function.constant(0, I64.times(_LINES)))

    def add(self, matrix: Reg, element: Type, runs: Reg, count: Reg, within: Reg, length: Reg) -> None:
        """Each of `count` runs should be contiguous, or made of long pieces that are."""
        f = matrix.function
        f.call("list_lines", VOID, self.words, matrix, f.constant(element.bits // 8), runs, count, within, length)

    def spread_over(self, rounds: Reg) -> None:
        pace = (self.words.load(I64, _COUNT) << _FRACTION) / (rounds + 1)
        self.words.store(pace.intrinsic("smin", 1 << _FRACTION), _PACE)


@contextmanager
def fetching(words: Reg) -> Iterator[Callable[[], None]]:
    """In a tile. Yields what each round calls."""
    place, pace = Variable(words.load(I64, _PLACE)), words.load(I64, _PACE)

    def fetch() -> None:
        words.function.prefetch(words.load(PTR, (place.get() >> _FRACTION) + _LINES), locality=2)
        place.set(place.get() + pace)

    yield fetch
    words.store(place.get(), _PLACE)
