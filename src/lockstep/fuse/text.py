"""Names and prints kernels and launches."""

from __future__ import annotations

import hashlib
from functools import lru_cache

from lockstep.fuse.ir import Instruction, Kernel, Launch
from lockstep.graph.ir import Graph
from lockstep.graph.loops import MATH_OPS
from lockstep.graph.text import Names

_NOTABLE = MATH_OPS | {"reduce", "accumulate", "scatter", "check"}


@lru_cache(maxsize=4096)
def kernel_name(kernel: Kernel) -> str:
    """What stands out in the kernel, and a digest of all of it."""
    notable = list(dict.fromkeys(instruction.op for instruction in kernel.body if instruction.op in _NOTABLE))
    return "_".join([*(notable[:4] or ["map"]), hashlib.sha256(repr(kernel).encode()).hexdigest()[:10]])


def _instruction_text(number: int, instruction: Instruction) -> str:
    parts = [instruction.op, instruction.detail, *(f"%{arg}" for arg in instruction.args)]
    if instruction.buffer >= 0:
        parts.append(f"#{instruction.buffer}")
    if instruction.strides:
        parts.append(f"by {','.join(map(str, instruction.strides))}")
    return f"    %{number}: {str(instruction.dtype).removeprefix('torch.')} = {' '.join(filter(None, parts))}"


def kernel_text(kernel: Kernel) -> str:
    header = f"kernel {kernel_name(kernel)}: rows {['n', *kernel.outer]} of {list(kernel.inner)}".replace("'", "")
    return "\n".join([header, *(_instruction_text(*numbered) for numbered in enumerate(kernel.body))])


def fused_text(graph: Graph) -> str:
    names, lines = Names(graph), []
    nodes = (*graph.nodes, *graph.undo.values())
    for place, node in enumerate(nodes):
        lines += ["if the program fails, in reverse order:"] if place == len(graph.nodes) else []
        if isinstance(node, Launch):
            buffers = ", ".join(names.text(value) + (f"+{offset}" if offset else "") for value, offset in node.buffers)
            call = f"{kernel_name(node.kernel)}(n={', '.join(map(str, (node.length, *node.sizes)))}, {buffers})"
            lines.append(f"{', '.join(map(names.text, node.defines)) or '_'} = {call}  # {node.where}")
        else:
            lines.append(names.node(node))
    kernels = dict.fromkeys(node.kernel for node in nodes if isinstance(node, Launch))
    return "\n".join([*lines, *names.ending(graph), *(f"\n{kernel_text(kernel)}" for kernel in kernels)])
