"""Small ints are copied by writing to their memory, which a check at start-up has to allow."""

import pytest
import torch

import lockstep
from lockstep.capture import values


def test_each_small_int_gets_an_equal_copy_of_its_own():
    assert values.CAN_COPY_INTS
    for number in range(-6, 258):
        copy = values.SCALARS[int](number)
        assert copy is not number
        assert (copy, hash(copy), str(copy), bool(copy)) == (number, hash(number), str(number), bool(number))


def test_the_check_notices_another_layout(monkeypatch):
    monkeypatch.setattr(values, "_SMALL_INT_FLAG", values._SMALL_INT_FLAG ^ 4)
    assert not values._ints_have_known_layout()


def test_with_another_layout_calls_run_eagerly_and_nothing_is_copied(monkeypatch):
    copied = []
    monkeypatch.setattr(values, "CAN_COPY_INTS", False)
    monkeypatch.setitem(values.SCALARS, int, copied.append)
    scale = lockstep.compile(lambda x, factor: x * factor, backend="eager")
    with pytest.warns(lockstep.EagerWarning, match="lays out its integers") as caught:
        results = [scale(torch.ones(()), factor).item() for factor in range(3)]
    assert (results, len(caught), copied, lockstep.stats(scale).compiled) == ([0, 1, 2], 1, [], False)
