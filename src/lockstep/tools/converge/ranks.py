"""`converge` under torchrun: each run trains through DistributedDataParallel, and all ranks reach one verdict."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lockstep.tools.converge.batches import Batch, Batches
from lockstep.tools.converge.outcome import Outcome
from lockstep.tools.converge.record import Evaluation, Record
from lockstep.tools.converge.run import Run
from lockstep.tools.devices import RandomState, find_device, map_tensors


class OutOfStep(Exception):
    """A run has failed on this rank, which can't go on without making the collectives that the others wait for."""


def stop_if_distributed() -> None:
    if dist.is_available() and dist.is_initialized():
        raise OutOfStep


@dataclass
class Ranks:
    """A process that torchrun didn't start is the only rank, and these methods then change nothing."""

    device: torch.device
    rank: int = 0
    count: int = 1
    agreed: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def notes(self) -> list[str]:
        return [f"Trained by {self.count} ranks with DistributedDataParallel."] if self.count > 1 else []

    def share(self, batches: Batches) -> Batches:
        """The ranks take turns at the training batches. Each evaluates on all the held-out ones."""
        return replace(batches, training=lambda: islice(batches.training(), self.rank, None, self.count))

    def replicate(self, runs: Sequence[Run], batches: Batches, seed: int) -> None:
        if self.count == 1:
            return
        unused = _leaves_weights_unused(runs[0], map_tensors(lambda t: t.to(self.device), next(batches.training())))
        torch.manual_seed((seed + self.rank) % 2**63)  # each rank has its own dropout
        for run in runs:
            run.training.model = DistributedDataParallel(run.training.model, find_unused_parameters=unused)
            run.random = RandomState.save(self.device)

    def agree(self, outcome: Outcome) -> None:
        """Replace this rank's figures by those of the whole job."""
        if self.count == 1:
            return
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, outcome)
        outcome.loss_before = _mean([each.loss_before for each in outcomes])
        outcome.loss_after = _mean([each.loss_after for each in outcomes])
        by_rank = [(each.eager, each.perturbed, *each.compiled) for each in outcomes]
        outcome.eager, outcome.perturbed, *outcome.compiled = map(_merged, zip(*by_rank, strict=True))
        self.agreed = True


@contextmanager
def joined(device_name: str) -> Iterator[Ranks]:
    """Only rank 0 speaks, unless another stops early."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or not dist.is_torchelastic_launched():
        yield Ranks(find_device(device_name))
        return
    indexed = device_name == "cpu" or ":" in device_name
    device = find_device(device_name if indexed else f"{device_name}:{os.environ['LOCAL_RANK']}")
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    ranks, unsaid = Ranks(device, dist.get_rank(), dist.get_world_size()), io.StringIO()
    try:
        with ExitStack() as silence:
            if not ranks.leads:
                silence.enter_context(redirect_stdout(unsaid))
                silence.enter_context(redirect_stderr(unsaid))
            yield ranks
    finally:
        if ranks.agreed:
            dist.barrier()  # torchrun kills the rest once one exits with a failing verdict, and rank 0 is still writing
            dist.destroy_process_group()
        else:
            sys.stderr.write(unsaid.getvalue())


def _leaves_weights_unused(run: Run, batch: Batch) -> bool:
    """DDP has to be told, and searches the graph at every step if it is."""
    model = run.training.model.eval()
    loss = run.training.loss(model, batch)[0]
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    return any(grad is None for grad in torch.autograd.grad(loss, weights, allow_unused=True))


def _merged(records: Sequence[Record]) -> Record:
    """A step has the mean loss and the slowest rank's time, and ran compiled only if it did so on every rank."""

    def series(name: str, combine: Any) -> list[Any]:
        return list(map(combine, zip(*(getattr(record, name) for record in records), strict=True)))

    evaluations = [record.evaluation for record in records if record.evaluation]
    return replace(
        records[0],
        losses=series("losses", _mean),
        grad_norms=series("grad_norms", _mean),
        seconds=series("seconds", max),
        compilations=series("compilations", max),
        ran_compiled=series("ran_compiled", all),
        evaluation=Evaluation(
            _mean([each.loss for each in evaluations]),
            _mean([each.accuracy for each in evaluations]),
            all(each.ran_compiled for each in evaluations),
        ),
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # `statistics.fmean` raises where infinities cancel
