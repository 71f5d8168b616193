"""Runs one call of a step compiled and eagerly from the same state, and compares all that the step can reach."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

import lockstep
from lockstep import backends, wrappers
from lockstep.tools.verify import compare, effects, reach
from lockstep.tools.verify.cases import Case, autocast_dtype
from lockstep.tools.verify.errors import CannotVerify, Mismatch
from lockstep.tools.verify.locate import locate
from lockstep.tools.verify.snapshot import Snapshot, generators, observe
from lockstep.trace.ir import Backend, Number, Program, Trace

_MOST_CALLS = 4


@dataclass(frozen=True)
class Verified:
    """What agreed: how many tensors and other values, after a call that ran this many graphs and kernels."""

    tensors: int
    values: int
    graphs: int
    kernels: int


def verify(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verified:
    roots = {"step": step, "args": args, "kwargs": kwargs} | generators()
    for path, value in reach.walk({"args": args, "kwargs": kwargs}):
        if isinstance(value, torch.Tensor) and not value.is_leaf:
            raise CannotVerify(f"`{path}` has an autograd history, which a backward pass would use up. Detach it")
    backend = _backend_of(step)
    call = functools.partial(step, *args, **kwargs)
    with ExitStack() as undo:
        start = Snapshot(roots)
        undo.callback(start.restore)
        undo.enter_context(_natively(roots))
        # Compiling writes files of its own, so the step's effects are looked for first, in eager calls.
        with effects.forbidden():
            for _ in range(_MOST_CALLS):
                call()
        start.restore()
        return _compare(call, roots, backend)


def _compare(call: Callable[[], Any], roots: dict[str, Any], backend: Backend) -> Verified:
    spy = _Spy(backend)
    compiled = wrappers.wrap(call, spy.compile, fullgraph=False)
    for _ in range(_MOST_CALLS):
        saved = Snapshot(roots)
        result = compiled()
        stats = lockstep.stats(compiled)
        if stats.compiled and stats.graphs:
            break
    else:
        raise CannotVerify(f"the step did not run compiled in {_MOST_CALLS} calls.\n{lockstep.explain(compiled)}")
    ours = observe({"result": result} | roots)

    saved.restore()
    before = observe(roots)
    eager = observe({"result": call()} | roots)
    saved.restore()
    compare.perturb(saved.tensors, autocast_dtype(spy.traces))
    try:
        perturbed = observe({"result": call()} | roots)
    except Exception:  # the step checks its inputs to the last bit, so it gets the fixed allowance alone
        perturbed = eager
    if not (differences := compare.differences(before, eager, perturbed, ours)):
        tensors = sum(isinstance(value, torch.Tensor) for value in eager.values())
        return Verified(tensors, len(eager) - tensors, stats.graphs, stats.kernels)

    del before, eager, perturbed, ours
    saved.restore()
    spy.calls = []
    compiled()
    raise locate(differences, spy.calls, backend) or Mismatch(differences, "capture")


def _backend_of(step: Callable[..., Any]) -> Backend:
    try:
        dispatcher: Any = wrappers.dispatcher_of(step)
    except TypeError:
        return backends.resolve("fuse")
    return dispatcher.new_recording.args[0]


@contextmanager
def _natively(roots: dict[str, Any]) -> Iterator[None]:
    """Make the compiled functions within reach run as plain Python, so that eager is eager and their counters stay."""
    found = [value for _, value in reach.walk(roots)]
    dispatchers = {wrappers.dispatcher_of(value) for value in found if isinstance(value, wrappers.Compiled)}
    dispatchers |= {value.dispatcher for value in found if isinstance(value, wrappers.ModuleCall) and value.dispatcher}
    with ExitStack() as undo:
        for dispatcher in dispatchers:
            vars(dispatcher)["run"] = lambda function, args, kwargs: function(*args, **kwargs)
            undo.callback(delattr, dispatcher, "run")
        yield


class _Spy:
    """A backend that passes everything on. Once `calls` is a list, it keeps a copy of each program's inputs there."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.traces: list[Trace] = []
        self.calls: list[tuple[Case, Program]] | None = None

    def compile(self, trace: Trace) -> Any:
        self.traces.append(trace)
        return _Watched(self, trace, self._backend(trace))


@dataclass(eq=False)
class _Watched:
    spy: _Spy
    trace: Trace
    program: Program

    def __getattr__(self, name: str) -> Any:
        return getattr(self.program, name)

    def __call__(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Number]) -> list[Any]:
        if self.spy.calls is not None:
            self.spy.calls.append((Case.of(self.trace, tensors, numbers), self.program))
        return self.program(tensors, numbers)
