"""Padded batches give eager's results, with the padding left out of every layer's products."""

import copy

import pytest
import torch
import transformers
from fuse.thresholds import lower_thresholds
from operators.against_eager import agree, nodes_of, programs
from torch.nn import functional as F

import lockstep
from lockstep.graph.ir import Measure
from lockstep.graph.loops import Attention, Matmul
from lockstep.graph.sizes import hint, measured

SIZES = {
    "vocab_size": 300,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
}
WIDTH = 8


def padded(rows, length, side):
    lengths = torch.randint(1, length + 1, (rows, 1))
    mask = torch.arange(length) < lengths
    mask = mask.flip(1) if side == "left" else mask
    return torch.randint(5, 300, mask.shape) * mask, mask.long()


def predict(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss


def classify(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=ids.sum(1) % 2).loss


def tag(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask, labels=(ids % 2).masked_fill(mask == 0, -100)).loss


def pool(model, ids, mask):
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    weights = mask.unsqueeze(-1).expand(hidden.size()).to(hidden.dtype)
    return ((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)).sin().sum()


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


GROUPED = {"num_key_value_heads": 2, "pad_token_id": 0, "use_cache": False}
CASES = {
    "masked words": ("BertForMaskedLM", {}, predict, "right"),
    "first token": ("BertForSequenceClassification", {}, classify, "right"),
    "tags": ("BertForTokenClassification", {"attn_implementation": "eager"}, tag, "right"),
    "mean pooling": ("BertModel", {}, pool, "left"),
    "next word": ("LlamaForCausalLM", GROUPED, predict, "left"),
    "last token": ("LlamaForSequenceClassification", GROUPED, classify, "right"),
    "adapters": ("LlamaForCausalLM", GROUPED, predict, "right"),
}


def is_packed(product):
    return any(name.startswith("tokens") for name in measured(*product.left.shape))


@pytest.mark.parametrize("name", CASES)
def test_a_model_trains_on_its_live_tokens(name, monkeypatch):
    lower_thresholds(monkeypatch)
    class_name, options, loss_of, side = CASES[name]
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    theirs = kind(kind.config_class(**SIZES, **options))
    theirs = (with_lora(theirs) if name == "adapters" else theirs).double().train()
    ours, varies = copy.deepcopy(theirs), name in ("masked words", "next word")

    def step(model, ids, mask):
        weights = [each for each in model.parameters() if each.requires_grad]
        loss = loss_of(model, ids, mask)
        return loss.detach(), torch.autograd.grad(loss, weights, allow_unused=True)

    compiled = lockstep.compile(step, dynamic=varies)
    with programs() as graphs:
        for call, shape in enumerate([(5, 19), (3, 110), (7, 9), (4, 33)] if varies else [(5, 19)] * 4):
            batch, seen = padded(*shape, side), []
            for function, model in ((step, theirs), (compiled, ours)):
                torch.manual_seed(call)
                seen.append((function(model, *batch), torch.get_rng_state()))
            torch.testing.assert_close(seen[1], seen[0], rtol=1e-5, atol=1e-6)  # Llama's norms and losses are float32
    assert lockstep.stats(compiled).compiled and not lockstep.stats(compiled).breaks
    products = nodes_of(graphs[-1:], Matmul)
    assert sum(map(is_packed, products)) >= len(products) / 2
    assert all(node.query_runs and node.key_runs for node in nodes_of(graphs[-1:], Attention))


@pytest.mark.parametrize(
    ("name", "shape"), [("masked words", (5, 64)), ("last token", (2, 160)), ("last token", (32, 16))]
)
def test_every_layer_is_packed_where_the_bands_of_a_column_sum_cut_across_sequences(name, shape):
    """The gradient of a norm's weight is such a sum, and it reads the forward pass."""
    class_name, options, loss_of, side = CASES[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**SIZES | {"hidden_size": 128, "intermediate_size": 256}, **options)).train()

    def step(ids, mask):
        return torch.autograd.grad(loss_of(model, ids, mask), list(model.parameters()), allow_unused=True)

    with programs() as graphs:
        compiled, batch, seen = lockstep.compile(step), padded(*shape, side), []
        for function in (compiled, compiled, compiled, step):
            torch.manual_seed(0)
            seen.append(function(*batch))
    torch.testing.assert_close(seen[2], seen[3], rtol=1e-4, atol=1e-5)
    assert lockstep.stats(compiled).compiled
    over_all_tokens = [
        node for node in nodes_of(graphs[-1:], Matmul) if shape[0] * shape[1] in map(hint, node.left.shape)
    ]
    assert any(map(is_packed, over_all_tokens)) and all(measured(*node.left.shape) for node in over_all_tokens)


def layers(x, weight, bias):
    for _ in range(2):
        heads = (x @ weight).unflatten(-1, (2, -1)).transpose(1, 2)
        x = (
            x
            + F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), bias).transpose(1, 2).flatten(2) @ weight
        )
    return x


READERS = {
    "all tokens": (lambda x, mask: x.sum(), False),
    "tokens mixed afterwards": (lambda x, mask: (x.roll(1, 1) * mask).sum(), False),
    "padding only": (lambda x, mask: (x * ~mask).sum(), True),
    "a logarithm under the mask": (lambda x, mask: (x.square().log() * mask).sum(), True),
    "a token that is padding": (lambda x, mask: x[:, -1].square().sum(), True),
}


@pytest.mark.parametrize("hidden", (float("-inf"), torch.finfo(torch.float64).min, -3.0))
@pytest.mark.parametrize("rows", (1, 4))
def test_whatever_can_reach_the_result_is_computed(rows, hidden, monkeypatch):
    """The last sequence has no token at all, and a bias of -3 hides nothing."""
    lower_thresholds(monkeypatch)
    torch.manual_seed(0)
    x, weight = torch.randn(rows, 12, WIDTH).double(), (torch.randn(WIDTH, WIDTH) / 3).double().requires_grad_()
    mask = torch.arange(12) < torch.tensor([7, 12, 1, 0])[:rows, None]
    mask[0, 2] = False
    for read, packs in READERS.values():

        def step(x, weight, mask, read=read):
            bias = torch.zeros(mask.shape, dtype=x.dtype).masked_fill(~mask, hidden)[:, None, None]
            loss = read(layers(x, weight, bias), mask[..., None])
            return loss.detach(), torch.autograd.grad(loss, weight)

        with programs() as graphs:
            agree(step, x, weight, mask, library_calls=None)
        assert is_packed(nodes_of(graphs, Matmul)[0]) == packs


@pytest.mark.parametrize("varies", (False, True), ids=("fixed", "varying"))
def test_a_loss_that_selects_with_two_equal_masks(varies, monkeypatch):
    """Both selections measure one size. The program once used it before the first, with the last call's value."""
    lower_thresholds(monkeypatch)
    torch.manual_seed(0)
    weight = (torch.randn(WIDTH, WIDTH) / 3).double().requires_grad_()

    def step(x, mask, labels, labelled):
        bias = torch.zeros(mask.shape, dtype=x.dtype).masked_fill(~mask, float("-inf"))[:, None, None]
        loss = F.cross_entropy(layers(x, weight, bias)[mask], labels[labelled])
        return loss.detach(), torch.autograd.grad(loss, weight)

    compiled = lockstep.compile(step, dynamic=varies or None)
    with programs() as graphs:
        for call, most in enumerate((6, 4, 9, 12, 3, 11)):
            length = 12 + call * varies
            mask = torch.arange(length) < torch.tensor([[most], [2], [most - 1], [3]])
            batch = torch.randn(4, length, WIDTH).double(), mask, torch.randint(WIDTH, mask.shape)
            torch.testing.assert_close(compiled(*batch, mask.clone()), step(*batch, mask.clone()))
            assert lockstep.stats(compiled).compiled or not call
    assert is_packed(nodes_of(graphs[-1:], Matmul)[0])
    with pytest.raises(ValueError, match="batch_size"):
        compiled(*batch, ~mask)


def test_a_later_backward_counts_its_tokens_beside_a_size_that_the_forward_measured(monkeypatch):
    lower_thresholds(monkeypatch)
    torch.manual_seed(0)
    weight = (torch.randn(WIDTH, WIDTH) / 3).double().requires_grad_()

    def forward(x, mask, is_image, labels):
        x = x.masked_scatter(is_image[..., None], x[is_image] @ weight)
        bias = torch.zeros(mask.shape, dtype=x.dtype).masked_fill(~mask, float("-inf"))[:, None, None]
        return F.cross_entropy(layers(x, weight, bias).flatten(0, 1), labels.masked_fill(~mask, -100).flatten())

    compiled = lockstep.compile(forward)
    with programs() as graphs:
        for most in (6, 4, 9, 12, 3, 11):
            mask = torch.arange(12) < torch.tensor([[most], [2], [most - 1], [3]])
            is_image, labels = mask & (torch.rand(4, 12) < 0.5), torch.randint(WIDTH, mask.shape)
            batch = torch.randn(4, 12, WIDTH).double(), mask, is_image, labels
            torch.testing.assert_close(*(torch.autograd.grad(each(*batch), weight) for each in (compiled, forward)))
    assert lockstep.stats(compiled).compiled and any(node.is_padding for node in nodes_of(graphs[-1:], Measure))
