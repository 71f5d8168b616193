"""A pytest plugin that runs tests written for the CPU's generator on Triton's: `pytest -p gpu.on_triton TESTS`.

With `--cubins`, each function that the interpreter is given is also compiled for sm_80 and sm_90.
"""

import os

import pytest
from operators import against_eager

from lockstep import backends
from lockstep.program.gpu.device import Device

_agree = against_eager.agree


def agree(function, *args, kernels=None, library_calls=0, **options):
    """The counts are the CPU's."""
    return _agree(function, *args, library_calls=None, **options)


def pytest_addoption(parser):
    parser.addoption("--cubins", action="store_true")


def pytest_configure():
    os.environ["TRITON_INTERPRET"] = "1"
    against_eager.agree = agree


@pytest.fixture(autouse=True)
def triton_for_fuse(monkeypatch, request):
    monkeypatch.setitem(backends._BY_NAME, "fuse", backends.resolve("triton"))
    if request.config.getoption("--cubins"):
        from gpu.cubins import compiling

        monkeypatch.setattr(Device, "_build", compiling(Device._build))
