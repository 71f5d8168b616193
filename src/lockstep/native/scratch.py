"""Scratch memory for generated routines, a block for each thread. A thread's stack may be too small to hold it.

The block asks for a huge page. Small pages fall unevenly on the sets of the second-level cache, and a product's panels
would then evict each other.
"""

from __future__ import annotations

import ctypes
import mmap
from functools import cache

from lockstep.native import jit, symbols
from lockstep.native.ir import I8, I32, I64, PTR, VOID, Function, Module, Reg, Type, Variable

_FIND = "thread_scratch"
_KEY = "lockstep_scratch_key"
_ALIGNMENT = 64
_HUGE_PAGE = 1 << 21
_MAPPED = 2 * _HUGE_PAGE  # so that a whole one lies inside
_PART = 1 << 19  # bytes: one for a routine, and one for the product that it calls


class Scratch:
    """Hands out parts of the block to one function. `inner` is for one that is called by another that uses it."""

    def __init__(self, f: Function, inner: bool = False) -> None:
        if _FIND not in f.module.functions:
            _write_find(f.module)
        block = Variable(f.call(_FIND, PTR))
        with f.when(_is_null(block.get())):  # out of memory, so the stack is the only hope
            block.set(f.emit(PTR, f"alloca i8, i64 {2 * _PART}, align {_ALIGNMENT}"))
        self._start, self._used = block.get().at(I8, inner * _PART), 0

    def take(self, element: Type, count: int) -> Reg:
        start = self._used
        self._used += -(-count * element.bits // 8 // _ALIGNMENT) * _ALIGNMENT
        assert self._used <= _PART
        return self._start.at(I8, start)


def _is_null(pointer: Reg) -> Reg:
    return pointer.cast("ptrtoint", I64).test("eq", 0)


def _write_find(module: Module) -> None:
    f = module.function(_FIND, PTR)
    if _key() is None:
        f.leave(0)
        return
    module.declare(_KEY, PTR, ())  # the linker gives its address, so that the code can be cached
    key = Reg(f, f"@{_KEY}", PTR).load(I32)
    mapping = Variable(f.call("pthread_getspecific", PTR, key))
    with f.when(_is_null(mapping.get())):
        settings = (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        words = f.constant(0, PTR), f.constant(_MAPPED), *(f.constant(each, I32) for each in settings), f.constant(0)
        mapping.set(f.call("mmap", PTR, *words))
        with f.when(mapping.get().cast("ptrtoint", I64).test("eq", -1)):
            f.leave(0)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            f.call("madvise", I32, mapping.get(), f.constant(_MAPPED), f.constant(mmap.MADV_HUGEPAGE, I32))
        f.call("pthread_setspecific", I32, key, mapping.get())
    f.leave(mapping.get().at(I8, -mapping.get().cast("ptrtoint", I64) & (_HUGE_PAGE - 1)))


@cache
def _unmapper() -> jit.Library:
    f = (module := Module()).function("unmap", VOID, PTR)
    f.call("munmap", I32, f.parameters[0], f.constant(_MAPPED))
    return jit.Library(module)


@cache
def _key() -> ctypes.c_uint64 | None:
    """A POSIX key for thread-specific data. A thread's block is freed when the thread ends."""
    create, key = symbols.address("pthread_key_create"), ctypes.c_uint64()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    if create is None or call(create)(ctypes.byref(key), _unmapper().address("unmap")):
        return None
    symbols.define(_KEY, key)
    return key
