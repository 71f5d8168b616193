"""What a tensor is made of: its storage, its version and its dispatch keys."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import torch

from lockstep.errors import Unsupported
from lockstep.torch_private._check import check_names


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return storage_id(first) == storage_id(second)


users_of_storage = torch._C._storage_Use_Count


def storage_users(tensor: torch.Tensor) -> int:
    return users_of_storage(storage_id(tensor))


def drop_data(tensor: torch.Tensor, message: str) -> object:
    """Make reading a tensor's data raise `message`. The result keeps `storage_id` from being reused."""
    if tensor.untyped_storage().device.type == "cuda" and torch._C._has_Standard_Deleter(storage_id(tensor)):
        torch._C._free_And_Remove_DeleterFn(storage_id(tensor))  # on the host, pages that are never touched are free
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
    else:  # only CUDA builds have that function, so elsewhere this sets the flag that it would
        ctypes.c_bool.from_address(storage_id(tensor) + _unreadable_flag()).value = True
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # which also works out the flags that depend on that one
    return tensor.untyped_storage()


UNREADABLE = "Cannot access data pointer"  # how PyTorch's message starts where `drop_data` couldn't set its own


@cache
def _unreadable_flag() -> int:
    """Its offset in a `StorageImpl`. It lies between two flags that every build can set, which show where they are."""
    tensor, offsets = torch.empty(1, device="cpu"), []
    for set_flag in (torch._C._set_throw_on_mutable_data_ptr, torch._C._set_warn_deprecated_on_mutable_data_ptr):
        before = ctypes.string_at(storage_id(tensor), 80)
        set_flag(tensor)
        after = ctypes.string_at(storage_id(tensor), 80)
        offsets.append(max((place for place in range(80) if before[place] != after[place]), default=0))
    if offsets[1] != offsets[0] + 2:
        raise Unsupported("this build of PyTorch lays its storages out in an unknown way")
    return offsets[0] + 1


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def bump_versions(tensors: list[torch.Tensor]) -> None:
    torch._C._increment_version(tensors)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not. No dispatch mode sees this."""
    with torch._C._DisableTorchDispatch():
        return tensor._indices(), tensor._values()


def sparse_from_parts(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A COO tensor on the same memory, with nothing checked."""
    return torch.sparse_coo_tensor(indices, values, shape, device=values.device, check_invariants=False)


def generator_address(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined]


def implementation_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


TensorBase = torch._C.TensorBase

TENSOR_HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}

ADDRESS_FIELD = "_cdata"


def set_versions(tensors: list[torch.Tensor], versions: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def negated_lazily(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values lie in strided memory that kernels can read. A batch under vmap has no storage."""
    special = tensor.is_nested or tensor.is_quantized or dispatch_bits(tensor) & lazy_bits()
    in_memory = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return in_memory and not special and (tensor.is_cpu or tensor.is_cuda)


def is_ordinary_view(tensor: torch.Tensor) -> bool:
    """Whether it is ordinary but for a lazy conjugation or negation, which lowering follows inside a trace."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        tensor = tensor._conj() if tensor.is_conj() else tensor
        return is_ordinary(negated_lazily(tensor) if tensor.is_neg() else tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and is_ordinary(tensor)


def set_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def shares_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_inference() or second.is_inference():
        return True
    before = second._version
    with torch.autograd._unsafe_preserve_version_counter(first):
        torch._C._increment_version([first])
        return second._version != before


def dispatch_bits(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def tracking_bit() -> int:
    """The bit that every tensor has, unless it was made in inference mode."""
    return torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).raw_repr()


@cache
def lazy_bits() -> int:
    """The bits that say that a tensor's memory doesn't hold its values: it is negated, conjugated, zero or fake."""
    keys = map(torch._C._dispatch_key_parse, ("Negative", "Conjugate", "ZeroTensor", "Fake"))
    return sum(torch._C.DispatchKeySet(key).raw_repr() for key in keys)


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Tell CUDA's allocator that a capture into `pool` is over. Raises if it knows of none."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


check_names(
    (torch.Tensor, (*TENSOR_HOOKS, ADDRESS_FIELD, "_version", "_base", "_conj", "_indices", "_values")),
    (torch.Generator, (ADDRESS_FIELD,)),
)
