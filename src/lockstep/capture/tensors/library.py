"""The rest of torch: questions about the machine, grouping, wrappers, and the packages that run natively."""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import attribute, fetch, instance_dict, items_of, lookup
from lockstep.capture.expressions import Apply, Attribute
from lockstep.capture.interpreter import primitives
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.pure import derive, pinned, query
from lockstep.capture.registry import FINDERS, Break, Rule, name_of, rule
from lockstep.capture.rules.calls import interpret
from lockstep.capture.tensors.recording import TensorRecording

_OPAQUE_PUBLIC = ("torch.utils.data.dataloader", "torch.serialization")
_OPAQUE = (*torch_private.OPAQUE_MODULES, *_OPAQUE_PUBLIC)

# The machine stays the same while the process runs, and thread hooks are guarded for every segment.
rule(torch.cuda.is_available, torch.cuda.device_count, torch.cuda.is_bf16_supported, torch.xpu.is_available)(derive)
rule(torch.accelerator.is_available, torch.accelerator.current_accelerator, torch.amp.is_autocast_available)(derive)
rule(torch.cuda.amp.amp_definitely_not_available)(derive)
rule(torch_private.log_api_usage, *torch_private.IMPLIED_BY_THREAD_HOOKS)(derive)
rule(torch.get_num_threads, torch.is_warn_always_enabled)(query)


@rule(*torch_private.LAZY_ATTRIBUTES)
def _lazy_attribute(rec: TensorRecording, _: Any, namespace: Any, name: str) -> Any:
    """Operators are looked up once and kept as attributes, so the recording may as well see them there already."""
    value = rec.native(getattr, namespace, rec.pin(name))
    owner = rec.guards.operand(namespace)
    return rec.guards.read(Apply(getattr, owner, name), value, Attribute(owner, name))


def _module_member(rec: TensorRecording, function: Any, module: Any, name: str) -> Any:
    """Reads what `Module.__getattr__` reads. Interpreting it would be a fifth of a recording."""
    plain = type(name) is str and lookup(rec, type(module), "__getattribute__") is object.__getattribute__
    namespace = instance_dict(rec, module) if plain and id(module) in rec.outside else None
    for field in torch_private.MODULE_MEMBERS if type(namespace) is dict else ():
        if type(members := fetch(rec, namespace, field)) not in (dict, OrderedDict):
            break
        if (value := fetch(rec, members, name)) is not MISSING:
            return value
    return interpret(rec, function, (module, name), {})


FINDERS.append(lambda function: _module_member if torch_private.only_finds_members(function) else None)


@rule(torch_private.group_by_device_and_dtype)
def _group(rec: TensorRecording, group: Any, lists: Any, with_indices: bool = False) -> Any:
    lists = [items_of(rec, each) for each in items_of(rec, lists)]
    for each in lists:
        for tensor in each:
            if tensor is not None:
                rec.trace.variable(tensor)
    return rec.native(group, lists, pinned(rec, with_indices))


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@rule(torch_private.OPTIMIZER_CAPTURE_CHECK)
def _capture_check(rec: TensorRecording, check: Any, optimizer: Any) -> None:
    """On a machine with a GPU, each step asks the current stream. Outside a capture, at most one warning follows."""
    if rec.thread.setting(_is_capturing):
        raise Break("the caller is capturing a CUDA graph")
    rec.native(check, optimizer)


def _call_wrapped(rec: TensorRecording, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = torch_private.unwrap_compiler_marker(wrapper)
    cell = attribute(rec, wrapper, "__closure__")[wrapper.__code__.co_freevars.index(name)]
    return rec.call(rec.call(primitives.load_cell, (cell, name, False)), args, kwargs)


def _refuse(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise Break(f"{name_of(function)} is not supported")


def _library_rule(function: Any) -> Rule | None:
    if type(function) is types.BuiltinFunctionType:
        return query if torch_private.reads_a_setting(function) else None
    if type(function) is not types.FunctionType:
        return None
    if torch_private.unwrap_compiler_marker(function):
        return _call_wrapped
    home, inner = str(function.__globals__.get("__name__")), getattr(function, "__wrapped__", function)
    if (
        place := (getattr(inner, "__module__", home), getattr(inner, "__qualname__", ""))
    ) in torch_private.ONLY_FOR_OTHER_TOOLS:
        return lambda rec, *args: rec.guards.fixed(torch_private.ONLY_FOR_OTHER_TOOLS[place])
    if place in torch_private.LOAD_ONCE:
        return lambda rec, load: rec.native(load)
    return _refuse if home.startswith(_OPAQUE) and home not in torch_private.TRANSFORM_MODULES else None


FINDERS.append(_library_rule)
