"""Splits an operator on lists into one call for each tensor, which is also what eager does on a CPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.graph import schema
from lockstep.torch_private import Operator

_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}

SingleCall = tuple[Any, list[Any], dict[str, Any]]


def split(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[SingleCall] | None:
    """The calls that do the same, or None if `op` is not such an operator or has no single-tensor form."""
    name = schema.name_of(op)
    if op in properties.TAKES_ONLY_LISTS:
        return [
            (op, [arg[i : i + 1] if isinstance(arg, list) else arg for arg in args], dict(kwargs))
            for i in range(len(args[0]))
        ]
    if not name.startswith("_foreach_") or "out" in kwargs:
        return None
    name = name.removeprefix("_foreach_")
    stem = name.removesuffix("_")
    single = _RENAMED.get(stem, stem) + name[len(stem) :]
    if not hasattr(torch.ops.aten, single):
        return None
    named = dict(kwargs)
    positional = list(args)
    keyword = {"addcmul": (3, "value"), "addcdiv": (3, "value"), "norm": (2, "dtype")}.get(stem)
    if keyword and len(positional) > keyword[0]:
        named[keyword[1]] = positional.pop()
    if any(isinstance(value, torch.Tensor) for value in named.values()):
        return None

    def pick(argument: Any, index: int) -> Any:
        return argument[index] if isinstance(argument, list) else argument

    count = len(next(argument for argument in positional if isinstance(argument, list)))
    calls = [([pick(a, i) for a in positional], {k: pick(v, i) for k, v in named.items()}) for i in range(count)]
    return [
        (_overload(single, tuple(map(_example, a)), tuple((n, _example(v)) for n, v in k.items())), a, k)
        for a, k in calls
    ]


def _example(argument: Any) -> Any:
    """What decides the overload, in a form that can be cached."""
    if isinstance(argument, torch.Tensor):
        return torch.Tensor
    return 1.0 if type(argument) in (float, int, torch.SymFloat, torch.SymInt) else argument


@cache
def _overload(name: str, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Operator:
    tensor = torch.empty(1)
    return torch_private.resolve_overload(name, [tensor if arg is torch.Tensor else arg for arg in args], dict(kwargs))
