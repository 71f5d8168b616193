"""Fake tensors, whose sizes are formulas. Their modules are slow to import, so each function imports its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from operator import floordiv
from typing import Any

import torch

from lockstep.torch_private._check import check_names


def new_fake_mode() -> Any:
    """A mode whose tensors have SymPy formulas for sizes. Its `shape_env` collects what is assumed of those."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Environment(ShapeEnv):
        def _get_user_frame(self) -> None:
            """Finding the line to blame for a guard would import most of torch.export."""

    environment = Environment(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(shape_env=environment, allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def new_size_symbol(mode: Any, name: str, value: int, gives_way: bool) -> Any:
    """Of two symbols that turn out to be equal, one that `gives_way` is the one that is replaced."""
    from torch._guards import Source
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    members = {"_name_template": name, "name": name, "is_ephemeral": lambda self: gives_way}
    source = type("InputSize", (Source,), members)()
    return mode.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)


def formula_printer() -> Callable[[Any], str]:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint


def as_fake(mode: Any, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    from torch._subclasses.fake_tensor import FakeTensor

    return FakeTensor(mode, meta, device)


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    from unittest import mock

    from torch import _meta_registrations

    # PyTorch 2.11 branches on the remainder to round a pooled size down, which would guard every size's parity.
    with mode, _python_kernels(), mock.patch.object(_meta_registrations, "div_rtn", floordiv, create=True):
        yield


class _Storage(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *call: Any) -> Any:
        return NotImplemented


def without_memory(nbytes: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Something to pass to `unchecked_view`, whose storage has a size that may be symbolic."""
    return torch.Tensor._make_wrapper_subclass(_Storage, (0,), (1,), dtype=dtype, device=device, storage_size=nbytes)


def unchecked_view(tensor: torch.Tensor, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """A plain tensor on the same storage, whose sizes may be symbolic. Neither autograd nor a mode sees this."""
    return _as_strided(_META_KERNEL, tensor, shape, strides, offset)


_as_strided, _META_KERNEL = torch.ops.aten.as_strided.default._op_dk, torch._C.DispatchKey.Meta


def _python_kernels() -> contextlib.AbstractContextManager[Any]:
    """Where an operator is also written in Python, use that on this thread."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


@contextlib.contextmanager
def python_matmul() -> Iterator[None]:
    """Attention also calls dropout, whose Python kernel does not make the calls that eager makes."""
    from unittest import mock

    dropout = torch.ops.aten.dropout.default
    kernels, found = (mock.patch.dict(each, clear=True) for each in (dropout.py_kernels, dropout._dispatch_cache))
    with kernels, found, _python_kernels():
        yield


check_names()
