"""Compiles LLVM IR for this machine and loads it into the process."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from lockstep import store
from lockstep.errors import Unsupported
from lockstep.native import symbols
from lockstep.native.fork import llvm_lock
from lockstep.native.ir import Module

_OWN_SOURCE = Path(__file__).read_text(encoding="utf-8")
_library_numbers = itertools.count()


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
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bits < 512 else 32


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # some systems don't say, and the CPU's name implies its features
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@cache
def _engine() -> Any:
    _machine(host())
    return llvm.create_lljit_compiler(use_jit_link=True)


def _optimised(module: Module, target: Target) -> Any:
    """The generators vectorise and hoist for themselves, so a few clean-up passes are enough."""
    machine = _machine(target)
    parsed = llvm.parse_assembly(str(module))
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
        return str(_machine(target).emit_assembly(_optimised(module, target)))


def _object_code(module: Module) -> bytes:
    """The key is the IR itself and this file, which sets the passes. Addresses are filled in later, by linking."""
    key = store.key_of(repr((host(), llvm.llvm_version_info, llvmlite.__version__)), _OWN_SOURCE, str(module))
    code = store.read(store.CODE, key)
    if code is None:
        code = bytes(_machine(host()).emit_object(_optimised(module, host())))
        store.write(store.CODE, key, code)
    return code


class Library:
    """A module's machine code, which stays loaded while this object lives."""

    def __init__(self, module: Module) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name in module.declared:
            if not name.startswith("llvm."):
                found = symbols.address(name)
                if found is None:
                    raise Unsupported(f"this build of PyTorch doesn't export {name}")
                builder.import_symbol(name, found)
        for name in module.functions:
            builder.export_symbol(name)
        with llvm_lock:
            builder.add_object_img(_object_code(module))
            self._loaded = builder.link(_engine(), f"lockstep{next(_library_numbers)}")

    def address(self, name: str) -> int:
        return int(self._loaded[name])
