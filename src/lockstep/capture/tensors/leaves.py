"""Finds hooks on leaves' gradient accumulators, and unusual `grad_dtype`s, quickly enough to guard every parameter.

A tensor holds its accumulator weakly, and Python can only ask for one by creating it. So native code reads autograd's
record of each tensor, whose fields are found by watching a tensor made for that. Python then looks at the few suspects.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.native import fields

_WORD = 8
# Fewer than the objects have, and enough to reach the fields.
_RECORD_WORDS, _NODE_WORDS = 12, 44

Finder = Callable[[list[torch.Tensor], int], int]
"""Gives the index of the first suspect from `start` on, or -1."""


def any_accumulator_has_hooks(leaves: list[torch.Tensor]) -> bool:
    return _any_suspect(_finder(), leaves, _accumulator_has_hooks)


def any_has_another_grad_dtype(leaves: list[torch.Tensor]) -> bool:
    return _any_suspect(_grad_dtype_finder(), leaves, _has_another_grad_dtype)


def _any_suspect(find: Finder, leaves: list[torch.Tensor], test: Callable[[torch.Tensor], bool]) -> bool:
    index = find(leaves, 0)
    while index >= 0 and not test(leaves[index]):
        index = find(leaves, index + 1)
    return index >= 0


def _has_another_grad_dtype(leaf: torch.Tensor) -> bool:
    return leaf.grad_dtype is not leaf.dtype


def _accumulator_has_hooks(leaf: torch.Tensor) -> bool:
    return leaf.requires_grad and _has_python_hooks(_accumulator(leaf))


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


def _grad_dtype_flags(record_offset: int) -> list[int]:
    """The bytes of autograd's record that say that `grad_dtype` has been set to a dtype, and that it is None."""
    flags = []
    for dtype in (torch.float64, None):
        with torch.inference_mode(False):
            leaf = torch.empty(1, dtype=torch.float32, device="cpu", requires_grad=True)
        (record,) = _words(torch_private.implementation_address(leaf) + record_offset, 1)
        before = ctypes.string_at(record, fields.RECORD_BYTES)
        leaf.grad_dtype = dtype
        pairs = zip(before, ctypes.string_at(record, fields.RECORD_BYTES), strict=True)
        raised = [place for place, pair in enumerate(pairs) if pair == (0, 1)]
        if len(raised) != 1:
            raise Unsupported("")
        flags += raised
    return flags


@cache
def _finder() -> Finder:
    """Its suspects have a live accumulator that has ever had a hook."""
    from lockstep.native.ir import I8, I32, I64, PTR

    def write(record: Any, record_offset: int, suspect: Callable[[], None]) -> None:
        f, (pointer, lists) = record.function, _layout(record_offset)
        with f.when(record.load(I64, pointer[0]).test("ne", 0)):
            node, counts = (record.load(PTR, word) for word in (pointer[0], pointer[-1]))
            with (
                f.when(counts.at(I8, _WORD).load(I32).test("ne", 0)),
                f.when((node.load(I64, lists[0]) | node.load(I64, lists[1])).test("ne", 0)),
            ):
                suspect()

    return _native_finder(write)


@cache
def _grad_dtype_finder() -> Finder:
    from lockstep.native.ir import I8

    def write(record: Any, record_offset: int, suspect: Callable[[], None]) -> None:
        first, second = (record.load(I8, place) for place in _grad_dtype_flags(record_offset))
        with record.function.when((first | second).test("ne", 0)):
            suspect()

    return _native_finder(write)


def _native_finder(write: Callable[[Any, int, Callable[[], None]], None]) -> Finder:
    """`write` writes the test on one record."""
    from lockstep.native.callables import builtins_of
    from lockstep.native.ir import I8, I64, PTR, Module

    module = Module()
    f = module.function("find", I64, PTR, I64)
    leaves, start = f.parameters
    try:
        with f.loop(start, f.call("PyList_Size", I64, leaves)) as index:
            tensor = f.call("PyList_GetItem", PTR, leaves, index).at(I8, fields.handle()).load(PTR)
            place = tensor.at(I8, fields.autograd())
            with f.when(place.load(I64).test("ne", 0)):
                write(place.load(PTR), fields.autograd(), lambda: f.leave(index))
    except Unsupported:  # in a layout that is not known, every tensor has to be asked
        return lambda leaves, start: start if start < len(leaves) else -1
    f.leave(-1)
    return builtins_of(module)["find"]
