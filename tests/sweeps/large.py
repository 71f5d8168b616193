"""Tensors of more than 2^31 elements. These need about 9 GB of memory, so only `make sweep-large` runs them."""

import pytest
import torch

import lockstep

COUNT = (1 << 31) + 4096 * 3


@pytest.fixture(scope="module")
def large():
    """Zeros, but for a few marks on either side of the limit."""
    x = torch.zeros(COUNT, dtype=torch.uint8)
    x[[5, (1 << 31) - 1, 1 << 31, COUNT - 2]] = torch.tensor([1, 2, 3, 9], dtype=torch.uint8)
    yield x
    lockstep.reset()


def marks(x):
    return x[[5, 6, (1 << 31) - 1, 1 << 31, COUNT - 2, COUNT - 1]].tolist()


@pytest.mark.parametrize(
    ("function", "summarise", "expected"),
    [
        (lambda x: x * 2 + 1, marks, [3, 1, 5, 7, 19, 1]),
        (lambda x: x.view(-1, 4096) + x[:4096], lambda y: marks(y.view(-1)), [2, 0, 2, 3, 9, 0]),
        (lambda x: torch.cat([x[1:], x[5:6]]), marks, [0, 0, 3, 0, 0, 1]),
        (lambda x: x.sum(dtype=torch.uint8), int, 15),
        (lambda x: x.view(-1, 4096).amax(0), lambda y: y[[0, 5, 4094, 4095]].tolist(), [3, 1, 9, 2]),
        (lambda x: x.view(-1, 4096).amax(1), lambda y: y[-4:].tolist(), [2, 3, 0, 9]),
        (lambda x: x.argmax(), int, COUNT - 2),
        (lambda x: x[torch.tensor([-2, 1 << 31])], torch.Tensor.tolist, [9, 3]),
    ],
    ids=["elementwise", "broadcast", "cat", "sum", "columns", "rows", "argmax", "index"],
)
def test_beyond_31_bits(large, function, summarise, expected):
    compiled = lockstep.compile(function)
    for _ in range(2):  # the first call is eager's
        assert summarise(compiled(large)) == expected
    stats = lockstep.stats(compiled)
    assert stats.compiled and stats.kernels and not stats.library_calls
    lockstep.reset()
