"""Finds native functions: PyTorch's own, those of the libraries it links, and the C API of Python."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

_TORCH_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
_defined: dict[str, ctypes.c_uint64] = {}


@cache
def _libraries() -> list[ctypes.CDLL]:
    folder = Path(torch.__file__).parent / "lib"
    paths = [str(folder / name) for name in _TORCH_LIBRARIES if (folder / name).exists()]
    return [*map(ctypes.CDLL, paths), ctypes.pythonapi]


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
