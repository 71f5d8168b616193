"""Where values cross between tensors and Python or NumPy."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

import numpy as np
import torch

from lockstep.capture.expressions import Apply
from lockstep.capture.pure import derive, pinned, query
from lockstep.capture.registry import Break, rule
from lockstep.capture.rules.calls import call_function
from lockstep.capture.rules.operators import PURE_TYPES
from lockstep.capture.tensors import prelude
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.numbers import NUMBERS, comes_from_data
from lockstep.capture.tensors.operations import filled, operation, record
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import count_elements, same_size
from lockstep.capture.values import BY_IDENTITY, BY_VALUE, SCALARS

_NUMPY_NUMBERS = {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "iuf" and kind is not np.longdouble}
SCALARS.update({kind: lambda value: np.array(value)[()] for kind in _NUMPY_NUMBERS})
PURE_TYPES.update((np.generic, np.floating, np.integer, np.bool_, np.dtype, *_NUMPY_NUMBERS))
BY_IDENTITY.add(np.bool_)
BY_VALUE.update(type(np.dtype(kind)) for kind in (*_NUMPY_NUMBERS, np.bool_))
_UFUNCS = "sqrt exp log log2 log10 cos sin tanh floor ceil abs power minimum maximum isnan isinf isfinite"
rule(*_NUMPY_NUMBERS, *(getattr(np, name) for name in _UFUNCS.split()))(derive)

rule(np.ndarray.__len__)(query)

_LONGEST_LIST = 256


def _item(rec: TensorRecording, method: Any, tensor: torch.Tensor) -> Any:
    if rec.pin(count_elements(rec, None, tensor)) != 1:
        return rec.native(method, tensor)  # which raises
    return rec.trace.item(tensor)


rule(torch.Tensor.item)(_item)
_CONVERSIONS = {"__bool__": bool, "is_nonzero": bool, "__float__": float, "__int__": int, "__index__": operator.index}


@rule(torch.is_nonzero, *(getattr(torch.Tensor, name) for name in _CONVERSIONS))
def _convert(rec: TensorRecording, method: Any, tensor: torch.Tensor) -> Any:
    convert = _CONVERSIONS[method.__name__]
    rec.trace.variable(tensor)
    if convert is operator.index and tensor.is_floating_point():
        return rec.native(method, tensor)  # which raises
    value = _item(rec, method, tensor)
    convert = int if convert is operator.index else convert
    return value if type(value) is convert else derive(rec, convert, value)


@rule(torch.Tensor.tolist)
def _to_list(rec: TensorRecording, method: Any, tensor: torch.Tensor) -> Any:
    rec.trace.variable(tensor)
    if tensor.numel() > _LONGEST_LIST or (tensor.dtype is torch.bool and tensor.numel() > 1):
        raise Break("tolist() takes many values from a tensor")
    if not tensor.ndim:
        return rec.trace.item(tensor)
    return [_to_list(rec, method, row) for row in record(rec, torch.unbind, record(rec, torch.detach, tensor))]


@rule(torch.equal, torch.Tensor.equal)
def _equal(rec: TensorRecording, _: Any, left: torch.Tensor, other: torch.Tensor) -> bool:
    if not same_size(rec, None, left, other):
        return False
    return rec.trace.item(record(rec, torch.all, record(rec, torch.eq, left, other)))


@rule(torch.allclose, torch.Tensor.allclose)
def _all_close(rec: TensorRecording, _: Any, /, *args: Any, **kwargs: Any) -> bool:
    return rec.trace.item(record(rec, torch.all, record(rec, torch.isclose, *args, **kwargs)))


def _varies(rec: TensorRecording, value: Any) -> bool:
    return type(value) in NUMBERS and rec.symbols.varying(value) is not None


@rule(torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.from_numpy, torch.asarray)
def _from_python(rec: TensorRecording, factory: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(source) in TENSORS:
        return record(rec, factory, source, *args, **kwargs)
    options = pinned(rec, kwargs)
    rec.thread.mode()
    if _varies(rec, source) and not args and not options.get("requires_grad"):
        like = rec.native(factory, source, **options)
        return filled(rec, source, like.dtype, like.device)
    if type(source) is not np.ndarray and (type(source) not in _NUMPY_NUMBERS or rec.symbols.varying(source) is None):
        if type(source) in _NUMPY_NUMBERS:
            options.setdefault("dtype", torch.as_tensor(source).dtype)
        return record(rec, factory, source, *args, **options)
    # The guards convert the array, which makes the result one more input.
    if args or not (id(source) in rec.outside or getattr(rec.symbols.varying(source), "ref", None)):
        raise Break("it converts a NumPy value made in the same call")
    if type(source) is np.ndarray:
        if not source.flags.writeable or any(stride < 0 for stride in source.strides):
            raise Break("it converts a NumPy array that torch can't share")
        # Only a view is made early. A copy has to wait its turn, in case the step writes to the array first.
        array = rec.guards.operand(source)
        view = rec.guards.read(Apply(torch.from_numpy, array), rec.native(torch.from_numpy, source), array)
        if factory is torch.tensor and not options.get("requires_grad"):
            return record(rec, torch.Tensor.to, view, copy=True, **({"dtype": view.dtype} | options))
        return view if factory is torch.from_numpy else record(rec, factory, view, **options)
    return rec.guards.read(
        Apply(factory, rec.guards.operand(source), **options), rec.native(factory, source, **options)
    )


@rule(torch.Tensor, *(getattr(torch, f"{name}Tensor") for name in ("Float", "Double", "Long", "Int", "Bool", "Byte")))
def _legacy_constructor(rec: TensorRecording, kind: Any, *args: Any) -> Any:
    if len(args) != 1 or type(args[0]) is not list:
        raise Break(f"torch.{kind.__name__}() is given something other than a list")
    return record(rec, torch.tensor, args[0], dtype=kind().dtype)


@rule(torch.full, torch.Tensor.new_full, torch.full_like)
def _full(rec: TensorRecording, factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    position = 2 if factory is torch.Tensor.new_full else 1
    if len(args) == position + 1 and type(args[-1]) in TENSORS:
        args = (*args[:-1], rec.trace.item(args[-1]))
    if len(args) != position + 1 or not _varies(rec, args[-1]) or kwargs.get("requires_grad"):
        return record(rec, factory, *args, **kwargs)
    return record(rec, torch.Tensor.fill_, record(rec, factory, *args[:-1], type(args[-1])(), **kwargs), args[-1])


@rule(torch.batch_norm)
def _batch_norm(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`BatchNorm(momentum=None)` takes its momentum from a count in a tensor."""
    if len(args) == 9 and args[5] is True and comes_from_data(rec, args[6]):
        if all(map(rec.is_tensor, args[3:5])):
            return rec.call(prelude.batch_norm, args)
        args = (*args[:6], 0.0, *args[7:])
    return operation(rec, function, *args, **kwargs)


@rule(copy.deepcopy)
def _deep_copy(rec: TensorRecording, deepcopy: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A lone tensor has no memory to share with other copies, so a clone will do."""
    tensor = args[0] if len(args) == 1 and not kwargs else None
    if type(tensor) is torch.Tensor and rec.trace.variable(tensor) and not tensor.requires_grad:
        rec.entry_grad(tensor)
        if tensor.grad is None and rec.has_no_attributes(tensor) and rec.call(torch.Tensor.is_contiguous, (tensor,)):
            return record(rec, torch.clone, tensor)
    return call_function(rec, deepcopy, *args, **kwargs)


@rule(torch.Tensor.__deepcopy__)
def _copy_with_memory(rec: TensorRecording, _: Any, /, *args: Any) -> Any:
    raise Break("it makes a deep copy of something that holds a tensor")


@functools.cache
def _named_node(name: str) -> Any:
    class Node(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())

    type(Node.apply(torch.empty(0, requires_grad=True)).grad_fn).__name__ = name
    return Node


def _text_of(values: torch.Tensor, requires_grad: bool, node_name: str | None) -> str:
    with torch.inference_mode(False), torch.enable_grad():
        values = values.clone().requires_grad_(requires_grad)
        return repr(values if node_name is None else _named_node(node_name).apply(values))


@rule(torch.Tensor.__repr__)
def _text(rec: TensorRecording, method: Any, tensor: torch.Tensor) -> str:
    rec.trace.variable(tensor)
    if id(tensor) in rec.outside and not tensor.is_leaf:
        raise Break("it prints a tensor whose autograd graph was built earlier")
    name = None if tensor.is_leaf else type(tensor.grad_fn).__name__
    snapshot = record(rec, torch.clone, record(rec, torch.detach, tensor))
    return rec.symbols.add(rec.native(method, tensor), call=(_text_of, (snapshot, tensor.requires_grad, name), {}))
