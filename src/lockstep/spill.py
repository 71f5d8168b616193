"""Gets memory out of the process: the contents of tensors into a temporary file, and idle pages back to the system."""

from __future__ import annotations

import ctypes
import mmap
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator

import torch

_CHUNK = 1 << 23  # bytes that pass through memory at a time
_LOADED, _WRITABLE = 1, 2  # of an ELF segment
_malloc_trim = getattr(ctypes.pythonapi, "malloc_trim", None)  # only glibc has this


def trim_heap() -> None:
    """The C library keeps freed blocks, and can't reuse one for an aligned tensor once small objects surround it."""
    if _malloc_trim:
        _malloc_trim(0)


def unmap_code(handle: int) -> None:
    """Drop a library's read-only pages, on Linux. They come back from the system's file cache when they are used."""
    if sys.platform != "linux":
        return
    # A library's handle starts with its address, which is that of its ELF header.
    base = ctypes.c_size_t.from_address(handle).value
    table, entry_size, entries = struct.unpack_from("=32xQ14xHH", ctypes.string_at(base, 64))
    for entry in range(base + table, base + table + entries * entry_size, entry_size):
        kind, flags, start, size = struct.unpack_from("=II8xQ8xQ", ctypes.string_at(entry, entry_size))
        first, end = -(-(base + start) // mmap.PAGESIZE), (base + start + size) // mmap.PAGESIZE
        if kind == _LOADED and not flags & _WRITABLE and first < end:
            pages = (ctypes.c_size_t(count * mmap.PAGESIZE) for count in (first, end - first))
            ctypes.pythonapi.madvise(*pages, mmap.MADV_DONTNEED)


class SpillFile:
    """The file has no name, and its space is free again once nothing refers to this object."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="lockstep-")  # noqa: SIM115
        self._lock = threading.Lock()  # autograd reads on a thread for each device

    def __del__(self) -> None:
        self._file.close()

    def write(self, storage: torch.UntypedStorage) -> int:
        """Returns where it starts."""
        with self._lock:
            start = self._file.seek(0, 2)
            try:
                for chunk in _chunks(storage):
                    self._file.write(chunk.to("cpu", copy=True).numpy().data)  # `numpy()` would fix its size for good
                self._file.flush()
            except OSError as error:
                what = "recording within a memory budget keeps tensors on disk, and TMPDIR chooses the folder"
                raise OSError(error.errno, f"{error.strerror}: {what}", tempfile.gettempdir()) from error
        return start

    def read(self, start: int, storage: torch.UntypedStorage) -> None:
        with self._lock:
            self._file.seek(start)
            for chunk in _chunks(storage):
                buffer = torch.empty_like(chunk, device="cpu")
                self._file.readinto(buffer.numpy().data)
                chunk.copy_(buffer)


def _chunks(storage: torch.UntypedStorage) -> Iterator[torch.Tensor]:
    return iter(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_CHUNK))
