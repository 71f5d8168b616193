"""Rematerialisation, as the operating system sees it."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.tools.bench.meter import _reset_peak, _resident_mb


@pytest.fixture(autouse=True)
def compiler_is_loaded():
    """Its libraries are no part of a step's memory."""
    small, x = lockstep.compile(torch.tanh), torch.ones(3, requires_grad=True)
    for _ in range(2):
        small(x).sum().backward()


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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
@pytest.mark.parametrize("whole_step", (True, False))
def test_checkpointing_saves_the_memory_that_it_does_in_eager(whole_step):
    nn = torch.nn
    blocks = [nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Dropout(0.1), nn.Linear(256, 16)) for _ in range(6)]
    x = torch.randn(40_000, 16, requires_grad=True)

    def forward(h):
        for block in blocks:
            h = h + checkpoint(block, h, use_reentrant=False)
        return h

    def step(h):
        forward(h).sum().backward()
        return torch.ones(1, requires_grad=True)

    lockstep.reset()
    compiled = lockstep.compile(step if whole_step else forward, fullgraph=True)
    eager, ours = steady_peak_mb(forward, x), steady_peak_mb(compiled, x)
    print(f"eager {eager:.0f} MB, compiled {ours:.0f} MB")
    assert lockstep.stats(compiled).compiled and ours <= eager
