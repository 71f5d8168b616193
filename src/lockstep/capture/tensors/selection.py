"""Operators whose result's shape depends on the data.

Each is written as a *measured* size, which the program finds as it runs, and operators that are told that size.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.capture.contents import items_of
from lockstep.capture.policy import Kind
from lockstep.capture.pure import derive, pinned
from lockstep.capture.registry import Break, Rule, rule
from lockstep.capture.tensors import numbers
from lockstep.capture.tensors import selection_prelude as prelude
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.moving_views import selected, view_in_guards
from lockstep.capture.tensors.operations import as_numbers, operation, record, record_as, result_template, template
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import count_elements, shape_of
from lockstep.capture.values import TRUSTED
from lockstep.trace.numbers import takes_runtime_numbers

TRUSTED.add(id(vars(prelude)))


@rule(prelude.measure)
def _measure(rec: TensorRecording, _: Any, count: torch.Tensor) -> int:
    return numbers.measure(rec, count, None)


@rule(prelude.positions)
def _positions(rec: TensorRecording, _: Any, mask: torch.Tensor) -> torch.Tensor:
    """A mask that is used again gives the same size, which lets the loops over it share kernels."""
    is_tracked = not (mask.is_inference() or rec.trace.data_owners)
    key = "positions", rec.trace.variable(mask), is_tracked and torch_private.version_of(mask)
    if not is_tracked or key not in rec.cache.results:
        count = record(rec, torch.sum, mask if mask.dtype is torch.bool else record(rec, torch.ne, mask, 0))
        size = numbers.measure(rec, count, count_elements(rec, None, mask))
        found = record(rec, torch.nonzero_static, mask, size=size, fill_value=properties.NEVER_FILLED)
        rec.cache.results[key] = found, mask
    return rec.cache.results[key][0]


def _is_mask(part: Any) -> bool:
    return type(part) in TENSORS and part.dtype is torch.bool and part.ndim > 0


@rule(torch.Tensor.__getitem__, torch.Tensor.__setitem__)
def _index(rec: TensorRecording, method: Any, tensor: torch.Tensor, index: Any, *value: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if not value and type(index) in (int, slice) and rec.trace.variable(tensor) and not tensor.ndim:
        return rec.native(method, tensor, 0 if type(index) is int else slice(None))  # which raises, for any index
    masks = [part for part in parts if _is_mask(part)]
    is_a_fill = value and not getattr(value[0], "ndim", 0) and sum(map(rec.is_tensor, parts)) == 1
    if masks and not is_a_fill and all(map(rec.trace.may_measure, (tensor, *masks))) and _fit(rec, tensor, parts):
        return _record_as_positions(rec, method, (tensor, index, *value), parts)
    if not value and (view := view_in_guards(rec, tensor, index)) is not None:
        return view
    return operation(rec, method, *selected(rec, tensor, index), *value)


@rule(torch.Tensor.index_put, torch.Tensor.index_put_, torch.index_put, torch.index_put_)
def _index_put(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The gradient of the values is a selection."""
    if len(args) > 2 and set(kwargs) <= {"accumulate"} and rec.is_tensor(args[2]) and type(args[1]) in (tuple, list):
        tensor, parts = args[0], tuple(items_of(rec, args[1]))
        masks = [part for part in parts if _is_mask(part)]
        selects = masks and all(map(rec.trace.may_measure, (tensor, args[2], *masks))) and args[2].requires_grad
        if selects and _fit(rec, tensor, parts):
            return _record_as_positions(rec, function, (tensor, parts, *args[2:], *kwargs.values()), parts)
    return operation(rec, function, *args, **kwargs)


def _record_as_positions(rec: TensorRecording, method: Any, args: tuple[Any, ...], parts: tuple[Any, ...]) -> Any:
    """The call itself is given the masks, so that autograd saves what it saves in eager."""
    index: tuple[Any, ...] = ()
    for part in parts:
        index += record(rec, torch.unbind, _positions(rec, None, part), 1) if _is_mask(part) else (part,)
    rec.attempt.break_if_hinted(Kind.UNTRACEABLE_CALL, method.__name__)
    traced = template(rec, (args[0], as_numbers(rec, index), *args[2:]), takes_runtime_numbers(method))
    return record_as(rec, method, args, traced, result_template, method.__name__)


def _fit(rec: TensorRecording, tensor: torch.Tensor, parts: tuple[Any, ...]) -> bool:
    """Whether each mask has the sizes of the dims that it stands for."""
    plain = (type(None), type(...), int, slice)
    if not all(type(p) in plain or _is_mask(p) or (type(p) in TENSORS and p.dtype is torch.int64) for p in parts):
        return False
    widths = [part.ndim if _is_mask(part) else int(part is not None and part is not ...) for part in parts]
    shape, start = shape_of(rec, tensor), 0
    if sum(widths) > len(shape) or sum(part is ... for part in parts) > 1:
        return False
    for part, width in zip(parts, widths, strict=True):
        pairs = zip(shape_of(rec, part), shape[start:], strict=False) if _is_mask(part) else ()
        if not all(derive(rec, operator.eq, *pair) for pair in pairs):
            return False
        start += len(shape) - sum(widths) if part is ... else width
    return True


def _written_as(replacement: Callable[..., Any], suits: Callable[..., bool]) -> Rule:
    """The rule that interprets `replacement` for the calls that it `suits` and that eager accepts."""

    def handler(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if rec.is_tensor(each)]
        try:  # a checkpoint must save what eager saves, since its function may be run again natively
            saves_otherwise = rec.attempt.scopes and not all(map(_is_constant, tensors))
            fits = (
                suits(*args, **kwargs)
                and not saves_otherwise
                and all(map(rec.trace.may_measure, tensors))
                and bool(tensors)
            )
            with torch.no_grad():
                fits = fits and function(*args, **kwargs) is not None
        except Break:
            raise
        except Exception:  # eager's own call raises it
            fits = False
        return rec.call(replacement, args, kwargs) if fits else operation(rec, function, *args, **kwargs)

    return handler


def _is_constant(tensor: Any) -> bool:
    return tensor is None or not tensor.requires_grad


def _repeats_vary(input: Any, repeats: Any = None, dim: Any = None, *, output_size: Any = None) -> bool:
    return repeats is None or type(repeats) in TENSORS


def _has_tensor_lengths(scores: Any, targets: Any, *rest: Any) -> bool:
    return scores.ndim == 3 and all(type(each) in TENSORS and each.ndim == 1 for each in rest[:2])


_REPLACED: dict[str, tuple[Any, Any]] = {
    "nonzero": (prelude.nonzero, lambda input, as_tuple=False: input.ndim),
    "argwhere": (prelude.nonzero, lambda input: input.ndim),
    "masked_select": (prelude.masked_select, lambda input, mask: input.ndim or mask.ndim),
    "bincount": (prelude.bincount, lambda input, weights=None, minlength=0: _is_constant(weights)),
    "repeat_interleave": (prelude.repeat_interleave, _repeats_vary),
    "ctc_loss": (prelude.ctc_loss, _has_tensor_lengths),
}
for _name, _how in _REPLACED.items():
    rule(*(getattr(home, _name) for home in (torch, torch.Tensor) if hasattr(home, _name)))(_written_as(*_how))
rule(torch.where)(_written_as(prelude.where, lambda condition: condition.ndim))
rule(torch_private.unique)(_written_as(prelude.unique, lambda input, **options: _is_constant(input)))
rule(torch_private.unique_consecutive)(
    _written_as(prelude.unique_consecutive, lambda input, dim=None, **options: dim is None and _is_constant(input))
)


@rule(torch.split_with_sizes, torch.Tensor.split_with_sizes)
def _split(rec: TensorRecording, function: Any, tensor: torch.Tensor, split_sizes: Any, dim: Any = 0) -> Any:
    """By counts from a tensor. The last is what the others leave, so that joining the parts gives the whole size."""
    counts = items_of(rec, split_sizes) if type(split_sizes) in (list, tuple) else []
    are_sizes = all(type(count) is int and count >= 0 for count in counts) and type(dim) is int
    if are_sizes and any(numbers.comes_from_data(rec, count) for count in counts) and rec.trace.may_measure(tensor):
        whole = rest = rec.call(torch.Tensor.size, (tensor, pinned(rec, dim)))
        total = 0
        for count in counts:
            total = derive(rec, operator.add, total, count)
        if derive(rec, operator.eq, total, whole):
            typical = whole // len(counts) if min(counts) < 2 else None  # or PyTorch would fix a small last part
            split_sizes = [numbers.as_measured(rec, count, whole, typical) for count in counts[:-1]]
            for size in split_sizes:
                rest = derive(rec, operator.sub, rest, size)
            split_sizes.append(rest)
    return operation(rec, function, tensor, split_sizes, dim)
