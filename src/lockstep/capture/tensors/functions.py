"""Custom autograd Functions. PyTorch applies one of the same name and form, whose methods enter the interpreter."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import field, lookup
from lockstep.capture.interpreter import prelude
from lockstep.capture.interpreter.machine import Enter
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.policy import Kind
from lockstep.capture.registry import FINDERS, Break, Rule, rule
from lockstep.capture.rules.attributes import FIELD_RULES
from lockstep.capture.tensors.operations import record_as, result_template, template
from lockstep.capture.tensors.recording import Produced, Registration, TensorRecording
from lockstep.capture.tensors.regions import Interceptor, arriving, tensor_or_none
from lockstep.trace import callbacks, tensor_state

_METHODS = ("forward", "setup_context", "backward", "vjp", "jvp", "vmap")
_FLAGS = ("generate_vmap_rule", "clear_saved_tensors_on_access")
_APPLY = vars(torch.autograd.Function)["apply"]


class _Application:
    """What the methods of one call of `apply` share. Under torch.func, each level has a `ctx` of its own."""

    def __init__(self, methods: dict[str, Any]) -> None:
        self.backward = methods.get("backward") or methods.get("vjp")
        self.sets_up_apart = "setup_context" in methods
        self.is_transformed = torch_private.transforms_are_active()
        self.contexts: dict[int, Registration] = {}

    def hand_over(self, context: weakref.ref[Any], rec: TensorRecording) -> bool:
        """The program makes a real node for the Function, and an effect gives it its attributes and its backward."""
        ctx = context()
        if self.backward is None or self.is_transformed or id(ctx) in rec.trace.dirty_views:
            return False
        handle, hint = rec.trace.handles[id(ctx)]
        rec.effects.before_the_rest(_fill, Produced(handle), dict(vars(ctx)), rec.later_compiler(hint), self.backward)
        return True


def _fill(ctx: Any, attributes: dict[str, Any], compiled: Any, backward: Any) -> None:
    if ctx is not None:
        vars(ctx).update(attributes | {callbacks.LATER_BACKWARD: compiled(backward)})


class _Method(Interceptor):
    def __init__(self, rec: TensorRecording, method: str, application: _Application, *rest: Any) -> None:
        super().__init__(rec, *rest)
        self.method, self.application = method, application

    def parameters(self, rec: TensorRecording, args: Sequence[Any]) -> tuple[Any, ...]:
        if self.method == "vmap" or (self.method == "forward" and self.application.sets_up_apart):
            return super().parameters(rec, args)
        ctx, contexts = args[0], self.application.contexts
        is_new, given = id(ctx) not in rec.trace.handles, rec.trace.handle(ctx, self.hint)
        while not isinstance(ctx, torch_private.FunctionContext):  # vmap has wrapped it
            wrapper, ctx = rec.trace.handle(ctx, self.hint), getattr(ctx, torch_private.INNER_CONTEXT)
            is_new, inner = id(ctx) not in rec.trace.handles, rec.trace.handle(ctx, self.hint)
            rec.trace.add_call(tensor_state.get_attribute, (wrapper, torch_private.INNER_CONTEXT), {}, inner)
        if is_new:
            rec.heap.new_classes[id(type(ctx))] = type(ctx)
            contexts[id(ctx)] = self.register(rec, ctx)
            contexts[id(ctx)].saves_tensors, contexts[id(ctx)].pieces = True, 2
            contexts[id(ctx)].hand_over = functools.partial(self.application.hand_over, weakref.ref(ctx))
        if self.method in ("backward", "vjp") and not torch_private.backward_keeps_graph():
            is_outermost = getattr(torch_private.function_of(ctx), "__module__", None) == callbacks.__name__
            for each in contexts.values() if is_outermost else [contexts[id(ctx)]]:  # the inner levels have ended
                each.freed = True
        return given, *super().parameters(rec, args[1:])

    def arguments(self, rec: TensorRecording, args: Sequence[Any]) -> Sequence[Any]:
        """A rule for `vmap` is told the size of the batch, which may vary."""
        if self.method != "vmap":
            return args
        info, dims, *operands = args
        tensor, dim = next(pair for pair in zip(operands, dims, strict=True) if pair[1] is not None)
        return info._replace(batch_size=rec.call(torch.Tensor.size, (tensor, dim))), dims, *operands

    def result(self, rec: TensorRecording, value: Any) -> Any:
        return template(rec, value) if self.method == "vmap" else super().result(rec, value)


@rule(getattr(_APPLY, "__func__", _APPLY))
def _apply(rec: TensorRecording, _: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    rec.attempt.break_if_hinted(Kind.UNTRACEABLE_CALL, cls.__name__)
    own = [
        name for name in _METHODS if lookup(rec, cls, name) is not inspect.getattr_static(torch.autograd.Function, name)
    ]
    if "forward" not in own or lookup(rec, cls, "boxed_grads_call") not in (MISSING, False):
        raise Break(f"{cls.__name__} is a custom autograd Function of an unusual form")
    if kwargs and not torch_private.apply_takes_keywords():
        raise Break(f"this PyTorch takes no keyword arguments for {cls.__name__}.apply")
    if kwargs or "setup_context" in own:
        args = _positional(rec, cls, args, kwargs, "setup_context" in own)
    methods = {name: functools.partial(prelude.call_method, cls, name) for name in own}
    flags = [(name, value) for name in _FLAGS if type(value := lookup(rec, cls, name)) is bool]
    return apply_function(rec, cls.__name__, methods, flags, args)


def apply_function(
    rec: TensorRecording, name: str, methods: dict[str, Any], flags: list[tuple[str, bool]], args: Sequence[Any]
) -> Any:
    hint, traced = rec.attempt.hint(Kind.UNTRACEABLE_CALL, name), [tensor_or_none(rec, arg) for arg in args]
    application, title = _Application(methods), f"the custom autograd Function {name}"
    intercepted = {key: _Method(rec, key, application, function, hint, title) for key, function in methods.items()}
    members = (*((key, each.callback) for key, each in intercepted.items()), *flags)
    real = name, (*intercepted.items(), *flags), *args
    return record_as(rec, callbacks.apply_function, real, (name, members, *traced), arriving, name)


def _positional(rec: TensorRecording, cls: type, args: Any, kwargs: Any, sets_up_apart: bool) -> tuple[Any, ...]:
    """`setup_context` is given every argument of `forward`, defaults included."""
    forward = rec.call(getattr, (cls, "forward"))
    entered = rec.call(forward, args, kwargs) if sets_up_apart and type(forward) is types.FunctionType else None
    if type(entered) is not Enter or entered.frame.code.code is not forward.__code__:
        raise Break(f"the arguments of {cls.__name__} can't be matched with its forward")
    code, slots = entered.frame.code.code, entered.frame.locals
    if kwargs.keys() - code.co_varnames[: code.co_argcount]:
        raise Break(f"{cls.__name__} is given an argument that it takes only by keyword")
    return *slots[: code.co_argcount], *args[code.co_argcount :]


def _get(rec: TensorRecording, descriptor: Any, ctx: Any) -> Any:
    name = descriptor.__name__
    if id(ctx) not in rec.trace.handles:
        return field(rec, ctx, descriptor)
    if name in ("saved_tensors", "saved_variables"):
        traced = rec.trace.handles[id(ctx)][0], name
        return record_as(rec, tensor_state.get_attribute, (ctx, name), traced, result_template, name)
    if name not in ("needs_input_grad", "requires_grad", *torch_private.CONTEXT_STATE):
        raise Break(f"it reads the {name} of a ctx")
    return rec.native(descriptor.__get__, ctx)


def _set(rec: TensorRecording, descriptor: Any, ctx: Any, value: Any) -> None:
    name = descriptor.__name__
    if id(ctx) not in rec.trace.handles or name not in torch_private.CONTEXT_STATE or value is MISSING:
        raise Break(f"it sets the {name} of a ctx")
    traced = rec.trace.handles[id(ctx)][0], name, template(rec, value)
    if name == torch_private.DIRTY and any(torch_private.base_of(each) is not None for each in value):
        rec.trace.dirty_views.add(id(ctx))
    record_as(rec, tensor_state.set_attribute, (ctx, name, value), traced, result_template, name)


FIELD_RULES[torch_private.FunctionContext] = _get, _set


@rule(vars(torch_private.FunctionContext)["name"])
def _name(rec: TensorRecording, method: Any, ctx: Any) -> str:
    return rec.native(method, ctx)  # that of its class, which is guarded


def _save_in_batch(rec: TensorRecording, method: Any, ctx: Any, *tensors: Any) -> None:
    traced = rec.trace.handles[id(ctx)][0], method.__name__, *template(rec, tensors)
    record_as(rec, callbacks.save_in_batch, (ctx, method.__name__, *tensors), traced, result_template, method.__name__)


def _saved_in_batch(rec: TensorRecording, getter: Any, ctx: Any) -> Any:
    traced = rec.trace.handles[id(ctx)][0], getter.__name__
    return record_as(rec, tensor_state.get_attribute, (ctx, getter.__name__), traced, result_template, getter.__name__)


def _wrapper_rule(function: Any) -> Rule | None:
    if type(function) is not types.FunctionType or function.__module__ != torch_private.CONTEXT_WRAPPERS:
        return None
    saving: dict[str, Rule] = dict.fromkeys(("save_for_backward", "save_for_forward"), _save_in_batch)
    return (saving | {"saved_tensors": _saved_in_batch}).get(function.__name__)


FINDERS.insert(0, _wrapper_rule)
