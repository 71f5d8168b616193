"""Lockstep compiles a whole PyTorch training step into one native program."""

from lockstep.api import Stats, compile, disable, explain, reset, stats, verify
from lockstep.errors import EagerWarning, GraphBreak
from lockstep.tools.verify.errors import CannotVerify, Mismatch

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
