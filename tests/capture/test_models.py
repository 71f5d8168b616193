"""Unmodified library models train as one graph."""

import pytest
import torch
from capture.harness import compare, weights

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXT_MODELS = {
    "BertForMaskedLM": SMALL,
    "DistilBertForMaskedLM": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "MobileBertForMaskedLM": {"num_hidden_layers": 1},
    "AlbertForMaskedLM": SMALL,
    "ElectraForCausalLM": SMALL | {"is_decoder": True},
    "GPT2LMHeadModel": {"n_layer": 1, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "decoder_start_token_id": 0},
    "LlamaForCausalLM": SMALL | {"num_key_value_heads": 1},
}


def text_model(name):
    kind = getattr(transformers, name)
    return kind(kind.config_class(vocab_size=40, **TEXT_MODELS[name])).train()


def text_batch(padded=True):
    ids = torch.randint(3, 40, (2, 6))
    mask = torch.ones_like(ids)
    mask[0, -2:] = not padded
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def train(make_model, loss_of, batches):
    def scenario(jit):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 20, 40)

        def step(batch):
            loss = loss_of(model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss

        g = jit(step)
        return [g(batch).detach() for batch in batches()], weights(model)

    return scenario


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_model(name):
    jit = compare(train(lambda: text_model(name), lambda m, b: m(**b).loss, lambda: [text_batch() for _ in range(4)]))
    assert [stats.compiled for stats in jit.history] == [False, True, True, True]
    assert not jit.warnings


@pytest.mark.parametrize("name", ["resnet10t", "regnety_002", "test_vit"])
def test_image_model(name):
    options = {"img_size": 32} if "vit" in name else {}
    scenario = train(
        lambda: timm.create_model(name, num_classes=3, **options),
        lambda model, x: model(x).logsumexp(1).mean(),
        lambda: torch.randn(3, 2, 3, 32, 32),
    )
    assert not compare(scenario).warnings


def test_padding_in_only_some_batches():
    def batches():
        return [text_batch(padded) for padded in (True, True, False, True, False, True)]

    jit = compare(train(lambda: text_model("BertForMaskedLM"), lambda m, b: m(**b).loss, batches))
    assert [stats.compiled for stats in jit.history[3:]] == [True] * 3


def test_outputs_and_caches_that_escape_are_rebuilt():
    def scenario(jit):
        model = jit(text_model("LlamaForCausalLM").eval())
        with torch.no_grad():
            output = [model(**text_batch(), output_hidden_states=True) for _ in range(4)][-1]
        cache = output.past_key_values
        return type(output), list(output), output.logits is output["logits"], output.hidden_states, cache.layers[0].keys

    compare(scenario)
