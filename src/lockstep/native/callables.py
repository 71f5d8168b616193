"""Makes generated functions into Python builtins, which are several times as quick to call as ctypes' functions."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from lockstep.native.ir import I1, I32, I64, PTR, Function, Module, Reg
from lockstep.native.jit import Library

_METH_FASTCALL = 0x80
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtins_of(module: Module, *names: str) -> dict[str, Callable[..., Any]]:
    """The named functions of `module`, or all. Each holds the GIL, and an exception that it leaves set is raised.

    A `PTR` parameter is an object and an `I64` an int. A result is a new reference, an int, or with `I1` a bool.
    """
    functions = {name: module.functions[name] for name in names or module.functions}
    for name, function in functions.items():
        _write_entry(module, name, function)
    library, made = Library(module), {}
    for name in functions:
        definition = _MethodDef(name.encode(), library.address(f"python_{name}"), _METH_FASTCALL)
        made[name] = _new_builtin(ctypes.addressof(definition), (definition, library), None)  # it keeps both alive
    return made


def _write_entry(module: Module, name: str, function: Function) -> None:
    f = module.function(f"python_{name}", PTR, PTR, PTR, I64)
    _, objects, count = f.parameters
    with f.when(count.test("ne", len(function.parameters))):
        f.call("PyErr_BadArgument", I32)
        f.leave(0)
    args = [objects.load(PTR, position) for position in range(len(function.parameters))]
    for position, parameter in enumerate(function.parameters):
        if parameter.type == I64:
            args[position] = f.call("PyLong_AsLongLong", I64, args[position])
    result = f.call(name, function.returns, *args)
    if function.returns != PTR:
        with f.when(is_set(f.call("PyErr_Occurred", PTR))):
            f.leave(0)
        result = f.call(
            "PyBool_FromLong" if result.type == I1 else "PyLong_FromLongLong", PTR, result.cast("zext", I64)
        )
    f.leave(result)


def packed(numbers: Iterable[int], code: str = "q") -> bytearray:
    """Data to hand to such a function, which finds it with `data_of`. `code` is the type, as `array` names it."""
    return bytearray(array(code, numbers))


def data_of(buffer: Reg) -> Reg:
    return buffer.function.call("PyByteArray_AsString", PTR, buffer)


def items_of(sequence: Reg) -> Reg:
    """A list's array of objects, which moves if the list grows."""
    return sequence.load(PTR, list.__basicsize__ // 8 - 2)


def address_of(pointer: Reg) -> Reg:
    return pointer.cast("ptrtoint", I64)


def is_set(pointer: Reg) -> Reg:
    return address_of(pointer).test("ne", 0)
