"""Stand-ins have no data, on CUDA builds of PyTorch and on CPU builds, which lack a function for that."""

import gc

import pytest
import torch

import lockstep
from lockstep.graph.layout import new_dense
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


def test_finding_a_results_shape_leaves_no_tensor_for_the_collector():
    """They are as large as the step's own, and collection is rare while compiling."""
    images, weight = new_dense(torch.float32, (2, 3, 17, 19)), new_dense(torch.float32, (4, 3, 1, 1))
    arguments = (images, weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    gc.collect()
    gc.disable()
    try:
        outcome = StandIns().outcome(torch.ops.aten.convolution.default, arguments, {})
        left = [each for each in gc.get_objects(0) if type(each) is torch.Tensor]
    finally:
        gc.enable()
    assert outcome.returned.shape == (2, 4, 17, 19) and not left


@pytest.mark.parametrize("wanted", [False, True])
def test_cudnn_attention_returns_its_statistics_only_when_asked(wanted):
    heads, attention = new_dense(torch.float16, (2, 2, 8, 8)), torch.ops.aten._scaled_dot_product_cudnn_attention
    outcome = StandIns().outcome(attention.default, (heads, heads, heads, None, wanted), {})
    assert (outcome.returned[1] is not None) == wanted
