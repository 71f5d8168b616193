import pytest

pytest.register_assert_rewrite("capture.harness")


@pytest.fixture(params=("eager", "fuse"))
def backend(request):
    return request.param
