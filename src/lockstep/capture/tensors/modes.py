"""Grad mode, inference mode, autocast and profiler ranges.

They change for real during a recording, and each trace node is stamped with them. A replay makes only the change
that outlives its segment.
"""

from __future__ import annotations

import contextlib
from functools import cache, partial
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.harm import LEAVES_INFERENCE
from lockstep.capture.pure import pinned
from lockstep.capture.registry import Break, rule
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.thread_state import autocast_nesting
from lockstep.trace.replay import AUTOCAST_DEVICES


def _set_nesting(depth: int) -> None:
    while (now := autocast_nesting()) != depth:
        torch.autocast_increment_nesting() if now < depth else torch.autocast_decrement_nesting()


_GETTERS: dict[Any, Any] = {
    torch_private.set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
    _set_nesting: autocast_nesting,
}


def _device_arguments(getter: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return ("cuda",) if getter is torch.is_autocast_enabled and not args else args


@rule(
    *_GETTERS.values(), torch.is_inference_mode_enabled, torch.get_default_dtype, torch_private.deterministic_algorithms
)
def _get(rec: TensorRecording, getter: Any, *args: Any) -> Any:
    return rec.thread.setting(getter, *_device_arguments(getter, pinned(rec, args)))


@rule(torch.is_autocast_cpu_enabled)
def _is_casting_on_cpu(rec: TensorRecording, _: Any) -> Any:
    return rec.thread.setting(torch.is_autocast_enabled, "cpu")


@rule(torch.get_autocast_cpu_dtype, torch.get_autocast_gpu_dtype)
def _cast_dtype(rec: TensorRecording, getter: Any) -> Any:
    return rec.thread.setting(torch.get_autocast_dtype, "cpu" if getter is torch.get_autocast_cpu_dtype else "cuda")


@rule(*_GETTERS)
def _set(rec: TensorRecording, setter: Any, *args: Any) -> None:
    getter, args = _GETTERS[setter], pinned(rec, args)
    which = _device_arguments(getter, args[:-1])
    if which and which[0] not in AUTOCAST_DEVICES:
        raise Break(f"autocast on {which[0]} is not supported")
    rec.thread.setting(getter, *which)
    rec.native(setter, *args)
    rec.thread.setters[getter, *which] = setter
    rec.thread.current_mode = None


_with_options = cache(partial)  # settings are told apart by the identity of their getters


@rule(*torch_private.CUDNN_SETTINGS.values(), torch_private.get_precision)
def _get_for_gpu(rec: TensorRecording, getter: Any, *args: Any, **options: Any) -> Any:
    return _get(rec, _with_options(getter, **pinned(rec, options)) if options else getter, *args)


@rule(*torch_private.CUDNN_SETTINGS, torch_private.set_precision)
def _set_for_gpu(rec: TensorRecording, setter: Any, *args: Any, **options: Any) -> None:
    """A process that uses no GPU computes the same under any of these, so they can be set after the program."""
    args = pinned(rec, args)
    if rec.thread.setting(torch.cuda.is_initialized) or args[:-2] not in ((), ("cuda",)):
        raise Break("it changes a setting that decides how a library computes")
    _get_for_gpu(rec, torch_private.CUDNN_SETTINGS.get(setter, torch_private.get_precision), *args[:-1], **options)
    setter = _with_options(setter, **pinned(rec, options)) if options else setter
    rec.native(setter, *args)
    rec.effects.defer(setter, *args)


@rule(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
def _nest(rec: TensorRecording, function: Any) -> int:
    rec.thread.setting(autocast_nesting)
    rec.thread.setters[(autocast_nesting,)] = _set_nesting
    return function()


@rule(torch.clear_autocast_cache)
def _clear_cache(rec: TensorRecording, clear: Any) -> None:
    if rec.trace.size:
        rec.trace.add_call(clear, (), {}, None)
    if rec.cache.is_first(clear, "effect"):  # eager code from before the segment may have filled the real cache
        rec.effects.defer(clear)
    clear()


@rule(torch_private.InferenceMode)
def _inference_mode(rec: TensorRecording, kind: Any, enabled: Any) -> Any:
    enabled = pinned(rec, enabled)
    rec.thread.mode()
    rec.thread.log_changes()  # leaving restores the settings of this moment, so a replay has to have them too
    return rec.effects.promise(kind, enabled)


@rule(vars(torch_private.InferenceMode)["__enter__"].__func__)
def _enter_inference(rec: TensorRecording, enter: Any, guard: Any) -> None:
    if rec.effects.that_made(guard) is None:
        raise Break("it enters an inference mode made before a break")
    enter(guard)
    rec.thread.inference_modes[id(guard)] = (
        rec.effects.defer(enter, guard),
        rec.thread.settings[(torch.is_grad_enabled,)],
    )
    rec.thread.settings[(torch.is_grad_enabled,)] = torch.is_grad_enabled()
    rec.thread.current_mode = None


@rule(vars(torch_private.InferenceMode)["__exit__"].__func__)
def _exit_inference(rec: TensorRecording, leave: Any, guard: Any, *error: Any) -> None:
    if id(guard) not in rec.thread.inference_modes:
        raise Break(LEAVES_INFERENCE)
    entered, rec.thread.settings[(torch.is_grad_enabled,)] = rec.thread.inference_modes.pop(id(guard))
    for effect in filter(None, (entered, rec.effects.that_made(guard))):
        rec.effects.cancel(effect)
    leave(guard, *error)
    rec.thread.current_mode = None


@rule(torch_private.enter_range, torch_private.enter_range.default)
def _enter_range(rec: TensorRecording, enter: Any, name: str, args: str | None = None) -> Any:
    return rec.effects.promise(enter, *pinned(rec, (name, args)))


@rule(*torch_private.exit_range)
def _exit_range(rec: TensorRecording, leave: Any, handle: Any) -> None:
    rec.native(leave, handle)
    if opening := rec.effects.that_made(handle):
        rec.effects.cancel(opening)
        rec.thread.ranges.insert(0, (opening.args[0], opening.args[1]))
    else:
        rec.effects.defer(leave, handle)


@rule(torch_private.DisableSubclasses)
def _disable_subclasses(rec: TensorRecording, _: Any) -> Any:
    if rec.frames and rec.frames[-1].code.module == "torch.autograd.profiler":
        return contextlib.nullcontext()  # no tensor is involved
    raise Break("it switches off the overrides of tensor subclasses")
