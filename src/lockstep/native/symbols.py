"""Finds native functions: PyTorch's own, those of the libraries it links, and the C API of Python."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

_TORCH_LIBRARIES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")


@cache
def _libraries() -> list[ctypes.CDLL]:
    folder = Path(torch.__file__).parent / "lib"
    paths = [str(folder / name) for name in _TORCH_LIBRARIES if (folder / name).exists()]
    return [*map(ctypes.CDLL, paths), ctypes.pythonapi]


@cache
def address(name: str) -> int | None:
    """None if this build doesn't export `name`."""
    for library in _libraries():
        if hasattr(library, name):
            return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    return None
