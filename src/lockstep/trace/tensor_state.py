"""Targets of `Call` nodes for things done to a tensor that are not function calls in Python."""

from __future__ import annotations

from typing import Any

import torch


def get_attribute(tensor: torch.Tensor, name: str) -> Any:
    """Read an attribute whose value is a tensor, such as `grad`, `data` or `T`."""
    return getattr(tensor, name)


def set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    tensor.grad = grad
