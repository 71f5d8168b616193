import pytest
import torch

import lockstep
from lockstep.native.tensors import finder_of, version_bumper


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
