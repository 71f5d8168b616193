"""Joins capture to a backend. The API and the integrations both compile through here."""

from __future__ import annotations

from typing import Any

from lockstep import backends, wrappers
from lockstep.amounts import bytes_in, check_interval


def compile(
    function: Any,
    /,
    *,
    backend: Any = "fuse",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    check: int | None = None,
    memory_budget: int | str | None = None,
) -> Any:
    """The options and their defaults are those of `lockstep.compile`."""
    if dynamic not in (None, True, False):
        raise ValueError(f"dynamic must be None, True or False, not {dynamic!r}")
    check, budget = check_interval(check), 0 if memory_budget is None else bytes_in(memory_budget)
    if dynamic is None and not backends.is_own(backend):
        dynamic = False  # they are given exact sizes, so each shape costs a compilation and has to count as one
    return wrappers.wrap(function, backends.resolve(backend, check, budget), fullgraph, dynamic, budget)
