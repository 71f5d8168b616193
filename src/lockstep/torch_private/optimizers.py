"""Where optimizers and schedulers keep their counts."""

from __future__ import annotations

import contextlib
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from lockstep.torch_private._check import check_names

STEP_COUNT = sys.modules["torch.optim.optimizer"]._get_value
OPTIMIZER_CAPTURE_CHECK = torch.optim.Optimizer._accelerator_graph_capture_health_check
INIT_GROUP = "_init_group"  # the method of each optimizer that lists a group's tensors, creating any missing state
SCALAR_STATE = ("state_steps", "mu_products", "etas")  # its lists of the tensors that are passed to `STEP_COUNT`
SCHEDULER_COUNT, SCHEDULER_UPDATE = "_step_count", "_update_lr"
SCHEDULER_FLAGS = ("_wrapped_by_lr_sched", "_opt_called")


@cache
def only_counts_and_updates(step: Any) -> bool:
    """Whether a scheduler's `step`, given calls in the right order, just adds to its count and calls its update."""
    names = "_step_count hasattr optimizer step warnings warn UserWarning getattr EPOCH_DEPRECATION_WARNING _update_lr"
    optimizer, seen = SimpleNamespace(step=SimpleNamespace(_wrapped_by_lr_sched=True), _opt_called=True), []
    stub = SimpleNamespace(_step_count=1, optimizer=optimizer)
    stub._update_lr = lambda epoch: seen.append((stub._step_count, epoch))
    with contextlib.suppress(Exception):
        same_names = " ".join(step.__code__.co_names) == names
        return same_names and step(stub) is None and step(stub) is None and seen == [(2, None), (3, None)]
    return False


check_names()
