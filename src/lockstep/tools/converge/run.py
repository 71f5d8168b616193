"""One runner's copy of the model, and the record of its training."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers

from lockstep.tools import runners
from lockstep.tools.converge.batches import IGNORED, Batch
from lockstep.tools.converge.models import CAUSAL, Model
from lockstep.tools.converge.record import Evaluation, Record
from lockstep.tools.converge.settings import Settings
from lockstep.tools.devices import RandomState, synchronize
from lockstep.tools.training import AMP_DTYPES, Training

PERTURBED = "perturbed eager"


@dataclass(eq=False)
class Run:
    """Runs take turns in one process, so each keeps its own place in the random stream."""

    record: Record
    training: Training
    causal: bool
    random: RandomState = field(init=False)

    def __post_init__(self) -> None:
        self.random = RandomState.save(self.training.device)

    @cached_property
    def _step(self) -> runners.Runnable:
        return runners.prepare(self.record.runner, self.training, self.training.step, same_dropout=True)

    def train(self, batch: Batch) -> None:
        step, device = self._step, self.training.device
        own = {name: tensor.clone() for name, tensor in batch.items()}
        self.random.restore()
        synchronize(device)
        start = time.perf_counter()
        loss, norm = step.call(own)
        synchronize(device)
        seconds = time.perf_counter() - start
        self.random = RandomState.save(device)
        self.record.add(loss.item(), norm.item(), seconds, step.counters())

    def evaluate(self, batches: Sequence[Batch]) -> Evaluation:
        infer = runners.prepare(self.record.runner, self.training, self.training.infer, same_dropout=True)
        total = right = predicted = 0.0
        compiled = 0
        self.training.model.eval()
        infer.call(batches[0])  # a first call is only recorded
        for batch in batches:
            loss, logits = infer.call(batch)
            compiled += infer.counters().compiled
            guesses, labels = logits.argmax(-1), batch["labels"]
            if self.causal:
                guesses, labels = guesses[:, :-1], labels[:, 1:]
            total += loss.item()
            right += (guesses == labels).sum().item()
            predicted += (labels != IGNORED).sum().item()
        self.training.model.train()
        return Evaluation(total / len(batches), right / predicted, compiled > len(batches) / 2)


def start_run(runner: str, model: Model, settings: Settings, device: torch.device) -> Run:
    module = copy.deepcopy(model.module).to(device)
    amp = AMP_DTYPES[settings.amp] if settings.amp else None
    optimizer = _optimizer(settings.optimizer, module, settings.learning_rate(model.pretrained))
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, settings.steps // 10, settings.steps)
    training = Training(module, optimizer, _loss_and_logits, device, amp, clip=1.0, scheduler=scheduler)
    if runner == PERTURBED:
        _perturb(module, amp or torch.float32, settings.seed)
        training.clip_with = _clip_in_another_order
    return Run(Record(runner), training, model.objective == CAUSAL)


def _loss_and_logits(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    output = model(**batch)
    return output.loss, output.logits


def _optimizer(name: str, module: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(module.parameters(), lr, momentum=0.9)
    return {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name](module.parameters(), lr)


def _perturb(module: torch.nn.Module, dtype: torch.dtype, seed: int) -> None:
    """Move each weight by up to one unit in the last place of the type that it is computed in."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in module.parameters():
            nudge = torch.empty(weight.shape).uniform_(-1, 1, generator=generator) * torch.finfo(dtype).eps
            weight.addcmul_(weight, nudge.to(weight.device))


def _clip_in_another_order(parameters: Iterable[torch.Tensor], most: float) -> torch.Tensor:
    """Clip with the norm added up pairwise.

    Eager's own sum loses several digits on a large weight, and clipping passes that error to every gradient. Moving
    the weights does not show it, because both runs would then make the same error.
    """
    weights = list(parameters)
    norm = torch.stack([weight.grad.square().sum() for weight in weights if weight.grad is not None]).sum().sqrt()
    torch.nn.utils.clip_grads_with_norm_(weights, most, norm)
    return norm
