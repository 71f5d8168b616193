import pytest
import torch

import lockstep
from lockstep.native.tensors import finder_of, grad_getter, tensor_checker, version_bumper
from lockstep.trace.ir import TensorType


def test_versions_advance_as_for_a_write_in_place():
    with torch.inference_mode():
        unversioned = torch.zeros(2)
    written, untouched = torch.zeros(2), torch.zeros(2)
    view, data = written[:1], written.data
    version_bumper([0, 2])([written, untouched, unversioned])
    assert [each._version for each in (written, view, data, untouched)] == [1, 1, 0, 0]


def test_a_compiled_write_spoils_a_saved_tensor():
    double, x = lockstep.compile(lambda x: x.mul_(2)), torch.ones(3)
    double(x)
    loss = (torch.ones(3, requires_grad=True) * x).sum()
    double(x)
    assert lockstep.stats(double).compiled
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, torch.nn.Parameter])
def test_attributes_and_hooks_are_found_only_while_they_are_there(kind):
    tensors = [kind(torch.zeros(2)) for _ in range(3)]

    def found():
        return [finder_of(name)(tensors) for name in ("__dict__", "_backward_hooks", "_post_accumulate_grad_hooks")]

    assert found() == [False, False, False]
    tensors[2].note = 1
    assert found() == [True, False, False]
    del tensors[2].note
    with tensors[1].register_hook(print):
        assert found() == [False, True, False]
    with tensors[0].register_post_accumulate_grad_hook(print):
        assert found() == [False, False, True]
    assert found() == [False, False, False]


@pytest.mark.parametrize("shape", [(), (2, 3), (2, 3, 1, 2, 2), (2, 3, 1, 2, 2, 2)])
@pytest.mark.parametrize(
    "change",
    [
        "x.data = x.data.to(torch.cdouble)",
        "x.data = x.data.view(torch.float64)",
        "x.unsqueeze_(0)",
        "x.ndim and x.transpose_(0, 1) is x or x.resize_(2)",
        "x.as_strided_((1, *x.shape[1:]), x.stride() or (1,))",
        "x.requires_grad_()",
        "x.mul_(torch.ones((), requires_grad=True))",
        "x = x.conj()",
        "x = x.to('meta')",
        "with torch.inference_mode(): x = x.clone()",
    ],
)
def test_a_tensor_that_has_passed_is_refused_once_it_changes(shape, change):
    names = {"torch": torch, "x": torch.zeros(shape, dtype=torch.cfloat)}
    other = torch.zeros(shape, dtype=torch.cfloat)
    check = tensor_checker([TensorType.of(other)] * 2, [True] * 2, [False] * 2)
    assert check([other, names["x"]]) == check([other, names["x"]]) == -1
    exec(change, names)
    assert check([other, names["x"]]) == check([other, names["x"]]) == 1
    assert check([other, other]) == -1


def test_a_view_gets_its_history_from_its_base():
    base = torch.zeros(2)
    view = base[:]
    check = tensor_checker([TensorType.of(view)], [True], [False])
    assert check([view]) == check([view]) == -1
    base.add_(torch.ones(2, requires_grad=True))
    assert check([view]) == 0


def test_a_result_is_not_a_leaf():
    leaf = torch.zeros(2, requires_grad=True)
    for is_leaf in (True, False):
        check = tensor_checker([TensorType.of(leaf)], [is_leaf], [False])
        assert [check([each]) < 0 for each in (leaf, leaf * 2, leaf.detach())] == [is_leaf, not is_leaf, False]


def test_grad_is_read_as_the_attribute_is():
    leaf = torch.zeros(2, requires_grad=True)
    assert grad_getter()(leaf) is grad_getter()(torch.zeros(2)) is None
    leaf.sum().backward()
    assert grad_getter()(leaf) is leaf.grad is not None
    leaf.grad = None
    assert grad_getter()(leaf) is None
