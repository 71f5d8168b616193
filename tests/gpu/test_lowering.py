"""Lowering on CUDA tensors, with `-p gpu.fake_cuda`, where a test can see and change what the kernels do."""

import sys

import pytest
import torch
from capture.harness import compare
from operators.against_eager import agree, with_backward
from torch.nn import functional as F

from lockstep.graph import layout
from lockstep.lower.probe import Probe

fake_cuda = sys.modules.get("gpu.fake_cuda")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not fake_cuda, reason="needs `-p gpu.fake_cuda`")]
aten = torch.ops.aten


def floats(*shape):
    return layout.new_dense(torch.float32, shape, device=fake_cuda.CUDA)


def integers(*shape):
    return layout.new_dense(torch.int64, shape, device=fake_cuda.CUDA)


INVALID_ON_ZEROS = {
    "offsets": lambda: (aten._embedding_bag.default, (floats(5, 3), integers(4), integers(3)), {}),
    "lengths": lambda: (aten.segment_reduce.default, (floats(5), "sum"), {"lengths": integers(2)}),
    "an assertion": lambda: (aten._functional_assert_async.msg, (floats(), "", floats(0)), {}),
}


@pytest.mark.parametrize("name", INVALID_ON_ZEROS)
def test_no_kernel_is_given_zeros_that_it_may_not_survive(name, monkeypatch):
    op, args, kwargs = INVALID_ON_ZEROS[name]()
    monkeypatch.setitem(fake_cuda.STAND_INS, op, lambda *args, **kwargs: pytest.fail("the kernel ran"))
    assert Probe().outcome(op, args, kwargs).returned


def test_pivots_count_from_one():
    matrix, right = (torch.randn(3, 3).cuda().requires_grad_() for _ in range(2))
    agree(with_backward(torch.linalg.solve), matrix, right, library_calls=None)
    assert not fake_cuda.raised


def test_a_loss_is_returned_with_its_history():
    def step(x):
        (loss := x.sin().sum()).backward()
        return loss

    agree(step, torch.randn(5).cuda().requires_grad_())


def test_a_lookup_has_the_strides_of_the_devices_kernel(monkeypatch):
    monkeypatch.setitem(fake_cuda.STAND_INS, aten.gather.default, lambda *args: aten.gather(*args).t().contiguous().t())
    assert Probe().outcome(aten.gather.default, (floats(3, 4), 0, integers(3, 4)), {}).returned.strides == (1, 3)


FORWARD = aten._scaled_dot_product_efficient_attention.default
BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default


def attend(lengths):
    def run(jit):
        step = jit(with_backward(lambda x: F.scaled_dot_product_attention(x.sin(), x.cos(), x * 2, dropout_p=0.5)))
        inputs = [torch.randn(2, 2, length, 8).cuda().requires_grad_() for length in lengths]
        return [(step(x), x.grad) for x in inputs]

    return compare(run, backend="fuse", dynamic=len(set(lengths)) > 1)


def change(monkeypatch, op, position, edit):
    kernel = fake_cuda.STAND_INS[op]

    def changed(*args, **kwargs):
        results = list(kernel(*args, **kwargs))
        results[position] = edit(results[position])
        return tuple(results)

    monkeypatch.setitem(fake_cuda.STAND_INS, op, changed)


def test_attention_may_save_other_shapes_than_its_meta_kernel_says(monkeypatch):
    change(monkeypatch, FORWARD, 1, lambda sums: sums[..., :5, None].clone())
    assert not attend([5, 5, 5]).warnings


def test_a_seed_of_another_shape_leaves_the_length_free_to_vary(monkeypatch):
    change(monkeypatch, FORWARD, 3, lambda offset: offset.view(1))
    jit = attend([5, 5, 7, 9])
    assert not jit.warnings and jit.last.compilations == 1


def test_attentions_gradients_keep_the_layout_of_its_kernel(monkeypatch, calls):
    change(monkeypatch, BACKWARD, 0, torch.Tensor.contiguous)
    attend([5, 5])
    (node,) = [node for node in calls[-1][0].graph.nodes if getattr(node, "op", None) is BACKWARD]
    assert node.results[0].strides == (80, 40, 8, 1)
