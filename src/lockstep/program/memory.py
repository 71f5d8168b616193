"""Memory that outlives a call, so that a steady step allocates nothing large: fresh pages cost more than the work."""

from __future__ import annotations

import mmap
from contextlib import suppress

import torch

from lockstep import torch_private
from lockstep.graph.ir import View

_HUGE_PAGE = 1 << 21
_WORTH_POOLING = 1 << 16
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

    def __init__(self, view: View) -> None:
        self._view = view
        self._kept: list[torch.Tensor] | None = [] if view.value.nbytes >= _WORTH_POOLING else None

    def take(self) -> torch.Tensor:
        view, kept = self._view, self._kept
        if kept is None or torch.is_inference_mode_enabled():
            return torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=view.value.device)
        for _ in range(len(kept)):
            with suppress(IndexError):  # taking it out of the list keeps other threads from taking it too
                tensor = kept.pop(0)
                result = tensor.data if torch_private.storage_users(tensor) == 1 else None
                kept.append(tensor)
                if result is not None:
                    return result
        tensor = torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=view.value.device)
        result = tensor.data
        kept[:] = [*kept, tensor][-_GENERATIONS:]
        return result
