"""What a program promises beyond its values, and backward outside the call: the CPU's tests, with Triton's kernels."""

import inspect

import pytest
from program import test_differentiable, test_runtime

SLOW = ("test_random_program", "test_threads_do_not_share_scratch_memory")  # left to `make sweep-triton`

warm, agree = (
    pytest.fixture(params=["triton"])(inspect.unwrap(each)) for each in (test_runtime.warm, test_differentiable.agree)
)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


globals().update(
    (name, test)
    for module in (test_runtime, test_differentiable)
    for name, test in vars(module).items()
    if name.startswith("test_") and name not in SLOW
    if {"warm", "agree"} & set(inspect.signature(test).parameters)
)
