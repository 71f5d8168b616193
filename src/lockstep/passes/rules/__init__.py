"""Decomposition rules, by operator. An operator with no rule, or whose rule declines, stays a library call."""

from lockstep.passes.rules import creation, indexing, losses, matmul, normalisation, pointwise, reductions
from lockstep.passes.rules.registry import rule_for

__all__ = ["creation", "indexing", "losses", "matmul", "normalisation", "pointwise", "reductions", "rule_for"]
