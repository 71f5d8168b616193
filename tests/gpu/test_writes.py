"""Writes to part of an input, with the CPU's cases."""

import pytest
import torch
from operators.against_eager import agree
from program import test_partial_writes as cases

WIDTH = 64


@pytest.fixture
def arguments(device, monkeypatch):
    index = cases.INDEX.to(device)
    for name, value in {
        "INDEX": index,
        "MASK": cases.MASK.to(device),
        "SPREAD": index[:, None].expand(2, WIDTH),
    }.items():
        monkeypatch.setattr(cases, name, value)
    return [torch.randint(9, (rows, WIDTH)).to(device, torch.float32) for rows in (cases.ROWS, 2)]


# The first has no atomic form, and the second is read by a call that can fail. Both go through a copy.
COPIED = ("scatter_reduce_", "read by a library call")


@pytest.mark.parametrize("name", cases.WRITES)
def test_a_part_is_written_in_place(arguments, calls, name):
    agree(cases.WRITES[name], *arguments, library_calls=None)
    graph = calls[0][0].graph
    (final,) = graph.updates.values()
    assert any(final in getattr(node, "takes", ()) for node in graph.nodes) == (name not in COPIED)


@pytest.mark.parametrize("library_call", [torch.clone, lambda x: x.cumsum(0)])
def test_reads_keep_their_place_among_the_writes(arguments, library_call):
    def step(x, values):
        seen = []
        for row in (2, 3, 2):
            seen.append(x[2:4] * 2)
            x[row].add_(values[0])
            seen.append(x.sum(0))
        return seen, library_call(x)

    agree(step, *arguments, library_calls=None, exactly=True)
