"""Finds hooks on the gradient accumulators of leaf tensors, quickly enough for a guard on every parameter.

A tensor holds its accumulator weakly, and Python can only ask for one by creating it. So native code follows the
pointers, whose places are found by watching a tensor made for that.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported

_WORD = 8
_RECORD_WORDS, _NODE_WORDS = 12, 44  # fewer than the objects have, and enough to reach the fields


def any_accumulator_has_hooks(leaves: list[torch.Tensor]) -> bool:
    find = _finder()
    start = 0
    while (start := find(leaves, start)) >= 0:
        if leaves[start].requires_grad and _has_python_hooks(_accumulator(leaves[start])):
            return True
        start += 1
    return False


def _accumulator(leaf: torch.Tensor) -> Any:
    with torch.inference_mode(False):
        return torch.autograd.graph.get_gradient_edge(leaf).node


def _has_python_hooks(node: Any) -> bool:
    """A node's Python hooks can't be listed, but the handle of a new one leads to the rest."""
    for register in (node.register_hook, node.register_prehook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _words(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _newly_set(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [place for place, (old, new) in enumerate(zip(before, after, strict=True)) if new and not old]


def _layout(record_offset: int) -> tuple[list[int], list[int]]:
    """The words of the weak pointer in autograd's record of a tensor, and of the node's two lists of hooks.

    The pointer is the node's address, perhaps followed by that of a block of counts. Either way the last address has
    the count of strong references one word after it.
    """
    with torch.inference_mode(False):
        leaf = torch.empty(1, dtype=torch.float32, device="cpu", requires_grad=True)
    (record,) = _words(torch_private.implementation_address(leaf) + record_offset, 1)
    empty, node = _words(record, _RECORD_WORDS), _accumulator(leaf)
    filled, lists = _words(record, _RECORD_WORDS), []
    pointer = _newly_set(empty, filled)
    if len(pointer) not in (1, 2):
        raise Unsupported("")
    for register in (node.register_prehook, node.register_hook):
        before = _words(filled[pointer[0]], _NODE_WORDS)
        register(print)
        after = _words(filled[pointer[0]], _NODE_WORDS)
        lists += [at for at in _newly_set(before, after) if after[at + 1 : at + 2] == [after[at] + _WORD]]
    count = ctypes.c_uint32.from_address(filled[pointer[-1]] + _WORD)
    was_alive = count.value > 0
    del node, register
    if len(lists) != 2 or not was_alive or count.value:
        raise Unsupported("")
    return pointer, lists


@cache
def _finder() -> Callable[[list[torch.Tensor], int], int]:
    """Gives the first index from `start` on whose tensor has a live accumulator that has ever had a hook, or -1."""
    from lockstep.native import fields
    from lockstep.native.ir import I8, I32, I64, PTR, Module
    from lockstep.native.jit import Library

    try:
        handle, record_offset = fields.handle(), fields.autograd()
        pointer, lists = _layout(record_offset)
    except Unsupported:  # in a layout that is not known, every tensor has to be asked
        return lambda leaves, start: start if start < len(leaves) else -1
    module = Module()
    f = module.function("find", I64, PTR, I64)
    leaves, start = f.parameters
    with f.loop(start, f.call("PyList_Size", I64, leaves)) as index:
        place = f.call("PyList_GetItem", PTR, leaves, index).at(I8, handle).load(PTR).at(I8, record_offset)
        with f.when(place.load(I64).test("ne", 0)), f.when(place.load(PTR).load(I64, pointer[0]).test("ne", 0)):
            node, counts = (place.load(PTR).load(PTR, word) for word in (pointer[0], pointer[-1]))
            with (
                f.when(counts.at(I8, _WORD).load(I32).test("ne", 0)),
                f.when((node.load(I64, lists[0]) | node.load(I64, lists[1])).test("ne", 0)),
            ):
                f.leave(index)
    f.leave(-1)
    library = Library(module)
    find: Any = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)(library.address("find"))
    find.library = library  # which owns the code
    return find
