"""Graphs as JSON. Only the IR's own classes can be named, so reading runs no other constructor.

The text is a list of rows, each a plain value or `[tag, *numbers of earlier rows]`, and the last row is the whole.
An object has one row however often it is used, which keeps the identity of values.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import json
import struct
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch

from lockstep import errors
from lockstep.fuse import ir as fuse_ir
from lockstep.graph import ir as graph_ir
from lockstep.graph import loops, paired, signature, sizes
from lockstep.lower import interface
from lockstep.torch_private import Operator

_MODULES = (errors, fuse_ir, graph_ir, interface, loops, signature, sizes)
_PLAIN = (type(None), bool, int, str)

Parts = Callable[[Any], Iterable[Any]]


class Unstorable(Exception):
    """Something has no name that would mean the same in another process."""


def operator_name(op: Operator) -> str:
    """What any other library's operator does can change between runs with no sign in its name."""
    if op.namespace not in ("aten", "prims", "lockstep", paired.NAMESPACE):
        raise Unstorable(f"the operator {op} is not PyTorch's own")
    return str(op)


def _operator(name: str) -> Operator:
    namespace, packet, overload = name.split(".")
    if namespace == paired.NAMESPACE:
        return paired.operator(f"{packet}.{overload}")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _tensor_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or not tensor.is_contiguous():
        raise Unstorable("a constant is not a dense tensor on the CPU")
    raw = tensor.detach().resolve_conj().resolve_neg().reshape(-1).view(torch.uint8)
    return tensor.dtype, tuple(tensor.shape), base64.b64encode(raw.numpy().tobytes()).decode()


def _tensor(dtype: torch.dtype, shape: tuple[int, ...], data: str) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(base64.b64decode(data)), dtype=dtype).reshape(shape)


def _torch_constant(name: str) -> Any:
    constant = vars(torch)[name.removeprefix("torch.")]
    if not isinstance(constant, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"{name} is not a constant")
    return constant


def _collection(kind: Any) -> tuple[Parts, Callable[..., Any]]:
    return iter, lambda *items: kind(items)


def _record(kind: Any) -> tuple[Parts, Callable[..., Any]] | None:
    if issubclass(kind, enum.Enum):
        return lambda member: (member.name,), kind.__getitem__
    if issubclass(kind, tuple):
        return iter, kind
    fields = dataclasses.fields(kind) if hasattr(kind, "__dataclass_fields__") else None
    if fields is not None and all(field.init and not field.kw_only for field in fields):
        return lambda record: [getattr(record, field.name) for field in fields], kind
    return None


_FORMS: dict[type, tuple[Parts, Callable[..., Any]]] = {
    **{kind: _collection(kind) for kind in (tuple, list, set, frozenset, torch.Size)},
    **dict.fromkeys((torch.dtype, torch.layout, torch.memory_format), (lambda named: (str(named),), _torch_constant)),
    dict: (lambda d: chain.from_iterable(d.items()), lambda *flat: dict(zip(flat[::2], flat[1::2], strict=True))),
    float: (
        lambda number: (struct.pack("<d", number).hex(),),
        lambda bits: struct.unpack("<d", bytes.fromhex(bits))[0],
    ),
    complex: (lambda number: (number.real, number.imag), complex),
    torch.device: (lambda device: (str(device),), torch.device),
    torch.Tensor: (_tensor_parts, _tensor),
    Operator: (lambda op: (operator_name(op),), _operator),
    graph_ir.Value: (lambda value: (value.dtype, value.size, value.device), graph_ir.Value),
    sizes.Size: (lambda size: (size.terms,), sizes.Size),
    **{
        kind: form
        for module in _MODULES
        for kind in vars(module).values()
        if isinstance(kind, type) and kind.__module__ == module.__name__ and (form := _record(kind))
    },
}
_TAGS = {kind: f"{kind.__module__}.{kind.__name__}" for kind in _FORMS}
# Code tells these apart from equal ones by identity.
_SINGLETONS = {
    f"{module.__name__}.{name}": value
    for module in _MODULES
    for name, value in vars(module).items()
    if type(value) is graph_ir.Value or (dataclasses.is_dataclass(value) and type(value) in _FORMS)
}


def encode(whole: Any) -> bytes:
    rows: list[Any] = [[name] for name in _SINGLETONS]
    numbers: dict[Any, int] = {id(value): number for number, value in enumerate(_SINGLETONS.values())}
    alive = []  # so that no id is used twice

    def number_of(part: Any) -> int:
        kind = type(part)
        identity = (kind, part) if kind in _PLAIN else id(part)
        if identity not in numbers:
            if kind not in _PLAIN and kind not in _FORMS:
                raise Unstorable(f"it holds a {kind.__name__}")
            row = part if kind in _PLAIN else [_TAGS[kind], *map(number_of, _FORMS[kind][0](part))]
            numbers[identity] = len(rows)
            rows.append(row)
            alive.append(part)
        return numbers[identity]

    number_of([whole])
    return json.dumps(rows, separators=(",", ":")).encode()


def decode(text: bytes) -> Any:
    """Raises ValueError for text that `encode` did not write."""
    makers = {_TAGS[kind]: make for kind, (_, make) in _FORMS.items()}
    makers |= {name: (lambda value=value: value) for name, value in _SINGLETONS.items()}
    made: list[Any] = []
    try:
        for row in json.loads(text):
            made.append(makers[row[0]](*[made[number] for number in row[1:]]) if type(row) is list else row)
        return made[-1][0]
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"not an encoded graph: {error!r}") from error
