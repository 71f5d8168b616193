"""Complex arithmetic as real arithmetic on pairs, for the few operators that rotary position embeddings use.

A complex stand-in's storage holds a real value of twice the size, so `view_as_real` and `view_as_complex` are views.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lockstep.errors import Unsupported
from lockstep.graph import schema
from lockstep.torch_private import Operator
from lockstep.trace.ir import TensorType

Pair = tuple[Any, Any]

_FORMULAS: dict[str, Callable[[Pair, Pair], Pair]] = {
    "mul": lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[0], a[1] - b[1]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "polar": lambda size, angle: (size[0] * angle[0].cos(), size[0] * angle[0].sin()),
}
_ON_EACH_PART = frozenset(
    {"clone", "neg", "sum", "index", "index_select", "gather", "repeat", "flip", "slice_backward", "select_backward"}
)


def involved(op: Operator, args: tuple[Any, ...]) -> bool:
    """Whether a call is for this module. Any other use of a complex tensor is refused when its view is asked for."""
    return any(isinstance(arg, torch.Tensor) and arg.is_complex() for arg in args[:2]) or schema.name_of(op) in (
        "complex",
        "polar",
    )


def result_type(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TensorType:
    """Runs the operator on zeros, so it must be called outside the recorder."""
    name = schema.name_of(op)
    known = (name in _FORMULAS and len(args) == 2 and not kwargs) or name in _ON_EACH_PART
    if not known or any(kwargs.get(key) is not None for key in ("dtype", "out")):
        raise Unsupported(f"{op} is not compiled for complex tensors")

    def zeros(part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            blank = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)
            blank.untyped_storage().fill_(0)
            return blank
        if isinstance(part, torch.SymFloat | torch.SymInt):
            return 1
        return [zeros(item) for item in part] if isinstance(part, list) else part

    return TensorType.of(op(*map(zeros, args), **kwargs))


def compute(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: torch.Tensor) -> torch.Tensor:
    """Fill in `result` with real operators, under the recorder."""
    pairs = torch.view_as_real(result)
    if formula := _FORMULAS.get(schema.name_of(op)):
        parts = formula(*(_parts(arg, pairs.dtype) for arg in args))
    else:
        parts = tuple(op(part, *args[1:], **kwargs) for part in _parts(args[0], pairs.dtype))
    pairs.copy_(torch.stack([part.expand(result.shape) for part in parts], -1))
    return result


def _parts(operand: Any, dtype: torch.dtype) -> Pair:
    if not isinstance(operand, torch.Tensor):
        return (operand.real, operand.imag) if isinstance(operand, complex) else (operand, 0.0)
    if not operand.is_complex():
        return operand.to(dtype), 0.0
    real, imaginary = torch.view_as_real(operand.conj() if operand.is_conj() else operand).to(dtype).unbind(-1)
    return real, -imaginary if operand.is_conj() else imaginary
