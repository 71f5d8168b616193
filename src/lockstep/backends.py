"""Turns the `backend` argument of `lockstep.compile` into a function from traces to programs."""

from __future__ import annotations

from lockstep.trace.ir import Backend, Program, Trace


def _eager(trace: Trace) -> Program:
    from lockstep.trace.eager import EagerProgram

    return EagerProgram(trace)


def _aten(trace: Trace) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.compile_for_aten)


def _fuse(trace: Trace) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_through_cache(trace)


def _triton(trace: Trace) -> Program:
    from lockstep.program import pipeline

    return pipeline.compile_trace(trace, pipeline.compile_for_gpu)


_BY_NAME: dict[str, Backend] = {"eager": _eager, "aten": _aten, "fuse": _fuse, "triton": _triton}


def resolve(backend: object) -> Backend:
    if is_own(backend):
        return _BY_NAME[str(backend)]
    from lockstep.integrations import _dynamo

    if callable(backend):
        return _dynamo.callable_backend(backend)
    if isinstance(backend, str) and (installed := _dynamo.installed_backend(backend)):
        return installed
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
