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

# log(1 - erf(x)) / x. Past the limits, float32 rounds each function to 1.
_LOG_ERFC = (
    -1.12837923,
    -0.636615157,
    -0.10282924,
    0.0193799306,
    -0.000309212657,
    -0.00116146496,
    0.000343519932,
    -3.48208232e-05,
)
_ERF_LIMIT, _TANH_LIMIT = 3.95, 10.0
_SLEEF_ACCURACY = {"hypot": "_u05", "erfc": "_u15", "fmod": ""}


def evaluate(name: str, args: Sequence[Reg], vector_bits: int) -> Reg:
    if args[0].type.element == F32.element and name in _INLINED:
        return _INLINED[name](args[0])
    return _library(name, args, vector_bits)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _at_most(x: Reg, limit: float) -> Reg:
    """NaN is let through."""
    return (x > limit).select(x.like(limit), x)


def _reduced(x: Reg) -> tuple[Reg, Reg]:
    """The integer n and the small r for which e^x = 2^n * e^r."""
    rounded = x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.intrinsic("fmuladd", _LN2_HIGH - math.log(2), n.intrinsic("fmuladd", -_LN2_HIGH, x))
    return rounded.cast("bitcast", I32) - rounded.like(_ROUNDER).cast("bitcast", I32), r


def _power_of_two(biased: Reg) -> Reg:
    return (biased << 23).cast("bitcast", F32)


def _exp(x: Reg) -> Reg:
    """2^n is applied in two halves, so that results overflow and fade out as they should.

    Arguments that give zero skip the arithmetic, since an underflow is slow on many CPUs and masks make them common.
    """
    vanishes = x < -103.98
    n, r = _reduced(vanishes.select(x.like(0), _at_most(x, 89.0)))
    biased = n + 2 * 127
    half = biased >> 1
    result = _polynomial(r, (1.0, 1.0, *_EXP_TAIL)) * _power_of_two(half) * _power_of_two(biased - half)
    return vanishes.select(x.like(0), result)


def _moderate_expm1(x: Reg) -> Reg:
    """For arguments that are far from overflow."""
    n, r = _reduced(x)
    scale = _power_of_two(n + 127)
    return (r * r).intrinsic("fmuladd", _polynomial(r, _EXP_TAIL), r).intrinsic("fmuladd", scale, scale - 1)


# A rational function would be as fast, but is several roundings off near 1, where models go on to take 1 - y.
def _tanh(x: Reg) -> Reg:
    grown = _moderate_expm1(_at_most(x.intrinsic("fabs"), _TANH_LIMIT) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _erf(x: Reg) -> Reg:
    size = _at_most(x.intrinsic("fabs"), _ERF_LIMIT)
    return _moderate_expm1(size * _polynomial(size, _LOG_ERFC)).intrinsic("copysign", x)


_INLINED = {"exp": _exp, "tanh": _tanh, "erf": _erf}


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
