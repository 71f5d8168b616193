"""Lists, tuples, deques and sets."""

from __future__ import annotations

import operator
from collections import deque
from functools import partial
from typing import Any

from lockstep.capture.contents import (
    DICT_VIEWS,
    as_key,
    change_keyed,
    increment,
    items_of,
    keep_item,
    keyed_view,
    keys_of,
    length_of,
    listed,
    lookup,
    members_of,
    open_sequence,
    read_at,
    read_item,
    sequence_view,
)
from lockstep.capture.effects import adjust
from lockstep.capture.expressions import Apply
from lockstep.capture.guards import Fresh
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter import prelude
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.pure import derive, pinned
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break, methods, redirect, rule
from lockstep.capture.rules.operators import is_plain

_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_COMPARISONS = "__eq__ __ne__ __lt__ __le__ __gt__ __ge__"


def _needs_index(rec: Recording, value: Any) -> bool:
    return not is_plain(value) and not isinstance(value, int) and lookup(rec, type(value), "__index__") is not MISSING


@rule(list, tuple, set, frozenset)
def _convert(rec: Recording, kind: Any, iterable: Any = (), /) -> Any:
    if kind is tuple and type(iterable) is tuple:
        return iterable
    items = (members_of if kind in _SETS else listed)(rec, iterable)
    if items is None:
        return rec.call(prelude.with_items, (kind, 0, iterable))
    return kind([as_key(rec, item) for item in items] if kind in _SETS else items)


@rule(tuple.__new__)
def _new_tuple(rec: Recording, new: Any, cls: type, iterable: Any = ()) -> Any:
    items = listed(rec, iterable)
    return rec.call(prelude.with_items, (new, 1, cls, iterable)) if items is None else rec.native(new, cls, items)


@rule(*methods((list, set, deque), "__init__"))
def _initialise(rec: Recording, method: Any, container: Any, iterable: Any = (), maxlen: Any = None) -> Any:
    if id(container) in rec.outside:
        raise Break(f"an existing {type(container).__name__} is initialised again")
    limit = (pinned(rec, maxlen),) if method.__objclass__ is deque else ()
    items = (members_of if method.__objclass__ is set else listed)(rec, iterable)
    if items is None:
        return rec.call(prelude.with_items, (method, 1, container, iterable, *limit))
    items = [as_key(rec, item) for item in items] if method.__objclass__ is set else items
    return rec.native(method, container, items, *limit)


@rule(*methods(_SEQUENCES, "__len__"))
def _length(rec: Recording, method: Any, sequence: Any) -> int:
    view = sequence_view(rec, sequence)
    if view is None or view.items is not None or view.base is not list:
        length = rec.native(method, open_sequence(rec, sequence))
        if view is not None:
            rec.guards.confirm(length, method(sequence))
        return length
    rec.guards.confirm(view.length + len(view.appended), method(sequence))
    key, lengths = id(sequence), rec.cache.lengths
    if key not in lengths:
        lengths[key] = length_of(rec, view, list, view.length)
    return derive(rec, operator.add, lengths[key], len(view.appended)) if view.appended else lengths[key]


@rule(*methods(_SEQUENCES, "__getitem__"))
def _item(rec: Recording, method: Any, sequence: Any, index: Any) -> Any:
    if _needs_index(rec, index):
        return rec.call(prelude.with_converted, (method, 1, operator.index, sequence, index))
    view = sequence_view(rec, sequence)
    if view is not None and view.items is None and view.base is list:
        # Reading part of a list leaves its length free, so a history that grows by the step keeps its guards.
        symbol, added = rec.symbols.varying(index), len(view.appended)
        if type(index) is int and symbol and symbol.ref and not added and -view.length <= index < view.length:
            return read_at(rec, sequence, index, method(sequence, index), partial(read_item, rec, view))
        index = pinned(rec, index)
        if type(index) is int and -added <= index < 0:
            return view.appended[index]
        if type(index) is int and -view.length - added <= index < view.length:
            position = index + added if index < 0 else index
            if position not in view.known:
                view.known[position] = read_item(rec, view, position, method(sequence, index))
            elif list.__len__(sequence) == view.length + added:
                rec.guards.confirm(view.known[position], method(sequence, index))
            return view.known[position]
        if type(index) is slice and index.stop is index.step is None and type(index.start) is int and index.start < 0:
            if -index.start <= added:
                return view.appended[index]
            tail = method(sequence, index)[: -added or None]
            return items_of(rec, read_item(rec, view, slice(index.start + added, None), tail)) + view.appended
    copy = open_sequence(rec, sequence)
    found = rec.native(method, copy, pinned(rec, index))
    if view is not None and type(index) is int and len(copy) == view.base.__len__(sequence):
        rec.guards.confirm(found, method(sequence, index))
    return found


def _require_plain_copy(method: Any, sequence: Any) -> None:
    if method.__objclass__ is deque and type(sequence) is not deque:
        raise Break(f"native code copies a {type(sequence).__name__} by calling its class")


@rule(*methods(_SEQUENCES, "copy __copy__ __mul__ __rmul__ __getnewargs__"))
def _copy(rec: Recording, method: Any, sequence: Any, *args: Any) -> Any:
    _require_plain_copy(method, sequence)
    if args and not isinstance(args[0], int):
        return rec.call(prelude.with_converted, (method, 1, operator.index, sequence, *args))
    return rec.native(method, open_sequence(rec, sequence), *pinned(rec, args))


@rule(*methods(_SEQUENCES, "__add__"))
def _concatenate(rec: Recording, method: Any, left: Any, right: Any) -> Any:
    _require_plain_copy(method, left)
    right = open_sequence(rec, right) if base_of(right) in _SEQUENCES else right
    return rec.native(method, open_sequence(rec, left), right)


@rule(*methods((list, deque), "append"))
def _append(rec: Recording, method: Any, sequence: Any, item: Any) -> None:
    view = sequence_view(rec, sequence)
    rec.effects.write(method, sequence, item)
    if view is not None:
        (view.appended if view.items is None else view.items).append(item)


@rule(*methods((list, deque), "extend __iadd__"))
def _extend(rec: Recording, method: Any, sequence: Any, iterable: Any) -> Any:
    items = listed(rec, iterable)
    if items is None:
        return rec.call(prelude.append_each, (method, method.__objclass__.append, sequence, iterable))
    view = sequence_view(rec, sequence)
    result = rec.effects.write(method, sequence, tuple(items))
    if view is not None:
        (view.appended if view.items is None else view.items).extend(items)
    return result


_CHANGES = "pop popleft clear reverse rotate __delitem__ __imul__ insert appendleft extendleft __setitem__"


@rule(*methods((list, deque), _CHANGES))
def _change(rec: Recording, method: Any, sequence: Any, *args: Any) -> Any:
    name = method.__name__
    stores = name in ("insert", "appendleft", "extendleft", "__setitem__") and bool(args)
    numbers, stored = (args[:-1], args[-1:]) if stores else (args, ())
    if numbers and _needs_index(rec, numbers[0]):
        return rec.call(prelude.with_converted, (method, 1, operator.index, sequence, *args))
    if stores and (name == "extendleft" or (numbers and type(numbers[0]) is slice)):
        items = listed(rec, args[-1])
        if items is None:
            return rec.call(prelude.with_items, (method, len(args), sequence, *args))
        stored = (tuple(items),)
    args = (*pinned(rec, numbers), *stored)
    if numbers and (view := sequence_view(rec, sequence)) and view.items is None:
        keep_item(rec, view, sequence, numbers[0])
    copy, how = open_sequence(rec, sequence), None
    if method is list.__setitem__ and copy is not sequence and len(args) == 2 and args[0] in range(len(copy)):
        how = increment(rec, copy[args[0]], args[1], list.__getitem__, method)
    result = rec.native(method, copy, *args)
    if how:
        rec.effects.write(adjust, sequence, args[0], *how)
    elif copy is not sequence:
        rec.effects.write(method, sequence, *args)
    return sequence if result is copy else result


@rule(*methods(_SEQUENCES, "__contains__ index count"))
def _search(rec: Recording, method: Any, sequence: Any, wanted: Any, *bounds: Any) -> Any:
    items = items_of(rec, sequence)
    if bounds or (is_plain(wanted) and all(map(is_plain, items))):
        from_program = any(symbol and not symbol.ref for symbol in map(rec.symbols.varying, (*items, wanted)))
        if bounds or not from_program:
            base = list if method.__objclass__ is deque else method.__objclass__
            return derive(rec, getattr(base, method.__name__), base(items), wanted, *bounds)
    search = {"__contains__": prelude.contains, "index": prelude.index_of, "count": prelude.count_of}
    return rec.call(search[method.__name__], (items, wanted))


redirect(list.remove, prelude.remove, list)
redirect(deque.remove, prelude.remove, deque)
redirect(list.sort, prelude.sort_in_place)


@rule(*methods(_SEQUENCES, _COMPARISONS))
def _compare(rec: Recording, method: Any, left: Any, right: Any) -> Any:
    if base_of(right) is not method.__objclass__:
        return NotImplemented
    first, second = items_of(rec, left), items_of(rec, right)
    relation = getattr(operator, method.__name__)
    if all(
        is_plain(item) and not ((symbol := rec.symbols.varying(item)) and not symbol.ref) for item in first + second
    ):
        return derive(rec, relation, first, second)
    equality = relation in (operator.eq, operator.ne)
    return rec.call(prelude.compare_sequences, (first, second, relation, equality, method.__objclass__ is not tuple))


@rule(*methods((tuple, frozenset), "__hash__"))
def _hash(rec: Recording, method: Any, container: Any) -> int:
    return rec.native(method, pinned(rec, container))


@rule(*methods(_SETS, "__contains__"))
def _is_member(rec: Recording, method: Any, members: Any, item: Any) -> bool:
    view, symbol = keyed_view(rec, members), rec.symbols.varying(item)
    if view is not None and view.entry is None and not view.keys_guarded:
        found = rec.native(method, members, item if symbol and symbol.ref else as_key(rec, item, members))
        try:
            operands = view.ref, rec.guards.operand(item)
            rec.guards.expect(Apply(method, *operands), found, Apply(operator.contains, *operands))
            return found
        except Fresh:
            pass
    keys = keys_of(rec, members) if view is not None or symbol else ()
    if symbol and symbol.ref and all(map(is_plain, keys)):
        return derive(rec, operator.contains, keys, item)
    return rec.native(method, members, as_key(rec, item, members))


@rule(set.add, set.discard, set.remove)
def _change_member(rec: Recording, method: Any, members: Any, item: Any) -> None:
    if method is set.remove:
        keys_of(rec, members)
    change_keyed(rec, method, members, as_key(rec, item, members))


_SET_READS = "__len__ copy union intersection difference symmetric_difference issubset issuperset isdisjoint"
_SET_WRITES = "clear pop update intersection_update difference_update symmetric_difference_update"
_SET_OPERATORS = f"__or__ __ror__ __and__ __rand__ __sub__ __rsub__ __xor__ __rxor__ {_COMPARISONS}"
_SET_IN_PLACE = "__ior__ __iand__ __isub__ __ixor__"


@rule(*methods(_SETS, f"{_SET_READS} {_SET_WRITES} {_SET_OPERATORS} {_SET_IN_PLACE}"))
def _set_method(rec: Recording, method: Any, members: Any, *others: Any) -> Any:
    name, copies = method.__name__, []
    for position, other in enumerate(others):
        if name.startswith("__") and base_of(other) not in _SETS:
            return NotImplemented
        items = members_of(rec, other)
        if items is None:
            return rec.call(prelude.with_items, (method, position + 1, members, *others))
        copies.append((base_of(other) if base_of(other) in _SETS else set)([as_key(rec, item) for item in items]))
    if name == "pop" and id(members) in rec.outside:
        raise Break("which member set.pop() removes can't be guarded")
    keys_of(rec, members)
    if name in f"{_SET_WRITES} {_SET_IN_PLACE}".split():
        return change_keyed(rec, method, members, *copies)
    return rec.native(method, members, *copies)


@rule(*methods(tuple(DICT_VIEWS), f"isdisjoint {_SET_OPERATORS}"))
def _view_as_set(rec: Recording, method: Any, view: Any, other: Any) -> Any:
    if method.__name__ in _COMPARISONS and base_of(other) not in _SETS and type(other) not in DICT_VIEWS:
        return NotImplemented
    if listed(rec, other) is None:
        return rec.call(prelude.with_items, (method, 1, view, other))
    return _set_method(rec, getattr(set, method.__name__), _convert(rec, set, view), _convert(rec, set, other))
