"""Makes the recording of a first training step hold for the later ones, so that only one step has to be recorded.

A first step differs in that the optimizer has no state and the scheduler checks the order of calls. That there are no
gradients yet is hidden by `operations.discard_grad`.
"""

from __future__ import annotations

import types
from collections import defaultdict
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from lockstep import torch_private
from lockstep.capture.contents import fetch, instance_dict, items_of, keyed_view
from lockstep.capture.interpreter import prelude
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.registry import rule
from lockstep.capture.rules.calls import call_function
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.torch_private import is_ordinary

_STOCK = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]


def _new_state_hint(rec: TensorRecording) -> Hint | None:
    """None unless a stock optimizer first creates state on this line. If it recurs, each call may have a new one."""
    hint = rec.attempt.hint(Kind.OPTIMIZER_STATE)
    is_stock = rec.frames and rec.frames[-1].code.module.startswith("torch.optim.")
    return hint if is_stock and hint not in rec.attempt.policy.hints else None


def _own(rec: TensorRecording, obj: Any, name: str) -> Any:
    namespace = instance_dict(rec, obj)
    return MISSING if namespace is None else fetch(rec, namespace, name)


@rule(*(vars(kind)[torch_private.INIT_GROUP] for kind in _STOCK if torch_private.INIT_GROUP in vars(kind)))
def _init_group(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Add the missing state before the recording looks at it. The guards then ask for what later calls will have."""
    optimizer, group, *_ = *args, None, None
    named = dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
    rec.step_counts.lists += [named[name] for name in torch_private.SCALAR_STATE if type(named.get(name)) is list]
    if (hint := _new_state_hint(rec)) and type(optimizer) in _STOCK and type(group) is dict:
        state = _own(rec, optimizer, "state")
        fresh, lists = _unseen_without_state(rec, state, fetch(rec, group, "params")), len(args) + len(kwargs) - 2
        if fresh and (made := _initial_state(function, optimizer, group | {"params": fresh}, lists)):
            state.update(made)
            rec.attempt.new_hints[hint] = ""
    return call_function(rec, function, *args, **kwargs)


def _unseen_without_state(rec: TensorRecording, state: Any, parameters: Any) -> list[torch.Tensor]:
    """The parameters that have no state. None at all if the recording could tell that some had been added."""
    if type(state) is not defaultdict or state.default_factory is not dict or type(parameters) is not list:
        return []
    view = keyed_view(rec, state)
    if view is None or view.keys_guarded or view.entry is not None:
        return []
    if not all(type(p) in TENSORS and is_ordinary(p) and p.is_leaf for p in items_of(rec, parameters)):
        return []
    fresh = [p for p in parameters if p.grad is not None and p not in state]
    is_unseen = all(id(p) in rec.outside and p not in view.known and is_ordinary(p.grad) for p in fresh)
    return fresh if is_unseen else []


def _initial_state(init_group: Any, optimizer: Any, group: dict[str, Any], lists: int) -> dict[Any, dict[str, Any]]:
    """What the optimizer's own code creates for a group, worked out on a copy."""
    if group.get("differentiable"):
        return {}
    trial = object.__new__(type(optimizer))
    vars(trial).update(vars(optimizer), state=defaultdict(dict))
    try:
        init_group(trial, group, *([] for _ in range(lists)))
    except Exception:  # the real call will raise it
        return {}
    if type(optimizer) is not torch.optim.SGD:
        return trial.state
    # SGD's first buffer is a copy of the gradient, which is also exactly what a later step makes of negative zeros.
    momentum, dampening = group["momentum"], group.get("dampening")
    plain = type(momentum) in (int, float) and type(dampening) in (int, float) and 0 < momentum <= 1 and not dampening
    if not plain or not all(p.is_floating_point() and p.grad.dtype is p.dtype for p in trial.state):
        return {}
    return {p: {"momentum_buffer": torch.full_like(p.grad, -0.0)} for p in trial.state}


@rule(defaultdict.__missing__)
def _new_entry(rec: TensorRecording, _: Any, mapping: Any, key: Any) -> Any:
    """A step that creates state all the same will not be seen again, so recording the rest of it is a waste."""
    if id(mapping) in rec.outside and rec.is_tensor(key) and (hint := _new_state_hint(rec)):
        rec.attempt.abandon("the optimizer creates its state", hint)
    return rec.call(prelude.default_for, (mapping, key))


@rule(LRScheduler.step)
def _scheduler_step(rec: TensorRecording, step: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only a first step checks the order of calls. If it would not warn, leave it out, so the count needs no guard."""
    epochs = *args, *kwargs.values()
    no_epoch = len(epochs) <= 1 and kwargs.keys() <= {"epoch"} and all(epoch is None for epoch in epochs)
    if no_epoch and torch_private.only_counts_and_updates(step) and _passes_check(rec, scheduler):
        names = torch_private.SCHEDULER_COUNT, torch_private.SCHEDULER_UPDATE
        return rec.call(prelude.count_and_call, (scheduler, *names, None))
    return call_function(rec, step, scheduler, *args, **kwargs)


def _passes_check(rec: TensorRecording, scheduler: Any) -> bool:
    wrapped, called = torch_private.SCHEDULER_FLAGS
    if not isinstance(scheduler, LRScheduler) or vars(scheduler).get(torch_private.SCHEDULER_COUNT) != 1:
        return False
    optimizer = _own(rec, scheduler, "optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer) or _own(rec, optimizer, called) is not True:
        return False
    step = _own(rec, optimizer, "step")
    return type(step) is types.FunctionType and _own(rec, step, wrapped) is True
