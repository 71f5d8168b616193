"""Finds native functions: PyTorch's own, those of the libraries it links, and the C API of Python."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

from lockstep.errors import Unsupported

_TORCH_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
_GETTERS = ("dtype", "device_type", "device_index", "dim", "sizes", "strides", "data_ptr")
_defined: dict[str, ctypes.c_uint64] = {}


@cache
def _libraries() -> list[ctypes.CDLL]:
    folder = Path(torch.__file__).parent / "lib"
    paths = [str(folder / name) for name in _TORCH_LIBRARIES if (folder / name).exists()]
    return [*map(ctypes.CDLL, paths), ctypes.pythonapi]


def required(name: str) -> int:
    if (found := address(name)) is None:
        raise Unsupported(f"this build of PyTorch doesn't export {name}")
    return found


def check() -> None:
    """No program can run without the part of PyTorch's C interface that describes a tensor."""
    if _libraries() == [ctypes.pythonapi]:
        raise Unsupported(f"there is no libtorch_cpu in {Path(torch.__file__).parent / 'lib'}")
    for what in _GETTERS:
        required(f"aoti_torch_get_{what}")


def define(name: str, data: ctypes.c_uint64) -> None:
    """Let generated code refer to `data` by name. Only the first definition counts."""
    _defined.setdefault(name, data)


@cache
def address(name: str) -> int | None:
    """None if this build doesn't export `name`."""
    if name in _defined:
        return ctypes.addressof(_defined[name])
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return None
