"""Training on two processes. The scenarios are in the modules beside this one."""

from contextlib import closing

import pytest
from ranks import collectives, ddp, fsdp, trainers  # noqa: F401 (importing them registers their scenarios)
from ranks.pair import SCENARIOS, Pair


@pytest.fixture(scope="module")
def pair():
    with closing(Pair()) as processes:
        yield processes


@pytest.mark.parametrize("name", SCENARIOS, ids=lambda name: name.removeprefix("ranks."))
def test_two_ranks(pair, name, tmp_path):
    if (failure := pair.run(name, tmp_path)) is not None:
        pytest.fail(failure, pytrace=False)
