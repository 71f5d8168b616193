"""Runs source on CPU memory in Triton's interpreter, and fills that interpreter's gaps.

It has no libdevice, truncates where a GPU rounds to bfloat16, gives a comparison its operands' type, and reduces in
Python an element at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from lockstep.graph.loops import MATH_OPS
from lockstep.kernels.triton.build import define
from lockstep.kernels.triton.code import Source
from lockstep.kernels.triton.elements import LIBDEVICE_NAMES

_lock = threading.Lock()  # the interpreter patches Triton's modules while it runs
_BUILDER = interpreter.interpreter_builder
_COMBINES = {
    "add": np.add,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "max": np.maximum,
    "min": np.minimum,
}


def launcher(source: Source) -> Callable[[int, Sequence[int]], None]:
    function = interpreter.InterpretedFunction(define(source, _names()))
    options = replace(
        _BUILDER.options, sanitize_overflow=False
    )  # it would triple the work on indices, and report nothing
    mended = {"cast_impl": _cast, "binary_op": _binary, "options": options}

    def launch(blocks: int, words: Sequence[int]) -> None:
        with _lock, np.errstate(all="ignore"), mock.patch.multiple(_BUILDER, **mended):
            function[(blocks,)](*(_tensor(np.array([word], dtype=np.int64), tl.int64) for word in words))

    return launch


@cache
def _names() -> dict[str, Any]:
    maths = {LIBDEVICE_NAMES.get(op, op): partial(_apply, getattr(torch, op)) for op in MATH_OPS - {"rem"}}
    maths["fmod"] = partial(_apply, lambda a, b: np.fmod(a.numpy(), b.numpy()))  # PyTorch's is NaN for a huge quotient
    combines = {f"combine_{name}": function for name, function in _COMBINES.items()}
    return combines | {"libdevice": SimpleNamespace(**maths), "reduce": _reduce, "range": _range}


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    """A scalar has one dimension here, and a tile has two."""
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), dtype if data.ndim == 1 else tl.block_type(dtype, list(data.shape))
    )


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    result = function(*(torch.from_numpy(arg.handle.data.copy()) for arg in args))
    return _tensor(np.asarray(result), args[0].dtype)


def _reduce(tile: Any, axis: int, combine: np.ufunc, keep_dims: bool) -> Any:
    data = tile.handle.data
    return _tensor(combine.reduce(data, axis, dtype=data.dtype, keepdims=keep_dims), tile.dtype)


def _range(*bounds: Any) -> range:
    """Triton 3.6 can't turn a scalar into an index under NumPy 2.4."""
    return range(*(bound if isinstance(bound, int) else bound.handle.data.item() for bound in bounds))


def _binary(left: Any, right: Any, op: Any) -> Any:
    result = interpreter.InterpreterBuilder.binary_op(_BUILDER, left, right, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _cast(source: Any, target: Any) -> Any:
    if target.scalar == tl.bfloat16:
        bits = torch.from_numpy(source.data.copy()).to(torch.bfloat16).view(torch.uint16).numpy()
        return interpreter.TensorHandle(bits, tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return interpreter.InterpreterBuilder.cast_impl(_BUILDER, source, target)
