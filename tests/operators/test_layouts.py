"""Tensors that are not plain and contiguous, and tensors too large for 32-bit offsets."""

import pytest
import torch
from operators.against_eager import agree, compare, with_backward
from torch.nn import functional

import lockstep

LAYOUTS = {
    "misaligned": lambda flat: flat[1:2961].view(2, 20, 2, 37),
    "channels last": lambda flat: flat[:2960].view(2, 2, 37, 20).permute(0, 3, 1, 2),
    "reversed dimensions": lambda flat: flat[:2960].view(37, 2, 20, 2).permute(3, 2, 1, 0),
    "with gaps": lambda flat: flat[:9000].view(2, 20, 3, 75)[:, :, 1:, 1::2],
    "expanded": lambda flat: flat[:740].view(1, 20, 1, 37).expand(2, 20, 2, 37),
    "overlapping": lambda flat: flat.as_strided((2, 20, 2, 37), (7, 3, 2, 1)),
    "of size one": lambda flat: flat.as_strided((1, 20, 1, 1), (5, 1, 9, 0)),
}


def many_operators(x):
    rows = torch.arange(x.shape[1]).flip(0)
    return (
        (x * x.sigmoid()).clone(),
        x.sum((0, 2)),
        x.amax(3),
        x.softmax(1),
        functional.layer_norm(x, x.shape[1:]),
        torch.cat([x, -x], 1),
        x[:, rows],
        x.to(torch.bfloat16).contiguous(),
        functional.pad(x, (1, 2)),
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_reading(name):
    torch.manual_seed(0)
    step = with_backward(lambda x: [result.float() for result in many_operators(x)])
    agree(step, LAYOUTS[name](torch.randn(9000)).requires_grad_())


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in ("expanded", "overlapping")])
def test_writing_leaves_the_rest_of_the_storage_alone(name):
    def write(x):
        x[:, 1::3].mul_(2)
        x.add_(x.sum(1, keepdim=True))

    compiled = lockstep.compile(write)
    for _ in range(2):
        ours = torch.randn(9000)
        theirs = ours.clone()
        compiled(LAYOUTS[name](ours))
        write(LAYOUTS[name](theirs))
        torch.testing.assert_close(ours, theirs)
    assert lockstep.stats(compiled).compiled and not lockstep.stats(compiled).library_calls


def test_inputs_that_share_memory():
    flat = torch.randn(100)
    agree(lambda a, b: a * b, flat[:60], flat[20:80], kernels=1)
    agree(lambda a, b: a.add_(1) * b, flat[:50], flat[50:], kernels=None)
    compare(lambda a, b: a.add_(1) * b, flat[:60], flat[20:80])  # may run eagerly, but must see its own write


def test_zero_dimensional_and_empty():
    def function(x, nothing):
        return x.exp() * x.sum(), x.softmax(0), nothing * x, nothing.sum(0) + x, nothing.softmax(1)

    agree(
        with_backward(function),
        torch.tensor(0.5, requires_grad=True),
        torch.ones(0, 3, requires_grad=True),
        library_calls=None,
    )


def test_offsets_beyond_31_bits():
    """Untouched pages take no memory, so this needs only the address space."""
    far = (1 << 31) + 64
    flat = torch.empty(2 * far + 40, dtype=torch.uint8)
    rows = flat.as_strided((3, 40), (far, 1)).copy_(torch.arange(120).view(3, 40))
    order = torch.tensor([2, 0, 1])

    def function(rows, order):
        return rows + 1, rows[order], rows.sum(0), rows.T.amax(1)

    compiled = lockstep.compile(function)
    for _ in range(2):
        torch.testing.assert_close(compiled(rows, order), function(rows, order))
    assert lockstep.stats(compiled).compiled and not lockstep.stats(compiled).library_calls


def test_the_gradient_of_a_product_of_one_factor_is_a_new_tensor():
    agree(lambda x, grad: x.prod().backward(grad), torch.ones(1, requires_grad=True), torch.tensor(2.0))
