"""transformers' `generate`, compiled in each way, against eager from the same seed."""

import copy
import inspect

import peft
import pytest
import torch
import transformers
from capture.harness import assert_same

import lockstep
from lockstep.integrations.transformers import TrainerMixin

pytestmark = [
    pytest.mark.filterwarnings("error::lockstep.EagerWarning"),
    pytest.mark.usefixtures("small_segments_stay"),
]

WORDS = 40


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=2, pad_token_id=0, initializer_range=0.3, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def with_lora():
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(llama(), config).eval()


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def prompts(rows, length, padded=False):
    ids = torch.randint(3, WORDS, (rows, length), generator=torch.Generator().manual_seed(length))
    ids[0, : 2 * padded] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def agree(compiled, eager, **options):
    results = []
    for generate in (compiled, eager):
        torch.manual_seed(1)
        results.append((generate(**options), torch.get_rng_state()))
    assert_same(*results)
    return results[0][0]


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


def test_the_prompt_and_the_step_compile_once_for_all_lengths_and_options():
    model = llama()
    before, generate = set(vars(model)), lockstep.compile(model.generate)
    options = [
        {},
        {"do_sample": True, "temperature": 0.7},
        {"do_sample": True, "top_k": 5},
        {"do_sample": True, "top_p": 0.8},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 4},
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"eos_token_id": list(range(20))},
    ]
    for length, each in enumerate(options, 4):
        tokens = agree(generate, model.generate, **prompts(2, length, padded=True), max_new_tokens=length, **each)
    assert tokens.shape[1] < 2 * length
    streamers = Streamer(), Streamer()
    for each, streamer in zip((generate, model.generate), streamers, strict=True):
        for _ in range(2):
            each(**prompts(3, 5, padded=True), max_new_tokens=6, eos_token_id=None, streamer=streamer)
    assert_same(*map(list, streamers))
    stats = lockstep.stats(generate)
    assert (stats.compiled, stats.graphs, stats.compilations) == (True, 6, 2), lockstep.explain(generate)
    assert set(vars(model)) == before
    assert "length of the cache" not in lockstep.explain(generate)  # as a cause of recording again


@pytest.mark.parametrize(("build", "most"), [(with_lora, 2), (t5, 5)])
def test_a_compiled_module_generates_compiled(build, most):
    eager, model = build(), lockstep.compile(build())
    for length in (5, 8, 6, 9, 4):
        agree(model.generate, eager.generate, **prompts(1, length), max_new_tokens=length, min_new_tokens=length)
    stats = lockstep.stats(model)
    assert stats.compiled and stats.calls >= 32 and stats.compilations <= most, lockstep.explain(model)


def test_the_code_around_generate_stays_compiled():
    model = with_lora()

    def rollout(input_ids, attention_mask):
        tokens = model.generate(input_ids + 0, attention_mask=attention_mask, max_new_tokens=3, min_new_tokens=3)
        return tokens.float().mean()

    compiled = lockstep.compile(rollout, backend="eager")
    for call in range(24):
        agree(compiled, rollout, **prompts(1, 4 + call % 3))
    stats = lockstep.stats(compiled)
    assert (stats.compiled, stats.graphs, len(stats.breaks)) == (True, 5, 1), lockstep.explain(compiled)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_cache_grows_in_place_and_keeps_eagers_values(mode):
    eager, model = llama(), lockstep.compile(llama())
    ids, addresses = prompts(2, 70)["input_ids"], []
    name = "cache" if "cache" in inspect.signature(eager.forward).parameters else "past_key_values"

    def feed(caches, at):
        pairs = zip((model, eager), caches, strict=True)
        torch.testing.assert_close(*(each(ids[:, at : at + 1], **{name: cache}).logits for each, cache in pairs))
        torch.testing.assert_close(*([(each.keys, each.values) for each in cache.layers] for cache in caches))

    with mode():
        caches = [each(ids[:, :50])[name] for each in (model, eager)]
        for at in range(50, 70):
            feed(caches, at)
            addresses.append(caches[0].layers[1].keys.data_ptr())
        assert len(set(addresses[2:12])) == len(set(addresses[-5:])) == 1
        # A copy that shares the tensors goes another way, and what was cropped off is kept for whoever holds it.
        forks = [copy.copy(cache) for cache in caches]
        for fork in forks:
            fork.layers = list(map(copy.copy, fork.layers))
        for each, at in ((caches, 0), (forks, 1), (caches, 2), (forks, 3)):
            feed(each, at)
        held = [cache.layers[0].keys for cache in caches]
        for cache in caches:
            cache.crop(-3)
        feed(caches, 4)
        torch.testing.assert_close(*held)
        with pytest.raises(IndexError):
            model(torch.full((2, 1), WORDS), **{name: caches[0]})
        feed(caches, 5)
    assert lockstep.stats(model).compiled and lockstep.stats(model).compilations == 1


def test_predict_with_generate(tmp_path):
    class Compiled(TrainerMixin, transformers.Seq2SeqTrainer):
        compile_options = {"backend": "eager"}  # noqa: RUF012

    rows = [{"input_ids": ids, "labels": ids[:4]} for ids in prompts(10, 6)["input_ids"]]
    settings = {"predict_with_generate": True, "generation_max_length": 6, "per_device_eval_batch_size": 2}
    arguments = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **settings)
    trainers = [kind(t5(), arguments) for kind in (Compiled, transformers.Seq2SeqTrainer)]
    ours, stock = (trainer.predict(rows) for trainer in trainers)
    assert (ours.predictions == stock.predictions).all()
    assert ours.metrics["test_loss"] == pytest.approx(stock.metrics["test_loss"])
    stats = lockstep.stats(trainers[0].prediction_step)
    assert stats.compiled and stats.graphs >= 7, lockstep.explain(trainers[0].prediction_step)
