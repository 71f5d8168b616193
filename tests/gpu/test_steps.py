"""Whole training steps of tiny, unmodified models."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from gpu.cubins import require_cubins

import lockstep
from lockstep.graph import randomness
from lockstep.graph.ir import Op
from lockstep.tools.training import Training

TEXT = {"vocab_size": 60, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
TEXT |= {"max_position_embeddings": 16, "num_hidden_layers": 1}


def text(data):
    ids = torch.randint(5, 60, (3, 16), generator=data)
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    labels = ids.masked_fill(torch.rand(ids.shape, generator=data) > 0.5, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def images(data):
    return {"pixel_values": torch.randn(4, 3, 16, 16, generator=data), "labels": torch.randint(2, (4,), generator=data)}


MODELS = {
    "bert": ("BertForMaskedLM", TEXT, text),
    "llama": ("LlamaForCausalLM", TEXT | {"num_key_value_heads": 1}, text),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"},
        images,
    ),
}


def train(name, device, compiler, steps, amp=None, **sizes):
    """Returns the losses, the gradients' norms, the random state and the step."""
    class_name, config, batch = MODELS[name]
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**config | sizes)).to(device).train()
    if name == "resnet":
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, foreach=True)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=True)  # as it is by default on CUDA
    training = Training(model, optimizer, lambda model, batch: model(**batch).loss, torch.device(device), amp, clip=1.0)
    if training.scaler:
        training.scaler = torch.amp.GradScaler(training.device.type, init_scale=2.0**8, growth_interval=2)
    step, data = compiler(training.step), torch.Generator().manual_seed(1)
    results = [step({key: each.to(device) for key, each in batch(data).items()}) for _ in range(steps)]
    return torch.tensor(results), [state for _, state in randomness.save()], step


def follows_eager(name, device, steps, amp=None, backend="fuse"):
    expected, state, _ = train(name, device, lambda step: step, steps, amp)
    results, our_state, step = train(name, device, lockstep.compile(backend=backend, fullgraph=True), steps, amp)
    torch.testing.assert_close(results, expected, rtol=2 * torch.finfo(amp).eps if amp else 1e-4, atol=0)
    torch.testing.assert_close(our_state, state)
    assert lockstep.stats(step).compiled and lockstep.stats(step).kernels


@pytest.mark.parametrize("name", MODELS)
def test_steps_follow_eager_and_every_kernel_compiles(name, monkeypatch, calls):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    follows_eager(name, "cpu", 4, backend="triton")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        assert list(threads.map(require_cubins, set(calls[-1][0].linked.sources.values())))


@pytest.mark.parametrize("amp", [torch.bfloat16, torch.float16], ids=str)
def test_bert_is_replayed_with_eagers_dropout(device, amp, calls):
    follows_eager("bert", device, 5, amp)
    assert calls[-1][1] and all(stage.captured for stage in calls[-1][0].replay.stages)


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_is_replayed_and_compiles(name, amp, calls):
    follows_eager(name, "cuda", 8, amp)
    assert calls[-1][1]
    for source in {source for program, _ in calls for source in program.linked.sources.values()}:
        require_cubins(source)


def test_clipping_and_the_optimizer_take_as_many_launches_for_any_depth(device, calls):
    counts = []
    for layers in (1, 2):
        train("bert", device, lockstep.compile, 3, num_hidden_layers=layers)
        *_, checked, committed = calls[-1][0].replay.stages
        last_call = max(number for number, step in enumerate(checked.steps) if isinstance(step, Op))
        counts.append((len(checked.steps) - last_call, len(committed.steps)))
        assert checked.waits and not committed.waits  # the step counts come back with the status
    assert counts[0] == counts[1] and counts[0][1] == 1
