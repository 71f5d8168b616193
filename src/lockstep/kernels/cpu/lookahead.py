"""Fetches the parts of a product's operands that come next into the cache, while its tiles do their arithmetic.

Otherwise the arithmetic waits for memory, and then memory for the arithmetic. A burst of fetches stalls the processor
too, so the cache lines are listed first, and each round of a tile's inner loop fetches one.
"""

from __future__ import annotations

from collections.abc import Callable

from lockstep.native.ir import I64, PTR, Reg, Type, Variable
from lockstep.native.scratch import Scratch

# A list's words. The lines that are due, and the pace that is added to those in each round, have bits of fraction.
_DONE, _DUE, _PACE, _COUNT, _LINES = range(5)
_FRACTION = 16
_MOST_LINES = 8192
_OVERRUN = 128  # more than a tile's rounds, since only its start looks for the end of the list
_LINE_BITS = 512


class Lookahead:
    """The list, in the function that calls the tiles."""

    def __init__(self, scratch: Scratch) -> None:
        self.words = scratch.take(I64, _LINES + _MOST_LINES + _OVERRUN)
        self.f = self.words.function

    def clear(self) -> None:
        self.words.store(self.f.constant(0, I64.times(_LINES)))
        self.words.store(self.words, _LINES)

    def add(self, runs: Reg, length: Reg, element: Type, address: Callable[[Reg, Reg], Reg]) -> None:
        """List so many runs of elements, which should be contiguous or made of long pieces that are."""
        f, step, listed = self.f, _LINE_BITS // element.bits, Variable(self.words.load(I64, _COUNT))
        fitting = (_MOST_LINES - listed.get()) / (length / step + 2)
        with f.loop(0, runs.intrinsic("smin", fitting)) as run, f.loop(0, length + (step - 1), step) as index:
            self.words.store(address(run, index.intrinsic("smin", length - 1)), listed.get() + _LINES)
            listed.set(listed.get() + 1)
        self.words.store(listed.get(), _COUNT)

    def spread_over(self, rounds: Reg) -> None:
        pace = (self.words.load(I64, _COUNT) << _FRACTION) / (rounds + 1)
        self.words.store(pace.intrinsic("smin", 1 << _FRACTION), _PACE)


def fetcher(words: Reg, rounds: Reg) -> Callable[[], None]:
    """What each round of a tile calls. The tile goes on through the list if a fetch is due, and otherwise stays put."""
    done, due = words.load(I64, _DONE), words.load(I64, _DUE)
    stride = ((done < words.load(I64, _COUNT)) & (done <= due >> _FRACTION)).cast("zext", I64)
    words.store(done + rounds * stride, _DONE)
    words.store(due + rounds * words.load(I64, _PACE), _DUE)
    place = Variable(words.at(PTR, done * stride + _LINES))

    def fetch() -> None:
        words.function.prefetch(place.get().load(PTR), locality=2)
        place.set(place.get().at(PTR, stride))

    return fetch
