"""Sorts a long list of guards into the table that `guard_walker.py` walks natively.

Python code for a model's guards takes seconds to compile. The table is ready at once, and most of it is skipped: what a
row reads is usually decided by one word of memory, such as a dict's version or an object's pointer to its class. The
rows that depend on one word are a group, which runs again only when the word is not what it was when they last passed.
"""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from lockstep.capture.expressions import Apply, Attribute, Distinct, Expression, Guard, Item, List, Ref, Tuple, TypeOf
from lockstep.capture.guard_walker import FIRST_CONSTANTS, MOST_ARGUMENTS, UNSEEN, Op, Test, Watch, walker
from lockstep.native import objects
from lockstep.native.callables import packed

_BY_CLASS = {Item: Op.ITEM, Attribute: Op.ATTRIBUTE, List: Op.LIST, Tuple: Op.TUPLE, Distinct: Op.DISTINCT}
_BY_CLASS |= {TypeOf: Op.TYPE}
_BY_FUNCTION = {id(operator.contains): Op.CONTAINS, id(operator.not_): Op.NOT, id(len): Op.LENGTH, id(list): Op.KEYS}
_FOR_LIFE = (dict, OrderedDict, list, tuple, int, float, str, types.FunctionType, types.MethodType, types.CellType)
"""Their instances can't be given another `__class__`."""
_READ_ONLY = ("__globals__", "__closure__")


class _Row(NamedTuple):
    """A variable's place is its index, and a constant's is negative."""

    op: Op
    test: Test
    place: int  # of the result, or of the expected value
    operands: tuple[int, ...]


@dataclass(slots=True)
class _Group:
    """Rows that give what they gave before, while the word at `offset` in the object at `owner` is the same."""

    watch: Watch = Watch.NOTHING
    owner: int = -1
    offset: int = objects.TYPE
    rows: list[_Row] = field(default_factory=list)


class GuardTable:
    """`run(*roots)` returns None if a guard fails, and otherwise a list with each variable's value at `places[ref]`.

    A variable that only names a constant has no place.
    """

    def __init__(self, roots: Sequence[Ref], guards: Sequence[Ref | Guard]) -> None:
        rows = _Rows(roots)
        for step in guards:
            rows.add(step)
        self.size, self.places = len(guards), {ref: place for ref, place in rows.places.items() if place >= 0}
        plan, words, memory = [len(rows.groups), rows.variables], list[int](), 0
        for group in rows.groups:
            stored = [row.place for row in group.rows if row.test is Test.STORE and group.watch]
            plan += [group.owner, group.offset, len(stored), group.watch, len(words), len(group.rows), *stored]
            words += chain.from_iterable((*row[:3], len(row.operands), *row.operands) for row in group.rows)
            memory += 1 + len(stored)
        data = packed(plan, "i"), packed([*words, 0], "i"), packed([UNSEEN] * memory)  # a row's first operand is read
        self.run: Callable[..., list[Any] | None] = partial(walker(), *data, rows.constants[::-1])


class _Rows:
    def __init__(self, roots: Sequence[Ref]) -> None:
        self.places = {root: place for place, root in enumerate(roots)}
        self.variables = len(roots)
        self.constants: list[Any] = list(FIRST_CONSTANTS)
        self.groups: list[_Group] = []
        self._constant_places = {id(value): ~index for index, value in enumerate(self.constants)}
        self._kinds: dict[int, type] = {}  # the variables' types, once a row has checked them
        self._seen: set[_Row] = set()  # a guard that has passed would pass again, so none is repeated
        self._watching: dict[tuple[int, int], _Group] = {}
        self._held_by: dict[int, _Group] = {}  # for a variable that a dict keeps alive

    def add(self, step: Ref | Guard) -> None:
        if isinstance(step, Ref):
            self.places[step] = self._place(step.source)
            return
        test, expected = Test.EQUALS if step.by_value else Test.IS, self._place(step.expected)
        if expected >= 0:  # the read may be skipped, but the comparison has to be made
            self._add(_Row(Op.SAME, test, expected, (self._place(step.source),)))
        else:
            op, operands = _operation(step.source)
            self._add(_Row(op, test, expected, tuple(map(self._place, operands))))

    def _place(self, operand: Any) -> int:
        if type(operand) is Ref:
            return self.places[operand]
        if issubclass(type(operand), Expression):
            op, operands = _operation(operand)
            places = tuple(map(self._place, operands))
            self._add(_Row(op, Test.STORE, self.variables, places))
            self.variables += 1
            return self.variables - 1
        if id(operand) not in self._constant_places:
            self._constant_places[id(operand)] = ~len(self.constants)
            self.constants.append(operand)
        return self._constant_places[id(operand)]

    def _add(self, row: _Row) -> None:
        if row in self._seen:
            return
        self._seen.add(row)
        group = self._group_for(row)
        group.rows.append(row)
        if row.op is Op.TYPE and row.test is Test.IS:
            self._kinds[row.operands[0]] = self.constants[~row.place]
        elif row.test is Test.STORE and group.watch is Watch.NUMBER:
            self._held_by[row.place] = group

    def _group_for(self, row: _Row) -> _Group:
        """A row may join an earlier group, since it only reads an object whose type has been checked by then."""
        if row.operands and row.operands[0] in self._held_by and self._is_fixed(row):
            return self._held_by[row.operands[0]]
        watch, offset = self._word_for(row)
        if offset is None:
            if not self.groups or self.groups[-1].watch:
                self.groups.append(_Group())
            return self.groups[-1]
        new = _Group(watch, row.operands[0], offset)
        group = self._watching.setdefault((new.owner, offset), new) if watch is Watch.NUMBER else new
        if group is new:
            self.groups.append(new)
        return group

    def _is_fixed(self, row: _Row) -> bool:
        """Whether a row gives one result for as long as its first operand lives."""
        if row.op is Op.TYPE and row.test is Test.IS:
            return any(self.constants[~row.place] is kind for kind in _FOR_LIFE)
        is_of_function = row.op is Op.ATTRIBUTE and self._kinds.get(row.operands[0]) is types.FunctionType
        return is_of_function and row.test is not Test.EQUALS and self.constants[~row.operands[1]] in _READ_ONLY

    def _word_for(self, row: _Row) -> tuple[Watch, int | None]:
        """The word of the first operand that decides the row. A result to store must be kept alive by that operand."""
        if not row.operands or any(place >= 0 for place in row.operands[1:]):
            return Watch.NOTHING, None
        owner, *others = row.operands
        kind = self._kinds.get(owner) if owner >= 0 else type(self.constants[~owner])
        key: Any = self.constants[~others[0]] if others else None
        is_dict, is_stored = kind is dict or kind is OrderedDict, row.test is Test.STORE
        if row.op is Op.TYPE:
            return Watch.POINTER, objects.TYPE
        if kind is None or (row.op is Op.ITEM and row.test is Test.EQUALS):  # an entry may change in place
            return Watch.NOTHING, None
        if row.op is Op.ATTRIBUTE:
            return Watch.POINTER, objects.attribute(kind, key)
        if row.op in (Op.NOT, Op.LENGTH) and not is_stored and type(kind) is type:
            return Watch.NUMBER, objects.length(kind)
        by_key = row.op in (Op.ITEM, Op.CONTAINS) and is_dict and type(key) in (str, int)
        lists_keys = row.op is Op.KEYS and kind is dict and not is_stored  # an OrderedDict keeps its order elsewhere
        return Watch.NUMBER, objects.dict_version() if by_key or lists_keys else None


def _operation(source: Any) -> tuple[Op, Sequence[Any]]:
    """The operation that computes an expression, and its operands."""
    kind = type(source)
    if kind in _BY_CLASS:
        return _BY_CLASS[kind], source.operands
    if not issubclass(kind, Expression):
        return Op.SAME, (source,)
    is_plain_call = kind is Apply and not source.keywords
    if is_plain_call and (direct := _BY_FUNCTION.get(id(source.operands[0]))):
        return direct, source.operands[1:]
    function, *args = source.operands if is_plain_call else (source.compute, *source.operands)
    return Op.CALL, (function, *args) if len(args) <= MOST_ARGUMENTS else (_call_with, function, Tuple(*args))


def _call_with(function: Any, args: tuple[Any, ...]) -> Any:
    return function(*args)
