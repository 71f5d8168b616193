"""Scratch memory for generated routines, a block for each thread. A thread's stack may be too small to hold it."""

from __future__ import annotations

import ctypes
from functools import cache

from lockstep.native import symbols
from lockstep.native.ir import I8, I32, I64, PTR, Function, Module, Reg, Type, Variable

_FIND = "thread_scratch"
_KEY = "lockstep_scratch_key"
_ALIGNMENT = 64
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
    with f.when(~_is_null(known := f.call("pthread_getspecific", PTR, key))):
        f.leave(known)
    block = f.call("aligned_alloc", PTR, f.constant(_ALIGNMENT), f.constant(2 * _PART))
    f.call("pthread_setspecific", I32, key, block)
    f.leave(block)


@cache
def _key() -> ctypes.c_uint64 | None:
    """A POSIX key for thread-specific data. A thread's block is freed when the thread ends."""
    create, key = symbols.address("pthread_key_create"), ctypes.c_uint64()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    if create is None or call(create)(ctypes.byref(key), symbols.address("free")):
        return None
    symbols.define(_KEY, key)
    return key
