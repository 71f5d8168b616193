"""Loads and launches cubins through the CUDA driver.

Triton's own launcher is a C extension that it builds on first use, which takes a C compiler and Python's headers.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int64, c_void_p
from functools import cache

import torch

from lockstep.kernels.triton.code import Binary

_WARP = 32
_MAX_DYNAMIC_SHARED_BYTES = 8  # the number of this attribute in `CUfunction_attribute`
_SCRATCH_POINTERS = (0, 0, 0, 0)  # Triton adds parameters for memory that our kernels don't use: two, as of 3.8


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    try:
        return bool(_library())
    except OSError:
        return False


def _call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        message = c_char_p()
        _library().cuGetErrorString(status, byref(message))
        raise RuntimeError(f"CUDA error in {name}: {(message.value or b'unknown').decode()}")


class Function:
    """A kernel on the current device. It stays loaded for the life of the process, since graphs refer to it."""

    def __init__(self, binary: Binary) -> None:
        self._threads, self._shared_bytes = _WARP * binary.warps, binary.shared_bytes
        module, self._handle = c_void_p(), c_void_p()
        torch.cuda.current_stream().query()  # which makes the device's context current in this thread
        _call("cuModuleLoadData", byref(module), binary.cubin)
        _call("cuModuleGetFunction", byref(self._handle), module, binary.name.encode())
        _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)

    def __call__(self, blocks: int, words: Sequence[int]) -> None:
        count = len(words) + len(_SCRATCH_POINTERS)
        values = (c_int64 * count)(*words, *_SCRATCH_POINTERS)
        first = ctypes.addressof(values)
        pointers = (c_void_p * count)(*range(first, first + ctypes.sizeof(values), ctypes.sizeof(c_int64)))
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        shape = blocks, 1, 1, self._threads, 1, 1
        _call("cuLaunchKernel", self._handle, *shape, self._shared_bytes, stream, pointers, None)
