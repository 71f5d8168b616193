"""Reads lists of tensors natively, through PyTorch's stable C interface: thousands take microseconds."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from lockstep import torch_private
from lockstep.native import fields, symbols
from lockstep.native.callables import builtins_of, data_of, is_set, items_of, packed
from lockstep.native.ir import I1, I8, I32, I64, PTR, VOID, Function, Module, Reg, Type, Variable
from lockstep.trace.ir import TensorType

OVERLAP = "a tensor that the step writes in place shares memory with another of its inputs"

_AHEAD, _IMPLEMENTATION_LINES = 4, 3  # tensors for each step of prefetching, and cache lines


def int64_array(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values)).from_buffer_copy(array("q", values))


def tensor_checker(
    types: Sequence[TensorType], leaves: Sequence[bool], inference: Sequence[bool]
) -> Callable[[list[torch.Tensor]], int]:
    """Compares a list of plain, strided tensors with `types` and `leaves`. Returns the first index that differs, or -1.

    A tensor whose memory doesn't hold its values, such as a lazy conjugate, always differs. So does one made in
    inference mode, unless its entry in `inference` allows that.
    """
    words, tracked = [len(types), fields.record().methods], torch_private.tracking_bit()
    for kind, leaf, allowed in zip(types, leaves, inference, strict=True):
        device = kind.device
        words += [0 if allowed else tracked, kind.requires_grad if leaf else -1, id(kind.requires_grad), id(leaf)]
        words += [dtype_code(kind.dtype), _device_code(device.type), -1 if device.index is None else device.index]
        words += [len(kind.shape), *kind.shape, *kind.strides]
    passed = packed([-1] * len(types) * (len(fields.description()) // 8))
    return partial(_routines()["check"], packed(words), passed, "requires_grad", "is_leaf")


def binder(sizes: Sequence[int], written: Sequence[bool]) -> Callable[[list[torch.Tensor], int], bool]:
    """Writes tensors' addresses to a table, and says whether those which a program writes overlap no other.

    There may be more tensors than sizes. Their order in memory hardly changes between calls, so it is kept, and sorting
    it again is one pass.
    """
    watched = [position for position, size in enumerate(sizes) if size] if any(written) else []
    return partial(
        _routines()["bind"], packed([len(watched), *(w for p in watched for w in (p, sizes[p], written[p]))])
    )


def grad_getter() -> Callable[[torch.Tensor], torch.Tensor | None]:
    """Reads a plain tensor's `.grad`, and is quick where that is None."""
    return partial(_routines()["grad"], fields.record().no_grad, "grad", None)


def version_bumper(positions: Sequence[int]) -> Callable[[list[torch.Tensor]], Any]:
    """Advances the versions of the tensors at `positions` in a list, as a write in place does."""
    return partial(_routines()["bump"], packed([len(positions), *positions]))


def finder_of(name: str) -> Callable[[list[torch.Tensor]], bool]:
    """Says whether any of a list of tensors has something in its `__dict__`, or in one of its tables of hooks."""
    return partial(_routines()["find"], -1 if name == "__dict__" else fields.hooks(name))


@cache
def dtype_code(dtype: torch.dtype) -> int:
    return _ask("aoti_torch_get_dtype", torch.empty(0, dtype=dtype, device="cpu"))


@cache
def _device_code(kind: str) -> int:
    return _ask("aoti_torch_get_device_type", torch.empty(0, device=kind))


def _ask(getter: str, tensor: torch.Tensor) -> int:
    answer = ctypes.c_int32()
    call = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)(symbols.required(getter))
    call(id(tensor) + fields.handle(), ctypes.byref(answer))
    return answer.value


def _implementation(tensor: Reg) -> Reg:
    return tensor.at(I8, fields.handle()).load(PTR)


def _storage(implementation: Reg) -> Reg:
    return implementation.at(I8, fields.FIRST_FIELD).load(PTR)


def _each(tensors: Reg) -> tuple[Reg, Reg]:
    """A list's items and their number."""
    return items_of(tensors), tensors.function.call("PyList_Size", I64, tensors)


def _fetch_ahead(items: Reg, count: Reg, index: Reg, *steps: Callable[[Reg], Reg]) -> None:
    """Each step leads from a tensor's Python object to more of it. Without this, each read would wait for memory."""
    f = index.function
    for depth in range(len(steps) + 1):
        coming = (index + _AHEAD * (len(steps) + 1 - depth)).intrinsic("smin", count - 1)
        place = items.load(PTR, coming)
        for step in steps[:depth]:
            place = step(place)
        for line in range(_IMPLEMENTATION_LINES if depth == 1 else 1):
            f.prefetch(place.at(I8, 64 * line))


def _getter(f: Function, tensor: Reg, failed: Reg) -> Callable[[str, Type], Reg]:
    def get(what: str, kind: Type) -> Reg:
        answer = f.stack(kind)
        status = f.call(f"aoti_torch_get_{what}", I32, tensor.at(I8, fields.handle()), answer)
        with f.when(status.test("ne", 0)):
            f.leave(failed)
        return answer.load(kind)

    return get


def _write_check(module: Module) -> None:
    """Asking PyTorch is left out for a tensor that is described by the same bytes as the last one to pass there."""
    f = module.function("check", I64, *[PTR] * 5)
    expected, passed = map(data_of, f.parameters[:2])
    flags, (items, count) = f.parameters[2:4], _each(f.parameters[4])
    cursor, span = Variable(expected.at(I64, 2)), fields.description()
    block = I64.times(len(span) // 8)
    with f.loop(0, expected.load(I64)) as index:
        tensor, record = items.load(PTR, index), cursor.get()
        _fetch_ahead(items, count, index, _implementation)
        implementation, dims = _implementation(tensor), record.load(I64, 7)
        cursor.set(record.at(I64, dims * 2 + 8))
        leaf_flag = _requires_grad_as_leaf(implementation, expected.load(I64, 1))
        with f.when(leaf_flag.test("ne", record.load(I64, 1))):
            for position, name in enumerate(flags, 2):
                flag = f.call("PyObject_GetAttr", PTR, tensor, name)
                f.call("Py_DecRef", VOID, flag)
                with f.when(flag.cast("ptrtoint", I64).test("ne", record.load(I64, position))):
                    f.leave(index)
        description = implementation.at(I8, span.start).load(block)
        differences = description.test("ne", passed.load(block, index * block.lanes))
        with f.when(differences.reinterpret(Type(f"i{block.lanes}")).test("ne", 0)):
            _compare(tensor, record, index)
            with f.when((dims <= fields.INLINE_DIMS) & record.load(I64, 6).test("eq", -1)):
                passed.store(description, index * block.lanes)
    f.leave(-1)


def _requires_grad_as_leaf(implementation: Reg, methods: Reg) -> Reg:
    """0 or 1 for a leaf. It is 2 for a tensor with a history, and for a view, which may get one from its base."""
    f, where = implementation.function, fields.record()
    record, answer = implementation.at(I8, fields.autograd()).load(PTR), Variable(f.constant(0))
    with f.when(is_set(record)):
        is_plain = record.load(I64).test("eq", methods) & ~is_set(record.at(I8, where.grad_fn).load(PTR))
        answer.set(is_plain.select(record.load(I8, where.requires_grad).cast("zext", I64), 2))
    return answer.get()


def _compare(tensor: Reg, record: Reg, index: Reg) -> None:
    f = tensor.function
    keys, required = _implementation(tensor).at(I8, fields.dispatch_keys()).load(I64), record.load(I64)
    with f.when((keys & (required | torch_private.lazy_bits())).test("ne", required)):
        f.leave(index)
    get = _getter(f, tensor, index)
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


def _write_bind(module: Module) -> None:
    f = module.function("bind", I1, PTR, PTR, I64)
    extents, (items, number) = data_of(f.parameters[0]), _each(f.parameters[1])
    table = f.parameters[2].cast("inttoptr", PTR)
    with f.loop(0, number) as index:
        _fetch_ahead(items, number, index, _implementation, _storage)
        table.store(_getter(f, items.load(PTR, index), f.constant(0, I1))("data_ptr", I64), index)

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


def _write_grad(module: Module) -> None:
    f = module.function("grad", PTR, I64, PTR, PTR, PTR)
    no_grad, name, none, tensor = f.parameters
    record = _implementation(tensor).at(I8, fields.autograd()).load(PTR)
    with f.when(is_set(record)), f.when(record.at(I8, fields.record().grad).load(I64).test("ne", no_grad)):
        f.leave(f.call("PyObject_GetAttr", PTR, tensor, name))
    f.call("Py_IncRef", VOID, none)
    f.leave(none)


def _write_bump(module: Module) -> None:
    f = module.function("bump", I64, PTR, PTR)
    positions, items = data_of(f.parameters[0]), items_of(f.parameters[1])
    with f.loop(0, positions.load(I64)) as index:
        tensor = items.load(PTR, positions.load(I64, index + 1))
        counter = _implementation(tensor).at(I8, fields.version_counter()).load(PTR)
        with f.when(is_set(counter)):  # a tensor made in inference mode has none
            count = counter.at(I8, fields.FIRST_FIELD)
            count.store(count.load(I32) + 1)
    f.leave(0)


def _write_find(module: Module) -> None:
    """Reading `__dict__` from Python would make one for each tensor."""
    f = module.function("find", I1, I64, PTR)
    offset, tensors = f.parameters
    with f.loop(0, f.call("PyList_Size", I64, tensors)) as index:
        tensor = f.call("PyList_GetItem", PTR, tensors, index)
        place = Variable(tensor.at(I8, offset))
        with f.when(offset < 0):
            place.set(f.call("_PyObject_GetDictPtr", PTR, tensor))
        with (
            f.when(is_set(place.get())),
            f.when(is_set(found := place.get().load(PTR))),
            f.when(f.call("PyObject_IsTrue", I32, found).test("ne", 0)),
        ):
            f.leave(1)
    f.leave(0)


@cache
def _routines() -> dict[str, Any]:
    module = Module()
    for write in (_write_check, _write_bind, _write_grad, _write_bump, _write_find):
        write(module)
    return builtins_of(module)
