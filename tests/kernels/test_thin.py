"""Matrix products with a few rows, which read the right operand where it lies."""

import ctypes
import itertools

import pytest
import torch
from operators.against_eager import agree, nodes_of, programs, with_backward
from torch.nn import functional as F

from lockstep.graph.ir import Value, View
from lockstep.graph.loops import Matmul
from lockstep.kernels.cpu import products, routines
from lockstep.native import jit
from lockstep.native.tensors import int64_array


def multiplied(left, right, onto=None, units=1):
    """By the routine itself, which takes any sizes with no compilation. The row after the result must stay as it is."""
    memory = left.new_full((len(left) + 1, right.shape[1]), 7)
    out = memory[:-1] if onto is None else memory[:-1].copy_(onto)
    views = [View(Value(each.dtype, 0), tuple(each.shape), each.stride(), 0) for each in (left, right, out)]
    words = [left.data_ptr(), right.data_ptr(), out.data_ptr(), *products.describe(Matmul(*views, None))]
    words[products.ADDS], words[products.WORKERS] = onto is not None, units
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(routines.product(right.dtype).address)
    for unit in range(units):
        run(unit, unit + 1, int64_array(words))
    assert (memory[-1] == 7).all()
    return out


@pytest.mark.parametrize(
    ("bits", "registers", "dtype"),
    [
        (512, 32, torch.float32),
        (256, 16, torch.float32),
        (128, 32, torch.float32),
        (128, 16, torch.float64),
        (256, 16, torch.bfloat16),
    ],
)
def test_every_size_and_layout_on_any_number_of_threads(bits, registers, dtype, monkeypatch):
    monkeypatch.setattr(routines, "vector_bits", lambda: bits)
    monkeypatch.setattr(jit.Target, "vector_registers", registers)
    torch.manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)
    for rows, depth, columns in itertools.product((1, 2, 3, 5, 8, 9, 16, 17), (3, 16, 37, 389), (1, 7, 64, 101)):
        # Small integers make every order of summation exact.
        left, right, onto = (
            torch.randint(-9, 9, each).to(wide) for each in ((rows, depth), (depth, columns), (columns,))
        )
        for weight in (right.to(dtype), right.to(dtype).mT.contiguous().mT):
            assert torch.equal(multiplied(left, weight), left @ right)
            assert torch.equal(multiplied(left.mT.contiguous().mT, weight), left @ right)
            assert torch.equal(multiplied(left, weight, onto, units=3), left @ right + onto)
            assert torch.equal(multiplied(left / 7, weight), multiplied(left / 7, weight, units=5))


def test_more_columns_than_one_span():
    left, right = torch.randint(9, (3, 40)).float(), torch.randint(9, (40, 9000)).float()
    assert torch.equal(multiplied(left, right), left @ right)


def test_an_infinity_in_the_overlap_of_the_last_vector_counts_once():
    left, right = torch.ones(2, 17), torch.ones(5, 17).mT
    left[0, 15] = right[14, 1] = torch.inf
    assert torch.equal(multiplied(left, right), left @ right)


@pytest.mark.parametrize("mask_heads", [1, 6])
def test_attention_with_one_query_and_shared_keys(mask_heads):
    def attend(query, key, value, bias):
        return F.scaled_dot_product_attention(query, key, value, bias.detach(), enable_gqa=True)

    torch.manual_seed(0)
    shapes = (2, 6, 1, 32), (2, 2, 300, 32), (2, 2, 300, 32), (2, mask_heads, 1, 300)
    agree(with_backward(attend), *(torch.randn(each, requires_grad=True) for each in shapes))


def test_a_16_bit_weight_is_read_as_it_is():
    torch.manual_seed(0)
    with programs() as graphs:
        agree(F.linear, *(torch.randn(each).bfloat16() for each in ((2, 80), (50, 80), (50,))), library_calls=1)
    assert [node.right.dtype for node in nodes_of(graphs, Matmul)] == [torch.bfloat16]


@pytest.mark.parametrize(("bits", "registers"), [(512, 32), (256, 16)])
def test_operands_that_are_packed_or_read_in_place_and_fetched_ahead(bits, registers, monkeypatch):
    """Several blocks each way, with a pitch of 4 KB among them. A transposed left operand is packed."""
    monkeypatch.setattr(routines, "vector_bits", lambda: bits)
    monkeypatch.setattr(jit.Target, "vector_registers", registers)
    torch.manual_seed(0)
    for rows, depth, columns in ((17, 1024, 530), (301, 707, 499), (1024, 70, 1100), (40, 3000, 5)):
        left, right = torch.randn(rows, depth), torch.randn(depth, columns)
        found = multiplied(left, right)
        torch.testing.assert_close(found, (left.double() @ right.double()).float(), atol=2e-4, rtol=0)
        assert torch.equal(multiplied(left.mT.contiguous().mT, right, units=3), found)
        assert torch.equal(multiplied(left, right.mT.contiguous().mT), found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("depth", "columns"), [(1, 70), (4, 33), (50, 1)])
def test_a_shallow_or_one_column_product_is_one_kernel_with_its_activation(depth, columns, dtype):
    x, weight, bias = (torch.randn(each).to(dtype) for each in ((300, depth), (columns, depth), (columns,)))
    with programs() as graphs:
        agree(lambda *operands: F.linear(*operands).relu(), x, weight, bias)
    assert not nodes_of(graphs, Matmul)
    assert len(graphs[0].nodes) == 1 + (depth == 4)  # the weight is transposed first
    agree(with_backward(F.linear), *(each.requires_grad_() for each in (x, weight, bias)), library_calls=None)


def test_a_batch_of_tiny_products_is_a_loop():
    left, right = (torch.randn(500, 3, 3, requires_grad=True) for _ in range(2))
    with programs() as graphs:
        agree(with_backward(torch.bmm), left, right)
    assert graphs and not nodes_of(graphs, Matmul)
