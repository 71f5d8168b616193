"""Decides which operators from outside ATen can be nodes of a trace.

A program calls an operator's kernel for the device on every run, but only for the sake of its results. Whatever the
dispatcher runs before that kernel is run once, by lowering.
"""

from __future__ import annotations

import functools
from typing import Any

from lockstep import torch_private
from lockstep.capture.policy import Kind
from lockstep.capture.registry import Break
from lockstep.capture.tensors import prelude
from lockstep.capture.tensors.functions import apply_function
from lockstep.capture.tensors.operations import operation
from lockstep.capture.tensors.recording import TensorRecording

_RUN_BY_LOWERING = ("CompositeImplicitAutograd", "Autograd", "Autocast", "ADInplaceOrView")


def custom_operator(rec: TensorRecording, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if obstacle := _obstacle(op):
        raise Break(f"{op} {obstacle}")
    overload = getattr(op, "default", None) if type(op) is torch_private.OperatorPacket else op
    definition = overload and torch_private.registered_autograd(overload)
    tensors = [each for each in (*args, *kwargs.values()) if rec.is_tensor(each) and rec.trace.variable(each)]
    if definition is not None and any(each.requires_grad for each in tensors) and rec.thread.mode().grad:
        rec.guards.fixed(definition)
        setup, backward = (rec.call(getattr, (definition, name)) for name in torch_private.OPERATOR_AUTOGRAD)
        if backward is not None:
            return _with_python_backward(rec, overload, setup, backward, args, kwargs)
    return operation(rec, op, *args, **kwargs)


def _with_python_backward(rec: TensorRecording, op: Any, setup: Any, backward: Any, args: Any, kwargs: Any) -> Any:
    """What `register_autograd` was given makes a custom Function around the operator's kernel."""
    rec.attempt.break_if_hinted(Kind.UNTRACEABLE_CALL, op.__name__)
    schema, named = torch_private.schema_of(op), dict(kwargs)
    if any("List[Tensor]" in str(each.type) for each in (*schema.arguments, *schema.returns)):
        raise Break(f"{op} has a backward written in Python, and takes or returns a list of tensors")
    missing = schema.arguments[len(args) :]
    if any(each.name not in named and not each.has_default_value() for each in missing):
        return operation(rec, op, *args, **kwargs)  # which raises
    inputs = (*args, *(named.pop(each.name, each.default_value) for each in missing if not each.kwarg_only))
    named = {each.name: each.default_value for each in missing if each.kwarg_only} | named
    methods = {"forward": functools.partial(prelude.run_operator, op, setup, named), "backward": backward}
    return apply_function(rec, op.__name__, methods, [], inputs)


def _obstacle(op: Any) -> str | None:
    """Why a call has to run natively. `op` is an operator, or a packet of all its overloads."""
    is_packet = type(op) is torch_private.OperatorPacket
    for overload in [getattr(op, name) for name in op.overloads()] if is_packet else [op]:
        schema = torch_private.schema_of(overload)
        if not (schema.returns or schema.is_mutable) or torch_private.is_declared_effectful(overload):
            return "is called for its side effects, which have to come in their turn"
        keys = torch_private.keys_with_python_kernels(overload)
        if any(key.startswith(_RUN_BY_LOWERING) for key in keys):
            return "is composed in Python, which may read or change anything on each call"
    return None
