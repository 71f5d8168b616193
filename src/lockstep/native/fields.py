"""Finds where this build of PyTorch keeps what its C interface doesn't give, by looking at tensors made for that."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported

_UNKNOWN = "this build of PyTorch lays out its tensors in an unknown way"
FIRST_FIELD = 16  # of a counted C++ object, after its table of methods and its counts
RECORD_BYTES = 168  # fewer than autograd keeps for a tensor, and enough to reach its fields
INLINE_DIMS = 5  # a tensor with more keeps its sizes and strides elsewhere
_MUTEX_BYTES = 40  # at least


def _word_in_object(tensor: torch.Tensor, value: int) -> int:
    for offset in range(object.__basicsize__, torch.Tensor.__basicsize__, 8):
        if ctypes.c_int64.from_address(id(tensor) + offset).value == value:
            return offset
    raise Unsupported(_UNKNOWN)


@cache
def handle() -> int:
    """Where a Python tensor keeps its `at::Tensor`, whose address is the C interface's handle."""
    tensor = torch.empty(0, device="cpu")
    return _word_in_object(tensor, torch_private.implementation_address(tensor))


@cache
def hooks(name: str) -> int:
    """Where a Python tensor keeps one of `torch_private.TENSOR_HOOKS`."""
    with torch.inference_mode(False):
        tensor, table = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True), dict[int, object]()
    setattr(tensor, name, table)
    return _word_in_object(tensor, id(table))


def _read(offset: int, tensor: torch.Tensor) -> int:
    return ctypes.c_uint64.from_address(torch_private.implementation_address(tensor) + offset).value


def _word_in_implementation(matches: Callable[[Callable[[torch.Tensor], int]], bool]) -> int:
    """The first that `matches`, which is given a function to read it."""
    for offset in range(0, 192, 8):
        if matches(partial(_read, offset)):
            return offset
    raise Unsupported(_UNKNOWN)


@cache
def dispatch_keys() -> int:
    plain = torch.empty(0, dtype=torch.complex64, device="cpu")
    examples = (plain, plain.conj())
    return _word_in_implementation(lambda read: all(read(t) == torch_private.dispatch_bits(t) for t in examples))


@cache
def description() -> range:
    """The bytes from a tensor's number of dimensions to its dispatch keys.

    They hold its dtype, and up to `INLINE_DIMS` sizes and strides.
    """
    shape, strides = (2, 3, 4, 5, 6), (7, 8, 9, 10, 11)
    examples = [torch.empty_strided(shape, strides, dtype=dtype, device="cpu") for dtype in (torch.int8, torch.uint8)]
    first, second = (
        ctypes.string_at(torch_private.implementation_address(each), dispatch_keys() + 8) for each in examples
    )
    start = first.find(struct.pack("=11q", INLINE_DIMS, *shape, *strides))
    if start < 0 or first[start:] == second[start:]:
        raise Unsupported(_UNKNOWN)
    return range(start, len(first))


@cache
def autograd() -> int:
    """Where the pointer to autograd's record is. A tensor with none is a leaf that doesn't require grad."""

    def is_set_by_autograd(read: Callable[[torch.Tensor], int]) -> bool:
        tensor = torch.empty(0, dtype=torch.float32, device="cpu")
        return read(tensor) == 0 and read(tensor.requires_grad_()) != 0

    with torch.inference_mode(False):
        return _word_in_implementation(is_set_by_autograd)


class Record(NamedTuple):
    """Where autograd's record of a tensor keeps three fields, and two words that say that it is nothing special."""

    grad: int
    grad_fn: int
    requires_grad: int
    no_grad: int  # what `grad` holds for None
    methods: int  # its first word, unless the tensor is a view


@cache
def record() -> Record:
    def contents(tensor: torch.Tensor) -> bytes:
        return ctypes.string_at(_read(autograd(), tensor), RECORD_BYTES)

    def words(tensor: torch.Tensor) -> dict[int, int]:
        return {8 * place: word for place, word in enumerate(memoryview(contents(tensor)).cast("q"))}

    with torch.inference_mode(False), torch.enable_grad():
        leaf, grad = (torch.empty(1, dtype=torch.float32, device="cpu", requires_grad=each) for each in (True, False))
        empty, tracked, untracked = words(leaf), contents(leaf), contents(leaf.requires_grad_(False))
        leaf.grad = grad
        grads = [at for at, word in words(leaf).items() if word == torch_private.implementation_address(grad)]
        flags = [at for at, pair in enumerate(zip(tracked, untracked, strict=True)) if pair == (1, 0)]
        before, view = words(leaf), leaf.view(1)
        after = words(leaf.add_(grad.clone().requires_grad_()))
    histories = [at for at, word in after.items() if word and not before[at]]
    if len(grads) != 1 or len(flags) != 1 or not histories or words(view)[0] == empty[0]:
        raise Unsupported(_UNKNOWN)
    return Record(grads[0], histories[0], flags[0], empty[grads[0]], empty[0])


def is_resizable(tensor: torch.Tensor) -> bool:
    """Asking the storage would make a Python object for it, which then counts among its users for good."""
    return ctypes.c_bool.from_address(torch_private.storage_id(tensor) + _resizable()).value


@cache
def _resizable() -> int:
    tensor = torch.empty(1, dtype=torch.float32, device="cpu")
    before = ctypes.string_at(torch_private.storage_id(tensor), 80)
    tensor.numpy()
    after = ctypes.string_at(torch_private.storage_id(tensor), 80)
    cleared = [place for place in range(FIRST_FIELD, 80) if (before[place], after[place]) == (1, 0)]
    if len(cleared) != 1:
        raise Unsupported(_UNKNOWN)
    return cleared[0]


def generator_parts(generator: torch.Generator) -> tuple[int, int]:
    """The addresses of a CPU generator's mutex and of its Mersenne Twister."""
    start = torch_private.generator_address(generator)
    return start + FIRST_FIELD, start + _twister()


@cache
def _twister() -> int:
    """It starts with the seed, and follows the mutex. The rest is a count, a flag, a position and the seed again."""
    generator = torch.Generator().manual_seed(seed := 0x1234_5678_9ABC_DEF1)
    found = ctypes.string_at(torch_private.generator_address(generator), 160)
    offset = found.find(struct.pack("=qi?", seed, 1, True))
    if offset < FIRST_FIELD + _MUTEX_BYTES or found[offset + 16 : offset + 24] != struct.pack("=II", 0, seed % 2**32):
        raise Unsupported(_UNKNOWN)
    return offset


@cache
def version_counter() -> int:
    """Where the pointer to it is, which `detach` shares and `.data` doesn't. The count is its `FIRST_FIELD`."""
    with torch.inference_mode(False):
        tensor = torch.empty(1, dtype=torch.float32, device="cpu")
        offset = _word_in_implementation(lambda read: read(tensor) == read(tensor.detach()) != read(tensor.data))
        torch_private.bump_versions([tensor] * 77)
    if ctypes.c_uint32.from_address(_read(offset, tensor) + FIRST_FIELD).value != torch_private.version_of(tensor):
        raise Unsupported(_UNKNOWN)
    return offset
