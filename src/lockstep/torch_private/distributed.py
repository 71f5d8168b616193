"""DistributedDataParallel, FSDP, DTensor and the collectives."""

from __future__ import annotations

import sys
from typing import Any

import torch

from lockstep.torch_private._check import check_names

_DDP = torch.nn.parallel.DistributedDataParallel
BEFORE_DDP_FORWARD, AFTER_DDP_FORWARD = _DDP._pre_forward, _DDP._post_forward
# With none of these set, the second neither communicates nor looks at the module's output.
DDP_OPTIONS = (
    "find_unused_parameters",
    "static_graph",
    "buffer_hook",
    "_use_python_reducer",
    "_delay_all_reduce_params",
)
DDP_FORWARD = _DDP._run_ddp_forward
running_ddp = _DDP._get_active_ddp_module
LOCAL_SHARD = "_local_tensor"  # of a DTensor
SHARDING_MODULES = ("torch.distributed.fsdp._fully_shard", "torch.distributed.fsdp._runtime_utils")
COLLECTIVE_MODULES = tuple(
    f"torch.distributed.{name}"
    for name in ("c10d_logger", "distributed_c10d", "_functional_collectives", "nn.functional")
)


def default_group_field() -> tuple[Any, str]:
    return torch.distributed.distributed_c10d._world, "_default_pg"


def is_dtensor(value: Any) -> bool:
    """Importing the class is slow, and there can be no instance until someone has."""
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


check_names()
