"""Functions whose native code reads a tensor's data only to validate it, rewritten so that the check is a node."""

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


SUBSTITUTES: dict[Any, Callable[..., Any]] = {torch.nn.functional.one_hot: _one_hot}
