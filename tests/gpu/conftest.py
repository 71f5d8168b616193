"""Tests that take `device` run on the fake GPU, and again on a real one under the marker `gpu`."""

import warnings

import pytest
import torch

import lockstep

pytest.importorskip("triton")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def strict():
    """A program that differs from `aten`, or can't be captured, says so. Here that is a failure."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        warnings.filterwarnings("error", "Lockstep", RuntimeWarning)
        yield
    lockstep.reset()


@pytest.fixture
def fake_gpu(monkeypatch):
    from gpu import fake

    with fake.installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def calls(monkeypatch):
    """Each program that has been run, and whether that was a replay."""
    from lockstep.program.gpu.program import Call

    seen, execute = [], Call.execute

    def watched(call):
        if call.program.graph.tensors:  # the masks drawn at start-up have no inputs
            seen.append((call.program, call.capture is not None))
        execute(call)

    monkeypatch.setattr(Call, "execute", watched)
    return seen
