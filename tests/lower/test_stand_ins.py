"""Stand-ins have no data, on CUDA builds of PyTorch and on CPU builds, which lack a function for that."""

import pytest
import torch

import lockstep
from lockstep.lower.stand_ins import NO_DATA, StandIns
from lockstep.torch_private import UNREADABLE
from lockstep.trace.ir import TensorType


@pytest.fixture(autouse=True, params=["this build", "a CPU build"])
def build(request, monkeypatch):
    if request.param == "a CPU build":
        monkeypatch.delattr(torch._C, "_set_storage_data_ptr_access_error_msg", raising=False)


@pytest.mark.parametrize("peek", [torch.Tensor.tolist, lambda cuts: torch.ones(5).tensor_split(cuts)])
def test_reading_the_data_raises(peek):
    stand_in = StandIns().blank(TensorType.of(torch.zeros(2, 3, dtype=torch.int64)))
    with pytest.raises(RuntimeError, match=f"{NO_DATA}|{UNREADABLE}"):
        peek(stand_in[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_step_compiles(dynamic):
    weight, x = torch.ones(3, requires_grad=True), torch.arange(6.0).view(2, 3)
    step = lockstep.compile(lambda x: (x * weight).sum().backward(), fullgraph=True, dynamic=dynamic)
    for _ in range(3):
        step(x)
    assert weight.grad.tolist() == [9, 15, 21] and lockstep.stats(step).kernels
