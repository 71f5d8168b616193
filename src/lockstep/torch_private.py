"""Every private PyTorch name that Lockstep uses, so that a new PyTorch release is one file's work."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.utils._python_dispatch

# Lowering and programs

Operator = torch._ops.OpOverload
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode


def schema_of(op: Operator) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Operator) -> bool:
    """Whether an operator has no kernel of its own, only a definition in terms of other operators."""
    own = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not any(map(has, own))


def run_composite(op: Operator, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def resolve_overload(name: str, args: Any, kwargs: Any) -> Operator:
    """The overload of an ATen operator that takes these arguments."""
    return getattr(getattr(torch.ops.aten, name), torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs))


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def storage_users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(storage_id(tensor))


def drop_data(tensor: torch.Tensor, message: str) -> object:
    """Free a tensor's data, so that reading it raises `message`. The result keeps `storage_id` from being reused."""
    torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
    return tensor.untyped_storage()


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def bump_versions(tensors: list[torch.Tensor]) -> None:
    torch._C._increment_version(tensors)


def implementation_address(tensor: torch.Tensor) -> int:
    return tensor._cdata
