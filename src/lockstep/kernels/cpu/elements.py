"""How each dtype is held in memory and in registers, and each operation on it, for any number of lanes.

In registers a bool is one bit and a 16-bit float is a float32 that has been rounded to it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from lockstep.kernels.cpu import maths
from lockstep.native.ir import F16, F32, F64, I1, I8, I16, I32, I64, Reg, Type

IN_MEMORY = {
    torch.bool: I8,
    torch.uint8: I8,
    torch.int8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.float32: F32,
    torch.float64: F64,
}
IN_REGISTERS = IN_MEMORY | {torch.bool: I1, torch.float16: F32, torch.bfloat16: F32}

_UNSIGNED = (torch.bool, torch.uint8)
ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_BINARY = {
    "add": Reg.__add__,
    "sub": Reg.__sub__,
    "mul": Reg.__mul__,
    "and": Reg.__and__,
    "or": Reg.__or__,
    "xor": Reg.__xor__,
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}
_QUIET_NAN_BFLOAT16 = 0x7FC0


def from_memory(stored: Reg, dtype: torch.dtype) -> Reg:
    if dtype is torch.bool:
        return stored.test("ne", 0)
    if dtype is torch.bfloat16:
        return (stored.cast("zext", I32) << 16).cast("bitcast", F32)
    return stored.cast("fpext", F32) if dtype is torch.float16 else stored


def load_bits(buffer: Reg, first: Reg, lanes: int) -> Reg:
    word = Type(f"i{max(1 << (lanes + 6).bit_length(), 8)}")
    bits = buffer.at(I8, first >> 3).load(word) >> _resize(first & 7, word, torch.uint8)
    return bits.cast("trunc", Type(f"i{lanes}")).reinterpret(I1.times(lanes))


def to_memory(value: Reg, dtype: torch.dtype) -> Reg:
    """`value` is already rounded to `dtype`."""
    if dtype is torch.bool:
        return value.cast("zext", I8)
    if dtype is torch.bfloat16:
        return (value.cast("bitcast", I32) >> 16).cast("trunc", I16)
    return value.cast("fptrunc", F16) if dtype is torch.float16 else value


def identity(combine: str, dtype: torch.dtype) -> float:
    if combine in ("add", "or", "mul", "and") or dtype is torch.bool:
        return int(combine in ("mul", "and", "min"))
    if dtype.is_floating_point:
        return -math.inf if combine == "max" else math.inf
    return torch.iinfo(dtype).min if combine == "max" else torch.iinfo(dtype).max


def cast(value: Reg, source: torch.dtype, target: torch.dtype) -> Reg:
    if target is torch.bool:
        return value.test("ne", 0)
    to = IN_REGISTERS[target]
    if not target.is_floating_point:
        if source.is_floating_point:  # out of range, C++ leaves the result open, and LLVM would make it poison
            value = value.cast("fptosi", I64 if to.bits == 64 or target is torch.uint8 else I32)
            value, source = value.function.emit(value.type, f"freeze {value}"), torch.int64
        return _resize(value, to, source)
    if source.is_floating_point:
        value = value.cast("fpext" if to.bits > value.type.bits else "fptrunc", to)
    else:
        value = value.cast("uitofp" if source in _UNSIGNED else "sitofp", to)
    if target is torch.bfloat16:
        bits = value.cast("bitcast", I32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) & ~0xFFFF
        return value.test("ne", value).select(bits.like(_QUIET_NAN_BFLOAT16 << 16), nearest_even).cast("bitcast", F32)
    return value.cast("fptrunc", F16).cast("fpext", F32) if target is torch.float16 else value


def _resize(value: Reg, to: Type, source: torch.dtype) -> Reg:
    return value.cast("trunc" if to.bits < value.type.bits else "zext" if source in _UNSIGNED else "sext", to)


def operate(op: str, args: Sequence[Reg], dtype: torch.dtype, vector_bits: int = 0) -> Reg:
    """`dtype` is that of the operands. Only functions from the maths library need `vector_bits`."""
    lanes = max(arg.type.lanes for arg in args)
    a, b = args[0].splat(lanes), args[-1].splat(lanes)
    if dtype is torch.bool:
        op = ON_BOOLS.get(op, op)
    if op == "where":
        return args[0].select(args[1], args[2])
    if op in _BINARY:
        return _BINARY[op](a, b)
    if op in ("eq", "ne", "lt", "le", "gt", "ge"):
        return a.cast("zext", I16).test(op, b.cast("zext", I16)) if dtype in _UNSIGNED else a.test(op, b)
    if op == "neg":
        return -a
    if op == "not":
        return ~a
    if not dtype.is_floating_point:
        return _integer(op, a, b, dtype in _UNSIGNED)
    match op:
        case "abs":
            return a.intrinsic("fabs")
        case "div":
            return a / b
        case "max" | "min":  # the inner choice is one instruction, and gives `a` if either is NaN
            return b.test("ne", b).select(b, (b > a if op == "max" else b < a).select(b, a))
        case _ if op in _INTRINSICS:
            return a.intrinsic(_INTRINSICS[op])
    return maths.evaluate("fmod" if op == "rem" else op, [arg.splat(lanes) for arg in args], vector_bits)


def _integer(op: str, a: Reg, b: Reg, unsigned: bool) -> Reg:
    if op in ("max", "min"):
        return a.intrinsic(("u" if unsigned else "s") + op, b)
    if op in ("shl", "shr"):
        return a.binary("shl" if op == "shl" else "lshr" if unsigned else "ashr", "", b)
    if op == "abs":
        return a if unsigned else (a < 0).select(-a, a)
    # The CPU traps on a zero divisor, which a check reports, and on the lowest number over -1.
    if unsigned:
        return a.binary({"div": "udiv", "rem": "urem"}[op], "", b.test("eq", 0).select(b.like(1), b))
    negating = b.test("eq", -1)
    divisor = (negating | b.test("eq", 0)).select(b.like(1), b)
    return {"div": lambda: negating.select(-a, a / divisor), "rem": lambda: a % divisor}[op]()


def combine_lanes(combine: str, vector: Reg, dtype: torch.dtype) -> Reg:
    """Reduce a vector whose length is a power of two."""
    while (half := vector.type.lanes // 2) > 0:
        vector = operate(combine, (vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))), dtype)
    return vector
