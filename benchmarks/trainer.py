"""Measures Hugging Face's Trainer, stock and compiled, on a BERT with dynamic padding.

    python benchmarks/trainer.py [masked|classify]

The two take turns at training one epoch from the same seed, so both see the same batches and the same noise from the
machine. The time is that of the whole epoch, and so includes loading, logging and the scheduler.
The first epoch is the warm-up. Each epoch shuffles, so later ones still meet new shapes.
"""

import sys
import tempfile
import time

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from varying_sizes import SIZES

import lockstep
from lockstep.integrations.transformers import Trainer

MODELS = {"masked": transformers.BertForMaskedLM, "classify": transformers.BertForSequenceClassification}
BATCH, STEPS, EPOCHS = 16, 25, 4


class Clock(transformers.TrainerCallback):
    def on_epoch_begin(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_epoch_end(self, *args, **kwargs):
        self.seconds = time.perf_counter() - self.start


def make(kind, task, folder):
    def collate(rows):
        ids = pad_sequence(rows, batch_first=True)
        masked = ids.masked_fill((torch.rand(ids.shape) > 0.15) | (ids == 0), -100)
        labels = masked if task == "masked" else ids[:, 0] % 2
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    torch.manual_seed(0)
    lengths = (torch.randn(BATCH * STEPS) * 0.45 + 3.4).exp().clamp(8, 128).long()
    rows = [torch.randint(5, SIZES["vocab_size"], (length,)) for length in lengths.tolist()]
    settings = {"num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH, **settings)
    trainer = kind(
        MODELS[task](transformers.BertConfig(**SIZES)), arguments, collate, rows, callbacks=[clock := Clock()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, clock


def run_epoch(trainer, clock, seed):
    trainer.args.data_seed = trainer.args.seed = seed
    torch.manual_seed(seed)
    trainer.train()
    return clock.seconds, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(task):
    with tempfile.TemporaryDirectory() as folder:
        stock, ours = make(transformers.Trainer, task, folder), make(Trainer, task, folder)
        times, gap = [], 0.0
        for epoch in range(EPOCHS):
            (theirs, want), (mine, got) = run_epoch(*stock, epoch), run_epoch(*ours, epoch)
            gap = max(gap, *(abs(a - b) for a, b in zip(want, got, strict=True)))
            times.append((theirs, mine))
            print(f"epoch {epoch}: stock {theirs / STEPS * 1e3:.0f} ms a step, compiled {mine / STEPS * 1e3:.0f} ms")
    theirs, mine = map(sum, zip(*times[1:], strict=True))
    print(f"warm speed-up {theirs / mine:.2f}, largest loss gap {gap:.1e}, {lockstep.stats(ours[0].training_step)}")


if __name__ == "__main__":
    match sys.argv[1:] or ["masked"]:
        case [task] if task in MODELS:
            main(task)
        case _:
            sys.exit(__doc__)
