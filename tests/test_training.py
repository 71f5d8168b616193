"""The main job: a whole training step of an unmodified Hugging Face BERT."""

import sys

import pytest
import torch
import transformers

import lockstep


def bert_step(compiler, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=500, **sizes, **options)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=100)

    def step(batch):
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss

    return compiler(step), model, optimizer


def batches(count):
    data = torch.Generator().manual_seed(1)
    for _ in range(count):
        ids = torch.randint(5, 60, (4, 24), generator=data)
        mask = torch.ones_like(ids)
        mask[0, -3:] = 0
        labels = ids.masked_fill(torch.rand(ids.shape, generator=data) > 0.3, -100)
        yield {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("backend", ["eager", "aten", "fuse"])
def test_twenty_steps_follow_eager(backend):
    step, model, optimizer = bert_step(lambda step: step)
    expected = [step(batch).item() for batch in batches(20)]
    expected_state = torch.get_rng_state()

    step, compiled_model, compiled_optimizer = bert_step(lockstep.compile(backend=backend, fullgraph=True))
    losses = []
    for number, batch in enumerate(batches(20)):
        losses.append(step(batch).item())
        stats = lockstep.stats(step)
        assert number < 2 or (stats.compiled, stats.graphs, stats.compilations) == (True, 1, 1)

    assert losses == pytest.approx(expected, rel=1e-5)
    assert expected[-1] < 0.8 * expected[0]
    assert torch.equal(torch.get_rng_state(), expected_state)
    assert compiled_optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 2e-3
    for (name, ours), theirs in zip(compiled_model.named_parameters(), model.parameters(), strict=True):
        assert compiled_optimizer.state[ours]["step"] == 20 and ours.grad is None
        if "key.bias" not in name:  # its gradient is nothing but rounding error, which Adam scales up
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def python_calls(step, batch):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        step(batch)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def aten_calls(step, batch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(batch)
    return sum(event.name.startswith("aten::") for event in profile.events())


@pytest.mark.parametrize(("count", "share"), [(python_calls, 1 / 10), (aten_calls, 1 / 5)])
def test_a_steady_step_makes_few_calls(count, share):
    counts = []
    for compiler in (lambda step: step, lockstep.compile(fullgraph=True)):
        step, _, _ = bert_step(compiler)
        for batch in batches(4):
            step(batch)
        counts.append(count(step, batch))
    assert lockstep.stats(step).compiled
    assert counts[1] < share * counts[0], counts


def test_only_matrix_products_are_library_calls():
    step, _, _ = bert_step(lockstep.compile(fullgraph=True))
    for batch in batches(3):
        step(batch)
    linear_layers = 2 * 6 + 2
    assert lockstep.stats(step).library_calls == 3 * linear_layers
