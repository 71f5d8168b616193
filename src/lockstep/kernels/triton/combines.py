"""The functions that reductions combine lanes with. Triton compiles their source, and never calls them."""

from __future__ import annotations

import triton.language as tl

# mypy: allow-untyped-defs
# Triton reads annotations as its own types.


def combine_add(a, b):
    return a + b


def combine_mul(a, b):
    return a * b


def combine_and(a, b):
    return a & b


def combine_or(a, b):
    return a | b


def combine_max(a, b):
    return tl.where((b > a) | (b != b), b, a)


def combine_min(a, b):
    return tl.where((b < a) | (b != b), b, a)
