"""Every way in which Python learns a tensor's sizes or strides, and `torch.Size`.

They are constants, which the guards on the inputs vouch for, unless the tensor depends on an input whose sizes vary.
"""

from __future__ import annotations

import math
import operator
from itertools import zip_longest
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import items_of, listed
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter import prelude
from lockstep.capture.pure import derive, pinned
from lockstep.capture.registry import Break, methods, redirect, rule
from lockstep.capture.rules.operators import CONTAINERS
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.values import TUPLE_LIKE

TUPLE_LIKE.add(torch.Size)
CONTAINERS.add(torch.Size)
for _inherited in methods(torch.Size, "__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __hash__"):  # its own on Python 3.14
    redirect(_inherited, getattr(tuple, _inherited.__name__))


def shape_of(rec: TensorRecording, tensor: torch.Tensor) -> torch.Size:
    if not rec.trace.varies(tensor):
        return tensor.shape
    return torch.Size([rec.trace.query(tensor, "size", dim) for dim in range(tensor.ndim)])


@rule(torch.Tensor.size, torch.Tensor.stride)
def _size_or_stride(rec: TensorRecording, method: Any, tensor: torch.Tensor, dim: Any = None) -> Any:
    if method is torch.Tensor.size and (shape := rec.inputs.sparse_field(tensor, "shape")):
        rec.native(method, tensor, pinned(rec, dim))
        return shape if dim is None else rec.call(operator.getitem, (shape, dim))
    varies, dim = rec.trace.varies(tensor), pinned(rec, dim)
    answer = rec.native(method, tensor) if dim is None else rec.native(method, tensor, dim)
    if not varies:
        return answer
    if dim is None:
        return type(answer)([rec.trace.query(tensor, method.__name__, each) for each in range(tensor.ndim)])
    return rec.trace.query(tensor, method.__name__, dim % tensor.ndim)


@rule(torch.Tensor.numel, torch.Tensor.nelement, torch.numel)
def count_elements(rec: TensorRecording, _: Any, tensor: torch.Tensor) -> int:
    return rec.trace.query(tensor, "numel") if rec.trace.varies(tensor) else tensor.numel()


@rule(torch.Tensor.is_contiguous)
def _is_contiguous(rec: TensorRecording, method: Any, tensor: torch.Tensor, **options: Any) -> bool:
    varies, answer = rec.trace.varies(tensor), rec.native(method, tensor, **pinned(rec, options))
    return rec.trace.query(tensor, "is_contiguous", *options.values()) if varies else answer


@rule(torch.Tensor.is_same_size, torch.is_same_size)
def same_size(rec: TensorRecording, _: Any, left: torch.Tensor, right: torch.Tensor) -> bool:
    first, second = shape_of(rec, left), shape_of(rec, right)
    return len(first) == len(second) and all(
        derive(rec, operator.eq, *pair) for pair in zip(first, second, strict=True)
    )


@rule(torch.Size)
def _make_size(rec: TensorRecording, _: Any, sizes: Any = ()) -> Any:
    items = listed(rec, sizes)
    if items is None:
        return rec.call(prelude.with_items, (torch.Size, 0, sizes))
    return rec.native(torch.Size, [item if type(item) is int else pinned(rec, item) for item in items])


@rule(*methods(torch.Size, "__getitem__ __add__ __radd__ __mul__ __rmul__"))
def _size_operator(rec: TensorRecording, method: Any, size: torch.Size, other: Any) -> Any:
    other = tuple(items_of(rec, other)) if base_of(other) is tuple else pinned(rec, other)
    return rec.native(method, torch.Size(items_of(rec, size)), other)


@rule(torch_private.broadcast_sizes)
def _broadcast_sizes(rec: TensorRecording, _: Any, left: torch.Size, right: torch.Size) -> torch.Size:
    sizes = [items_of(rec, each) for each in (left, right)]
    pairs = list(zip_longest(*map(reversed, sizes), fillvalue=1))[::-1]
    ones = [(derive(rec, operator.eq, first, 1), derive(rec, operator.eq, second, 1)) for first, second in pairs]
    if not all(any(one) or derive(rec, operator.eq, *pair) for one, pair in zip(ones, pairs, strict=True)):
        raise Break("it broadcasts sizes that don't agree")
    return torch.Size([pair[one[0]] for one, pair in zip(ones, pairs, strict=True)])


@rule(torch.Size.numel)
def _size_product(rec: TensorRecording, _: Any, size: torch.Size) -> Any:
    return rec.call(math.prod, (items_of(rec, size),))


@rule(torch.Size.__repr__)
def _size_text(rec: TensorRecording, _: Any, size: torch.Size) -> str:
    return derive(rec, repr, size)
