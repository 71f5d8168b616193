"""Compiles source to a cubin. That needs no GPU, and Triton keeps the result in its own disk cache.

The source uses only Triton's built-in functions, so it compiles whether or not `TRITON_INTERPRET` is set.
"""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Mapping
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra.cuda import libdevice

from lockstep.kernels.triton import combines
from lockstep.kernels.triton.code import Binary, Source

_OPTIONS = {
    "enable_fp_fusion": False,  # a value that is computed twice must round the same way twice
    "enable_reflect_ftz": False,  # ATen keeps subnormal numbers
    "num_stages": 1,
}


def has_assembler() -> bool:
    try:
        return bool(triton.knobs.nvidia.ptxas)
    except (RuntimeError, OSError):
        return False


def define(source: Source, names: Mapping[str, Any]) -> Any:
    """The Python function for `source`, which sees `names`. Triton reads a function's text through `linecache`."""
    file = f"<lockstep {hashlib.sha256(source.text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source.text), None, source.text.splitlines(keepends=True), file)
    scope = {"__name__": __name__, "tl": tl, **names}
    exec(compile(source.text, file, "exec"), scope)
    return scope[source.name]


@cache
def _names() -> dict[str, Any]:
    found = {name: triton.JITFunction(each) for name, each in vars(combines).items() if name.startswith("combine_")}
    return found | {"libdevice": libdevice, "reduce": tl.reduce}


def cubin(source: Source, capability: int) -> Any:
    """A Triton `CompiledKernel`, for a `capability` such as 90."""
    function = triton.JITFunction(define(source, _names()))
    signature = dict.fromkeys(function.arg_names, "i64")
    options = _OPTIONS | {"num_warps": source.warps}
    return triton.compile(ASTSource(function, signature), GPUTarget("cuda", capability, 32), options)


def binary(source: Source, capability: int) -> Binary:
    kernel = cubin(source, capability)
    facts = kernel.metadata
    assert not facts.global_scratch_size, "a kernel needs scratch memory, which launches don't provide"
    return Binary(facts.name, kernel.asm["cubin"], facts.num_warps, facts.shared)
