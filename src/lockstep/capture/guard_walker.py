"""The fixed native loop that walks the groups and rows of a `GuardTable`.

The *plan* has the numbers of groups and variables, and then eight numbers for each group: its `Watch`, owner and
detail, its first row's `Test` and place, the place of a type or 0, where its rows start, and how many there are.
A row is an `Op`, a `Test`, the place of the result or the expected value, a count, and that many operands' places.

The *memory* has each group's word from when its rows last passed. It is compared and prefetched but never followed, so
it keeps nothing alive, and threads can share it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from lockstep.native import objects
from lockstep.native.callables import address_of, builtins_of, data_of, is_set, items_of
from lockstep.native.ir import I1, I8, I32, I64, PTR, VOID, Function, Module, Reg, Variable

FIRST_CONSTANTS = (False, True, None, Exception)
_FALSE, _NONE, _EXCEPTION = -1, -3, -4
MOST_ARGUMENTS = 8
UNSEEN = -1  # no pointer, length or version
_AHEAD, _LINES = 24, (-24, 32)  # groups, and offsets from an object that a program has pushed out of the caches
_PY_EQ = 2
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # of 2 ** 64: multiplying by it spreads addresses over the high bits


class Op(IntEnum):
    SAME, ITEM, ATTRIBUTE, CONTAINS, NOT, LENGTH, KEYS, LIST, TUPLE, DISTINCT, CALL, TYPE = range(12)


class Test(IntEnum):
    STORE, IS, EQUALS = range(3)


class Watch(IntEnum):
    """From `POINTER` on, the word is the object that the group's first row gives."""

    NOTHING = 0
    NUMBER = 1  # a version or a length
    POINTER = 2  # a field, which is trusted once the row has given that very object
    ENTRY, LIST_ITEM, TUPLE_ITEM = 3, 4, 5


@cache
def walker() -> Callable[..., Any]:
    """A function of the plan, the rows, the memory, the constants from last to first, and the three roots."""
    module = Module()
    f = module.function("walk", PTR, *[PTR] * 7)
    plan, rows, memory = map(data_of, f.parameters[:3])
    constants, *roots = f.parameters[3:]
    found = f.call("PyList_New", PTR, _number(plan, 1))
    with f.when(~is_set(found)):
        f.leave(0)
    f.call("PyObject_GC_UnTrack", VOID, found)  # or `gc.get_objects` could hand it out half filled
    walk = _Walk(f, found, items_of(found), items_of(constants).at(PTR, f.call("PyList_Size", I64, constants)))
    for place, root in enumerate(roots):
        walk.variables.store(walk.owned(root), place)
    with f.loop(0, groups := _number(plan, 0)) as index:
        coming = memory.load(PTR, (index + _AHEAD).intrinsic("smin", groups - 1))
        for offset in _LINES:
            f.prefetch(coming.at(I8, offset))
        walk.run_group(plan.at(I32, index * 8 + 2), rows, memory.at(I64, index))
    f.leave(found)
    return builtins_of(module)["walk"]


def _number(words: Reg, position: Reg | int) -> Reg:
    return words.load(I32, position).cast("sext", I64)


@dataclass(frozen=True)
class _Walk:
    f: Function
    found: Reg
    variables: Reg
    constants_end: Reg

    def value(self, place: Reg | int) -> Reg:
        place = place if isinstance(place, Reg) else self.f.constant(place)
        return (place < 0).select(self.constants_end, self.variables).load(PTR, place)

    def owned(self, value: Reg) -> Reg:
        self.f.call("Py_IncRef", VOID, value)
        return value

    def require(self, condition: Reg) -> None:
        """An error is a failed guard too, unless it is one such as KeyboardInterrupt."""
        f = self.f
        with f.when(~condition):
            f.call("Py_DecRef", VOID, self.found)
            with f.when(is_set(f.call("PyErr_Occurred", PTR))):
                with f.when(f.call("PyErr_ExceptionMatches", I32, self.value(_EXCEPTION)).test("eq", 0)):
                    f.leave(0)
                f.call("PyErr_Clear", VOID)
            f.leave(self.owned(self.value(_NONE)))

    def made(self, pointer: Reg) -> Reg:
        self.require(is_set(pointer))
        return pointer

    def run_group(self, group: Reg, rows: Reg, remembered: Reg) -> None:
        f, (watch, owner, detail, test, place, kind) = self.f, (_number(group, position) for position in range(6))
        word = self._word(watch, self.value(owner), detail)
        holds = Variable((watch > Watch.POINTER) | word.test("eq", remembered.load(I64)))
        with f.when(holds.get() & (watch >= Watch.POINTER)):
            given = word.cast("inttoptr", PTR)
            remembered.store(word)
            with f.when(test.test("ne", Test.STORE)):
                holds.set(word.test("eq", address_of(self.value(place))))
            with f.when(test.test("eq", Test.STORE)):
                holds.set(
                    kind.test("eq", 0) | given.at(I8, objects.TYPE).load(I64).test("eq", address_of(self.value(kind)))
                )
                with f.when(holds.get()):
                    self.variables.store(self.owned(given), place)
        with f.when(~holds.get()):
            self.run_rows(rows.at(I32, _number(group, 6)), _number(group, 7))
            is_proven = watch.test("eq", Watch.POINTER) & word.test("eq", address_of(self.value(place)))
            with f.when(watch.test("eq", Watch.NUMBER) | is_proven):
                remembered.store(word)

    def _word(self, watch: Reg, owner: Reg, detail: Reg) -> Reg:
        f, word = self.f, Variable(detail)
        getters: dict[int, Callable[[], Reg]] = {
            Watch.ENTRY: lambda: f.call("PyDict_GetItemWithError", PTR, owner, self.value(detail)),
            Watch.LIST_ITEM: lambda: f.call("PyList_GetItem", PTR, owner, detail),
            Watch.TUPLE_ITEM: lambda: f.call("PyTuple_GetItem", PTR, owner, detail),
        }
        with f.when(watch <= Watch.POINTER):
            word.set(owner.at(I8, detail).load(I64))
        with f.when(watch > Watch.POINTER):
            word.set(address_of(self.made(f.switch(watch, PTR, getters))))
        return word.get()

    def run_rows(self, first: Reg, number: Reg) -> None:
        f, cursor = self.f, Variable(first)
        with f.loop(0, number):
            words = cursor.get()
            op, test, place, count = (_number(words, position) for position in range(4))
            cursor.set(words.at(I32, count + 4))
            result = _Row(f, self, words.at(I32, 4), count).evaluate(op)
            with f.when(test.test("eq", Test.STORE)):
                self.variables.store(result, place)
            with f.when(test.test("ne", Test.STORE)):
                expected = self.value(place)
                same = Variable(address_of(result).test("eq", address_of(expected)).cast("zext", I32))
                with f.when(test.test("eq", Test.EQUALS) & same.get().test("eq", 0)):
                    same.set(f.call("PyObject_RichCompareBool", I32, result, expected, f.constant(_PY_EQ, I32)))
                f.call("Py_DecRef", VOID, result)
                self.require(same.get().test("eq", 1))


@dataclass(frozen=True)
class _Row:
    """Writes the code for each operation, which gives a new reference."""

    f: Function
    walk: _Walk
    places: Reg
    count: Reg

    def operand(self, position: Reg | int) -> Reg:
        return self.walk.value(_number(self.places, position))

    def evaluate(self, op: Reg) -> Reg:
        f, first = self.f, self.operand(0)
        cases: dict[int, Callable[[], Reg]] = {
            Op.SAME: lambda: self.walk.owned(first),
            Op.ITEM: lambda: f.call("PyObject_GetItem", PTR, first, self.operand(1)),
            Op.ATTRIBUTE: lambda: f.call("PyObject_GetAttr", PTR, first, self.operand(1)),
            Op.CONTAINS: lambda: self._boolean(f.call("PySequence_Contains", I32, first, self.operand(1))),
            Op.NOT: lambda: self._boolean(f.call("PyObject_Not", I32, first)),
            Op.LENGTH: lambda: self._integer(f.call("PyObject_Size", I64, first)),
            Op.KEYS: lambda: f.call("PySequence_List", PTR, first),
            Op.LIST: lambda: self._gathered("PyList"),
            Op.TUPLE: lambda: self._gathered("PyTuple"),
            Op.DISTINCT: lambda: self._integer(self._count_distinct()),
            Op.CALL: self._call,
            Op.TYPE: lambda: self.walk.owned(first.at(I8, objects.TYPE).load(PTR)),
        }
        return self.walk.made(f.switch(op, PTR, cases))

    def _boolean(self, truth: Reg) -> Reg:
        self.walk.require(truth >= 0)
        return self.walk.owned(self.walk.value(_FALSE - truth.cast("sext", I64)))

    def _integer(self, number: Reg) -> Reg:
        self.walk.require(number >= 0)
        return self.f.call("PyLong_FromSsize_t", PTR, number)

    def _gathered(self, kind: str) -> Reg:
        made = self.walk.made(self.f.call(f"{kind}_New", PTR, self.count))
        with self.f.loop(0, self.count) as position:
            self.f.call(f"{kind}_SetItem", I32, made, position, self.walk.owned(self.operand(position)))
        return made

    def _call(self) -> Reg:
        f, args = self.f, self.f.stack(PTR, MOST_ARGUMENTS)
        with f.loop(1, self.count) as position:
            args.store(self.operand(position), position - 1)
        return f.call("PyObject_Vectorcall", PTR, self.operand(0), args, self.count - 1, f.constant(0, PTR))

    def _count_distinct(self) -> Reg:
        """Puts the operands' addresses in an open hash table that stays at most half full."""
        f = self.f
        shift = f.call("llvm.ctlz.i64", I64, self.count * 2, f.constant(0, I1))
        size = f.constant(1) << (f.constant(64) - shift)
        table, distinct = self.walk.made(f.call("PyMem_Calloc", PTR, size, f.constant(8))), Variable(f.constant(0))
        with f.loop(0, self.count) as position:
            address = address_of(self.operand(position))
            slot = Variable((address * _GOLDEN_RATIO) >> shift)
            with f.forever() as settled:
                occupant = table.load(I64, slot.get())
                f.exit_unless(occupant.test("ne", 0) & occupant.test("ne", address), settled)
                slot.set((slot.get() + 1) & (size - 1))
            distinct.set(distinct.get() + occupant.test("eq", 0).cast("zext", I64))
            table.store(address, slot.get())
        f.call("PyMem_Free", VOID, table)
        return distinct.get()
