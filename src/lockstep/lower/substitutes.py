"""Functions whose native code reads a tensor's data, rewritten to do the same on tensors that have none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if num_classes == -1:
        raise Unsupported("the size of what one_hot returns depends on the data")
    torch_private.assert_later(((input >= 0) & (input < num_classes)).all())
    return (input.contiguous().unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


def _prod(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Unable to look for zeros, autograd would pass the gradient of one factor on as it is. Eager's is a new tensor."""
    result = torch.prod(*args, **kwargs)
    return result * 1 if result.requires_grad else result


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.one_hot: _one_hot,
    torch.prod: _prod,
    torch.Tensor.prod: _prod,
}
