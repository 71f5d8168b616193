"""Says how the state after a compiled call differs from eager's by more than rounding.

As in `converge`, the measure of rounding is eager itself, run again with its inputs moved by a rounding error.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lockstep.rounding import alike, allowance, distance

State = Mapping[str, Any]

_DECIMAL = re.compile(r"\d+\.\d+(e[+-]\d+)?")


def perturb(tensors: Iterable[torch.Tensor], autocast: torch.dtype | None) -> None:
    """Move values by up to one unit in the last place. Whole numbers are counts and masks, and stay."""
    generator = torch.Generator().manual_seed(0)
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.layout == torch.strided and 0 not in tensor.stride():
            values = tensor.data
            nudge = torch.empty(values.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
            moved = values * (
                1 + nudge.to(values.device) * max(torch.finfo(d).eps for d in (values.dtype, autocast) if d)
            )
            values.copy_(torch.where(values == values.round(), values, moved))


def differences(before: State, eager: State, perturbed: State, compiled: State) -> list[str]:
    found = [f"`{path}` is set only by the compiled step" for path in compiled if path not in eager]
    for path, theirs in eager.items():
        if path not in compiled:
            found.append(f"`{path}` is set only by eager")
        elif how := difference(before.get(path), theirs, perturbed.get(path), compiled[path]):
            found.append(f"`{path}` {how}")
    return found


def difference(before: Any, eager: Any, perturbed: Any, compiled: Any) -> str | None:
    if type(compiled) is not type(eager):
        return f"is a {type(compiled).__name__}, and in eager a {type(eager).__name__}"
    if isinstance(eager, float):
        numbers = [torch.tensor(n, dtype=torch.float64) if isinstance(n, float) else None for n in (before, perturbed)]
        theirs, ours = torch.tensor([eager, compiled], dtype=torch.float64)
        return difference(numbers[0], theirs, numbers[1], ours) and f"is {compiled!r}, and in eager {eager!r}"
    if isinstance(eager, str) and _DECIMAL.sub("", eager) == _DECIMAL.sub("", compiled):
        return None  # a printed loss may round the other way
    if not isinstance(eager, torch.Tensor):
        if compiled == eager or perturbed != eager:
            return None
        return "differs" if isinstance(eager, bytes) else f"is {compiled!r:.60}, and in eager {eager!r:.60}"
    if not alike(compiled, eager):
        return f"is {compiled.dtype} {list(compiled.shape)}, and in eager {eager.dtype} {list(eager.shape)}"
    gap = distance(compiled, eager)
    if gap == 0:
        return None
    allowed = allowance(before, eager, perturbed)
    return None if gap <= allowed else f"is {gap:.1e} from eager's, where rounding explains {allowed:.1e}"
