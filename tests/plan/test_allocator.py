import itertools
import random

import pytest

from lockstep.graph.signature import Binding
from lockstep.graph.sizes import variable
from lockstep.plan.allocator import Allocator, DeferredAllocator, padded


@pytest.mark.parametrize("seed", range(10))
def test_live_blocks_never_overlap(seed):
    choices, arena, live = random.Random(seed), Allocator(), {}
    for _ in range(400):
        if live and choices.random() < 0.45:
            start = choices.choice(sorted(live))
            arena.give_back(start, live.pop(start))
        else:
            size = choices.choice([0, 1, 64, 100, 5000, 70000])
            start = arena.take(size)
            assert start % 64 == 0 and start not in live and start + size <= arena.size
            live[start] = size
        assert all(first + live[first] <= second for first, second in itertools.pairwise(sorted(live)))


def test_neighbouring_gaps_join():
    arena = Allocator()
    starts = [arena.take(1000) for _ in range(4)]
    for start in (starts[0], starts[2], starts[1]):
        arena.give_back(start, 1000)
    assert arena.take(3000) == 0
    assert arena.size == 4 * padded(1000)


def test_shapes_that_differ_a_little_share_their_offsets():
    arena, length = DeferredAllocator(), variable("length", 1500)
    first, second = arena.take(64 * length), arena.take(8 * length)

    def offsets(value):
        return arena.offsets(Binding({"length": value}).size)

    assert offsets(1500) is offsets(1600)
    for value in (2, 1600, 2049, 100_000):
        assert offsets(value)[str(second)] - offsets(value)[str(first)] >= 64 * value
