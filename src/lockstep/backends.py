"""Turns the `backend` argument of `lockstep.compile` into a function from traces to programs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from lockstep.trace.ir import Backend, Program, Trace


def _eager(trace: Trace) -> Program:
    from lockstep.trace.eager import EagerProgram

    return EagerProgram(trace)


def _aten(trace: Trace) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.compile_for_aten)


def _fuse(trace: Trace, every: int | None = None) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_through_cache(trace, every)


def _triton(trace: Trace, every: int | None = None) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.checking(pipeline.compile_for_gpu, trace, every))


_BY_NAME: dict[str, Backend] = {"eager": _eager, "aten": _aten, "fuse": _fuse, "triton": _triton}


def resolve(backend: object, check: int | None = None) -> Backend:
    if is_own(backend):
        found: Any = _BY_NAME[str(backend)]
        return found if check is None or found in (_eager, _aten) else partial(found, every=check)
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
    """Free what the backends keep between programs."""
    from lockstep.program.gpu.workspace import free_workspaces
    from lockstep.program.memory import free_arenas

    free_arenas()
    free_workspaces()
