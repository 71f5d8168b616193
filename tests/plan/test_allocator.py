import itertools
import random

import pytest

from lockstep.plan.allocator import Allocator, padded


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
