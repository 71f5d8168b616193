"""Memory that outlives a call, so that a steady step allocates nothing large: fresh pages cost more than the work."""

from __future__ import annotations

import ctypes
import gc
import mmap
import threading
from contextlib import suppress
from typing import Any

import torch

from lockstep import torch_private
from lockstep.graph.ir import View

_HUGE_PAGE = 1 << 21
_WORTH_POOLING = 1 << 16
_SMALL = 1 << 12
_MOST_SLACK = 8
_GENERATIONS = 2  # a result often lives until the next call has returned its successor


class Arena:
    """Scratch memory for one running program at a time."""

    def __init__(self, size: int) -> None:
        self.size = -(-max(size, 1) // _HUGE_PAGE) * _HUGE_PAGE
        if hasattr(mmap, "MAP_PRIVATE"):  # a shared mapping would also be shared with forked children
            pages = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE)
        else:
            pages = mmap.mmap(-1, self.size)
        with suppress(AttributeError, OSError):  # only Linux has huge pages on request
            pages.madvise(mmap.MADV_HUGEPAGE)
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self.address = self.bytes.data_ptr()


_pool_lock = threading.Lock()
_idle: list[Arena] = []


def borrow_arena(size: int) -> Arena:
    """All programs share the arenas. There are as many as calls have ever been running at once."""
    try:
        arena = _idle.pop()
    except IndexError:
        return Arena(size)
    return arena if arena.size >= size else Arena(size)


return_arena = _idle.append
free_arenas = _idle.clear


class ResultPool:
    """Makes one of a program's outputs, on the memory of an earlier one if nothing refers to that any more."""

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._example: tuple[View | None, Any] = None, None  # for a small result, since `empty_like` is the quickest

    def take(self, view: View) -> torch.Tensor:
        known, example = self._example
        if known is view:
            return torch.empty_like(example)
        value = view.value
        if value.nbytes < _WORTH_POOLING or torch.is_inference_mode_enabled():
            result = torch.empty_strided(view.shape, view.strides, dtype=value.dtype, device=value.device)
            if value.nbytes <= _SMALL and (example := torch.empty_like(result)).stride() == view.strides:
                self._example = view, example
            return result
        with _pool_lock:
            free = next((each for each in self._kept if torch_private.storage_users(each) == 1), None)
            # Where sizes vary, a result may have more memory than it needs, but only so much more.
            if free is None or not value.size <= len(free) <= _MOST_SLACK * value.size:
                others = [each for each in self._kept if each is not free]
                free = torch.empty(value.size, dtype=value.dtype, device=value.device)
                self._kept = [*others, free][-_GENERATIONS:]
            return free.as_strided(view.shape, view.strides).data


def return_freed_pages() -> None:
    """The C library keeps what the recorded steps and the compiler freed, and compiled steps will not reuse it."""
    gc.collect(1)  # their tensors may be in reference cycles, which are all recent
    with suppress(AttributeError, OSError, TypeError):  # only glibc has this
        ctypes.CDLL(None).malloc_trim(0)
