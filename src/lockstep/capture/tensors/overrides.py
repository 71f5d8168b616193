"""The rules for `__torch_function__`. A mode's is interpreted, and a subclass's is a break."""

from __future__ import annotations

import importlib
import types
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.capture.contents import items_of, lookup
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter.machine import call_for_program
from lockstep.capture.pure import pinned
from lockstep.capture.recording import Recording
from lockstep.capture.registry import RULES, Break, Rule, methods, rule
from lockstep.capture.rules.attributes import FIELD_RULES
from lockstep.capture.rules.calls import call_function
from lockstep.capture.tensors import operations, prelude
from lockstep.capture.tensors.function_modes import FINDERS_UNDER_MODES
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.recording import TensorRecording

_SUBCLASS = "it uses an object with __torch_function__, such as a subclass of Tensor"
_DeviceMode = getattr(importlib.import_module(torch_private.DEVICE_MODE[0]), torch_private.DEVICE_MODE[1])


@rule(*torch_private.HAS_TORCH_FUNCTION)
def _has_torch_function(rec: TensorRecording, test: Any, *args: Any) -> bool:
    if rec.modes.stack:
        return True
    takes_sequence = test is torch_private.HAS_TORCH_FUNCTION[0] and args and base_of(args[0])
    values = items_of(rec, args[0]) if takes_sequence else args
    for value in values:
        if type(value) is not torch.Tensor:
            lookup(rec, type(value), "__torch_function__")
    return rec.native(test, *args)


@rule(torch.overrides.handle_torch_function)
def _handle(rec: TensorRecording, _: Any, function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not rec.modes.stack or base_of(relevant) not in (list, tuple):
        raise Break(_SUBCLASS)
    values = items_of(rec, relevant)
    if any(type(each) not in TENSORS and hasattr(type(each), "__torch_function__") for each in values):
        raise Break(_SUBCLASS)
    kinds = (torch.Tensor,) * any(type(each) is torch.Tensor for each in values)
    return rec.call(prelude.through_mode, (function, kinds, args, (kwargs,)))


@rule(torch_private.function_modes_are_active)
def _are_active(rec: TensorRecording, _: Any) -> bool:
    return bool(rec.modes.stack)


@rule(torch_private.count_function_modes, torch_private.function_mode_at)
def _read_stack(rec: TensorRecording, _: Any, *depth: int) -> Any:
    _require_enabled(rec)
    return rec.native(rec.modes.stack.__getitem__, *pinned(rec, depth)) if depth else len(rec.modes.stack)


@rule(torch_private.push_function_mode)
def _push(rec: TensorRecording, _: Any, mode: Any) -> None:
    _require_enabled(rec)
    rec.modes.push(mode)


@rule(torch_private.pop_function_mode)
def _pop(rec: TensorRecording, _: Any) -> Any:
    if not rec.modes.stack:
        raise Break("it leaves a torch function mode that is not active")
    return rec.modes.pop()


def _require_enabled(rec: TensorRecording) -> None:
    if rec.thread.setting(torch_private.overrides_are_disabled):
        raise Break("it changes the torch function modes while they are switched off")


@rule(*methods(torch.device, "__enter__"))
def _enter_device(rec: TensorRecording, _: Any, device: torch.device) -> Any:
    return rec.call(prelude.enter_device, (_DeviceMode, device))


@rule(*methods(torch.device, "__exit__"))
def _exit_device(rec: TensorRecording, _: Any, device: torch.device, *error: Any) -> None:
    _pop(rec, None)


@rule(torch.get_default_device)
def _default_device(rec: TensorRecording, function: Any) -> Any:
    return call_function(rec, function)


class _Witness(torch.overrides.TorchFunctionMode):
    """Takes a native call in a mode's place, to see what the mode would be told."""

    def __torch_function__(self, *told: Any) -> Any:
        self.told = told
        return self


def _tell_the_mode(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _Witness() as witness:
        result = call_for_program(function, *args, **kwargs)  # the witness takes the call, so it writes nothing
    if not hasattr(witness, "told"):
        rec.attempt.abandon(f"{function.__name__}() is not passed to torch function modes")
        return result
    function, kinds, args, *keywords = witness.told
    if not set(kinds) <= set(TENSORS):
        raise Break(_SUBCLASS)
    return Recording.call(rec, prelude.through_mode, (function, kinds, args, tuple(keywords)))


def _overriding(function: Any) -> Rule | None:
    if type(function) is types.FunctionType:  # one that modes can override asks for them itself
        return call_function if id(function) in RULES and function in _OVERRIDABLE else None
    is_seen = operations.is_operation(function) and function.__name__ not in properties.UNSEEN_BY_MODES
    return _tell_the_mode if is_seen else None


_OVERRIDABLE = {
    torch.autograd.backward,
    torch.autograd.grad,
    *(each for each in vars(torch.Tensor).values() if type(each) is types.FunctionType and each.__name__ != "__hash__"),
}
FINDERS_UNDER_MODES.append(_overriding)


def _get_field(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor) -> Any:
    if _sees_fields(rec):
        return _tell_the_mode(rec, descriptor.__get__, tensor)
    return operations.get_field(rec, descriptor, tensor)


def _set_field(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor, value: Any) -> None:
    if _sees_fields(rec):
        raise Break("it sets an attribute of a tensor under a torch function mode")
    operations.set_tensor_field(rec, descriptor, tensor, value)


def _sees_fields(rec: TensorRecording) -> bool:
    return any(type(mode) is not _DeviceMode for mode in rec.modes.stack)


FIELD_RULES[torch_private.TensorBase] = _get_field, _set_field
