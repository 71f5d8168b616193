"""Compiles kernels and the fixed routines, and shares them between programs for as long as one uses them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch

from lockstep import progress
from lockstep.errors import Unsupported
from lockstep.fuse.ir import Kernel
from lockstep.fuse.text import kernel_name
from lockstep.kernels.cpu import attention as attention_routines
from lockstep.kernels.cpu import blas, blocks, products, thin, twister
from lockstep.kernels.cpu import partition as partition_routine
from lockstep.kernels.cpu import recurrence as recurrence_routine
from lockstep.kernels.cpu.elements import IN_REGISTERS
from lockstep.kernels.cpu.generate import generate
from lockstep.kernels.cpu.panels import Tiling
from lockstep.kernels.cpu.schedule import Schedule
from lockstep.native import fields, jit
from lockstep.native.fork import llvm_lock
from lockstep.native.ir import I32, I64, PTR, VOID, Module
from lockstep.native.tensors import int64_array
from lockstep.passes.emitter import Abilities


@dataclass(frozen=True, eq=False)
class Routine:
    """A function `(first unit, end unit, arguments)`, which stays loaded while this object lives."""

    library: jit.Library
    name: str

    @cached_property
    def address(self) -> int:
        return self.library.address(self.name)


@dataclass(frozen=True, eq=False)
class CompiledKernel(Routine):
    schedule: Schedule


_LARGEST_REWRITE = 1 << 16  # bytes
_MODULE_LINES = 2000  # of IR. Several modules can be compiled at once

_kernels: WeakValueDictionary[tuple[Kernel, int], CompiledKernel] = WeakValueDictionary()


def vector_bits() -> int:
    return jit.host().vector_bits


def multiplies_pairs() -> bool:
    return jit.host().has("avx512bf16")


def abilities() -> Abilities:
    """A 16-bit product stays a library call only where the CPU has instructions for it that `products` doesn't use."""
    instructions = {torch.bfloat16: ("amx-bf16", "bf16"), torch.float16: ("avx512fp16",)}
    has_onednn = torch.backends.mkldnn.is_available()  # PyTorch for macOS has none, and so no fast 16-bit products
    widened = tuple(dtype for dtype, features in instructions.items() if not (has_onednn and jit.host().has(*features)))
    return Abilities(
        True,
        widened,
        paired=(torch.bfloat16,) if multiplies_pairs() else (),
        rounds_scalars=True,
        exact_exponents=_eager_has_exact_exponents(),
        writes_parts=True,
        searches=True,
        largest_rewrite=_LARGEST_REWRITE,
        few_rows=thin.MOST_ROWS,
    )


@cache
def _eager_has_exact_exponents() -> bool:
    """As it does in PyTorch 2.16. Before, only the elements after the last whole vector had them."""
    bases = torch.full((256,), 2.0**62, dtype=torch.float32, device="cpu")
    return torch.equal(bases**1.7, (bases.double() ** 1.7).float())


def compile_kernels(kernels: Iterable[Kernel]) -> dict[Kernel, CompiledKernel]:
    bits = vector_bits()
    with llvm_lock:
        found = {kernel: _kernels.get((kernel, bits)) for kernel in dict.fromkeys(kernels)}
        compiled = {kernel: routine for kernel, routine in found.items() if routine is not None}
        missing = [Schedule(kernel) for kernel in found if kernel not in compiled]
        while missing:
            progress.show(f"writing kernels, {len(missing)} to go")
            module, written = Module(), []
            while missing and module.lines() < _MODULE_LINES:
                written.append(schedule := missing.pop())
                generate(module, kernel_name(schedule.kernel), schedule, bits)
            library = jit.Library(module)
            for schedule in written:
                routine = CompiledKernel(library, kernel_name(schedule.kernel), schedule)
                compiled[schedule.kernel] = _kernels[schedule.kernel, bits] = routine
    return compiled


def _fixed(name: str, write: Callable[[Module], None]) -> Routine:
    module = Module()
    write(module)
    return Routine(jit.Library(module), name)


@cache
def matmul(dtype: torch.dtype) -> Routine:
    return _fixed(blas.routine_name(dtype), lambda module: blas.write(module, dtype))


@cache
def _product(tiling: Tiling) -> Routine:
    def write(module: Module) -> None:
        blocks.write(module, tiling)
        products.write(module, tiling)

    return _fixed(products.NAME, write)


def product(dtype: torch.dtype, left: torch.dtype | None = None) -> Routine:
    """A tile's sums fill three quarters of the vector registers. `dtype` is the right operand's."""
    element, rows = IN_REGISTERS[dtype], jit.host().vector_registers * 3 // 8
    pairing = 2 if left is torch.bfloat16 else 1
    return _product(Tiling(element, vector_bits() // element.bits, rows, dtype, pairing, jit.host().is_arm))


@cache
def _attention(dtype: torch.dtype, bits: int) -> Routine:
    return _fixed(attention_routines.FORWARD, lambda module: attention_routines.write(module, dtype, bits))


def start_attention(dtype: torch.dtype) -> None:
    """These two take longest, so they should be the first to start in `jit.in_parallel`."""
    _attention(dtype, vector_bits())
    product(dtype)


def attention(dtype: torch.dtype, backward: bool) -> int:
    library = _attention(dtype, vector_bits()).library
    return library.address(attention_routines.BACKWARD if backward else attention_routines.FORWARD)


@cache
def _recurrence(*choices: Any) -> Routine:
    return _fixed(recurrence_routine.NAME, lambda module: recurrence_routine.write(module, *choices))


def recurrence(cell: str, backward: bool, dtype: torch.dtype) -> Routine:
    return _recurrence(cell, backward, dtype, vector_bits(), jit.host().vector_registers)


@cache
def partition() -> Routine:
    return _fixed(partition_routine.NAME, partition_routine.write)


@cache
def poison() -> Routine:
    """Its arguments are an address and a number of bytes. With every bit set, any float is a NaN."""

    def write(module: Module) -> None:
        f = module.function("poison", VOID, I64, I64, PTR)
        f.call("memset", PTR, f.parameters[2].load(PTR), f.constant(0xFF, I32), f.parameters[2].load(I64, 1))

    return _fixed("poison", write)


@cache
def packed_bernoulli() -> Routine:
    return _fixed(twister.NAME, lambda module: twister.write(module, vector_bits(), packed=True))


@cache
def bernoulli() -> Routine | None:
    """None where this build of PyTorch draws its masks another way."""
    generator = torch.Generator().manual_seed(1)
    try:
        parts = fields.generator_parts(generator)
        routine = _fixed(twister.NAME, lambda module: twister.write(module, vector_bits()))
    except Unsupported:
        return None
    torch.empty(3, dtype=torch.float32, device="cpu").uniform_(generator=generator)  # so that pairs straddle blocks
    state, mask = generator.get_state(), torch.empty(1000, dtype=torch.bool, device="cpu")
    arguments = int64_array([*parts, mask.data_ptr(), len(mask), twister.threshold(0.7)])
    ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(routine.address)(0, 1, arguments)
    state, generator = generator.get_state(), generator.set_state(state)
    expected = torch.empty(len(mask), dtype=torch.float32, device="cpu").bernoulli_(0.7, generator=generator)
    return routine if torch.equal(mask, expected.bool()) and torch.equal(state, generator.get_state()) else None
