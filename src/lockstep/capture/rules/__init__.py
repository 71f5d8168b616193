"""What a recording does with each of Python's builtin callables. Importing the modules fills the registry."""

from lockstep.capture.rules import attributes, caches, calls, containers, iteration, library, mappings, operators

__all__ = ["attributes", "caches", "calls", "containers", "iteration", "library", "mappings", "operators"]
