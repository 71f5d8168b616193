"""Lets a thread that has finished its share of a launch take over part of another's, since cores differ in speed.

A *board* has an *offer* for each thread, which says what that thread has left: some whole jobs, and in a product rows
of the job in hand. That job makes several passes over its rows, and each adds to the last. So rows that the current
pass has not reached are taken from that pass on, and rows that it has finished from the next. Sums keep their order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from lockstep.native.ir import I1, I32, I64, PTR, Module, Reg, Variable

WORDS = 16  # so that no two offers share a cache line. Zeros offer nothing
LOCK, LAUNCH, NEXT_JOB, END_JOB, JOB, FIRST, DONE, NEXT, END, PASS, PASSES, ROW_COST = range(12)
"""The job's rows are from `FIRST` to `END`, and those from `DONE` to `NEXT` are being worked on. While `PASSES` is 0
none are on offer. `ROW_COST` is the multiplications of one row in one pass."""

_NEIGHBOURS = 4  # how many offers a thread looks at
_FEWEST_GRAINS, _CUTS = 4, 6  # in a share that is cut, and the jobs that it makes
_FEWEST_ROWS = 24  # that repay packing the right operand again. `thin.py` takes fewer, and so keeps them
_LEAST_WORK = 1 << 19  # multiplications
_ALL_ROWS = 1 << 62


class Offer:
    def __init__(self, words: Reg) -> None:
        self.words, self.f = words, words.function

    def __getitem__(self, word: int) -> Reg:
        return self.words.load(I64, word)

    def update(self, words: Mapping[int, Reg | int]) -> None:
        for word, value in words.items():
            self.words.store(value if isinstance(value, Reg) else self.f.constant(value), word)

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.f.forever() as acquired:
            held = self.f.emit(I64, f"atomicrmw xchg {self.words}, i64 1 acquire")
            self.f.exit_unless(held.test("ne", 0), acquired)
            self.f.call("sched_yield", I32)  # the holder may be waiting for this core
        yield
        self.f.write(f"store atomic i64 0, {self.words} release, align 8")


class Rows:
    """The rows of a job that are still this thread's. With a null `offer` they all stay so."""

    def __init__(self, offer: Reg, first: Reg, end: Reg) -> None:
        self.f, self.offer = offer.function, Offer(offer)
        self.is_offered = offer.cast("ptrtoint", I64).test("ne", 0)
        self.first, self.end = Variable(first), Variable(end)

    def put_on_offer(self, passes: Reg, cost: Reg) -> Reg:
        """Returns the first pass to make, which is 0 unless the rows were taken from another thread."""
        offer, first = self.offer, self.first.get()
        with offer.locked():
            start = offer[PASS]
            offer.update({FIRST: first, DONE: first, NEXT: first, END: self.end.get(), PASSES: passes, ROW_COST: cost})
        return start

    @contextmanager
    def one_pass(self, most: int) -> Iterator[tuple[Reg, Reg]]:
        """Loops over strips of at most so many rows, and yields each one's first row and number of rows."""
        f, offer, cursor = self.f, self.offer, Variable(self.first.get())
        with f.forever() as finished:
            row = cursor.get()
            with f.when(self.is_offered), offer.locked():
                self.first.set(first := offer[FIRST])
                self.end.set(end := offer[END])
                with f.when(row < end):
                    offer.update({DONE: row, NEXT: end.intrinsic("smin", row + most)})
                with f.when(row >= end):
                    offer.update({DONE: first, NEXT: first, PASS: offer[PASS] + 1})
            f.exit_unless(row < self.end.get(), finished)
            yield row, (self.end.get() - row).intrinsic("smin", most)
            cursor.set(row + most)


class Seat(NamedTuple):
    """One of the threads that share a launch. `launch` is any address that tells it from the others in its wave."""

    board: Reg
    number: Reg
    threads: Reg
    launch: Reg


@contextmanager
def jobs(seat: Seat, first: Reg, end: Reg) -> Iterator[Offer]:
    """Loops over a thread's own jobs, and then over what it takes from others. The offer has the job, rows and pass."""
    f, own = first.function, Offer(seat.board.at(I64, seat.number * WORDS))
    with own.locked():
        own.update({LAUNCH: seat.launch, NEXT_JOB: first, END_JOB: end})
    with f.forever() as finished:
        f.exit_unless(f.call("find_work", I1, seat.board, seat.number, seat.threads), finished)
        yield own


def run_share(seat: Seat, units: Reg, grain: Reg, run: Callable[[Reg, Reg], object]) -> None:
    """Calls `run(first unit, end unit)` for a thread's share. One of several grains is cut into jobs that halve."""
    f, is_cut = units.function, units / (seat.threads * _FEWEST_GRAINS) >= grain

    def share(number: Reg) -> list[Reg]:
        return [units * edge / seat.threads for edge in (number, number + 1)]

    with f.when(~is_cut):
        run(*share(seat.number))
    with f.when(is_cut), jobs(seat, seat.number * _CUTS, (seat.number + 1) * _CUTS) as own:
        (first, end), cut = share(own[JOB] / _CUTS), own[JOB] % _CUTS
        low, high = end - ((end - first) >> cut), (cut < _CUTS - 1).select(end - ((end - first) >> (cut + 1)), end)
        with f.when(low < high):  # a kernel that is given no units past its last would do its last elements again
            run(low, high)


def write(module: Module, tile_rows: int | None = None) -> None:
    """Writes what `jobs` calls. Only a product, whose tiles have `tile_rows`, takes rows."""
    f = module.function("find_work", I1, PTR, I64, I64)
    board, number, threads = f.parameters
    own = Offer(board.at(I64, number * WORDS))
    with own.locked():
        job, end = own[NEXT_JOB], own[END_JOB]
        own.update({PASSES: 0, PASS: 0, JOB: job, NEXT_JOB: job + 1, FIRST: 0, END: _ALL_ROWS})
    with f.when(job < end):
        f.leave(1)
    with f.loop(1, threads.intrinsic("smin", _NEIGHBOURS + 1)) as distance:
        other, taken = Offer(board.at(I64, (number + distance) % threads * WORDS)), Offer(f.stack(I64, WORDS))
        taken.update({JOB: -1})
        with other.locked(), f.when(other[LAUNCH].test("eq", own[LAUNCH])):
            with f.when(has_jobs := other[NEXT_JOB] < other[END_JOB]):
                _take_jobs(other, taken)
            if tile_rows:
                with f.when(~has_jobs & (other[PASS] < other[PASSES])):
                    _take_rows(other, taken, tile_rows)
        with f.when(taken[JOB] >= 0):
            with own.locked():
                own.update({word: taken[word] for word in (JOB, END_JOB, FIRST, END, PASS)})
                own.update({NEXT_JOB: taken[JOB] + 1})
            f.leave(1)
    f.leave(0)


def _take_jobs(other: Offer, taken: Offer) -> None:
    middle = (other[NEXT_JOB] + other[END_JOB]) >> 1
    taken.update({JOB: middle, END_JOB: other[END_JOB], FIRST: 0, END: _ALL_ROWS, PASS: 0})
    other.update({END_JOB: middle})


def _take_rows(other: Offer, taken: Offer, tile_rows: int) -> None:
    """About half of the work that is left, from whichever end of the rows gives more."""
    first, done, following, end, current = (other[word] for word in (FIRST, DONE, NEXT, END, PASS))
    later = other[PASSES] - current - 1
    half = (end - ((done + following) >> 1) + later * (end - first)) >> 1
    kept = (end - following - half / (later + 1)).intrinsic("smax", 0)
    ahead = end - following - (kept + (tile_rows - 1)) / tile_rows * tile_rows
    behind = (half / later.intrinsic("smax", 1)).intrinsic("smin", done - first) / tile_rows * tile_rows
    from_end = ahead * (later + 1) >= behind * later
    rows, work = from_end.select(ahead, behind), from_end.select(ahead * (later + 1), behind * later)
    with other.f.when((rows >= _FEWEST_ROWS) & (work * other[ROW_COST] >= _LEAST_WORK)):
        low, high = from_end.select(end - rows, first), from_end.select(end, first + rows)
        taken.update({JOB: other[JOB], END_JOB: 0, FIRST: low, END: high, PASS: from_end.select(current, current + 1)})
        other.update({FIRST: from_end.select(first, high), END: from_end.select(low, end)})
