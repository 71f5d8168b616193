"""The arithmetic floor: the time of eager's matrix products and convolutions at the speed of one large product."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

_SIDE = 2048


def count_flops(step: Callable[[], Any]) -> int:
    from torch.utils.flop_counter import FlopCounterMode

    def backward(grad: Sequence[int], x: Sequence[int], weight: Sequence[int], *settings: Any, **shapes: Any) -> int:
        """PyTorch's own formula takes no account of groups."""
        *_, transposed, _, _, wanted = settings
        return 2 * prod(x if transposed else grad) * prod(weight[1:]) * sum(wanted[:2])

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: backward})
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), counter:
        step()
    return counter.get_total_flops()


def flops_per_second() -> float:
    matrix, out = torch.ones(_SIDE, _SIDE), torch.zeros(_SIDE, _SIDE)
    start = time.perf_counter()
    torch.mm(matrix, matrix, out=out)
    return 2 * _SIDE**3 / (time.perf_counter() - start)
