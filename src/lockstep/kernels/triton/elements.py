"""How each dtype is held in memory and in registers, and each operation on it, as Triton expressions.

In registers a 16-bit float is a float32 that has been rounded to it. Operands are names, so they can be repeated.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lockstep.kernels.cpu.elements import ON_BOOLS

IN_MEMORY = {
    torch.bool: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}
IN_REGISTERS = IN_MEMORY | {torch.bool: "tl.int1", torch.float16: "tl.float32", torch.bfloat16: "tl.float32"}

LIBDEVICE_NAMES = {"rem": "fmod", "round": "rint", "sqrt": "sqrt_rn"}
"""For the `MATH_OPS` that it knows by another name. Triton's own `exp`, `sqrt` and `/` are approximations."""

_HALVES = (torch.float16, torch.bfloat16)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}


def from_memory(loaded: str, dtype: torch.dtype) -> str:
    if dtype is torch.bool:
        return f"{loaded} != 0"
    return f"{loaded}.to(tl.float32)" if dtype in _HALVES else loaded


def to_memory(value: str, dtype: torch.dtype) -> str:
    return value if IN_MEMORY[dtype] == IN_REGISTERS[dtype] else f"{value}.to({IN_MEMORY[dtype]})"


def constant(number: float, dtype: torch.dtype) -> str:
    kind = IN_REGISTERS[dtype]
    if not dtype.is_floating_point:
        return f"tl.full((), {int(number)}, {kind})"
    held, bits = (torch.float64, torch.int64) if dtype is torch.float64 else (torch.float32, torch.int32)
    rounded = torch.tensor(number, dtype=torch.float64, device="cpu").to(held)
    number = rounded.item()
    if math.isfinite(number) and repr(number) != "-0.0":  # Triton takes that for 0.0
        return f"tl.full((), {number!r}, {kind})"
    return f"{constant(rounded.view(bits).item(), bits)}.to({kind}, bitcast=True)"


def cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if target is torch.bool:
        return value if source is torch.bool else f"{value} != 0"
    if target in _HALVES:
        return f"{value}.to(tl.float32).to({IN_MEMORY[target]}).to(tl.float32)"
    if source.is_floating_point and target.itemsize < 4:  # as ATen does, so that it wraps the same way
        value += ".to(tl.int64)" if target is torch.uint8 else ".to(tl.int32)"
    return value if IN_REGISTERS[source] == IN_REGISTERS[target] else f"{value}.to({IN_REGISTERS[target]})"


def operate(op: str, args: Sequence[str], dtype: torch.dtype) -> str:
    """`dtype` is that of the operands."""
    a, b = args[0], args[-1]
    if dtype is torch.bool:
        op = ON_BOOLS.get(op, op)
        if op in _COMPARISONS:
            a, b = f"{a}.to(tl.int8)", f"{b}.to(tl.int8)"
    if op == "where":
        return f"tl.where({', '.join(args)})"
    if op in _INFIX or op in _COMPARISONS:
        return f"{a} {(_INFIX | _COMPARISONS)[op]} {b}"
    if op == "not":
        return f"{a} ^ {constant(255, dtype)}" if dtype is torch.uint8 else f"~{a}"
    if not dtype.is_floating_point:
        return _integer(op, a, b, unsigned=dtype in (torch.bool, torch.uint8))
    match op:
        case "neg":
            return f"{a} * -1.0"  # Triton subtracts from zero, which loses the sign of a zero
        case "abs":
            return f"tl.abs({a})"
        case "div":
            return f"{a} / {b}" if dtype is torch.float64 else f"tl.div_rn({a}, {b})"
        case "max" | "min":
            return f"tl.where(({b} {'>' if op == 'max' else '<'} {a}) | ({b} != {b}), {b}, {a})"
    return f"libdevice.{LIBDEVICE_NAMES.get(op, op)}({', '.join(args)})"


def _integer(op: str, a: str, b: str, unsigned: bool) -> str:
    match op:
        case "max" | "min":
            return f"tl.{op}imum({a}, {b})"
        case "neg":
            return f"0 - {a}"
        case "abs":
            return a if unsigned else f"tl.where({a} < 0, 0 - {a}, {a})"
    # LLVM may assume that no divisor is zero, which a check reports, and that the lowest number isn't divided by -1.
    divisor = f"tl.where({b} == 0, 1, {b})" if unsigned else f"tl.where(({b} == 0) | ({b} == -1), 1, {b})"
    if op == "rem":
        return f"{a} % {divisor}"
    return f"{a} // {divisor}" if unsigned else f"tl.where({b} == -1, 0 - {a}, {a} // {divisor})"
