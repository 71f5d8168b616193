"""Complex arithmetic as real arithmetic on pairs, for the few operators that rotary position embeddings use.

A complex stand-in's storage holds a real value of twice the size, so `view_as_real` and `view_as_complex` are views.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep import properties
from lockstep.errors import Unsupported
from lockstep.graph import layout, schema
from lockstep.lower.stand_ins import StandIns
from lockstep.torch_private import Operator

Pair = tuple[Any, Any]

_FORMULAS: dict[str, Callable[[Pair, Pair], Pair]] = {
    "mul": lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[0], a[1] - b[1]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "polar": lambda size, angle: (size[0] * angle[0].cos(), size[0] * angle[0].sin()),
}


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in the units in which a graph counts its memory."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def involved(op: Operator, args: tuple[Any, ...]) -> bool:
    """Whether a call is for this module. Any other use of a complex tensor is refused when its view is asked for."""
    makes_one = schema.name_of(op) in ("complex", "polar")
    return makes_one or any(isinstance(arg, torch.Tensor) and arg.is_complex() for arg in args[:2])


def compute(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], stand_ins: StandIns) -> torch.Tensor:
    """The same call in real operators, under the recorder. The result is laid out as its real part comes to be."""
    name = schema.name_of(op)
    if name in _FORMULAS and len(args) == 2 and not kwargs:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        dtype = torch.result_type(tensors[0], tensors[-1]).to_real()
        parts = _FORMULAS[name](*(_parts(arg, dtype) for arg in args))
    elif op in properties.ACTS_ON_EACH_PART and kwargs.get("dtype") is None and "out" not in kwargs:
        parts = tuple(op(part, *args[1:], **kwargs) for part in _parts(args[0], args[0].dtype.to_real()))
    else:
        raise Unsupported(f"{op} is not compiled for complex tensors")
    parts = torch.broadcast_tensors(*parts)
    order = layout.memory_order(stand_ins.view(parts[0]).strides)
    pairs = torch.stack([part.permute(order) for part in parts], -1).contiguous()
    return torch.view_as_complex(pairs).permute([order.index(dim) for dim in range(len(order))])


def _parts(operand: Any, dtype: torch.dtype) -> Pair:
    if not isinstance(operand, torch.Tensor):
        return (operand.real, operand.imag) if isinstance(operand, complex) else (operand, 0.0)
    if not operand.is_complex():
        return operand.to(dtype), 0.0
    real, imaginary = torch.view_as_real(operand.conj() if operand.is_conj() else operand).to(dtype).unbind(-1)
    return real, -imaginary if operand.is_conj() else imaginary
