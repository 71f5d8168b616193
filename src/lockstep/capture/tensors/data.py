"""Where values cross between tensors and Python or NumPy."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

import numpy as np
import torch

from lockstep.capture.contents import items_of
from lockstep.capture.expressions import Apply, Label
from lockstep.capture.pure import derive, pinned
from lockstep.capture.registry import Break, rule
from lockstep.capture.rules.calls import call_function
from lockstep.capture.rules.operators import PURE_TYPES
from lockstep.capture.tensors import prelude
from lockstep.capture.tensors.array_memory import share
from lockstep.capture.tensors.arrays import early_operand, opened, repeat
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.numbers import NUMBERS, comes_from_data
from lockstep.capture.tensors.operations import filled, operation, record
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import count_elements, same_size
from lockstep.capture.values import BOOLEANS, BY_IDENTITY, BY_VALUE, SCALARS

_NUMPY_NUMBERS = {kind for kind in np.sctypeDict.values() if np.dtype(kind).kind in "iuf" and kind is not np.longdouble}
SCALARS.update({kind: lambda value: np.array(value)[()] for kind in _NUMPY_NUMBERS})
PURE_TYPES.update((np.generic, np.floating, np.integer, np.bool_, np.dtype, *_NUMPY_NUMBERS))
BY_IDENTITY.add(np.bool_)
BOOLEANS.add(np.bool_)
BY_VALUE.update(type(np.dtype(kind)) for kind in (*_NUMPY_NUMBERS, np.bool_))
rule(*_NUMPY_NUMBERS)(derive)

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


def _numbers_in(rec: TensorRecording, value: Any) -> list[Any]:
    if type(value) not in (list, tuple, torch.Size):
        return [value]
    return [leaf for item in items_of(rec, value) for leaf in _numbers_in(rec, item)]


def _from_numbers(rec: TensorRecording, factory: Any, source: Any, numbers: list[Any], options: dict[str, Any]) -> Any:
    """A tensor from nested lists of numbers that vary, and of tensors with one element."""
    tensors = [each for each in numbers if type(each) in TENSORS]
    symbols = [symbol for symbol in map(rec.symbols.varying, numbers) if symbol]
    is_early = not tensors and all(symbol.ref for symbol in symbols)
    if not all(type(each) in (*TENSORS, *NUMBERS, *_NUMPY_NUMBERS) for each in numbers):
        return record(rec, factory, source, **options)
    if any(rec.pin(count_elements(rec, None, each)) != 1 for each in tensors):
        raise Break("it makes a tensor from a list of tensors with several elements")
    try:
        like = factory(source, **options)
    except Exception:
        raise Break(f"{factory.__name__}() fails for this list") from None
    if is_early:
        if not like.is_cpu or like.requires_grad:
            return record(rec, factory, source, **options)
        listed = Apply(factory, early_operand(rec, opened(rec, source, [])), **options)
        return rec.guards.read(listed, like, Label("a tensor made from a list"))
    if len(numbers) > _LONGEST_LIST or like.dtype.is_complex:
        raise Break("it makes a tensor from many values that come from tensors, or from complex ones")

    def element(value: Any) -> torch.Tensor:
        if type(value) not in TENSORS:
            return filled(rec, value, like.dtype, like.device)
        alone = record(rec, torch.reshape, record(rec, torch.detach, value), ())
        return record(rec, torch.Tensor.to, alone, like.device, like.dtype)

    parts = list(map(element, numbers))
    for size in reversed(like.shape):
        parts = [record(rec, torch.stack, parts[at : at + size]) for at in range(0, len(parts), size)]
    return record(rec, torch.Tensor.requires_grad_, parts[0]) if like.requires_grad else parts[0]


@rule(torch.tensor, torch.as_tensor, torch.scalar_tensor, torch.from_numpy, torch.asarray)
def _from_python(rec: TensorRecording, factory: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(source) in TENSORS:
        return record(rec, factory, source, *args, **kwargs)
    options = pinned(rec, kwargs)
    rec.thread.mode()
    if _varies(rec, source) and not args and not options.get("requires_grad"):
        like = rec.native(factory, source, **options)
        return filled(rec, source, like.dtype, like.device)
    if type(source) in (list, tuple, torch.Size) and not args:
        numbers = _numbers_in(rec, source)
        if any(type(each) in TENSORS or rec.symbols.varying(each) for each in numbers):
            return _from_numbers(rec, factory, source, numbers, options)
    if type(source) is not np.ndarray and (type(source) not in _NUMPY_NUMBERS or rec.symbols.varying(source) is None):
        if type(source) in _NUMPY_NUMBERS:
            options.setdefault("dtype", torch.as_tensor(source).dtype)
        return record(rec, factory, source, *args, **options)
    # The guards convert the array, which makes the result one more input.
    if args or not (id(source) in rec.outside or getattr(rec.symbols.varying(source), "ref", None)):
        raise Break("it converts a NumPy value that comes from a tensor")
    if type(source) is np.ndarray:
        if not source.flags.writeable or any(stride < 0 for stride in source.strides):
            raise Break("it converts a NumPy array that torch can't share")
        # The program makes a copy in its turn, in case the step writes to the array through a tensor first. An array
        # that the guards made is copied by them as well, so that they can go on writing to it.
        is_own = factory is torch.tensor and id(source) in rec.arrays.made
        view = share(rec, repeat(rec, np.copy, source) if is_own else source)
        if factory is torch.tensor and not options.get("requires_grad"):
            return record(rec, torch.Tensor.to, view, copy=True, **({"dtype": view.dtype} | options))
        return view if factory is torch.from_numpy else record(rec, factory, view, **options)
    return rec.guards.read(
        Apply(factory, rec.guards.operand(source), **options), rec.native(factory, source, **options)
    )


@rule(torch.Tensor, *(getattr(torch, f"{name}Tensor") for name in ("Float", "Double", "Long", "Int", "Bool", "Byte")))
def _legacy_constructor(rec: TensorRecording, kind: Any, *args: Any) -> Any:
    is_array = len(args) == 1 and type(args[0]) is np.ndarray and args[0].ndim
    if not is_array and (len(args) != 1 or type(args[0]) is not list):
        raise Break(f"torch.{kind.__name__}() is given something other than a list or an array")
    return _from_python(rec, torch.as_tensor if is_array else torch.tensor, args[0], dtype=kind().dtype)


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
