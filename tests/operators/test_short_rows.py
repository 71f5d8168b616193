"""Reductions over rows that can't fill a vector, which are unrolled where there are many."""

import pytest
import torch
from operators.against_eager import agree, programs, with_backward
from torch.nn import functional as F

from lockstep.fuse.ir import Launch

SMOOTH = {
    "distances": lambda x: (x[:80, None] - x[None, :90]).square().sum(-1).mul(-0.5).exp(),
    "softmax": lambda x: x.softmax(-1) * x.logsumexp(-1, keepdim=True),
    "layer norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "extremes": lambda x: x.amax(-1) - x.amin(-1) + x.mean(-1),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_with_backward(name):
    x = torch.randn(4099, 5, requires_grad=True)
    with programs() as graphs:
        agree(with_backward(SMOOTH[name]), x)
    kernels = [node.kernel for node in graphs[0].nodes if isinstance(node, Launch)]
    assert kernels and not any(kernel.has("reduce") and kernel.inner == (5,) for kernel in kernels)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16, torch.float64])
def test_other_dtypes_and_indices(dtype):
    x = torch.randint(-2, 3, (3000, 2, 3)).to(dtype)
    if dtype.is_floating_point:
        x[7, 1, 1] = torch.nan
    agree(lambda x: (x.sum((1, 2)), x.any(-1), x.all(-1), x.amax(-1), *x.max(-1)), x, library_calls=None)
