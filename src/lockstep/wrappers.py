"""The callables that `compile` and `disable` return, and what a recording does when it meets one."""

from __future__ import annotations

import copy
import functools
import inspect
import logging
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lockstep import torch_private
from lockstep.backends import release_memory, tidy
from lockstep.budgeted import BudgetedDispatcher
from lockstep.capture.dispatch import Dispatcher
from lockstep.capture.expressions import Apply, Attribute, Label
from lockstep.capture.interpreter import prelude
from lockstep.capture.recording import Recording
from lockstep.capture.registry import RULES, Break, name_of, rule, type_rule
from lockstep.capture.segment import BreakInfo
from lockstep.capture.tensors import TensorRecording, function_modes
from lockstep.capture.tensors.offload import Offload
from lockstep.trace.ir import Backend

_MOST_WRAPPERS = 8
_SAVED_SHARE = 8  # a recording's saved tensors get this fraction of a budget. Gradients and temporaries need the rest

_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_ever_disabled: set[tuple[types.CodeType, str]] = set()
on_new_dispatcher: list[Callable[[Dispatcher], None]] = [_dispatchers.add]  # `lockstep run` keeps them for its summary


class Compiled:
    __slots__ = ("__dict__", "__weakref__", "_dispatcher", "_function")

    def __init__(self, function: Any, dispatcher: Dispatcher) -> None:
        functools.update_wrapper(self, function, updated=())
        if isinstance(function, types.FunctionType | types.MethodType):
            self.__dict__ = function.__dict__ | self.__dict__
        self._function = function
        self._dispatcher = dispatcher

    @torch_private.hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.run(self._function, args, kwargs)

    def __get__(self, obj: Any, cls: type | None = None) -> Any:
        return types.MethodType(self, obj) if obj is not None and hasattr(self._function, "__get__") else self

    def __getattr__(self, name: str) -> Any:
        # A scheduler takes `optimizer.step` apart to wrap it, and what it binds again has to be compiled too.
        if name == "__func__":
            return Compiled(self._function.__func__, self._dispatcher)
        if name == "__self__":
            return self._function.__self__
        raise AttributeError(f"a compiled function has no attribute {name!r}")

    def __reduce__(self) -> Any:
        """Pickled and copied by name if that is how it is found, and otherwise as the plain callable."""
        home = vars(sys.modules.get(self.__module__, types))
        return self.__qualname__ if home.get(getattr(self, "__qualname__", "")) is self else (_same, (self._function,))


class CompiledObject(Compiled):
    """For an instance with a `__call__` method. Its attributes stay on the instance, which is what the calls read."""

    __slots__ = ()

    def __init__(self, instance: Any, dispatcher: Dispatcher) -> None:
        vars(self).update(vars(Compiled(instance, dispatcher)))
        object.__setattr__(self, "_function", instance)
        object.__setattr__(self, "_dispatcher", dispatcher)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._function, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._function, name)

    def __copy__(self) -> Any:
        return copy.copy(self._function)


def _same(value: Any) -> Any:
    return value


def holder_of(entry: Any, name: str, candidates: Iterable[Any]) -> torch.nn.Module | None:
    """The first of `candidates` that is a module with `entry` as its own attribute `name`."""
    modules = (each for each in candidates if issubclass(type(each), torch.nn.Module))
    return next((module for module in modules if vars(module).get(name) is entry), None)


class ModuleCall:
    """Takes over a module's calls. With no dispatcher, it makes them natively.

    It lives in the module's `__dict__`, so shallow copies and `DataParallel`'s replicas may hold it too. PyTorch does
    not pass it the module, and only the calling frame says which of them is being called.
    """

    __slots__ = ("dispatcher", "module")

    def __init__(self, module: torch.nn.Module, dispatcher: Dispatcher | None) -> None:
        self.module = weakref.ref(module)  # so that dropping the module frees it at once
        self.dispatcher = dispatcher

    @torch_private.hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, caller = self.module(), sys._getframe(1).f_locals.get("self")
        if caller is not module and holder_of(self, torch_private.COMPILED_CALL, [caller]) is not None:
            if self.dispatcher is not None and vars(caller).get(torch_private.IS_REPLICA):
                cause = BreakInfo(None, "replicas are not compiled. Use DistributedDataParallel")
                self.dispatcher.journal.warn(cause, "runs a module eagerly under DataParallel")
            return getattr(caller, torch_private.PLAIN_CALL)(*args, **kwargs)
        if self.dispatcher is None:
            return getattr(module, torch_private.PLAIN_CALL)(*args, **kwargs)
        return self.dispatcher.run(getattr(module, torch_private.PLAIN_CALL), args, kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the module is not compiled


def _new_dispatcher(kind: type[Dispatcher], new_recording: Callable[..., Recording], fullgraph: bool) -> Dispatcher:
    dispatcher = kind(new_recording, fullgraph, function_modes.set_aside, function_modes.put_back, release_memory, tidy)
    for notify in on_new_dispatcher:
        notify(dispatcher)
    return dispatcher


def like(dispatcher: Dispatcher) -> Dispatcher:
    """Another dispatcher with the same options."""
    return _new_dispatcher(type(dispatcher), dispatcher.new_recording, dispatcher.fullgraph)


def wrap(function: Any, backend: Backend, fullgraph: bool, dynamic: bool | None = None, budget: int = 0) -> Any:
    kind, offload = (BudgetedDispatcher, Offload(budget // _SAVED_SHARE)) if budget else (Dispatcher, None)
    new_recording = functools.partial(TensorRecording, backend, dynamic=dynamic, offload=offload)
    dispatcher = _new_dispatcher(kind, new_recording, fullgraph)
    if isinstance(function, torch.nn.Module):
        setattr(function, torch_private.COMPILED_CALL, ModuleCall(function, dispatcher))
        return function
    is_instance = not (inspect.isroutine(function) or inspect.isclass(function) or type(function) is Compiled)
    return (CompiledObject if is_instance else Compiled)(function, dispatcher)


def disable(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):
        setattr(function, torch_private.COMPILED_CALL, ModuleCall(function, None))
        return function
    if type(function) is types.FunctionType:
        # Segments may have run through it. A step that marks a closure in each call must not lose its own each time.
        if (definition := (function.__code__, function.__qualname__)) not in _ever_disabled:
            _ever_disabled.add(definition)
            forget_segments()
        elif RULES.get(id(function)) is _disabled:
            return function
    else:
        inner = function
        function = functools.update_wrapper(lambda *args, **kwargs: inner(*args, **kwargs), inner, updated=())
    RULES[id(function)] = _disabled
    weakref.finalize(function, RULES.pop, id(function), None)
    return function


def _find_dispatcher(compiled: Any) -> Dispatcher | None:
    """Also looks through wrappers, such as the one that a scheduler puts around `optimizer.step`."""
    for _ in range(_MOST_WRAPPERS):
        if type(compiled) in (Compiled, CompiledObject):
            return compiled._dispatcher
        if isinstance(compiled, torch.nn.Module):
            call = getattr(compiled, torch_private.COMPILED_CALL, None)
            return call.dispatcher if type(call) is ModuleCall and call.module() is compiled else None
        compiled = compiled.__func__ if type(compiled) is types.MethodType else getattr(compiled, "__wrapped__", None)
    return None


def is_compiled(value: Any) -> bool:
    return _find_dispatcher(value) is not None


def dispatcher_of(compiled: Any) -> Dispatcher:
    if (dispatcher := _find_dispatcher(compiled)) is None:
        raise TypeError(f"this {type(compiled).__name__} did not come from lockstep.compile")
    return dispatcher


def forget_segments() -> None:
    for dispatcher in list(_dispatchers):
        dispatcher.reset()


def _disabled(rec: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise Break(f"{name_of(function)} is marked with lockstep.disable")


def _function_of(rec: Recording, compiled: Compiled) -> Any:
    ref = rec.guards.operand(compiled)
    return rec.guards.read(Attribute(ref, "_function"), compiled._function, ref)


@type_rule(Compiled, CompiledObject)
def _inline(rec: Recording, compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    return rec.call(_function_of(rec, compiled), args, kwargs)


@rule(Compiled.__get__)
def _bind(rec: Recording, get: Any, compiled: Compiled, obj: Any, cls: type | None = None) -> Any:
    _function_of(rec, compiled)
    return get(compiled, obj, cls)


@type_rule(ModuleCall)
def _inline_module(rec: Recording, call: ModuleCall, /, *args: Any, **kwargs: Any) -> Any:
    ref = rec.guards.operand(call)
    is_disabled = Apply(operator.is_, Attribute(ref, "dispatcher"), None)
    rec.guards.expect(is_disabled, call.dispatcher is None, Label("whether {} is disabled", ref))
    module = holder_of(call, torch_private.COMPILED_CALL, rec.frames[-1].locals[:1] if rec.frames else ())
    if module is None:
        raise Break("a module's compiled call is used apart from the module")
    if call.dispatcher is None:  # a break here would make this same call natively, with no way to find the module
        return rec.call(prelude.call_method, (sys.modules[__name__], "_call_disabled", module, *args), kwargs)
    return rec.call(prelude.call_method, (module, torch_private.PLAIN_CALL, *args), kwargs)


def _call_disabled(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, torch_private.PLAIN_CALL)(*args, **kwargs)


@rule(_call_disabled)
def _disabled_module(rec: Recording, _: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    raise Break(f"a {type(module).__name__} is marked with lockstep.disable")


def _start_logging(setting: str) -> None:
    """`setting` is a list of the loggers under `lockstep`, or any other word for all but the long printouts."""
    if setting in ("", "0"):
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    known = ("recompiles", "breaks", "graphs")
    named = [name for name in setting.split(",") if name in (*known, "passes")]
    chosen = named or (known if setting == "all" else known[:2])
    for name in chosen:
        logger = logging.getLogger(f"lockstep.{name}")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)


_start_logging(os.environ.get("LOCKSTEP_LOG", ""))
