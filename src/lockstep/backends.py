"""Turns the `backend` argument of `lockstep.compile` into a function from traces to programs."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import Any

from lockstep.spill import trim_heap
from lockstep.trace.ir import Backend, Program, Trace


def _eager(trace: Trace) -> Program:
    from lockstep.trace.eager import EagerProgram

    return EagerProgram(trace)


def _aten(trace: Trace) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.compile_for_aten)


def _fuse(trace: Trace, every: int | None = None, budget: int = 0) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_through_cache(trace, every, budget)


def _triton(trace: Trace, every: int | None = None, budget: int = 0) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.checking(pipeline.compile_for_gpu, trace, every), budget=budget)


_BY_NAME: dict[str, Backend] = {"eager": _eager, "aten": _aten, "fuse": _fuse, "triton": _triton}


def resolve(backend: object, check: int | None = None, budget: int = 0) -> Backend:
    if budget and backend not in ("fuse", "triton"):
        raise ValueError(f"memory_budget needs the backend 'fuse' or 'triton', which plan memory, and not {backend!r}")
    if is_own(backend):
        found: Any = _BY_NAME[str(backend)]
        plain = found in (_eager, _aten) or (check is None and not budget)
        return found if plain else partial(found, every=check, budget=budget)
    from lockstep.program import dynamo_backends

    if callable(backend):
        return replace(dynamo_backends.callable_backend(backend), check_every=check or 0)
    if isinstance(backend, str) and (installed := dynamo_backends.installed_backend(backend)):
        return replace(installed, check_every=check or 0)
    own = ", ".join(map(repr, _BY_NAME))
    raise ValueError(f"unknown backend {backend!r}: choose from {own}, or an installed torch.compile backend")


def is_own(backend: object) -> bool:
    return isinstance(backend, str) and backend in _BY_NAME


def release_memory() -> None:
    """Free what the backends keep between programs. One that has not been loaded keeps nothing."""
    if memory := sys.modules.get("lockstep.program.memory"):
        memory.free_arenas()
    if workspace := sys.modules.get("lockstep.program.gpu.workspace"):
        workspace.free_workspaces()


def tidy() -> None:
    """Give back the memory that compiling has used."""
    trim_heap()
    if jit := sys.modules.get("lockstep.native.jit"):
        jit.release_pages()
