"""Whole training steps on batches that change in size."""

import random
from unittest import mock

import pytest
import torch
import transformers
from torch.nn import functional as F

import lockstep
from lockstep.graph.loops import Matmul
from lockstep.kernels.cpu import blas
from lockstep.program import memory, native, sized

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def text(choices):
    ids = torch.randint(5, 60, (choices.choice([4, 4, 4, 3]), choices.randint(20, 90)))
    mask = torch.ones_like(ids)
    if choices.random() < 0.6:
        mask[0, -choices.randint(1, 9) :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(torch.rand(ids.shape) < 0.7, -100)}


def images(choices):
    rows = choices.choice([4, 4, 4, 3])
    return {
        "x": torch.randn(rows, 3, choices.randint(40, 72), choices.randint(40, 72)),
        "y": torch.randint(0, 10, (rows,)),
    }


def language_loss(model, batch):
    return model(**batch).loss


MODELS = {
    "bert": (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), language_loss, text),
    "llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=1, **SIZES)),
        language_loss,
        text,
    ),
    "resnet": (
        lambda: pytest.importorskip("timm").create_model("test_resnet", num_classes=10, act_layer="silu"),
        lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
        images,
    ),
}


def train(name, steps, compile_step=lambda step: step, compile_model=lambda model: model):
    build, loss_of, draw = MODELS[name]
    torch.manual_seed(0)
    model, choices = compile_model(build().train()), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @compile_step
    def step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step(draw(choices)).item() for _ in range(steps)], step, model


@pytest.mark.parametrize(("name", "steps"), [("bert", 120), ("llama", 120), ("resnet", 40)])
def test_a_whole_step_compiles_a_few_times(name, steps):
    losses, step, _ = train(name, steps, compile_step=lockstep.compile(fullgraph=True))
    assert losses == pytest.approx(train(name, steps)[0], rel=1e-4)
    assert lockstep.stats(step).compiled and lockstep.stats(step).compilations <= 6


@pytest.mark.parametrize("backend", ["aten", "fuse"])
def test_a_compiled_model_has_a_backward_for_any_size(backend):
    losses, _, model = train("bert", 30, compile_model=lockstep.compile(backend=backend, fullgraph=True))
    assert losses == pytest.approx(train("bert", 30)[0], rel=1e-4)
    assert lockstep.stats(model).compiled and lockstep.stats(model).compilations <= 6


def test_scores_and_labels_that_only_meet_flattened_share_their_sizes():
    inner, outer = torch.nn.Linear(8, 8), torch.nn.Linear(8, 300)

    def gradient(x, labels):
        loss = F.cross_entropy(outer(inner(x).tanh()).view(-1, 300), labels.view(-1))
        return torch.autograd.grad(loss, inner.weight)

    compiled = lockstep.compile(gradient, dynamic=True)
    for shape in ((3, 9), (3, 9), (4, 11), (5, 7), (2, 13)):
        x, labels = torch.randn(*shape, 8), torch.randint(300, shape).masked_fill(torch.rand(shape) < 0.5, -100)
        torch.testing.assert_close(compiled(x, labels), gradient(x, labels))
    assert (lockstep.stats(compiled).compiled, lockstep.stats(compiled).compilations) == (True, 1)
    assert "live0" in lockstep.explain(compiled, details=True)


def test_sizes_that_never_vary_stay_constants():
    compiled = lockstep.compile(lambda x: x.softmax(-1))
    for rows in (5, 6, 7, 8):
        compiled(torch.randn(rows, 48))
    assert lockstep.stats(compiled).compiled and "of [48]" in lockstep.explain(compiled, details=True)


def test_memory_follows_the_largest_shape_and_not_the_number_of_shapes(monkeypatch):
    monkeypatch.setattr(sized, "MOST_SHAPES", 8)
    lockstep.reset()
    compiled, weight = lockstep.compile(lambda x, w: (x @ w).tanh() @ w), torch.randn(256, 256) / 16
    addresses = set()
    for rows in [2000, 1999, *range(2000, 1000, -10)]:
        x = torch.randn(rows, 256)
        result = compiled(x, weight)
        torch.testing.assert_close(result, (x @ weight).tanh() @ weight)
        addresses.add(result.data_ptr())
    assert (lockstep.stats(compiled).compiled, lockstep.stats(compiled).compilations) == (True, 1)
    assert [arena.size for arena in memory._idle] == [1 << 21] and len(addresses) <= 4


def test_sums_stay_accurate_far_beyond_the_recorded_size():
    compiled = lockstep.compile(lambda x: (x.mean(0), x.t().contiguous().mean(1)), dynamic=True)
    for rows in (8, 9, 3_000_000):
        means = compiled(torch.full((rows, 2), 0.1))
    assert (lockstep.stats(compiled).compiled, lockstep.stats(compiled).compilations) == (True, 1)
    torch.testing.assert_close(means, (torch.full((2,), 0.1),) * 2)


@pytest.mark.parametrize("through", ["blas", "own"])
def test_shapes_share_a_table_until_the_logits_need_more_chunks(monkeypatch, through):
    monkeypatch.setattr(blas, "suits", lambda node: through == "blas")
    links = mock.Mock(wraps=native.Linked)
    monkeypatch.setattr(native, "Linked", links)

    head = torch.nn.Linear(5, 8200)

    def step(hidden, labels):
        loss = F.cross_entropy(head(hidden.tanh()), labels)
        return loss.detach(), *torch.autograd.grad(loss, (hidden, *head.parameters()))

    compiled = lockstep.compile(step, dynamic=True)
    for number, rows in enumerate((1024, 1024, 7, 1023, 1025, 40, 1400, 1536, 1537, 1025)):
        labels = torch.randint(0, 8200, (rows,)).masked_fill(torch.arange(rows) % 5 == 1, -100)
        args = torch.randn(rows, 5, requires_grad=True), labels
        torch.testing.assert_close(compiled(*args), step(*args))
        assert lockstep.stats(compiled).compiled == (number > 0)
    assert lockstep.stats(compiled).compilations == 1
    assert [sum(isinstance(n, Matmul) for n in call.args[0].nodes) for call in links.call_args_list] == [6, 3, 9, 12]


def test_shared_heads_may_vary_in_number():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key, key, enable_gqa=True, scale=0.3)

    compiled = lockstep.compile(attend, dynamic=True)
    for heads, length in ((12, 5), (12, 5), (12, 7), (6, 9)):
        args = torch.randn(2, heads, length, 8), torch.randn(2, 3, length, 8)
        torch.testing.assert_close(compiled(*args), attend(*args))
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == 1


def test_one_layer_on_a_short_and_a_long_batch():
    """The two sums over the batch are one kernel but for the hint of a size, which decides how work is shared."""

    def step(position, first, second):
        losses = [(each + position[: each.shape[1]]).sin().sum() for each in (first, second)]
        return torch.autograd.grad(losses[0] * losses[1], position)

    compiled, position = lockstep.compile(step), torch.randn(40, 384, dtype=torch.float64, requires_grad=True)
    for lengths in [(17, 31), (19, 29), (17, 30), (33, 5)]:
        batches = [torch.randn(6, length, 384, dtype=torch.float64) for length in lengths]
        torch.testing.assert_close(compiled(position, *batches), step(position, *batches))
    assert lockstep.stats(compiled).compiled
