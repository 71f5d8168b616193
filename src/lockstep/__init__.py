"""Lockstep compiles a whole PyTorch training step into one native program."""

from lockstep.api import Stats, compile, disable, explain, reset, stats
from lockstep.errors import EagerWarning, GraphBreak

__all__ = ["EagerWarning", "GraphBreak", "Stats", "compile", "disable", "explain", "reset", "stats"]
