"""Finds the shapes, strides and dtypes that an operator returns, once for each signature.

Where it can, it runs eager's own kernel on zeros, since meta kernels don't always give eager's strides.
A CPU's kernel raises if zeros don't suit it. A GPU's may assert or read out of bounds, which ends the process's use of
that GPU, so there a kernel runs only if zeros are known to be valid.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from lockstep import properties, torch_private
from lockstep.errors import Unsupported, in_place_of
from lockstep.graph import layout, randomness, schema
from lockstep.graph.ir import CPU, NUMBER_DTYPES, Scalar, Value, View, mapped, operands
from lockstep.lower import blanks
from lockstep.torch_private import Operator
from lockstep.trace import generators
from lockstep.trace.ir import TensorType

_WORTH_SKIPPING = 1 << 19  # elements from which running the kernel costs more than a meta kernel does
_PIVOTS = frozenset({"pivots", "LU_pivots"})  # they count from one, and a GPU doesn't survive an index out of bounds
# The names of the integer arguments whose examples are valid: plain data, positions, and attention's seeds.
_VALID_INTEGERS = _PIVOTS | {
    *("self", "other", "input", "tensors", "src", "source", "value", "values", "exponent", "min", "max", "out"),
    *("index", "indices", "target", "philox_seed", "philox_offset"),
}
_CUDNN_ATTENTION = "_scaled_dot_product_cudnn_attention"
_META = torch.device("meta")
NUMBER_EXAMPLES = {dtype: kind(1) for kind, dtype in NUMBER_DTYPES.items()}
_span = lru_cache(maxsize=1024)(layout.span)


class TensorMeta(NamedTuple):
    """The description of a tensor that an operator allocates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def type(self) -> TensorType:
        return TensorType(*self, False)

    def new_view(self) -> View:
        return View(Value(self.dtype, _span(self.shape, self.strides), self.device), self.shape, self.strides)


class Written(NamedTuple):
    """A returned item that is one of the arguments written in place."""

    position: int


class Outcome(NamedTuple):
    returned: Any  # as the operator nests it, with `TensorMeta` or `Written` for each tensor
    written: tuple[TensorMeta, ...]  # the written arguments afterwards: an `out=` tensor may have been resized


class Probe:
    def __init__(self) -> None:
        self._known: dict[Any, Outcome] = {}

    def outcome(self, op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
        key = (
            op,
            signature_of(args),
            signature_of(tuple(kwargs.items())),
            op in properties.READS_GRAD_MODE and torch.is_grad_enabled(),
        )
        if key not in self._known:
            self._known[key] = _find(op, args, kwargs)
        return self._known[key]


def signature_of(nested: Any) -> Any:
    kind = type(nested)
    if kind is View:
        return nested.shape, nested.strides, nested.value.dtype, nested.value.device
    if kind is Scalar:
        return nested.value.dtype
    if kind is tuple or kind is list:
        return tuple([signature_of(part) for part in nested])
    return kind, nested


def _find(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
    views = [operand for operand in operands((args, tuple(kwargs.values()))) if isinstance(operand, View)]
    if _shape_depends_on_data(op, views):
        raise Unsupported(f"the size of what {op} returns depends on the data")
    if op in properties.CONVOLVES and (outcome := _from_two_samples(op, args, kwargs)):
        return outcome
    name = schema.name_of(op)
    if not torch_private.schema_of(op).returns and not any(view.numel == 0 for view in views):
        written = schema.written_arguments(op, args, kwargs)
        return Outcome(None, tuple(TensorMeta(v.shape, v.strides, v.dtype, v.value.device) for v in written))
    named = kwargs.get("device") or next((view.value.device for view in views if view.value.device != CPU), CPU)
    device = torch.empty(0, device=named).device  # with its index
    if device != CPU and _zeros_may_be_invalid(op, args, kwargs):
        attempts = [True]
    elif op in properties.ATTENTION and "::" not in name and (device != CPU or op not in properties.BACKWARD):
        attempts = [False, True]  # what these return differs from one library and release to the next
    elif "::" in name or schema.draws_random_numbers(op):
        attempts = [True]  # these would have effects, and zeros aren't valid parameters of every distribution
    else:
        large = any(view.numel >= _WORTH_SKIPPING for view in views)
        trusted = op in properties.EXACT_META_KERNEL or torch.Tag.pointwise in op.tags
        predictable = op in properties.MATRIX_PRODUCT or all(layout.walk(v).strides in ((), (1,)) for v in views)
        attempts = [True, False] if large and trusted and predictable else [False, True]
    for on_meta in attempts[:-1]:
        with suppress(RuntimeError, IndexError, ValueError):  # zeros aren't valid input to every operator
            return _run(op, args, kwargs, on_meta, device)
    try:
        return _run(op, args, kwargs, attempts[-1], device)
    except (RuntimeError, IndexError, ValueError) as error:
        raise Unsupported(in_place_of(error, f"{op} has no way to tell its result's shape")) from error


def _zeros_may_be_invalid(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Integers such as offsets and lengths have to agree with the sizes of other arguments."""
    others = [schema.argument(op, args, kwargs, name) for name in schema.positions(op).keys() - _VALID_INTEGERS]
    dtypes = {part.dtype for part in operands(others) if type(part) is View}
    return op in properties.ASSERTS or not dtypes.isdisjoint((torch.int32, torch.int64))


def _from_two_samples(op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome | None:
    """Convolving the whole batch would take as long as the layer does in eager."""
    batched = schema.positions(op)["weight"]  # the arguments before it
    if kwargs or args[0].value.device != CPU or args[0].shape[0] <= 2 or not args[0].numel:
        return None
    fewer = (*(view._replace(shape=(2, *view.shape[1:])) for view in args[:batched]), *args[batched:])

    def routine(given: tuple[Any, ...]) -> Any:
        x, weight = (blanks.empty(v.shape, v.strides, v.dtype, CPU) for v in given[batched - 1 : batched + 1])
        return torch_private.convolution_routine(x, weight, None, *given[batched + 2 : batched + 8])

    if routine(fewer) != routine(args):
        return None
    returned = _find(op, fewer, kwargs).returned
    first, *rest = schema.flatten(returned)
    if first is not None:
        if first.strides[0] != prod(first.shape[1:]):
            return None
        first = first._replace(shape=(args[0].shape[0], *first.shape[1:]))
    return Outcome((first, *rest) if rest else first, ())


def _shape_depends_on_data(op: Operator, views: list[View]) -> bool:
    if schema.name_of(op) == "index":
        return any(view.dtype in (torch.bool, torch.uint8) for view in views[1:])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


def _run(op: Operator, args: Any, kwargs: Mapping[str, Any], on_meta: bool, device: torch.device) -> Outcome:
    given: list[torch.Tensor] = []

    def example(part: Any) -> Any:
        if type(part) is View:
            given.append(blanks.zeros(part.shape, part.strides, part.dtype, _META if on_meta else part.value.device))
            return given[-1]
        return NUMBER_EXAMPLES[part.value.dtype] if type(part) is Scalar else generators.left_out(part)

    def meta_of(tensor: torch.Tensor) -> TensorMeta:
        require_plain(tensor.dtype, tensor.layout)
        return TensorMeta(tuple(tensor.shape), tensor.stride(), tensor.dtype, device if on_meta else tensor.device)

    def describe(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        for position, tensor in enumerate(written):
            if item is tensor:
                return Written(position)
        described = meta_of(item)
        if prod(described.shape) and any(torch_private.shares_storage(item, tensor) for tensor in given):
            raise Unsupported(f"{op} returns a view, and its schema doesn't say so")
        given.append(item)
        return described

    args, kwargs = mapped(args, example), {name: mapped(part, example) for name, part in kwargs.items()}
    if on_meta and "device" in schema.positions(op):
        kwargs["device"] = _META
    written = schema.written_arguments(op, args, kwargs)
    room = [tensor.untyped_storage().nbytes() for tensor in written]
    returned = op(*args, **kwargs) if on_meta else _call_harmlessly(op, list(args), kwargs)
    if schema.name_of(op) == _CUDNN_ATTENTION and not schema.argument(op, args, kwargs, "compute_log_sumexp"):
        returned = (returned[0], None, *returned[2:])  # only the meta kernel makes one regardless
    if any(0 < size < tensor.untyped_storage().nbytes() for size, tensor in zip(room, written, strict=True)):
        raise Unsupported(f"{op} enlarges a tensor that it writes to")  # in a program, over its neighbours in memory
    return Outcome(mapped(returned, describe), tuple(map(meta_of, written)))


def _call_harmlessly(op: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
    for name in _PIVOTS.intersection(schema.positions(op)):
        if isinstance(pivots := schema.argument(op, args, kwargs, name), torch.Tensor):
            pivots.fill_(1)
    if not schema.draws_random_numbers(op):
        return op(*args, **kwargs)
    with randomness.preserved():
        if op in properties.PASSES_SEEDS:
            return randomness.call_with_seeds(op, args, kwargs)
        return op(*args, **kwargs)


@cache
def require_plain(dtype: torch.dtype, layout: torch.layout = torch.strided) -> None:
    if layout != torch.strided:
        raise Unsupported(f"tensors of layout {layout} are not compiled")
    if dtype is torch.complex32 or str(dtype).startswith(("torch.qint", "torch.quint")):
        raise Unsupported(f"tensors of {dtype} are not compiled")
