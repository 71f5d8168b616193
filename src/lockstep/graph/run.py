"""Carries out one operator node with a real ATen call."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch

from lockstep import properties
from lockstep.errors import Rerun
from lockstep.graph import paired, randomness, schema
from lockstep.graph.ir import Op, Scalar, Value, View, mapped
from lockstep.torch_private import Operator
from lockstep.trace import generators
from lockstep.trace.ir import Mode
from lockstep.trace.replay import AUTOCAST_DEVICES, in_mode


def below_autograd() -> AbstractContextManager[Any]:
    """The graph already holds autograd's and autocast's work, so neither may act on its calls again."""
    if any(map(torch.is_autocast_enabled, AUTOCAST_DEVICES)):
        return in_mode(Mode(grad=False, inference=torch.is_inference_mode_enabled()))
    return torch.no_grad()  # much quicker, which counts between kernels that have emptied the caches


def call(node: Op, tensor_of: Callable[[View], torch.Tensor]) -> list[tuple[View, torch.Tensor]]:
    """Call the operator and return each of its results. Its updates are written where `tensor_of` says they live."""
    kernel = None if node.updates else _plain_kernel(node.op)

    def realise(part: Any) -> Any:
        kind = type(part)
        if kind is View:
            return tensor_of(part)
        if kind is list or kind is tuple:
            return kind(map(realise, part))
        return tensor_of(View(part.value, (), ())).item() if kind is Scalar else generators.realised(part)

    if kernel is None:
        kernel, (args, kwargs) = partial(_special_kernel, node), _special_arguments(node, realise)
    else:
        args, kwargs = list(map(realise, node.args)), {name: realise(part) for name, part in node.kwargs.items()}
    try:
        returned = kernel(*args, **kwargs)
    except Exception as error:
        raise Rerun(f"{node.op} raised at {node.where}: {error}") from error
    results = [(view, item) for view, item in zip(node.results, schema.flatten(returned), strict=True) if view]
    for view, tensor in results:
        if tensor is None or (tensor.shape, tensor.dtype) != (view.shape, view.dtype):
            raise Rerun(f"{node.op} at {node.where} returned another shape or dtype than when it was compiled")
    return results


@cache
def _plain_kernel(op: Operator) -> Callable[..., Any] | None:
    """What carries out an operator that only has to be given its arguments."""
    special = (properties.SEES_STORAGE, properties.READS_GRAD_MODE, properties.PASSES_SEEDS)
    original = paired.original(op)
    return None if original.namespace != "aten" or any(original in each for each in special) else paired.function(op)


def _special_arguments(node: Op, realise: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    updates, foreign = iter(node.updates), is_foreign(node)

    def one(part: Any, written: bool) -> Any:
        if type(part) is View and written:
            return realise(next(updates)).copy_(realise(part))
        return _own_copy(realise, part) if type(part) is View and foreign else realise(part)

    def argument(name: str, nested: Any) -> Any:
        return mapped(nested, partial(one, written=name in written))

    written = schema.written_names(node.op, node.args, node.kwargs)
    names = list(schema.positions(node.op))
    args = list(map(argument, names, node.args))
    if paired.original(node.op) in properties.SEES_STORAGE:  # values share a storage, so this one is given its own
        args[0] = _own_copy(realise, node.args[0])
    return args, {name: argument(name, node.kwargs[name]) for name in names if name in node.kwargs}


def _special_kernel(node: Op, /, *args: Any, **kwargs: Any) -> Any:
    if node.op in properties.READS_GRAD_MODE and node.results[-1] is not None:
        with torch.enable_grad():
            return node.op(*args, **kwargs)
    if node.op in properties.PASSES_SEEDS:
        return randomness.call_with_seeds(node.op, list(args), kwargs)
    if node.op in properties.FILLS_BY_LAYOUT and args[0].stride() != node.args[0].strides:
        spaced = args[0].new_empty_strided(node.args[0].shape, node.args[0].strides)
        return args[0].copy_(paired.function(node.op)(spaced.copy_(args[0]), *args[1:], **kwargs))
    returned = paired.function(node.op)(*args, **kwargs)
    if is_foreign(node):
        return mapped(returned, lambda item: item.clone() if torch.is_tensor(item) else item)
    return returned


def call_into(node: Op, tensor_of: Callable[[View], torch.Tensor]) -> None:
    """Call the `out=` form of an operator that has one result, and only tensors as positional arguments."""
    (result,) = node.results
    assert result is not None
    try:
        node.op.overloadpacket.out(*map(tensor_of, node.args), **node.kwargs, out=tensor_of(result))
    except Exception as error:
        raise Rerun(f"{node.op} raised at {node.where}: {error}") from error


def call_on(node: Op, target: torch.Tensor, tensor_of: Callable[[View], torch.Tensor]) -> None:
    """Call an operator that writes its first argument in place, with `target` as that argument."""

    def realise(part: Any) -> Any:
        if type(part) is Scalar:
            return tensor_of(View(part.value, (), ())).item()
        return tensor_of(part) if type(part) is View else part

    node.op(target, *mapped(node.args[1:], realise), **{k: mapped(part, realise) for k, part in node.kwargs.items()})


def is_foreign(node: Op) -> bool:
    """A custom operator may keep its arguments, or return what it keeps, so it shares no memory with a program."""
    return node.op.namespace not in ("aten", paired.NAMESPACE)


def _own_copy(tensor_of: Callable[[View], torch.Tensor], view: View) -> torch.Tensor:
    return tensor_of(view.value.flat()).clone().as_strided(*view[1:])


def real_data(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's memory with a version counter of its own. The graph holds a complex number as a pair of reals."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def flat(tensor: torch.Tensor, value: Value) -> torch.Tensor:
    """All of the memory that `value` stands for, from the tensor's first element on."""
    return real_data(tensor).as_strided((value.size,), (1,))


def laid_out(tensor: torch.Tensor, view: View) -> torch.Tensor:
    """A returned tensor, or a copy of it, that has memory and the strides which the graph expects."""
    if tensor.stride() == view.strides and tensor.data_ptr():
        return tensor
    return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=tensor.device).copy_(tensor)
