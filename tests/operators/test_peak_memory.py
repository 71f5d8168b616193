"""Rematerialisation, as the operating system sees it."""

import sys

import pytest
import torch

import lockstep
from lockstep.tools.bench.meter import _reset_peak, _resident_mb


def steady_peak_mb(model, x):
    """Beyond the input, and with whatever the first two rounds kept."""
    before = _resident_mb("VmRSS")
    for number in range(5):
        if number == 2:
            assert _reset_peak(x.device)
        model(x).sum().backward()
        x.grad = None
    return _resident_mb("VmHWM") - before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_twenty_relus_peak_at_under_a_third_of_eagers_memory():
    model = torch.nn.Sequential(*[torch.nn.ReLU() for _ in range(20)])
    x = torch.randn(10 * 2**20, requires_grad=True)  # large enough that the C library returns it when it is freed
    lockstep.reset()
    eager, compiled = steady_peak_mb(model, x), steady_peak_mb(lockstep.compile(model), x)
    print(f"eager {eager:.0f} MB, compiled {compiled:.0f} MB")
    assert lockstep.stats(model).compiled and compiled < eager / 3
