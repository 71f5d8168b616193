"""Lets an optimizer's parameters share the arithmetic on their step counts, such as Adam's bias correction.

Each has its own count, and they are nearly always equal. The program checks that, which is a third of the nodes that
the arithmetic would be.
"""

from __future__ import annotations

import operator
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.policy import Kind
from lockstep.capture.pure import derive
from lockstep.capture.registry import rule
from lockstep.capture.rules.calls import call_function
from lockstep.capture.tensors.job import guarded_job
from lockstep.capture.tensors.recording import TensorRecording

_FEWEST_COUNTS = 64


@rule(torch_private.STEP_COUNT)
def _step_count(rec: TensorRecording, function: Any, count: Any) -> Any:
    if type(count) is not torch.Tensor or count.numel() != 1:
        return call_function(rec, function, count)
    if id(count) not in rec.step_counts.first:
        _find_peers(rec, count)
    value, first = rec.trace.item(count), rec.step_counts.first[id(count)]
    if first is None or (first and value != first[0]):
        return value
    if not first:
        first.append(value)
    elif not derive(rec, operator.eq, value, first[0]):
        return value
    return first[0]


def _find_peers(rec: TensorRecording, count: torch.Tensor) -> None:
    """Give the counts in the optimizer's list one place for the first value read, or None if they had better not share.

    Counts that have drifted apart would fail the check again and again. On several ranks it would follow collectives.
    """
    peers = next((each for each in reversed(rec.step_counts.lists) if any(item is count for item in each)), [count])
    plain = len(peers) >= _FEWEST_COUNTS and all(type(each) is torch.Tensor and each.is_cpu for each in peers)
    safe = plain and rec.attempt.hint(Kind.TENSOR_BRANCH) not in rec.attempt.policy.hints and guarded_job(rec) is None
    alike = safe and len({each.item() for each in peers if each is not count}) == 1
    rec.step_counts.first.update(dict.fromkeys(map(id, peers), [] if alike else None))
