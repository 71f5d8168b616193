"""Operators: their schemas, their kernels, and the ones that have no public name."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.utils._python_dispatch

from lockstep.torch_private._check import check_names

Operator = torch._ops.OpOverload


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise each call is wrapped to keep torch.compile out, and the first imports all of it."""
        return False


def schema_of(op: Operator) -> torch.FunctionSchema:
    return op._schema


def entry_of(op: Operator) -> Any:
    """The native function that calling an operator leads to."""
    return op._op


def is_composite(op: Operator) -> bool:
    """Whether an operator has no kernel of its own, only a definition in terms of other operators."""
    own = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not any(map(has, own))


def run_composite(op: Operator, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_shared_kernel(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run the kernel that an operator has for all devices, which is written in terms of other operators."""
    keys = torch._C.DispatchKey
    shared = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), keys.CompositeExplicitAutograd)
    return op._op_dk(
        keys.CompositeExplicitAutograd if shared else keys.CompositeExplicitAutogradNonFunctional, *args, **kwargs
    )


assert_later = torch._assert_async
"""An operator call that raises if its argument is false."""

native_stft: Any = torch._VF.stft  # type: ignore[attr-defined]
convolution_routine = torch._C._select_conv_backend
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
pad_sequence: Any = torch._C._nn.pad_sequence
view_as_new = torch.ops.aten._unsafe_view.default
"""A view that autograd takes for a new tensor."""

real_fft = torch.ops.aten._fft_r2c.default
ctc_forward, ctc_backward = torch.ops.aten._ctc_loss.Tensor, torch.ops.aten._ctc_loss_backward.Tensor


def resolve_overload(name: str, args: Any, kwargs: Any) -> Operator:
    """The overload of an ATen operator that takes these arguments."""
    return getattr(getattr(torch.ops.aten, name), torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs))


OperatorPacket = torch._ops.OpOverloadPacket

group_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype
broadcast_sizes = torch._C._infer_size
parse_to = torch._C._nn._parse_to
log_api_usage = torch._C._log_api_usage_once
enter_range = torch.ops.profiler._record_function_enter_new
exit_range = (torch.ops.profiler._record_function_exit, torch.ops.profiler._record_function_exit._RecordFunction)
LAZY_ATTRIBUTES = (torch._ops._Ops.__getattr__, torch._ops._OpNamespace.__getattr__, OperatorPacket.__getattr__)
HAS_TORCH_FUNCTION = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)
FUNCTION_HOLDERS = [vars(torch._C)[name] for name in ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")]
unique, unique_consecutive = torch._unique2, FUNCTION_HOLDERS[0].unique_consecutive


def keys_with_python_kernels(op: Operator) -> list[str]:
    """The dispatch keys for which `torch.library` was given a function, less those that `custom_op` fills itself."""
    if op.name() in torch._library.custom_ops.OPDEFS:
        return []
    stem = op.name().replace("::", "/")
    entries = (entry.rpartition("/") for entry in list(torch.library._impls))
    return [key or "CompositeImplicitAutograd" for name, _, key in entries if name.removesuffix(".default") == stem]


def is_declared_effectful(op: Operator) -> bool:
    entry = torch._library.simple_registry.singleton.find(op.name())
    return getattr(getattr(entry, "effect", None), "effect", None) is not None


check_names((view_as_new, ("_schema", "_op", "_op_dk")))
