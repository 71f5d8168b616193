"""What a recording has to know of the distributed job that this process is in."""

from __future__ import annotations

import gc

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lockstep import torch_private
from lockstep.capture.expressions import Apply, Attribute, Label
from lockstep.capture.recording import Recording
from lockstep.trace.ir import Job

AVAILABLE = dist.is_available()


def guarded_job(rec: Recording) -> Job | None:
    job = _current_job()
    if job is not None:
        rec.guards.expect_equal(Apply(_current_job), job, Label("the distributed job"))
    elif AVAILABLE:  # the same question, with no Python call in every step of every other program
        holder, name = torch_private.default_group_field()
        rec.guards.expect(Attribute(holder, name), None, Label("the default process group"))
    return job


def _current_job() -> Job | None:
    return job_inside(torch_private.running_ddp()) if AVAILABLE and dist.is_initialized() else None


def job_inside(ddp: DistributedDataParallel | None) -> Job:
    return Job(None if ddp is None else ddp.bucket_bytes_cap)


def reduced_by_ddp(leaves: list[torch.Tensor]) -> bool:
    """DDP's hooks are native and leave no mark on a parameter, so the only way to them is from each live wrapper."""
    wrappers = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    owned = {id(weight) for each in wrappers if hasattr(each, "reducer") for weight in each.parameters()}
    return not owned.isdisjoint(map(id, leaves))
