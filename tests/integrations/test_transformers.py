"""The drop-in Trainer against the stock one, from the same seed."""

import copy
import random
import re
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

import lockstep
from lockstep.integrations.transformers import Trainer, TrainerMixin

pytestmark = pytest.mark.filterwarnings("error::lockstep.EagerWarning")

SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
CAPTURE_ONLY = {"backend": "eager"}  # where the test is about what Python does


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def llama_with_lora():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))


def sentences(count):
    """No two have the same length, so every batch is padded."""
    lengths = random.Random(0).sample(range(4, 100), count)
    return [torch.arange(length) * length % 59 + 1 for length in lengths]


def pad(rows):
    ids = pad_sequence(rows, batch_first=True)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels})


def make(kind, folder, build=bert, extras=None, **settings):
    torch.manual_seed(0)
    usual = {"max_steps": 8, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    usual |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "use_cpu": True, "weight_decay": 0.01}
    arguments = transformers.TrainingArguments(folder, **usual | settings)
    return kind(build(), arguments, pad, sentences(30), sentences(18), **(extras or {}))


def logged(trainer):
    names = ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_hits")
    return [entry[name] for entry in trainer.state.log_history for name in names if name in entry]


def assert_ran_compiled(*steps):
    for step in steps:
        stats = lockstep.stats(step)
        assert (stats.compiled, stats.graphs, stats.breaks) == (True, 1, []), lockstep.explain(step)


def assert_trained_alike(ours, stock):
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-3) and logged(stock)
    assert_ran_compiled(ours.training_step, ours.optimizer.step)
    if any("grad_norm" in entry for entry in stock.state.log_history):  # transformers 5.0 finds it only to clip
        assert_ran_compiled(ours.accelerator.clip_grad_norm_)


def train_both(folder, build=bert, extras=None, options=None, kinds=(Trainer, transformers.Trainer), **settings):
    stock = make(kinds[1], folder, build, extras, **settings)
    stock.train()
    ours = make(kinds[0], folder, build, (extras or {}) | {"compile_options": options}, **settings)
    ours.train()
    assert_trained_alike(ours, stock)
    return ours, stock


def test_dynamic_padding_accumulation_and_evaluation(tmp_path):
    def hits(prediction):
        return {"hits": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}

    settings = {"gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 4, "warmup_steps": 2}
    ours, _ = train_both(tmp_path, extras={"compute_metrics": hits}, **settings)
    assert_ran_compiled(ours.prediction_step)
    stats = lockstep.stats(ours.training_step)
    assert stats.kernels and stats.compilations == 2  # with and without gradients to add to


def test_lora_in_bfloat16(tmp_path):
    ours, _ = train_both(tmp_path, llama_with_lora, bf16=True, max_steps=6)
    assert lockstep.stats(ours.training_step).kernels


def test_label_smoothing_and_another_optimizer(tmp_path):
    train_both(tmp_path, options=CAPTURE_ONLY, label_smoothing_factor=0.1, optim="adamw_torch", max_grad_norm=0.0)


def test_the_mixin_compiles_a_subclass_with_its_own_loss_and_step(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            weight = torch.linspace(1, 2 + self.args.weight_decay, 64)
            loss = F.cross_entropy(outputs.logits.transpose(1, 2), labels, weight) * (1 + self.state.global_step / 10)
            return (loss, outputs) if return_outputs else loss

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            model.get_input_embeddings().weight.grad.mul_(0.5)
            return loss

    class Compiled(TrainerMixin, Own):
        compile_options = CAPTURE_ONLY

    train_both(tmp_path, kinds=(Compiled, Own))
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (Own, TrainerMixin), {})


def test_callbacks_see_and_change_what_they_do_under_the_stock_trainer(tmp_path):
    seen = []

    class Meddler(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            weight = model.get_input_embeddings().weight
            seen.extend((weight.grad.norm().item(), weight.norm().item()))
            weight.grad[::2] = 0

        def on_optimizer_step(self, args, state, control, model, **others):
            seen.append(model.get_input_embeddings().weight.norm().item())
            control.should_training_stop = state.global_step == 5

    train_both(tmp_path, extras={"callbacks": [Meddler]}, options=CAPTURE_ONLY)
    assert len(seen) == 36 and seen[18:] == pytest.approx(seen[:18])


def test_each_trainer_resumes_from_the_others_checkpoint(tmp_path):
    saving, ours = {"max_steps": 10, "save_strategy": "steps", "save_steps": 4}, {"compile_options": CAPTURE_ONLY}
    stock = make(transformers.Trainer, tmp_path / "stock", **saving)
    stock.train()
    resumed = make(Trainer, tmp_path / "ours", extras=ours, **saving)
    resumed.train(str(tmp_path / "stock" / "checkpoint-4"))
    assert_trained_alike(resumed, stock)

    checkpoint = tmp_path / "ours" / "checkpoint-8"
    assert not any(b"lockstep." in path.read_bytes() for path in checkpoint.iterdir())
    back = make(transformers.Trainer, tmp_path / "back", **saving)
    back.train(str(checkpoint))
    assert logged(back) == pytest.approx(logged(stock), abs=1e-3)


def test_bad_options_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="unknown backend"):
        make(Trainer, tmp_path, extras={"compile_options": {"backend": "no such"}})


class Relus(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.nn.Parameter(torch.zeros(1024))

    def forward(self, x):
        x = x + self.shift
        for _ in range(20):
            x = x.relu()
        return {"loss": x.mean()}


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_twenty_relus_take_less_memory_than_in_eager(tmp_path):
    batch = torch.randn(9 * 1024, 1024)  # large enough for the C library to return each tensor's memory

    def peak_of_a_warm_step(kind):
        class Reset(transformers.TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                Path("/proc/self/clear_refs").write_text("5")

        lockstep.reset()  # or this step might use an arena that is already counted
        trainer = make(kind, tmp_path, Relus, {"callbacks": [Reset]}, max_steps=3)
        trainer.data_collator, before = lambda rows: {"x": batch}, resident("VmRSS")
        trainer.train()
        return resident("VmHWM") - before, trainer

    eager, stock = peak_of_a_warm_step(transformers.Trainer)
    compiled, ours = peak_of_a_warm_step(Trainer)
    assert_trained_alike(ours, stock)
    assert eager > 19 * batch.nbytes and compiled < eager / 4


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_of_the_trainer_compiles_its_own_steps(clone, tmp_path):
    original = make(Trainer, tmp_path, extras={"compile_options": CAPTURE_ONLY}, max_steps=4)
    twin = clone(original)
    twin.train()
    assert twin.training_step.__self__ is twin and lockstep.stats(twin.training_step).compilations
    assert lockstep.stats(original.training_step).calls == 0
