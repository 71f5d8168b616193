"""Draws dropout masks from PyTorch's CPU generator, a Mersenne Twister, a vector at a time.

Eager makes a 53-bit fraction from each two words of the stream, and keeps the element if that is below the
probability. This routine works on the generator's own state and holds its mutex, as eager does, so threads
can draw at the same time.

A large mask is cut into shares. Each finds its place in the stream by advancing its own copy of the state, which costs
much less than drawing.
"""

from __future__ import annotations

import math

from lockstep.native.ir import I8, I32, I64, PTR, VOID, Function, Module, Reg, Type, Variable

NAME, _SHARE = "bernoulli", "bernoulli_share"

_UNIT = 1 << 12  # elements
_FEWEST_SHARED = 1 << 17
_WORDS, _LAG = 624, 397
_LEFT, _NEXT, _STATE = 8, 16, 20  # byte offsets in the state: words left plus one, next word, and the words


def threshold(probability: float) -> int:
    return math.ceil(probability * 2**53)


def write(module: Module, vector_bits: int, packed: bool = False) -> None:
    """The arguments are the addresses of the mutex, the state and the mask, the mask's length and the threshold.

    The mask has a byte for each element, or if `packed` a bit. The routine is one unit, and shares out its own work.
    """
    lanes = vector_bits // 32
    _write_share(module.function(_SHARE, VOID, I64, I64, PTR), lanes, packed)
    f = module.function(NAME, VOID, I64, I64, PTR)
    arguments = f.parameters[2]
    mutex, state, count = arguments.load(PTR), arguments.load(PTR, 1), arguments.load(I64, 3)
    with f.when(count.test("eq", 0)):  # a state that was just seeded would be written back in another form
        f.leave()
    f.call("pthread_mutex_lock", I32, mutex)
    # The last share replaces the state, perhaps before another has read it.
    start, job = f.stack(I32, _STATE // 4 + _WORDS), f.stack(PTR, 2)
    _copy_block(state.at(I8, _STATE), start.at(I8, _STATE), lanes)
    start.at(I8, _LEFT).store(state.at(I8, _LEFT).load(I32))
    job.store(arguments)
    job.store(start, 1)
    units = (count + (_UNIT - 1)) / _UNIT
    grain = (count < _FEWEST_SHARED).select(units, 1)
    f.call("torch_parallel_for", I32, f.constant(0), units, grain, Reg(f, f"@{_SHARE}", PTR), job)
    f.call("pthread_mutex_unlock", I32, mutex)


def _write_share(f: Function, lanes: int, packed: bool) -> None:
    first_unit, end_unit, job = f.parameters
    arguments, start = job.load(PTR), job.load(PTR, 1)
    state, mask, count, limit = (arguments.load(kind, n) for n, kind in enumerate((PTR, PTR, I64, I64), 1))
    first, end = first_unit * _UNIT, (end_unit * _UNIT).intrinsic("smin", count)
    # A vector's bits are stored as a whole word, which must not reach the next share.
    end_of_vectors = (end < count).select(end - 64, end)

    # The current block is followed by the next, so that a pair of words may straddle them.
    words = f.stack(I32, 2 * _WORDS)
    _copy_block(start.at(I8, _STATE), words, lanes)
    used = Variable(first * 2 + (_WORDS + 1) - start.at(I8, _LEFT).load(I32).cast("sext", I64))
    with f.forever() as reached:
        f.exit_unless(used.get() > _WORDS, reached)
        _next_block(f, words, lanes, (_WORDS, 0))
        used.set(used.get() - _WORDS)
    done, begun = Variable(first), Variable(f.constant(0))  # the second has the bits of a part-filled byte

    def append(kept: Reg, place: Reg) -> None:
        if not packed:
            return mask.store(kept.cast("zext", I8), place)
        word = begun.get() | (kept.reinterpret(Type(f"i{kept.type.lanes}")).cast("zext", I64) << (place & 7))
        mask.at(I8, place >> 3).store(word if kept.type.lanes > 1 else word.cast("trunc", I8))
        begun.set(word >> (((place & 7) + kept.type.lanes) & -8))

    with f.forever() as finished:
        f.exit_unless(done.get() < end, finished)
        _next_block(f, words, lanes, (_WORDS,))
        pairs = ((f.constant(_WORDS + 2) - used.get()) >> 1).intrinsic("smin", end - done.get())
        source = words.at(I32, used.get())
        whole = pairs.intrinsic("smin", (end_of_vectors - done.get()).intrinsic("smax", 0)) & -lanes
        with f.loop(0, whole, lanes) as index:
            append(_draw(source.load(I32.times(2 * lanes), index * 2), limit), done.get() + index)
        with f.loop(whole, pairs) as index:
            append(_draw(source.load(I32.times(2), index * 2), limit), done.get() + index)
        done.set(done.get() + pairs)
        used.set(used.get() + pairs * 2)
        with f.when(used.get() > _WORDS):
            _copy_block(words.at(I32, _WORDS), words, lanes)
            used.set(used.get() - _WORDS)

    with f.when(end.test("eq", count)):
        _copy_block(words, state.at(I8, _STATE), lanes)
        state.at(I8, _LEFT).store((f.constant(_WORDS + 1) - used.get()).cast("trunc", I32))
        state.at(I8, _NEXT).store(used.get().cast("trunc", I32))


def _copy_block(source: Reg, target: Reg, lanes: int) -> None:
    with source.function.loop(0, _WORDS, lanes) as index:
        target.store(source.load(I32.times(lanes), index), index)


def _next_block(f: Function, words: Reg, lanes: int, places: tuple[int, ...]) -> None:
    """Stores it at each of `places`. At 0 it replaces the current block, each word after its last use."""
    with f.loop(0, _WORDS, lanes) as index:
        this, following, far = (words.load(I32.times(lanes), index + ahead) for ahead in (0, 1, _LAG))
        joined = (this & 0x80000000) | (following & 0x7FFFFFFF)
        new = far ^ (joined >> 1) ^ (-(following & 1) & 0x9908B0DF)
        for place in places:
            words.store(new, index + place)


def _draw(raw: Reg, limit: Reg) -> Reg:
    word = raw ^ (raw >> 11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    word ^= word >> 18
    lanes = raw.type.lanes
    high_word_last = word.shuffle([lane ^ 1 for lane in range(lanes)])
    fraction = high_word_last.reinterpret(I64.times(lanes // 2)) & (2**53 - 1)
    return fraction < limit
