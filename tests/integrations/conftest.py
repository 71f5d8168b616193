import os

import pytest
from accelerate.state import AcceleratorState, GradientState

pytest.register_assert_rewrite("capture.harness")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps its settings for the life of the process, some of them in the environment."""
    before = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
