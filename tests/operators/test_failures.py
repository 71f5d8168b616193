"""Data that eager rejects: compiled code raises eager's error, changes nothing, and then goes on working."""

import pytest
import torch
from torch.nn import functional

import lockstep

ROWS, COLUMNS = 6, 20


def across(index):
    return index[:, None].expand(-1, COLUMNS)


INDEXED = {
    "embedding": lambda x, index: functional.embedding(index, x),
    "index": lambda x, index: x[index],
    "two indices": lambda x, index: x[index.clamp(0, 1), index * 4],
    "unused result": lambda x, index: (x[index], x * 2)[1],
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, across(index)),
    "index_put": lambda x, index: x.index_put((index,), x[0]),
    "index_add": lambda x, index: x.index_add(0, index, x[:3]),
    "index_copy": lambda x, index: x.index_copy(0, index, x[:3]),
    "index_fill": lambda x, index: x.index_fill(0, index, 1.0),
    "scatter": lambda x, index: x.scatter(0, across(index), 1.0),
    "scatter_add": lambda x, index: x.scatter_add(0, across(index), x),
    "scatter_reduce": lambda x, index: x.scatter_reduce(0, across(index), x, "amax"),
    "cross_entropy": lambda x, index: functional.cross_entropy(x.T[:3], index),
    "one_hot": lambda x, index: functional.one_hot(index, ROWS),
    "library call": lambda x, index: x[:, 0].take(index),
}


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error).partition("\n")[0]


def check(function, good, bads):
    """`function` takes a tensor that it writes to first, and `good` or each of `bads`."""
    compiled = lockstep.compile(function)
    raised = 0
    for given in (good, good, *(each for bad in bads for each in (bad, good))):
        ours, theirs = (torch.arange(float(ROWS * COLUMNS)).view(ROWS, COLUMNS) for _ in range(2))
        actual, expected = outcome(compiled, ours, given), outcome(function, theirs, given)
        assert torch.equal(ours, theirs)
        if isinstance(expected, tuple):
            raised += 1
            assert isinstance(actual, tuple) and actual == expected
        else:
            torch.testing.assert_close(actual, expected)
    assert raised and lockstep.stats(compiled).compiled and not lockstep.stats(compiled).breaks


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range(name):
    bads = [torch.tensor([0, bad, 2]) for bad in (ROWS, -1, -ROWS - 1, 1 << 40, -(1 << 62), (1 << 32) + 1)]
    check(lambda x, index: INDEXED[name](x.add_(1), index), torch.tensor([0, 3, 2]), bads)


def test_a_scatter_in_place_writes_nothing_outside_its_tensor():
    step = lockstep.compile(lambda x, index: x.index_add_(0, index, torch.ones(2, 20)))
    memory = torch.zeros(12, 20)
    for _ in range(2):
        step(memory[4:8], torch.tensor([0, 3]))
    assert lockstep.stats(step).compiled
    for bad in (4, -1, 7):
        with pytest.raises((IndexError, RuntimeError)):
            step(memory[4:8], torch.tensor([bad, 0]))
    assert not memory[:4].any() and not memory[8:].any()


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, n: x.long() // n, 2, 0),
        (lambda x, n: x.long() % n, 2, 0),
        (lambda x, p: functional.binary_cross_entropy(p.expand(3), x[0, :3] * 0), 0.5, 1.5),
        (lambda x, n: x.half().masked_fill(x > 5, n), 2.0, 1e9),
        (lambda x, n: x.to(torch.int8).fill_(n.item()), 2, 300),
        (lambda x, n: (torch._assert_async(n), x * 2)[1], 1, 0),
    ],
)
def test_a_value_that_eager_rejects(function, good, bad):
    check(lambda x, given: function(x.add_(1), given), torch.tensor(good), [torch.tensor(bad)])
