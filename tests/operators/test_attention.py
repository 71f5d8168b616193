import pytest
import torch
from operators.against_eager import agree, nodes_of, programs, with_backward
from torch.nn import functional as F

import lockstep
from lockstep.graph.ir import Op
from lockstep.graph.loops import Attention, Matmul


def heads(queries, keys, width=16, key_heads=4, dtype=torch.float32):
    """Laid out as a projection leaves them."""
    torch.manual_seed(0)
    shapes = ((queries, 4), (keys, key_heads), (keys, key_heads))
    return [torch.randn(2, *shape, width, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def is_tiled(function, *args, **options):
    with programs() as graphs:
        agree(with_backward(function), *args, library_calls=None, **options)
    return len(nodes_of(graphs[:1], Attention)) == 2 and not nodes_of(graphs, Op | Matmul)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (5, 19), (197, 197), (300, 70), (100, 530)])
def test_any_lengths(queries, keys, causal, dtype):
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, is_causal=causal)

    assert is_tiled(attend, *heads(queries, keys, dtype=dtype))


def test_heads_may_share_keys():
    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True, scale=0.3, is_causal=True)

    assert is_tiled(attend, *heads(30, 30, width=21, key_heads=2))


@pytest.mark.parametrize("shape", [(33, 270), (2, 1, 1, 270), (2, 4, 33, 270), (1, 1, 33, 1)])
@pytest.mark.parametrize("boolean", [False, True])
def test_masks_of_any_shape_may_hide_whole_rows(shape, boolean):
    tensors = heads(33, 270)
    mask = torch.rand(shape) < 0.7
    mask[0, ..., :260] = False
    mask[(-1,) * (mask.ndim - 1)] = False
    mask = mask if boolean else torch.randn(shape).masked_fill(~mask, -torch.inf)
    assert is_tiled(lambda *tensors: F.scaled_dot_product_attention(*tensors), *tensors, mask)


def by_hand(query, key, value, bias=None, dropout=0.2, softmax=torch.softmax):
    scores = query @ key.mT / 4
    return F.dropout(softmax(scores if bias is None else scores + bias, -1), dropout) @ value


SPELLINGS = {
    "dropout": lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3),
    "hidden rows": lambda q, k, v, b: F.scaled_dot_product_attention(
        q, k, v, b.detach()[..., :1].expand_as(b) < b, 0.3
    ),
    "causal": lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True),
    "learnt bias": lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, b),
    "by hand": by_hand,
    "no dropout": lambda q, k, v, b: by_hand(q, k, v, dropout=0),
    "lowest number": lambda q, k, v, b: by_hand(q, k, v, torch.full_like(b, torch.finfo(b.dtype).min)),
    "frozen keys": lambda q, k, v, b: by_hand(q, k.detach(), v.detach()),
    "no batch": lambda q, k, v, b: by_hand(q[0], k[0], v[0], b[0]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_that_is_spelt_out_is_found(name):
    assert is_tiled(SPELLINGS[name], *heads(37, 37), torch.randn(1, 4, 37, 37, requires_grad=True))


def test_dropout_covers_several_tiles():
    assert is_tiled(SPELLINGS["dropout"], *heads(101, 263), None)


def returning_weights(query, key, value):
    weights = torch.softmax(query @ key.mT, -1)
    return weights @ value, weights


REUSING_SCORES = [
    lambda q, k, v: (p := (q @ k.mT).softmax(-1)) @ p,
    lambda q, k, v: (s := q @ k.mT).softmax(-1) @ s,
    lambda q, k, v: ((s := q @ k.mT) + s[..., :1, :]).softmax(-1) @ v,
    lambda q, k, v: ((s := q @ k.mT) + s.detach()).softmax(-1) @ v,
]


@pytest.mark.parametrize("function", REUSING_SCORES)
def test_scores_that_are_also_an_operand_are_kept_with_no_backward_too(function):
    agree(function, *(each.detach() for each in heads(16, 16)), library_calls=None)


@pytest.mark.parametrize(
    "function",
    [
        returning_weights,
        lambda q, k, v: by_hand(q, k, v, softmax=lambda scores, _: scores.softmax(-2)),
        lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
        *REUSING_SCORES,
    ],
)
def test_what_only_looks_like_attention_is_left_alone(function):
    assert not is_tiled(function, *heads(16, 16))


def test_lengths_may_vary():
    assert is_tiled(SPELLINGS["dropout"], *heads(11, 11), None, dynamic=True)


def test_a_query_that_sees_one_key_gets_no_gradient():
    tensors = [(9 * each).detach().requires_grad_() for each in heads(5, 1)]
    assert is_tiled(SPELLINGS["dropout"], *tensors, None)


def test_the_fused_backward_takes_the_result_of_more_keys_than_it_is_given():
    """As in ring attention, where each rank holds a share of the keys."""

    def share_of_gradients(query, key, value, grad):
        out, log_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key[:, :, :8], value[:, :, :8], out, log_total, 0.0, False
        )

    query, key, value = (each.detach() for each in heads(16, 16))
    agree(share_of_gradients, query, key, value, torch.randn_like(query), library_calls=None)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("length", [9, 203, 530])
def test_keys_that_a_bias_hides_from_a_whole_tile_are_left_out(hidden, length):
    tensors = heads(length, length)
    bias = torch.full((2, 1, length, length), hidden).triu(1)
    bias[1, :, :, -3:] = hidden
    if hidden > -torch.inf:
        bias[1, :, 2] = hidden if hidden < -1e4 else 0  # this query attends to every key
    assert is_tiled(lambda *tensors: by_hand(*tensors, dropout=0.1), *tensors, bias)


def test_a_hidden_tile_is_not_read():
    query, key, value = (each.detach() for each in heads(300, 300))
    value[:, :, -1] = torch.nan
    mask = torch.ones(300, 300, dtype=torch.bool).tril()
    attend = lockstep.compile(lambda *tensors: F.scaled_dot_product_attention(*tensors, mask))
    found = [attend(query, key, value) for _ in range(3)][-1]
    expected = F.scaled_dot_product_attention(query, key, value.nan_to_num(), mask)
    torch.testing.assert_close(found[:, :, :200], expected[:, :, :200])
    assert found[:, :, -1].isnan().all()


def test_a_score_may_outweigh_a_moderate_mask():
    query, key, value = (each.detach() for each in heads(200, 200))
    query[..., 0], key[..., 0], key[:, :, -1, 0] = 1e6, 0, 1e5
    bias = torch.full((200, 200), -1e9).triu(1)
    agree(lambda *tensors: F.scaled_dot_product_attention(*tensors), query, key, value, bias, library_calls=None)
