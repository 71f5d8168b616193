"""Lockstep compiles a whole PyTorch training step into one native program."""

from lockstep.api import Stats, compile, disable, explain, reset, stats, verify
from lockstep.errors import CannotVerify, EagerWarning, GraphBreak, Mismatch

__all__ = [
    "CannotVerify",
    "EagerWarning",
    "GraphBreak",
    "Mismatch",
    "Stats",
    "compile",
    "disable",
    "explain",
    "reset",
    "stats",
    "verify",
]
