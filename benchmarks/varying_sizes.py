"""Measures training on batches whose sizes vary.

    python benchmarks/varying_sizes.py speed bert|llama|regnet
    python benchmarks/varying_sizes.py memory

`speed` trains for 120 steps, eager and compiled taking turns from one seed. It then times every fourth of those
batches again, now warm, and one batch under a program specialised to its sizes.
"""

import random
import re
import statistics
import sys
import time
from pathlib import Path

import timm
import torch
import transformers
from torch.nn import functional as F

import lockstep

SIZES = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
}


def text(choices, share_labelled, vocabulary=SIZES["vocab_size"]):
    ids = torch.randint(5, vocabulary, (choices.choice([8, 8, 8, 5]), choices.randint(20, 90)))
    mask = torch.ones_like(ids)
    if choices.random() < 0.6:
        mask[0, -choices.randint(1, 9) :] = 0
    labels = ids.masked_fill((torch.rand(ids.shape) > share_labelled) | (mask == 0), -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def images(choices):
    rows, height, width = choices.choice([12, 12, 12, 7]), choices.randint(72, 128), choices.randint(72, 128)
    return {"x": torch.randn(rows, 3, height, width), "y": torch.randint(0, 100, (rows,))}


MODELS = {
    "bert": (lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)), lambda c: text(c, 0.15)),
    "llama": (
        lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=2, **SIZES)),
        lambda c: text(c, 1),
    ),
    "regnet": (lambda: timm.create_model("regnety_002", num_classes=100), images),
}


def make_step(build):
    torch.manual_seed(0)
    model = build().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def step(batch):
        loss = F.cross_entropy(model(batch["x"]), batch["y"]) if "x" in batch else model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def timed(step, batch, seed=0):
    torch.manual_seed(seed)
    start = time.perf_counter()
    loss = step(batch).item()
    return time.perf_counter() - start, loss


def speed(name):
    build, draw = MODELS[name]
    eager, symbolic, choices = make_step(build), lockstep.compile(make_step(build), fullgraph=True), random.Random(0)
    batches = [draw(choices) for _ in range(120)]
    first = [(timed(eager, batch, seed), timed(symbolic, batch, seed)) for seed, batch in enumerate(batches)]
    gap = max(abs(ours / theirs - 1) for (_, theirs), (_, ours) in first)
    print(f"{name}: {lockstep.stats(symbolic).compilations} compilations, largest relative loss gap {gap:.1e}")
    late = statistics.median(theirs / ours for (theirs, _), (ours, _) in first[30:])
    warm = statistics.median(timed(eager, batch)[0] / timed(symbolic, batch)[0] for batch in batches[::-4])
    print(
        f"speed-up over eager: {late:.2f} in steps 31 to 120, most of them new shapes; {warm:.2f} on shapes seen before"
    )

    specialised, batch = lockstep.compile(make_step(build), fullgraph=True, dynamic=False), batches[-1]
    ratios = [timed(symbolic, batch)[0] / timed(specialised, batch)[0] for _ in range(34)][4:]
    assert lockstep.stats(symbolic).compiled and lockstep.stats(specialised).compiled
    print(f"symbolic step time over specialised: {statistics.median(ratios):.3f}")


def memory():
    """Linux only. The 710 shapes are more than a program keeps tables for."""
    config = transformers.BertConfig(
        vocab_size=300, hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=32
    )
    step, choices = (
        lockstep.compile(make_step(lambda: transformers.BertForMaskedLM(config)), fullgraph=True),
        random.Random(0),
    )
    for number in range(1, 10_001):
        rows = choices.randint(2, 11)
        step({key: value.repeat(3, 1)[:rows].clone() for key, value in text(choices, 0.15, 300).items()})
        if number % 1000 == 0:
            resident = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])
            print(f"step {number}: {resident / 1024:.0f} MB resident, {lockstep.stats(step).compilations} compilations")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed", name] if name in MODELS:
            speed(name)
        case ["memory"]:
            memory()
        case _:
            sys.exit(__doc__)
