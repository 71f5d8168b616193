"""Judging a sample over several seeds excuses a chance rounding, and no fault."""

import pytest
import torch
from operators.against_eager import OverLimit, compare
from sweeps import close_calls
from tools.faults import plant


def test_a_fault_is_over_the_limit_with_every_seed(monkeypatch):
    plant(monkeypatch, "tanh")
    with pytest.raises(OverLimit, match="with 15 of 15 other seeds"):
        close_calls.judge(lambda x: compare(torch.tanh, x), (torch.randn(8),))


def test_a_miss_on_one_input_alone_is_reported_as_close():
    def check(x):
        if torch.equal(x, torch.ones(4)):
            raise OverLimit
        return {"outcome": "fused"}

    assert close_calls.judge(check, (torch.ones(4),))["outcome"] == "close"


def test_only_the_listed_entries_get_more_seeds():
    assert close_calls.reason_for("op/nn.functional.normalize/bfloat16")
    assert not close_calls.reason_for("op/nn.functional.normalize/float32")
