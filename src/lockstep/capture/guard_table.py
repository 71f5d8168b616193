"""Evaluates a long list of guards as a table that one native loop walks.

Python code for a model's guards takes seconds to compile. The table is ready at once, and runs a few times as fast.
"""

from __future__ import annotations

import ctypes
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from lockstep.capture.steps import EACH, Ref, Step, call_template, evaluator
from lockstep.native.ir import I32, I64, PTR, VOID, Function, Module, Reg, Variable
from lockstep.native.jit import Library

# A row is: operation, test, the place of the result or of the expected value, a count, and that many operands' places.
_TYPE, _ITEM, _ATTRIBUTE, _CONTAINS, _NOT, _CALL = range(6)
_TESTS = {None: 0, "is": 1, "==": 2}
_FALSE = 3  # the place of False, after the three roots. True follows it.
_PY_EQ = 2
_TYPE_FIELD, _ITEMS_FIELD = object.__basicsize__ // 8 - 1, list.__basicsize__ // 8 - 2  # in words


class GuardTable:
    """`run` returns None if a guard fails, and otherwise a list with each variable's value at `places[name]`."""

    def __init__(self, roots: Sequence[Ref], guards: Sequence[Step]) -> None:
        self.size = len(guards)
        self.places = {root.name: place for place, root in enumerate(roots)}
        self._values: list[Any] = [*[None] * len(roots), False, True]
        self._constants: dict[int, int] = {}
        self._rows = array("i")
        for step in guards:
            operation, positions, constants = _plan(step.template, 0 if EACH in step.template else len(step.operands))
            operands = step.operands if positions is None else [step.operands[position] for position in positions]
            places = [self._place(each) for each in (*constants, *operands)]
            if step.target:
                self.places[step.target] = len(self._values)
                self._values.append(None)
            place = self.places[step.target] if step.target else self._place(step.expected)
            self._rows.extend((operation, _TESTS[step.test], place, len(places), *places))
        self._address, self._walk = self._rows.buffer_info()[0], _walker()[1]

    def _place(self, operand: Any) -> int:
        if type(operand) is Ref:
            return self.places[operand.name]
        if id(operand) not in self._constants:
            self._constants[id(operand)] = len(self._values)
            self._values.append(operand)
        return self._constants[id(operand)]

    def run(self, *roots: Any) -> list[Any] | None:
        values = self._values.copy()
        values[:_FALSE] = roots
        try:
            return values if self._walk(values, self._address, self.size) else None
        except Exception:
            return None


@lru_cache(maxsize=2048)
def _plan(template: str, count: int) -> tuple[int, Sequence[int] | None, tuple[Any, ...]]:
    """The operation for a template, which of the step's operands it takes, and the constants that go before them."""
    direct = {"type({0})": (_TYPE, 1), "{0}[{1}]": (_ITEM, 2), "{1} in {0}": (_CONTAINS, 2), "not {0}": (_NOT, 1)}
    if template in direct:
        return direct[template][0], range(direct[template][1]), ()
    if attribute := re.fullmatch(r"\{0\}\.(\w+)", template):
        return _ATTRIBUTE, (0,), (sys.intern(attribute[1]),)
    if template == "len({0})":
        return _CALL, (0,), (len,)
    if template == call_template(count - 1) or re.fullmatch(r"\(\{1\} \S+ \{2\}\)", template):
        return _CALL, None, ()  # an operator's function is its first operand
    return _CALL, None, (evaluator(template, count),)


@cache
def _walker() -> tuple[Library, Callable[..., int]]:
    module = Module()
    f = module.function("walk", I64, PTR, PTR, I64)
    values, rows, steps = f.parameters
    slots, cursor = values.load(PTR, _ITEMS_FIELD), Variable(rows)
    with f.loop(0, steps):
        row = cursor.get()
        operation, test, place, count = (row.load(I32, position).cast("sext", I64) for position in range(4))
        cursor.set(row.at(I32, count + 4))

        def operand(position: Any) -> Reg:
            return slots.load(PTR, row.load(I32, position + 4).cast("sext", I64))

        with f.when(operation.test("eq", _TYPE)):
            _require(f, _address(operand(0).load(PTR, _TYPE_FIELD)).test("eq", _address(slots.load(PTR, place))))
        with f.when(operation.test("ne", _TYPE)):
            result = _evaluate(f, operation, count, operand, slots)
            with f.when(test.test("eq", _TESTS[None])):
                f.call("PyList_SetItem", I32, values, place, result)
            with f.when(test.test("ne", _TESTS[None])):
                expected = slots.load(PTR, place)
                same = Variable(_address(result).test("eq", _address(expected)).cast("zext", I32))
                with f.when(test.test("eq", _TESTS["=="])):
                    same.set(f.call("PyObject_RichCompareBool", I32, result, expected, f.constant(_PY_EQ, I32)))
                f.call("Py_DecRef", VOID, result)
                _require(f, same.get().test("eq", 1))
    f.leave(1)
    library = Library(module)
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)
    return library, signature(library.address("walk"))


def _evaluate(f: Function, operation: Reg, count: Reg, operand: Callable[[Any], Reg], slots: Reg) -> Reg:
    """A new reference to a row's result. On an error the walk stops, and ctypes raises it."""
    first = operand(0)
    result = Variable(first)

    def answer(truth: Reg) -> None:
        _require(f, truth >= 0)
        result.set(slots.load(PTR, truth.cast("sext", I64) + _FALSE))
        f.call("Py_IncRef", VOID, result.get())

    with f.when(operation.test("eq", _ITEM)):
        result.set(f.call("PyObject_GetItem", PTR, first, operand(1)))
    with f.when(operation.test("eq", _ATTRIBUTE)):
        result.set(f.call("PyObject_GetAttr", PTR, operand(1), first))
    with f.when(operation.test("eq", _CONTAINS)):
        answer(f.call("PySequence_Contains", I32, first, operand(1)))
    with f.when(operation.test("eq", _NOT)):
        answer(f.call("PyObject_Not", I32, first))
    with f.when(operation.test("eq", _CALL)):
        args = f.call("PyTuple_New", PTR, count - 1)
        _require(f, _address(args).test("ne", 0))
        with f.loop(1, count) as position:
            f.call("Py_IncRef", VOID, operand(position))
            f.call("PyTuple_SetItem", I32, args, position - 1, operand(position))
        result.set(f.call("PyObject_CallObject", PTR, first, args))
        f.call("Py_DecRef", VOID, args)
    _require(f, _address(result.get()).test("ne", 0))
    return result.get()


def _require(f: Function, condition: Reg) -> None:
    with f.when(~condition):
        f.leave(0)


def _address(pointer: Reg) -> Reg:
    return pointer.cast("ptrtoint", I64)
