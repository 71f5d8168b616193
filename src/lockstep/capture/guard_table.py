"""Evaluates a long list of guards as a table that one native loop walks.

Python code for a model's guards takes seconds to compile. The table is ready at once, and runs a few times as fast.
"""

from __future__ import annotations

import ctypes
import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from lockstep.capture.expressions import Apply, Attribute, Distinct, Expression, Guard, Item, List, Ref, Tuple, TypeOf
from lockstep.native.ir import I1, I32, I64, PTR, VOID, Function, Module, Reg, Variable
from lockstep.native.jit import Library

# A row is: operation, test, the place of the result or of the expected value, a count, and that many operands' places.
_SAME, _ITEM, _ATTRIBUTE, _CONTAINS, _NOT, _LENGTH, _KEYS, _LIST, _TUPLE, _DISTINCT, _CALL, _TYPE = range(12)
_BY_CLASS = {Item: _ITEM, Attribute: _ATTRIBUTE, List: _LIST, Tuple: _TUPLE, Distinct: _DISTINCT}
_BY_FUNCTION = {id(operator.contains): _CONTAINS, id(operator.not_): _NOT, id(len): _LENGTH, id(list): _KEYS}
_STORE, _IS, _EQUALS = range(3)
_FALSE = 3  # the place of False, after the three roots. True follows it.
_PY_EQ = 2
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # of 2 ** 64: multiplying by it spreads addresses over the high bits
_TYPE_FIELD, _ITEMS_FIELD = object.__basicsize__ // 8 - 1, list.__basicsize__ // 8 - 2  # in words


class GuardTable:
    """`run` returns None if a guard fails, and otherwise a list with each variable's value at `places[ref]`."""

    def __init__(self, roots: Sequence[Ref], guards: Sequence[Ref | Guard]) -> None:
        self.size = len(guards)
        self.places = {root: place for place, root in enumerate(roots)}
        self._values: list[Any] = [*[None] * len(roots), False, True]
        self._constants: dict[int, int] = {}
        self._rows: dict[tuple[int, ...], None] = {}  # a guard that has passed would pass again, so none is repeated
        for step in guards:
            if isinstance(step, Ref):
                self.places[step] = self._store(step.source)
            else:
                self._add_row(step.source, _EQUALS if step.by_value else _IS, self._place(step.expected))
        self._words = array("i", chain(*self._rows, [0]))  # the first operand is read even where a last row has none
        self._count, self._address, self._walk = len(self._rows), self._words.buffer_info()[0], _walker()
        self._rows.clear()

    def _add_row(self, source: Any, test: int, place: int) -> None:
        operation, operands = _operation(source, test)
        self._rows[operation, test, place, len(operands), *map(self._place, operands)] = None

    def _store(self, source: Any) -> int:
        place = len(self._values)
        self._values.append(None)
        self._add_row(source, _STORE, place)
        return place

    def _place(self, operand: Any) -> int:
        if type(operand) is Ref:
            return self.places[operand]
        if issubclass(type(operand), Expression):
            return self._store(operand)
        if id(operand) not in self._constants:
            self._constants[id(operand)] = len(self._values)
            self._values.append(operand)
        return self._constants[id(operand)]

    def run(self, *roots: Any) -> list[Any] | None:
        values = self._values.copy()
        values[:_FALSE] = roots
        try:
            return values if self._walk(values, self._address, self._count) else None
        except Exception:
            return None


def _operation(source: Any, test: int) -> tuple[int, Sequence[Any]]:
    """The operation that computes an expression, and its operands."""
    kind = type(source)
    if kind in _BY_CLASS:
        return _BY_CLASS[kind], source.operands
    if kind is TypeOf and test == _IS:
        return _TYPE, source.operands
    if kind is Apply and not source.keywords:
        direct = _BY_FUNCTION.get(id(source.operands[0]))
        return (direct, source.operands[1:]) if direct else (_CALL, source.operands)
    return (_CALL, (source.compute, *source.operands)) if issubclass(kind, Expression) else (_SAME, (source,))


@cache
def _walker() -> Callable[..., int]:
    module = Module()
    f = module.function("walk", I64, PTR, PTR, I64)
    values, rows, steps = f.parameters
    slots, cursor = values.load(PTR, _ITEMS_FIELD), Variable(rows)
    with f.loop(0, steps):
        words = cursor.get()
        operation, test, place, count = (words.load(I32, position).cast("sext", I64) for position in range(4))
        cursor.set(words.at(I32, count + 4))
        row = _Row(f, slots, words.at(I32, 4), count)
        with f.when(operation.test("eq", _TYPE)):
            _require(f, _identical(row.operand(0).load(PTR, _TYPE_FIELD), slots.load(PTR, place)))
        with f.when(operation.test("ne", _TYPE)):
            result = row.evaluate(operation)
            with f.when(test.test("eq", _STORE)):
                f.call("PyList_SetItem", I32, values, place, result)
            with f.when(test.test("ne", _STORE)):
                expected = slots.load(PTR, place)
                same = Variable(_identical(result, expected).cast("zext", I32))
                with f.when(test.test("eq", _EQUALS) & same.get().test("eq", 0)):
                    same.set(f.call("PyObject_RichCompareBool", I32, result, expected, f.constant(_PY_EQ, I32)))
                f.call("Py_DecRef", VOID, result)
                _require(f, same.get().test("eq", 1))
    f.leave(1)
    library = Library(module)
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_int64)
    walk: Any = signature(library.address("walk"))
    walk.library = library  # threads that get here together each build one, and only one is cached
    return walk


@dataclass(frozen=True)
class _Row:
    """Writes the code for each operation, which gives a new reference. An error ends the walk, and ctypes raises it."""

    f: Function
    slots: Reg
    places: Reg
    count: Reg

    def operand(self, position: Reg | int) -> Reg:
        return self.slots.load(PTR, self.places.load(I32, position).cast("sext", I64))

    def evaluate(self, operation: Reg) -> Reg:
        f, first = self.f, self.operand(0)
        cases: dict[int, Callable[[], Reg]] = {
            _SAME: lambda: self._owned(first),
            _ITEM: lambda: f.call("PyObject_GetItem", PTR, first, self.operand(1)),
            _ATTRIBUTE: lambda: f.call("PyObject_GetAttr", PTR, first, self.operand(1)),
            _CONTAINS: lambda: self._boolean(f.call("PySequence_Contains", I32, first, self.operand(1))),
            _NOT: lambda: self._boolean(f.call("PyObject_Not", I32, first)),
            _LENGTH: lambda: self._integer(f.call("PyObject_Size", I64, first)),
            _KEYS: lambda: f.call("PySequence_List", PTR, first),
            _LIST: lambda: self._gathered("PyList", 0),
            _TUPLE: lambda: self._gathered("PyTuple", 0),
            _DISTINCT: lambda: self._integer(self._count_distinct()),
            _CALL: self._call,
        }
        return _made(f, f.switch(operation, PTR, cases))

    def _owned(self, value: Reg) -> Reg:
        self.f.call("Py_IncRef", VOID, value)
        return value

    def _boolean(self, truth: Reg) -> Reg:
        _require(self.f, truth >= 0)
        return self._owned(self.slots.load(PTR, truth.cast("sext", I64) + _FALSE))

    def _integer(self, number: Reg) -> Reg:
        _require(self.f, number >= 0)
        return self.f.call("PyLong_FromSsize_t", PTR, number)

    def _gathered(self, kind: str, start: int) -> Reg:
        made = _made(self.f, self.f.call(f"{kind}_New", PTR, self.count - start))
        with self.f.loop(start, self.count) as position:
            self.f.call(f"{kind}_SetItem", I32, made, position - start, self._owned(self.operand(position)))
        return made

    def _call(self) -> Reg:
        args = self._gathered("PyTuple", 1)
        result = self.f.call("PyObject_CallObject", PTR, self.operand(0), args)
        self.f.call("Py_DecRef", VOID, args)
        return result

    def _count_distinct(self) -> Reg:
        """Puts the operands' addresses in an open hash table that stays at most half full."""
        f = self.f
        shift = f.call("llvm.ctlz.i64", I64, self.count * 2, f.constant(0, I1))
        size = f.constant(1) << (f.constant(64) - shift)
        table, distinct = _made(f, f.call("PyMem_Calloc", PTR, size, f.constant(8))), Variable(f.constant(0))
        with f.loop(0, self.count) as position:
            address = _address(self.operand(position))
            slot = Variable((address * _GOLDEN_RATIO) >> shift)
            with f.forever() as settled:
                occupant = table.load(I64, slot.get())
                f.exit_unless(occupant.test("ne", 0) & occupant.test("ne", address), settled)
                slot.set((slot.get() + 1) & (size - 1))
            distinct.set(distinct.get() + occupant.test("eq", 0).cast("zext", I64))
            table.store(address, slot.get())
        f.call("PyMem_Free", VOID, table)
        return distinct.get()


def _require(f: Function, condition: Reg) -> None:
    with f.when(~condition):
        f.leave(0)


def _made(f: Function, pointer: Reg) -> Reg:
    _require(f, _address(pointer).test("ne", 0))
    return pointer


def _identical(first: Reg, second: Reg) -> Reg:
    return _address(first).test("eq", _address(second))


def _address(pointer: Reg) -> Reg:
    return pointer.cast("ptrtoint", I64)
