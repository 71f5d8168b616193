"""What `torch.compile` returns under `lockstep run`."""

from __future__ import annotations

from typing import Any

import torch

from lockstep import api, wrappers
from lockstep.capture.registry import TYPE_RULES, redirect, rule
from lockstep.capture.rules.calls import interpret
from lockstep.tools.run.state import this_run

_NATIVE_CALLS = 2


class Deferred(wrappers.Compiled):
    """Runs natively while a span may yet take it in, or if it has spans inside. Compiling it too would be a waste."""

    __slots__ = ("_findings", "_native_calls")

    def __init__(self, function: Any) -> None:
        super().__init__(function, wrappers.dispatcher_of(api.compile(_identity, **this_run.options)))
        self._findings, self._native_calls = this_run.findings, 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._findings != this_run.findings and not self._dispatcher.compilations:
            self._findings, self._native_calls = this_run.findings, 0
        if self._native_calls >= _NATIVE_CALLS:
            return self._dispatcher.run(self._function, args, kwargs)
        span_runs = this_run.span_runs
        result = self._function(*args, **kwargs)
        self._native_calls = self._native_calls + 1 if span_runs == this_run.span_runs else 0
        return result


def _identity(value: Any) -> Any:
    return value


def compile_for_script(model: Any) -> Any:
    """A module gets PyTorch's own wrapper, since scripts and libraries look for its class and its `_orig_mod`."""
    if isinstance(model, type):  # its instances are compiled with the loops that call them
        return model
    if not isinstance(model, torch.nn.Module):
        if not callable(model):
            raise TypeError(f"torch.compile needs a callable, not a {type(model).__name__}")
        return Deferred(model)
    from torch._dynamo import OptimizedModule  # slow to import, and needed only here

    wrapper: Any = OptimizedModule
    redirect(wrapper.__call__, torch.nn.Module.__call__)
    for member in vars(wrapper).values():
        function = member.fget if isinstance(member, property) else member
        if function is not wrapper.__call__ and callable(function):
            rule(function)(_interpret)
    return wrapper(model, Deferred)


def _interpret(rec: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return interpret(rec, function, args, kwargs)


TYPE_RULES[Deferred] = TYPE_RULES[wrappers.Compiled]
