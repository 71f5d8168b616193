"""Compiles the stock optimizers on DTensors, such as FSDP's parameters, by running them on this rank's shards.

Any other operation on a DTensor may communicate, and is a break.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import attribute, field, items_of, set_field
from lockstep.capture.expressions import Apply, Label
from lockstep.capture.pure import query
from lockstep.capture.registry import Break, rule
from lockstep.capture.rules.attributes import FIELD_RULES
from lockstep.capture.rules.calls import call_function
from lockstep.capture.tensors.operations import operation
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.torch_private import is_dtensor

_ELEMENTWISE_OPTIMIZERS = "adadelta adagrad adam adamax adamw asgd nadam radam rmsprop rprop sgd"
_FIELDS = ("grad", "requires_grad", "is_sparse", "dtype", "device", "ndim")
_get_plain, _set_plain = FIELD_RULES[torch_private.TensorBase]


def _get(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor) -> Any:
    """No program touches a DTensor itself, so these are like the attributes of any other object."""
    if is_dtensor(tensor) and descriptor.__name__ in _FIELDS:
        return field(rec, tensor, descriptor)
    return _get_plain(rec, descriptor, tensor)


def _set(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor, value: Any) -> None:
    if is_dtensor(tensor) and descriptor.__name__ == "grad" and value is None:
        return set_field(rec, tensor, descriptor, None)
    return _set_plain(rec, descriptor, tensor, value)


FIELD_RULES[torch_private.TensorBase] = _get, _set


@rule(torch.is_complex)
def _is_complex(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (query if any(map(is_dtensor, args)) else operation)(rec, function, *args, **kwargs)


def _holds_dtensors(value: Any) -> bool:
    return type(value) is list and any(map(is_dtensor, value))


@rule(torch.nn.utils.get_total_norm, torch.nn.utils.clip_grads_with_norm_)
def _clip(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args and _holds_dtensors(args[0]):
        raise Break("clipping DTensors communicates, and runs natively")
    return call_function(rec, function, *args, **kwargs)


@rule(*(getattr(importlib.import_module(f"torch.optim.{name}"), name) for name in _ELEMENTWISE_OPTIMIZERS.split()))
def _update(rec: TensorRecording, update: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`args` are lists with an item for each parameter: the parameters, their gradients, and parts of their state."""
    if not args or not _holds_dtensors(args[0]):
        return call_function(rec, update, *args, **kwargs)
    columns = tuple([tuple(items_of(rec, arg)) for arg in args if type(arg) is list])
    wrapped = any(map(is_dtensor, kwargs.values()))
    if wrapped or len(columns) < len(args) or rec.thread.mode().grad or not _sharded_alike(columns):
        raise Break("this update of DTensors needs more than their own shards")
    rec.guards.expect(
        Apply(_sharded_alike, rec.guards.operand(columns)), True, Label("how the optimizer's tensors are sharded")
    )
    shards = [
        [attribute(rec, each, torch_private.LOCAL_SHARD) if is_dtensor(each) else each for each in column]
        for column in columns
    ]
    frame = call_function(rec, update, *shards, **kwargs)
    written = list(columns[0])
    rec.effects.defer(torch_private.bump_versions, written)  # a DTensor counts writes apart from its shard
    torch_private.bump_versions(written)
    return frame


def _sharded_alike(columns: Sequence[Sequence[Any]]) -> bool:
    """Whether elementwise work on each parameter and its fellows in the other columns can be done shard by shard."""
    for weight, *others in zip(*filter(None, columns), strict=False):
        if not is_dtensor(weight):
            if any(map(is_dtensor, others)):
                return False
        elif any(each.is_partial() for each in weight.placements) or not all(_follows(each, weight) for each in others):
            return False
    return True


def _follows(other: Any, weight: Any) -> bool:
    if is_dtensor(other):
        return other.placements == weight.placements and other.device_mesh == weight.device_mesh
    return isinstance(other, torch.Tensor) and not other.ndim  # a count of steps
