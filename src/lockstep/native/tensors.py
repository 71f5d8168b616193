"""Reads lists of tensors natively, through PyTorch's stable C interface: thousands take microseconds."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Unsupported
from lockstep.native import symbols
from lockstep.native.ir import I8, I32, I64, PTR, VOID, Function, Module, Reg, Type, Variable
from lockstep.native.jit import Library
from lockstep.trace.ir import TensorType

OVERLAP = "a tensor that the step writes in place shares memory with another of its inputs"

_REQUIRES_GRAD, _IS_LEAF = ctypes.py_object("requires_grad"), ctypes.py_object("is_leaf")


def int64_array(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values)).from_buffer_copy(array("q", values))


class TensorChecker:
    """Compares a list of plain, strided tensors with `types` and `leaves`. Returns the first index that differs, or -1.

    A tensor whose memory doesn't hold its values, such as a lazy conjugate, always differs. So does one made in
    inference mode, unless its entry in `inference` allows that.
    """

    def __init__(self, types: Sequence[TensorType], leaves: Sequence[bool], inference: Sequence[bool]) -> None:
        words, tracked = [len(types)], torch_private.tracking_bit()
        for kind, leaf, allowed in zip(types, leaves, inference, strict=True):
            device = kind.device
            words += [0 if allowed else tracked, kind.requires_grad or not leaf, id(kind.requires_grad), id(leaf)]
            words += [dtype_code(kind.dtype), _device_code(device.type), -1 if device.index is None else device.index]
            words += [len(kind.shape), *kind.shape, *kind.strides]
        self._expected = int64_array(words)
        self._check = _routines()["check"]

    def __call__(self, tensors: list[torch.Tensor]) -> int:
        return self._check(ctypes.py_object(tensors), self._expected, _REQUIRES_GRAD, _IS_LEAF)


class Binder:
    """Reads tensors' addresses, and checks that those which a program writes overlap no other.

    The tensors' order in memory hardly changes between calls, so it is kept, and sorting it again is one pass.
    """

    def __init__(self, sizes: Sequence[int], written: Sequence[bool]) -> None:
        watched = [position for position, size in enumerate(sizes) if size] if any(written) else []
        self._count = len(sizes)
        self._extents = int64_array([len(watched), *(w for p in watched for w in (p, sizes[p], written[p]))])
        self._bind, self._extents_address = _routines()["bind"], ctypes.addressof(self._extents)

    def new_table(self) -> ctypes.Array[ctypes.c_int64]:
        return int64_array([0] * self._count)

    def bind(self, tensors: list[torch.Tensor], table: Any) -> bool:
        """Write an address for each tensor to `table`. There may be more tensors than sizes. False on an overlap."""
        return self._bind(tensors, table, self._extents_address) != 0


@cache
def dtype_code(dtype: torch.dtype) -> int:
    return _ask("aoti_torch_get_dtype", torch.empty(0, dtype=dtype, device="cpu"))


@cache
def _device_code(kind: str) -> int:
    return _ask("aoti_torch_get_device_type", torch.empty(0, device=kind))


def _ask(getter: str, tensor: torch.Tensor) -> int:
    answer = ctypes.c_int32()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(symbols.address(getter) or 0)
    call(id(tensor) + _handle_offset(), ctypes.byref(answer))
    return answer.value


@cache
def _handle_offset() -> int:
    """Where a Python tensor keeps its `at::Tensor`, whose address is the C interface's handle."""
    tensor = torch.empty(0, device="cpu")
    for offset in range(object.__basicsize__, torch.Tensor.__basicsize__, 8):
        if ctypes.c_int64.from_address(id(tensor) + offset).value == torch_private.implementation_address(tensor):
            return offset
    raise Unsupported("this build of PyTorch lays out its tensors in an unknown way")


def _field_offset(matches: Callable[[Callable[[torch.Tensor], int]], bool]) -> int:
    """The first word of a tensor's implementation that `matches`, which is given a function to read it."""

    def read(offset: int, tensor: torch.Tensor) -> int:
        return ctypes.c_uint64.from_address(torch_private.implementation_address(tensor) + offset).value

    for offset in range(0, 192, 8):
        if matches(partial(read, offset)):
            return offset
    raise Unsupported("this build of PyTorch lays out its tensors in an unknown way")


@cache
def _keys_offset() -> int:
    """Where the dispatch keys are, which the C interface doesn't give."""
    plain = torch.empty(0, dtype=torch.complex64, device="cpu")
    return _field_offset(lambda read: all(read(t) == torch_private.dispatch_bits(t) for t in (plain, plain.conj())))


@cache
def _autograd_offset() -> int:
    """Where the pointer to autograd's record is. A tensor with none is a leaf that doesn't require grad."""

    def is_set_by_autograd(read: Callable[[torch.Tensor], int]) -> bool:
        tensor = torch.empty(0, dtype=torch.float32, device="cpu")
        return read(tensor) == 0 and read(tensor.requires_grad_()) != 0

    with torch.inference_mode(False):
        return _field_offset(is_set_by_autograd)


def _getter(f: Function, tensor: Reg, failed: Reg) -> Callable[[str, Type], Reg]:
    def get(what: str, kind: Type) -> Reg:
        answer = f.stack(kind)
        status = f.call(f"aoti_torch_get_{what}", I32, tensor.at(I8, _handle_offset()), answer)
        with f.when(status.test("ne", 0)):
            f.leave(failed)
        return answer.load(kind)

    return get


def _write_check(module: Module) -> None:
    f = module.function("check", I64, PTR, PTR, PTR, PTR)
    tensors, expected, *flags = f.parameters
    cursor = Variable(expected.at(I64, 1))
    with f.loop(0, expected.load(I64)) as index:
        tensor, record = f.call("PyList_GetItem", PTR, tensors, index), cursor.get()
        get, implementation = _getter(f, tensor, index), tensor.at(I8, _handle_offset()).load(PTR)
        keys, required = implementation.at(I8, _keys_offset()).load(I64), record.load(I64)
        with f.when((keys & (required | torch_private.lazy_bits())).test("ne", required)):
            f.leave(index)
        with f.when((implementation.at(I8, _autograd_offset()).load(I64) | record.load(I64, 1)).test("ne", 0)):
            for position, name in enumerate(flags, 2):
                flag = f.call("PyObject_GetAttr", PTR, tensor, name)
                f.call("Py_DecRef", VOID, flag)
                with f.when(flag.cast("ptrtoint", I64).test("ne", record.load(I64, position))):
                    f.leave(index)
        dims = get("dim", I64)
        codes = [get(what, I32).cast("sext", I64) for what in ("dtype", "device_type", "device_index")]
        for position, found in enumerate([*codes, dims], 4):
            with f.when(found.test("ne", record.load(I64, position))):
                f.leave(index)
        wanted = record.at(I64, 8)
        for what in ("sizes", "strides"):
            numbers = get(what, PTR)
            with f.loop(0, dims) as dim, f.when(numbers.load(I64, dim).test("ne", wanted.load(I64, dim))):
                f.leave(index)
            wanted = wanted.at(I64, dims)
        cursor.set(wanted)
    f.leave(-1)


def _write_bind(module: Module) -> None:
    f = module.function("bind", I64, PTR, PTR, PTR)
    tensors, table, extents = f.parameters
    with f.loop(0, f.call("PyList_Size", I64, tensors)) as index:
        get = _getter(f, f.call("PyList_GetItem", PTR, tensors, index), f.constant(0))
        table.store(get("data_ptr", I64), index)

    count, records, record_type = extents.load(I64), extents.at(I64, 1), I64.times(3)

    def start(record: Reg) -> Reg:
        return table.load(I64, record.lane(0))

    with f.loop(1, count) as index:  # an insertion sort by address
        moving, place = records.load(record_type, index * 3), Variable(index)
        with f.forever() as placed:
            f.exit_unless(place.get() > 0, placed)
            before = records.load(record_type, place.get() * 3 - 3)
            f.exit_unless(start(before) > start(moving), placed)
            records.store(before, place.get() * 3)
            place.set(place.get() - 1)
        records.store(moving, place.get() * 3)

    end_of_any, end_of_written = Variable(f.constant(0)), Variable(f.constant(0))
    with f.loop(0, count) as index:
        record = records.load(record_type, index * 3)
        written, end = record.lane(2).test("ne", 0), start(record) + record.lane(1)
        with f.when(start(record) < written.select(end_of_any.get(), end_of_written.get())):
            f.leave(0)
        end_of_any.set(end.intrinsic("smax", end_of_any.get()))
        end_of_written.set(written.select(end, end_of_written.get()))
    f.leave(1)


@cache
def _routines() -> dict[str, Any]:
    module = Module()
    _write_check(module)
    _write_bind(module)
    library = Library(module)
    obj, pointer = ctypes.py_object, ctypes.c_void_p
    return {
        "library": library,
        "check": ctypes.PYFUNCTYPE(ctypes.c_int64)(
            library.address("check")
        ),  # ctypes' own objects pass fastest undeclared
        "bind": ctypes.PYFUNCTYPE(ctypes.c_int64, obj, pointer, pointer)(library.address("bind")),
    }
