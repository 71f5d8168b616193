"""The transforms of `torch.func`, and the switches that they set."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.torch_private._check import check_names
from lockstep.torch_private.autograd import pop_saved_tensor_hooks

CONTEXT_WRAPPERS, INNER_CONTEXT = "torch._functorch.autograd_function", "_pt_inner_ctx"  # a module, and an attribute

transforms_are_active = torch._C._are_functorch_transforms_active

_functorch: Any = torch._C._functorch
_autograd: Any = torch._C._autograd
is_transformed = _functorch.is_functorch_wrapped_tensor
LEVELS = {
    **{
        getattr(_functorch, f"_{name}_increment_nesting"): getattr(_functorch, f"_{name}_decrement_nesting")
        for name in ("vmap", "grad", "jvp")
    },
    torch._C._enter_dual_level: torch._C._exit_dual_level,
}
"""The function that enters each kind of transform, and the one that leaves it."""

WRAPPING = (
    _functorch._add_batch_dim,
    _functorch._remove_batch_dim,
    _functorch._wrap_for_grad,
    _functorch._unwrap_for_grad,
    _functorch.unwrap_if_dead,
)
WRAPPER_QUERIES = (
    is_transformed,
    _functorch.is_batchedtensor,
    _functorch.maybe_get_level,
    _functorch._assert_wrapped_functional,
    *filter(None, [getattr(torch._C, "_is_fake_tensor", None)]),
)
AttentionKernel = torch._C._SDPBackend
SWITCHES = {
    _functorch.set_inplace_requires_grad_allowed: _functorch.get_inplace_requires_grad_allowed,
    torch._C._set_sdp_priority_order: torch._C._get_sdp_priority_order,
    torch._C._set_fwd_grad_enabled: torch._C._is_fwd_grad_enabled,
    _autograd._saved_tensors_hooks_disable: _autograd._saved_tensors_hooks_get_disabled_error_message,
    _autograd._saved_tensors_hooks_enable: _autograd._saved_tensors_hooks_get_disabled_error_message,
    **{
        getattr(torch._C, f"_set_sdp_use_{name}"): getattr(torch._C, f"_get_{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
}
"""Setters that a trace repeats in their turn, each with its getter."""

TRANSFORM_MODULES = tuple(
    f"torch._functorch.{name}"
    for name in ("apis", "autograd_function", "eager_transforms", "functional_call", "predispatch", "utils", "vmap")
)
ONLY_FOR_OTHER_TOOLS = {
    ("torch._export.utils", "_maybe_find_pre_dispatch_tf_mode_for_export"): None,
    ("torch._dynamo.mutation_guard", "GenerationTracker.tag"): None,
    ("torch._dynamo.mutation_guard", "_GenerationTracker.tag"): None,  # its name in PyTorch 2.16
    ("torch._dynamo.compiled_autograd", "_disable"): contextlib.nullcontext(),
    ("torch.utils._contextlib", "_set_stack_frame_name"): None,
}
"""By module and name, functions that only serve torch.compile, torch.export or tracebacks, and their results here."""

LOAD_ONCE = (
    ("torch._functorch.predispatch", "lazy_load_decompositions"),
    ("torch._functorch.vmap", "lazy_load_decompositions"),
    ("torch.autograd.forward_ad", "_maybe_load_decompositions"),
)


@contextlib.contextmanager
def thread_state_restored_on_error() -> Iterator[None]:
    """Leave the transforms and saved-tensor hooks that a failed replay had entered, and undo its switches."""
    depth, hooks = _functorch.get_dynamic_layer_stack_depth(), _autograd._top_saved_tensors_default_hooks(True)
    switches = {getter: getter() for getter in SWITCHES.values()}
    was_dual = torch.autograd.forward_ad._current_level >= 0
    try:
        yield
    except BaseException:
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        while _autograd._top_saved_tensors_default_hooks(True) != hooks:
            pop_saved_tensor_hooks()
        if not was_dual:
            with contextlib.suppress(RuntimeError):  # there is no way to ask whether a level was entered
                torch._C._exit_dual_level(level=0)
        for setter, getter in SWITCHES.items():
            wanted, enables = switches[getter], setter is _autograd._saved_tensors_hooks_enable
            if getter() != wanted and enables is (wanted is None):
                setter() if enables else setter(wanted)
        raise


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """For work on ordinary tensors during a batched backward, where drawing random numbers is otherwise an error."""
    batching = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with torch._C._DisableFuncTorch(), torch._C._ExcludeDispatchKeyGuard(batching):
        yield


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The ordinary tensor inside the wrappers of torch.func."""
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


check_names()
