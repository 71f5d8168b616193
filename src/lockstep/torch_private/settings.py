"""The state of a thread or of the process that changes what a torch call does."""

from __future__ import annotations

from typing import Any

import torch

from lockstep.torch_private._check import check_names

without_dispatch_modes = torch._C._DisableTorchDispatch

InferenceMode = torch._C._InferenceMode
DisableSubclasses = torch._C.DisableTorchFunctionSubclass

set_grad_enabled = torch._C._set_grad_enabled
profiler_enabled = torch.autograd._profiler_enabled

THREAD_HOOKS: dict[str, tuple[Any, ...]] = {
    "a torch dispatch mode": (torch._C._len_torch_dispatch_stack,),
    "a torch.func transform": (torch._C._are_functorch_transforms_active,),
    "torch.jit.trace": (torch._C._is_tracing,),
    "a hook on saved tensors": (torch._C._autograd._top_saved_tensors_default_hooks, True),
    "anomaly detection": (torch.is_anomaly_enabled,),
    "forward-mode differentiation": (lambda: torch.autograd.forward_ad._current_level >= 0,),
}
"""Calls that say whether something intercepts this thread's torch calls. Each gives a false value if nothing does."""

IMPLIED_BY_THREAD_HOOKS = (
    *(probe[0] for probe in THREAD_HOOKS.values() if len(probe) == 1),
    torch._C._get_tracing_state,
)
function_modes_are_active = torch._C._is_torch_function_mode_enabled
count_function_modes, function_mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
push_function_mode, pop_function_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack
overrides_are_disabled = torch._C._is_torch_function_all_disabled
DEVICE_MODE = "torch.utils._device", "DeviceContext"
deterministic_algorithms = torch._C._get_deterministic_algorithms
enforces_grad_layout = getattr(torch._C, "_is_grad_layout_enforcement_enabled", lambda: True)
ATTENTION_SETTINGS = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_sdp_priority_order,
)
CONVOLUTION_SETTINGS = (torch._C._get_mkldnn_enabled, torch._C._get_cudnn_enabled)
_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic", "allow_tf32", "depthwise_kernel")
CUDNN_SETTINGS = {
    getattr(torch._C, name.format("set")): getattr(torch._C, name.format("get"))
    for name in (*("_{}_cudnn_" + flag for flag in _CUDNN_FLAGS), "_cuda_{}_cudnn_benchmark_limit")
    if hasattr(torch._C, name.format("set"))
}
"""Each setter with its getter."""
set_precision, get_precision = torch._C._set_fp32_precision_setter, torch._C._get_fp32_precision_getter

_QUERY_PREFIXES = ("_get_", "_is_", "_has_", "_cuda_is", "_xpu_is", "_accelerator_get", "_cuda_getDevice")


def reads_a_setting(function: Any) -> bool:
    """Whether a function of `torch._C` only reports process-wide state."""
    name = function.__name__
    return name.startswith(_QUERY_PREFIXES) and getattr(torch._C, name, None) is function


check_names()
