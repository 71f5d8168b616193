"""Compiles LLVM IR for this machine and loads it into the process."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from lockstep import progress, store
from lockstep.native import symbols
from lockstep.native.fork import llvm_lock
from lockstep.native.ir import Module
from lockstep.spill import unmap_code

_OWN_SOURCE = Path(__file__).read_text(encoding="utf-8")
_WORTH_A_THREAD = 1 << 15  # characters of IR
_library_numbers = itertools.count()
_pools: list[ThreadPoolExecutor] = []  # of the thread that holds `llvm_lock`


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    @property
    def vector_bits(self) -> int:
        """AVX-512, AVX, or the 128 bits of NEON and SSE."""
        return 512 if self.has("avx512f") else 256 if self.has("avx") else 128

    def has(self, *features: str) -> bool:
        return any(f"+{feature}," in f"{self.features}," for feature in features)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bits < 512 else 32


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems don't say, and the CPU's name implies its features
        features = ""
    target = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
    if not target.is_arm:
        return target
    # LLVM takes SVE from the CPU's name even where the system has turned it off, and never reports bfloat16.
    corrections = ["-sve", "+bf16"] if torch.cpu.get_capabilities().get("bf16") else ["-sve"]
    return replace(target, features=",".join(filter(None, [features, *corrections])))


def _new_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    _machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)


def check() -> None:
    """Raises if this process can't make machine code and load it."""
    with llvm_lock:
        code = _machine(host()).emit_object(llvm.parse_assembly("define void @nothing() { ret void }"))
        builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol("nothing")
        builder.link(_engine(), f"lockstep{next(_library_numbers)}")


def _optimised(text: str, target: Target, context: Any = None) -> Any:
    """The generators vectorise and hoist for themselves, so a few clean-up passes are enough."""
    machine = _machine(target)
    parsed = llvm.parse_assembly(text, context)
    parsed.triple, parsed.data_layout = target.triple, str(machine.target_data)
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
    return parsed


def assembly(module: Module, target: Target) -> str:
    with llvm_lock:
        return str(_machine(target).emit_assembly(_optimised(str(module), target)))


def _emit_unlocked(parsed: Any, machine: Any) -> bytes:
    """llvmlite lets one thread at a time into LLVM, which needs no lock for a context and a machine of one's own."""
    functions, emit = llvm.ffi.lib, llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with machine, parsed, llvm.ffi.OutputString() as error:
        if not (buffer := getattr(emit, "_cfn", emit)(machine, parsed, 1, error)):
            raise RuntimeError(str(error))
        code = ctypes.string_at(functions.LLVMPY_GetBufferStart(buffer), functions.LLVMPY_GetBufferSize(buffer))
        functions.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@contextmanager
def in_parallel() -> Iterator[None]:
    """Large libraries made in this block are compiled on as many threads as torch uses, which end with it."""
    with llvm_lock, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        _pools.append(pool)
        try:
            yield
        finally:
            _pools.pop()


def _object_code(module: Module) -> Callable[[], bytes]:
    """The key is the IR itself and this file, which sets the passes. Addresses are filled in later, by linking."""
    text = str(module)
    key = store.key_of(repr((host(), llvm.llvm_version_info, llvmlite.__version__)), _OWN_SOURCE, text)
    if (stored := store.read(store.CODE, key)) is not None:
        return lambda: stored
    emit: Callable[[], bytes] = lambda: bytes(_machine(host()).emit_object(_optimised(text, host())))  # noqa: E731
    if _pools and len(text) >= _WORTH_A_THREAD and torch.get_num_threads() > 1:
        parsed = _optimised(text, host(), llvm.create_context())
        with suppress(RuntimeError):  # no thread can be started
            emit = _pools[-1].submit(_emit_unlocked, parsed, _new_machine(host())).result

    def finish() -> bytes:
        progress.show("generating machine code")
        store.write(store.CODE, key, code := emit())
        return code

    return finish


class Library:
    """A module's machine code, which stays loaded while this object lives. Asking for an address waits for it."""

    def __init__(self, module: Module) -> None:
        self._exports = list(module.functions)
        self._imports = {name: symbols.required(name) for name in module.declared if not name.startswith("llvm.")}
        self._loaded: Any = None
        with llvm_lock:
            self._code: Any = _object_code(module)

    def address(self, name: str) -> int:
        if self._loaded is None:
            with llvm_lock:
                self._loaded, self._code = self._loaded or self._link(), None
        return int(self._loaded[name])

    def _link(self) -> Any:
        builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(self._code())
        for name, address in self._imports.items():
            builder.import_symbol(name, address)
        for name in self._exports:
            builder.export_symbol(name)
        return builder.link(_engine(), f"lockstep{next(_library_numbers)}")


def release_pages() -> None:
    """Compiling leaves some 75 MB of LLVM's library in the process, and running needs none of it."""
    unmap_code(llvm.ffi.lib._handle)
