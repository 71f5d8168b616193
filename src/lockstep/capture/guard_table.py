"""Sorts a long list of guards into the table that `guard_walker.py` walks natively.

Python code for a model's guards takes seconds to compile. The table is ready at once, and most of its rows don't run:
what a row finds is usually decided by one word, such as a dict's version or an object's pointer to its class. The rows
that depend on one word are a group, which runs only if the word does not show that they would pass.
"""

from __future__ import annotations

import operator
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
_ITEMS = {id(list): Watch.LIST_ITEM, id(tuple): Watch.TUPLE_ITEM}


class _Row(NamedTuple):
    """A variable's place is its index, and a constant's is negative."""

    op: Op
    test: Test
    place: int  # of the result, or of the expected value
    operands: tuple[int, ...]


@dataclass(slots=True)
class _Group:
    """The word is in the object at `owner`. `detail` is its offset, or an item's index, or the place of its key."""

    watch: Watch = Watch.NOTHING
    owner: int = -1
    detail: int = objects.TYPE
    kind: int = 0  # the place of the type that a stored object must have, if one of the rows checks that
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
        plan, words = [len(rows.groups), rows.variables], list[int]()
        for group in rows.groups:
            first = group.rows[0]
            plan += [group.watch, group.owner, group.detail, first.test, first.place, group.kind]
            plan += [len(words), len(group.rows)]
            words += chain.from_iterable((*row[:3], len(row.operands), *row.operands) for row in group.rows)
        words.append(0)  # the first operand is read even where a last row has none
        data = packed(plan, "i"), packed(words, "i"), packed([UNSEEN] * len(rows.groups))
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
        self._stored_by: dict[int, _Group] = {}

    def add(self, step: Ref | Guard) -> None:
        if isinstance(step, Ref):
            self.places[step] = self._place(step.source)
        else:
            test, expected = Test.EQUALS if step.by_value else Test.IS, self._place(step.expected)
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
        group = None
        if row.op is Op.TYPE and row.test is Test.IS and row.place < 0:
            self._kinds[row.operands[0]] = self.constants[~row.place]
            if group := self._stored_by.pop(row.operands[0], None):
                group.kind = row.place
        group = group or self._group_for(row)
        group.rows.append(row)
        if row.test is Test.STORE and group.watch:
            self._stored_by[row.place] = group

    def _group_for(self, row: _Row) -> _Group:
        """A row may join an earlier group, since it only reads an object whose type has been checked by then."""
        watch, detail = self._word_for(row)
        if detail is None:
            if not self.groups or self.groups[-1].watch:
                self.groups.append(_Group())
            return self.groups[-1]
        new = _Group(watch, row.operands[0], detail)
        group = self._watching.setdefault((new.owner, detail), new) if watch is Watch.NUMBER else new
        if group is new:
            self.groups.append(new)
        return group

    def _word_for(self, row: _Row) -> tuple[Watch, int | None]:
        """The word of the first operand that decides the row, as a group's `watch` and `detail`.

        A dict's version vouches only for constants, which can't be freed. When Python replaces an attribute, it may
        free the old value, and so run any code, before it changes the version.
        """
        if not row.operands or any(place >= 0 for place in row.operands[1:]):
            return Watch.NOTHING, None
        owner, *others = row.operands
        kind = self._kinds.get(owner) if owner >= 0 else type(self.constants[~owner])
        key: Any = self.constants[~others[0]] if others else None
        is_constant = row.test is not Test.STORE and row.place < 0
        is_entry = (kind is dict or kind is OrderedDict) and type(key) in (str, int)
        version = objects.dict_version() if is_constant else None
        match row.op:
            case Op.TYPE:
                return Watch.POINTER, objects.TYPE
            case Op.ATTRIBUTE if kind is not None:
                return Watch.POINTER, objects.attribute(kind, key)
            case Op.NOT | Op.LENGTH if is_constant and type(kind) is type:
                return Watch.NUMBER, objects.length(kind)
            case Op.CONTAINS if is_entry:
                return Watch.NUMBER, version
            case Op.KEYS if kind is dict:  # an OrderedDict keeps its order elsewhere
                return Watch.NUMBER, version
            case Op.ITEM if is_entry:
                return (Watch.NUMBER, version) if version and row.test is Test.IS else (Watch.ENTRY, others[0])
            case Op.ITEM if id(kind) in _ITEMS and type(key) is int and 0 <= key < 1 << 31:
                return _ITEMS[id(kind)], key
        return Watch.NOTHING, None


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
