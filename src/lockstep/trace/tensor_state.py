"""Targets of `Call` nodes for things done to a tensor or a `ctx` that are not function calls in Python."""

from __future__ import annotations

from typing import Any

import torch


def get_attribute(owner: Any, name: str) -> Any:
    """Read an attribute whose value is a tensor, such as `grad`, `data` or `T`."""
    return getattr(owner, name)


def set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    tensor.grad = grad


def set_attribute(owner: Any, name: str, value: Any) -> None:
    setattr(owner, name, value)


def writable_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd does not take the result for a view, so writing to it changes `tensor`'s memory and not its history."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)
