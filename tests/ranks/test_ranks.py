"""Training on two processes. The scenarios are in the modules beside this one."""

import pytest
from ranks import collectives, ddp, fsdp, pair  # noqa: F401 (importing them registers their scenarios)


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = [item.callspec.params["name"] for item in request.session.items if "outcomes" in item.fixturenames]
    return pair.run_all(chosen, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", pair.SCENARIOS, ids=lambda name: name.removeprefix("ranks."))
def test_two_ranks(outcomes, name):
    if outcomes[name] is not None:
        pytest.fail(outcomes[name], pytrace=False)
