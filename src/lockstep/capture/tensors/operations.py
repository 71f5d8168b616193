"""Turns calls of torch's native functions and methods into nodes of the trace."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.capture.contents import IDENTITY_HASHES, field, items_of, set_field
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter.frames import without_own_frames
from lockstep.capture.interpreter.machine import Raised
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.policy import Kind
from lockstep.capture.pure import derive, pinned
from lockstep.capture.registry import FINDERS, Break, Rule, rule
from lockstep.capture.rules.operators import ARRAYS, PURE_TYPES
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.numbers import NUMBERS, number, size_or_constant
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import count_elements, shape_of
from lockstep.capture.values import BY_IDENTITY, BY_VALUE, SCALARS, is_constant
from lockstep.errors import describe_fault
from lockstep.torch_private import is_ordinary_view
from lockstep.trace import generators, tensor_state
from lockstep.trace.numbers import takes_runtime_numbers
from lockstep.trace.sparse import has_sparse_rows

BY_IDENTITY.update((torch.dtype, torch.layout, torch.memory_format, torch.qscheme))
BY_IDENTITY.update((torch_private.Operator, torch_private.OperatorPacket))
BY_VALUE.update((torch.device, torch.finfo, torch.iinfo))
PURE_TYPES.update((torch.device, torch.finfo, torch.iinfo, torch.dtype, torch.layout, torch.memory_format))
ARRAYS.update(TENSORS)
IDENTITY_HASHES.append(torch.Tensor.__hash__)
rule(torch.device, torch.finfo, torch.iinfo, torch.promote_types, torch.can_cast)(derive)


_DEPENDS_ON_DATA = "gives a result whose shape depends on the data"
_REFUSED = {
    name: reason
    for names, reason in (
        (properties.SHAPE_FOLLOWS_DATA.names, _DEPENDS_ON_DATA),
        (properties.SEES_ADDRESSES.names, "depends on where a tensor's memory is"),
        (properties.CALLS_PYTHON.names, "calls Python for each element"),
        (properties.CHANGES_THE_OBJECT.names, "is not supported"),
        (properties.LEAVES_STRIDED_LAYOUT.names, "makes a tensor that is not strided"),
        (["_print"], "is called for its output, which has to come in its turn"),
    )
    for name in names
}
AROUND_DRAWS: list[Rule] = []  # `generators.py` puts its rule for calls with a `generator` here
_ZERO_GRAD = [inspect.unwrap(kind.zero_grad).__code__ for kind in (torch.optim.Optimizer, torch.nn.Module)]


def template(rec: TensorRecording, value: Any, runtime_numbers: bool = False) -> Any:
    """An argument as the trace holds it."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return rec.trace.variable(value)
    if kind in SCALARS:
        if kind is not str and kind not in NUMBERS:  # a NumPy scalar
            return template(rec, derive(rec, kind.item, value), runtime_numbers)
        if runtime_numbers and (var := number(rec, value)) is not None:
            return var
        return size_or_constant(rec, value)
    if is_constant(value):
        return value
    if base_of(value) in (list, tuple):
        return base_of(value)([template(rec, item, runtime_numbers) for item in items_of(rec, value)])
    if kind is slice:
        return slice(*(template(rec, rec.call(getattr, (value, part))) for part in ("start", "stop", "step")))
    if kind is torch.Generator:
        raise Break("it passes a torch.Generator by position, and not as `generator=`")
    return pinned(rec, value)


def record(rec: TensorRecording, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call for real and add it to the trace."""
    rec.attempt.break_if_hinted(Kind.UNTRACEABLE_CALL, target.__name__)
    runtime_numbers = takes_runtime_numbers(target)
    if target is tensor_state.set_grad:
        traced_args: tuple[Any, ...] = rec.trace.variable(args[0], for_values=False), template(rec, args[1])
    else:
        traced_args = tuple([template(rec, arg, runtime_numbers) for arg in args])
    traced_kwargs = {key: template(rec, arg, runtime_numbers) for key, arg in kwargs.items()}
    return record_as(rec, target, args, traced_args, result_template, target.__name__, kwargs, traced_kwargs)


def record_as(
    rec: TensorRecording,
    target: Any,
    args: Sequence[Any],
    traced_args: tuple[Any, ...],
    describe_result: Callable[[TensorRecording, Any], Any],
    name: str,
    kwargs: dict[str, Any] | None = None,
    traced_kwargs: dict[str, Any] | None = None,
) -> Any:
    """Like `record`, for a rule that decides itself how the trace holds the arguments and the result."""
    attempt, trace = rec.attempt, rec.trace
    attempt.break_if_hinted(Kind.REFUSED_CALL)
    rec.thread.mode()
    regions = trace.regions = []
    try:
        result = target(*args, **{key: generators.realised(arg) for key, arg in (kwargs or {}).items()})
        if args and result is args[0] and name in properties.RETURNS_AN_EMPTY_INPUT:
            result = _as_if_not_empty(rec, *args, **kwargs or {})
        if rec.offload:
            rec.offload.watch(result)
    except Exception as error:
        if torch_private.stops_recomputation(error):
            trace.add_call(target, traced_args, traced_kwargs or {}, None, regions, stopped=True)
        else:
            attempt.abandon(f"{name}() raised {type(error).__name__}", attempt.hint(Kind.UNTRACEABLE_CALL, name))
        raise Raised(without_own_frames(error)) from None
    finally:
        trace.regions = None
    if not getattr(rec.backend, "trains", True) and _has_history(result):
        attempt.abandon("")
        raise Raised(RuntimeError(_INFERENCE_ONLY.format(getattr(rec.backend, "name", ""))))
    if result is not NotImplemented and not attempt.abandoned:
        try:
            trace.add_call(target, traced_args, traced_kwargs or {}, describe_result(rec, result), regions)
        except Break as refusal:
            attempt.abandon(f"{name}() {refusal.reason}", attempt.hint(Kind.UNTRACEABLE_CALL, name))
        except Exception as fault:  # the call has been made, and must not be made again
            attempt.abandon(describe_fault(fault))
    return result


def _as_if_not_empty(rec: TensorRecording, input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Dropout returns an empty tensor itself. With one variable for both, the trace would serve no other size."""
    return input.clone() if train and p and rec.trace.varies(input) else input


_INFERENCE_ONLY = (
    "the backend {0!r} only does inference, and this call needs gradients. "
    'Make the call under torch.no_grad(), or train with backend="fuse".'
)


def _has_history(result: Any) -> bool:
    results = result if isinstance(result, tuple | list) else (result,)
    return torch.is_grad_enabled() and any(type(each) in TENSORS and each.grad_fn is not None for each in results)


def filled(rec: TensorRecording, value: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A tensor that holds a run-time number. `fill_` takes one where the factories need a constant."""
    return record(rec, torch.Tensor.fill_, record(rec, torch.empty, (), dtype=dtype, device=device), value)


def _is_traceable(tensor: torch.Tensor) -> bool:
    return is_ordinary_view(torch_private.unwrapped(tensor)) or has_sparse_rows(tensor)


def result_template(rec: TensorRecording, result: Any) -> Any:
    if result is None:
        return None
    if type(result) in TENSORS and (
        rec.trace.knows(result) or (_is_traceable(result) and id(result) not in rec.outside)
    ):
        return rec.trace.result_variable(result)
    if isinstance(result, tuple | list):
        return tuple([result_template(rec, part) for part in result])
    raise Break(f"gives a {type(result).__name__} that can't be traced")


def _metadata(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    for arg in (*args, *kwargs.values()):
        template(rec, arg)
    if function.__name__ == "result_type":
        rec.thread.mode()
    return rec.native(function, *args, **kwargs)


rule(torch_private.parse_to)(_metadata)


def operation(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(kwargs.get("generator")) is torch.Generator:
        return AROUND_DRAWS[0](rec, function, *args, **kwargs)
    name = function.__name__.partition(".")[0]
    if name in properties.ASKS_METADATA or (name == "type" and len(args) == 1 and not kwargs):
        return _metadata(rec, function, *args, **kwargs)
    if reason := _REFUSED.get(name) or _refusal(rec, name, args, kwargs):
        raise Break(f"{name}() {reason}")
    if name in properties.CHANGES_METADATA and args and id(args[0]) not in rec.outside:
        rec.trace.answers.pop(rec.trace.variable(args[0]), None)
    elif name in properties.CHANGES_METADATA and args:
        rec.trace.variable(args[0])
        if name == "requires_grad_":
            return _set_requires_grad(rec, args[0], pinned(rec, (*args, *kwargs.values(), True)[1]))
        raise Break(f"{name}() changes more than the values of a tensor from outside")
    # C++ would take these tensors' values unseen.
    if name in ("__getitem__", "__setitem__"):
        args = (args[0], as_numbers(rec, args[1]), *args[2:])
    elif name in properties.FACTORY or name in properties.TAKES_SIZES:
        kept = name in properties.TAKES_SIZES
        args = (*args[:kept], *as_numbers(rec, args[kept:]))
    elif name in properties.TAKES_SCALARS:
        kwargs |= {key: rec.trace.item(kwargs[key]) for key in ("alpha", "value") if type(kwargs.get(key)) in TENSORS}
    elif name in properties.FUSED_OPTIMIZER and type(kwargs.get("lr")) is float and rec.symbols.varying(kwargs["lr"]):
        # The overload that takes a tensor computes the same, and lets a scheduler change the rate.
        kwargs["lr"] = filled(rec, kwargs["lr"], torch.float64, torch.device("cpu"))
    elif name == "scaled_dot_product_attention":
        list(map(rec.thread.setting, torch_private.ATTENTION_SETTINGS))
    elif name in properties.READS_CONVOLUTION_SETTINGS:
        list(map(rec.thread.setting, torch_private.CONVOLUTION_SETTINGS))
    return record(rec, function, *args, **kwargs)


def _set_requires_grad(rec: TensorRecording, tensor: torch.Tensor, wanted: bool) -> torch.Tensor:
    """On an input, this is a node for the sake of the calls after it, and an effect for the sake of the real tensor."""
    setter = torch.Tensor.requires_grad_
    if tensor.requires_grad is not wanted:
        record(rec, setter, tensor, wanted)
        rec.effects.defer(setter, tensor, wanted)
        if wanted and not rec.trace.variable(tensor).type.requires_grad:
            rec.inputs.needs_backward = rec.attempt.hint(Kind.UNTRACEABLE_CALL, setter.__name__)
    return tensor


def _refusal(rec: TensorRecording, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if name == "__getitem__" or (name == "__setitem__" and type(args[-1]) in TENSORS and args[-1].ndim):
        index = args[1] if type(args[1]) is tuple else args[1:2]
        depends = any(type(part) in TENSORS and part.dtype in (torch.bool, torch.uint8) for part in index)
    elif name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(1, len(args) - 1)] if args else None)
        depends = type(repeats) in TENSORS and kwargs.get("output_size") is None
    elif name == "one_hot":
        depends = rec.pin((*args, kwargs.get("num_classes", -1))[1]) == -1
    else:
        depends = name == "where" and len(args) + len(kwargs) == 1
    if depends:
        return _DEPENDS_ON_DATA
    out: Any = kwargs.get("out")
    if type(out) in TENSORS and id(out) in rec.outside and not out.numel():
        return "may resize a tensor from outside"
    return None


def as_numbers(rec: TensorRecording, value: Any) -> Any:
    if type(value) is tuple:
        return tuple([as_numbers(rec, part) for part in value])
    if type(value) is list:
        return [as_numbers(rec, part) for part in items_of(rec, value)]
    if type(value) is slice:
        return slice(*(as_numbers(rec, rec.call(getattr, (value, part))) for part in ("start", "stop", "step")))
    if type(value) in TENSORS and not value.ndim and value.dtype not in (torch.bool, torch.uint8):
        return rec.trace.item(value)
    return value


_FUNCTIONS = {
    id(function): function
    for holder in torch_private.FUNCTION_HOLDERS
    for name in dir(holder)
    if type(function := getattr(holder, name)) is types.BuiltinFunctionType and not name.startswith("__")
}


def is_operation(function: Any) -> bool:
    if id(function) in _FUNCTIONS or type(function) in (torch_private.Operator, torch_private.OperatorPacket):
        return True
    is_method = type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType)
    return is_method and function.__objclass__ is torch_private.TensorBase


FINDERS.append(lambda function: operation if is_operation(function) else None)


def get_field(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor) -> Any:
    name = descriptor.__name__
    if (name in properties.METADATA_FIELD or name == "shape") and (
        read := rec.inputs.sparse_field(tensor, name)
    ) is not None:
        return read
    var = rec.trace.variable(tensor, for_values=False)
    if name in properties.METADATA_FIELD or (name == "grad_fn" and tensor.is_leaf):
        return descriptor.__get__(tensor)
    if name == "shape":
        return shape_of(rec, tensor)
    if name == torch_private.ADDRESS_FIELD and id(tensor) in rec.outside:
        return field(rec, tensor, descriptor)
    if name == "nbytes":
        return derive(rec, operator.mul, count_elements(rec, None, tensor), tensor.itemsize)
    if name == "data":
        data = record(rec, tensor_state.get_attribute, rec.inputs.new_data.get(id(tensor), tensor), name)
        if rec.trace.knows(data):
            rec.trace.data_owners[rec.trace.variable(data)] = var
        return data
    if name == "grad_fn" and id(tensor) not in rec.outside and id(tensor.grad_fn) in rec.trace.handles:
        return tensor.grad_fn
    if name in properties.VIEW_FIELD:
        return record(rec, tensor_state.get_attribute, tensor, name)
    if name != "grad" or not tensor.is_leaf:
        raise Break(f"it reads a tensor's {name}")
    if _is_in_zero_grad(rec):
        discard_grad(rec, tensor)
    rec.entry_grad(tensor)
    grad = tensor.grad
    if grad is not None and not rec.trace.knows(grad):
        if not _is_traceable(grad):
            raise Break("it reads a sparse gradient")
        rec.trace.add_call(tensor_state.get_attribute, (var, name), {}, rec.trace.result_variable(grad))
    return grad


def _is_in_zero_grad(rec: TensorRecording) -> bool:
    """Whether `.grad` is only being read to be set to None."""
    frame = rec.frames[-1] if rec.frames else None
    return frame is not None and frame.code.code in _ZERO_GRAD and frame.locals[1] is True


def discard_grad(rec: TensorRecording, tensor: torch.Tensor) -> None:
    """Clear a parameter's `.grad` that nothing has read, with no guard on what it was. A first step has none there."""
    var = rec.trace.variable(tensor, for_values=False)
    if id(tensor) in rec.outside and var not in rec.inputs.grads and tensor.is_leaf and tensor.requires_grad:
        record(rec, tensor_state.set_grad, tensor, None)
        rec.inputs.grads[var] = None
        rec.inputs.discarded.append(tensor)


def set_tensor_field(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor, value: Any) -> None:
    name = descriptor.__name__
    if name == "requires_grad" and type(value) is bool and tensor.is_leaf:
        operation(rec, torch.Tensor.requires_grad_, tensor, value)
    elif name == "grad":
        if value is None:
            discard_grad(rec, tensor)
        rec.entry_grad(tensor)
        if tensor.grad is not value:
            record(rec, tensor_state.set_grad, tensor, None if value is MISSING else value)
    elif name == "data" and type(value) in TENSORS:
        _set_data(rec, descriptor, tensor, value)
    else:
        raise Break(f"it sets a tensor's {name}")


def _set_data(rec: TensorRecording, descriptor: Any, tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`p.data -= x` sets what is there already. Other data is put in place by an effect, after the program."""
    var, new = rec.trace.variable(tensor, for_values=False), rec.trace.variable(value)
    if rec.trace.data_owners.get(new) is var and value.is_set_to(tensor) and id(tensor) not in rec.inputs.new_data:
        return
    if id(tensor) not in rec.outside or not tensor.is_leaf or not rec.trace.varying_tensors.isdisjoint((var, new)):
        raise Break("it sets the data of a tensor that it computed, or whose size varies")
    if any(getattr(tensor, fact) != getattr(value, fact) for fact in ("shape", "dtype", "device")):
        raise Break("it sets a tensor's data to another shape, dtype or device")
    alias = record(rec, tensor_state.get_attribute, value, "data")
    set_field(rec, tensor, descriptor, alias)
    rec.inputs.new_data[id(tensor)] = alias
