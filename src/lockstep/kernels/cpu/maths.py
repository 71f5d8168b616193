"""Transcendental functions on vectors.

The three that dominate training are inlined for float32, with coefficients from minimax fits of the relative error.
The others call the SLEEF routines that eager uses, or the C library a lane at a time where those aren't exported.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lockstep.native import symbols
from lockstep.native.ir import F32, I32, Reg

_EXP_TAIL = (0.499999934, 0.166665201, 0.0416683942, 0.00836878055, 0.00138144669)  # (e^r - 1 - r) / r^2
_LN2_HIGH = 0.693145751953125  # has so few bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits

# Each is x * P(x^2) / Q(x^2) up to the limit, past which float32 rounds it to 1. The error is under 4e-7.
_ODD_RATIONALS = {
    "erf": (
        3.92,
        (1.12837911, 0.190406486, 0.0527487211, 0.00376561726, 0.00028488267, 2.0500861e-06),
        (1.0, 0.502076089, 0.114109114, 0.0149692167, 0.00116253551, 3.80917008e-05),
    ),
    "tanh": (
        9.02,
        (1.0, 0.133797139, 0.00349402986, 2.05834021e-05, 1.33189664e-08),
        (1.0, 0.467130303, 0.0258710552, 0.000328308495, 7.7619751e-07),
    ),
}
_SLEEF_ACCURACY = {"hypot": "_u05", "erfc": "_u15", "fmod": ""}


def evaluate(name: str, args: Sequence[Reg], vector_bits: int) -> Reg:
    if args[0].type.element == F32.element:
        if name == "exp":
            return _exp(args[0])
        if name in _ODD_RATIONALS:
            return _odd_rational(args[0], *_ODD_RATIONALS[name])
    return _library(name, args, vector_bits)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _within(x: Reg, low: float, high: float) -> Reg:
    """Clamp, letting NaN through."""
    x = (x < low).select(x.like(low), x)
    return (x > high).select(x.like(high), x)


def _exp(x: Reg) -> Reg:
    """e^x = 2^n * e^r, with 2^n applied in two halves so that results overflow and fade out as they should.

    Arguments that give zero skip the arithmetic, since an underflow is slow on many CPUs and masks make them common.
    """
    vanishes = x < -103.98
    x = vanishes.select(x.like(0), (x > 89.0).select(x.like(89.0), x))
    rounded = x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.intrinsic("fmuladd", _LN2_HIGH - math.log(2), n.intrinsic("fmuladd", -_LN2_HIGH, x))
    result = _polynomial(r, (1.0, 1.0, *_EXP_TAIL))
    biased = rounded.cast("bitcast", I32) - (rounded.like(_ROUNDER).cast("bitcast", I32) - 2 * 127)
    half = biased >> 1
    for exponent in (half, biased - half):
        result = result * (exponent << 23).cast("bitcast", F32)
    return vanishes.select(x.like(0), result)


def _odd_rational(x: Reg, limit: float, above: Sequence[float], below: Sequence[float]) -> Reg:
    square = x * x
    ratio = _within(x * _polynomial(square, above) / _polynomial(square, below), -1, 1)
    return (square > limit * limit).select(x.like(1).intrinsic("copysign", x), ratio)


def _library(name: str, args: Sequence[Reg], vector_bits: int) -> Reg:
    f, kind = args[0].function, args[0].type
    single = kind.element == F32.element
    native = vector_bits // kind.bits
    routine = f"Sleef_{name}{'f' if single else 'd'}{native}{_SLEEF_ACCURACY.get(name, '_u10')}"
    lanes: list[Reg] = []
    if kind.lanes > 1 and symbols.address(routine):
        for start in range(0, kind.lanes, native):
            picks = [min(start + lane, kind.lanes - 1) for lane in range(native)]
            piece = f.call(routine, kind.times(native), *(arg.shuffle(picks) for arg in args))
            lanes += [piece.lane(lane) for lane in range(min(native, kind.lanes - start))]
    else:
        scalar = name + "f" if single else name
        lanes = [f.call(scalar, kind.times(1), *(arg.lane(lane) for arg in args)) for lane in range(kind.lanes)]
    return f.vector(lanes)
