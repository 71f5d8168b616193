"""Iteration, and the builtins that consume an iterable."""

from __future__ import annotations

import itertools
import operator
import sys
import types
from collections import OrderedDict, deque
from typing import Any

from lockstep.capture.contents import DICT_VIEWS, fetch, keys_of, listed, lookup, open_sequence, unwrap
from lockstep.capture.interpreter import iterators, machine, prelude
from lockstep.capture.interpreter.iterators import KEYS, VALUES, Count, DictIterator, SequenceIterator
from lockstep.capture.interpreter.machine import Raised
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.policy import Kind
from lockstep.capture.pure import derive, pinned
from lockstep.capture.recording import Recording
from lockstep.capture.registry import FINDERS, Break, Rule, methods, redirect, rule
from lockstep.capture.rules.calls import call_special
from lockstep.capture.values import SCALARS, c_function, type_slot

_ITER_SLOT = 62


@rule(iter)
def _iter(rec: Recording, _: Any, obj: Any) -> Any:
    if isinstance(obj, iterators.Iterator) or type(obj) is machine.Generator:
        return obj
    if lookup(rec, type(obj), "__iter__") not in (MISSING, None):
        return call_special(rec, obj, "__iter__")
    if lookup(rec, type(obj), "__iter__") is MISSING and lookup(rec, type(obj), "__getitem__") is not MISSING:
        return iterators.IndexIterator(obj, False)
    raise Raised(TypeError(f"{type(obj).__name__!r} object is not iterable"))


@rule(*methods((list, tuple, set, frozenset, deque), "__iter__"))
def _iter_sequence(rec: Recording, method: Any, sequence: Any) -> Any:
    if type(sequence) is list or type(sequence) is tuple:
        return SequenceIterator(sequence)
    if method.__objclass__ is list:
        return iterators.ListIterator(sequence)
    if method.__objclass__ in (set, frozenset):
        return SequenceIterator(keys_of(rec, sequence))
    return SequenceIterator(list(method(open_sequence(rec, sequence))))


@rule(range.__iter__)
def _iter_range(rec: Recording, _: Any, span: range) -> Any:
    return Count(span.start, span.step, span.stop)


@rule(*methods((dict, OrderedDict, *DICT_VIEWS), "__iter__ __reversed__"))
def _iter_mapping(rec: Recording, method: Any, obj: Any) -> Any:
    part = DICT_VIEWS.get(type(obj))
    mapping = unwrap(rec, obj) if part else obj
    keys = keys_of(rec, mapping)
    return DictIterator(mapping, keys if method.__name__ == "__iter__" else keys[::-1], part or KEYS)


def _self_iterating_rule(function: Any) -> Rule | None:
    if type(function) is types.WrapperDescriptorType and function.__name__ == "__iter__":
        returns_itself = type_slot(function.__objclass__, _ITER_SLOT) == c_function("PyObject_SelfIter")
        return (lambda rec, _, iterator: iterator) if returns_itself else None
    return None


FINDERS.append(_self_iterating_rule)


@rule(next)
def _next(rec: Recording, _: Any, iterator: Any, default: Any = MISSING) -> Any:
    if default is not MISSING:
        return rec.call(prelude.next_or, (iterator, default))
    if rec.frames and rec.frames[-1].code.is_user:
        rec.attempt.break_if_hinted(Kind.TRAINING_LOOP)
    kind = type(iterator)
    if kind is machine.Generator:
        if machine.may_clean_up(iterator.frame):  # the method's frame keeps a temporary alive until it has yielded
            return rec.call(machine.Generator.__next__, (iterator,))
        return rec.call(machine.resume, (iterator, None))
    # The commonest iterators are stepped directly while they are fresh, since their fields then need no guards.
    if id(iterator) not in rec.outside:
        if kind is SequenceIterator:
            items = open_sequence(rec, iterator.items)
            return items[_advance(iterator, len(items))]
        if kind is DictIterator and len(iterator.keys) == dict.__len__(iterator.mapping):
            key = iterator.keys[_advance(iterator, len(iterator.keys))]
            value = key if iterator.part == KEYS else fetch(rec, iterator.mapping, key)
            return value if iterator.part in (KEYS, VALUES) else (key, value)
        fields = (iterator.value, iterator.step, iterator.stop) if kind is Count else ()
        if fields and type(fields[0]) is type(fields[1]) is int and not any(map(rec.symbols.varying, fields)):
            return rec.native(next, iterator)
    if lookup(rec, kind, "__next__") is MISSING:
        raise Raised(TypeError(f"{kind.__name__!r} object is not an iterator"))
    if type(lookup(rec, kind, "__next__")) is types.WrapperDescriptorType:
        raise Break(f"it advances a {kind.__name__} that was made outside the compiled call")
    return call_special(rec, iterator, "__next__")


def _advance(iterator: Any, length: int) -> int:
    if iterator.position >= length:
        if type(iterator) is SequenceIterator:
            iterator.items = ()
        raise Raised(StopIteration())
    iterator.position += 1
    return iterator.position - 1


@rule(prelude.unpack)
def _unpack(rec: Recording, _: Any, iterable: Any, before: int, after: int | None) -> Any:
    items = listed(rec, iterable) if after is None and isinstance(iterable, tuple | list) else None
    if items is not None and len(items) == rec.pin(before):
        return tuple(items)
    return rec.call(prelude.unpack_any, (iterable, before, after))


@rule(reversed)
def _reversed(rec: Recording, _: Any, sequence: Any) -> Any:
    if lookup(rec, type(sequence), "__reversed__") is not MISSING:
        return call_special(rec, sequence, "__reversed__")
    if MISSING in (lookup(rec, type(sequence), "__len__"), lookup(rec, type(sequence), "__getitem__")):
        raise Raised(TypeError(f"{type(sequence).__name__!r} object is not reversible"))
    return rec.call(iterators.IndexIterator, (sequence, True))


@rule(*methods((list, deque), "__reversed__"))
def _reversed_sequence(rec: Recording, method: Any, sequence: Any) -> Any:
    if type(sequence) is list:
        return rec.call(iterators.IndexIterator, (sequence, True))
    return SequenceIterator(list(method(open_sequence(rec, sequence))))


@rule(range.__reversed__)
def _reversed_range(rec: Recording, _: Any, span: range) -> Any:
    return _iter_range(rec, None, span[::-1])


redirect(enumerate, iterators.Enumerate)
redirect(zip, iterators.Zip)
redirect(map, iterators.Map)
redirect(filter, iterators.Filter)
redirect(itertools.count, Count)
redirect(any, prelude.any_of)
redirect(all, prelude.all_of)
_ITERTOOLS = "chain repeat cycle islice starmap dropwhile pairwise accumulate zip_longest product"
for _name in _ITERTOOLS.split():
    redirect(getattr(itertools, _name), getattr(iterators, _name))
rule(vars(itertools.chain)["from_iterable"])(lambda rec, _, cls, parts: rec.call(iterators.chain_from, (parts,)))


def _are_scalars(values: Any) -> bool:
    return all(type(value) in SCALARS or type(value) is bool for value in values)


@rule(sum)
def _sum(rec: Recording, _: Any, iterable: Any, /, start: Any = 0) -> Any:
    items = listed(rec, iterable)
    if items is None:
        return rec.call(prelude.sum_of, (iterable, start))
    from_program = any(symbol and not symbol.ref for symbol in map(rec.symbols.varying, (*items, start)))
    if _are_scalars((*items, start)) and not from_program:
        return derive(rec, sum, items, start)
    rounds_twice = len(items) + (type(start) is float) > 2  # making up for one rounding changes nothing
    if sys.version_info >= (3, 12) and rounds_twice and {*map(type, (*items, start))} <= {int, float, bool}:
        return rec.call(prelude.compensated_sum, ([start, *items], sys.version_info < (3, 14)))
    return rec.call(prelude.fold, (operator.add, items, start))


@rule(min, max)
def _extreme(rec: Recording, function: Any, *args: Any, key: Any = None, default: Any = MISSING) -> Any:
    options = {"key": key} if default is MISSING else {"key": key, "default": default}
    items = listed(rec, args[0]) if len(args) == 1 else list(args)
    if items is None:
        return rec.call(prelude.with_items, (function, 0, *args), options)
    if not items:
        return rec.native(function, *[items] * len(args), **options)
    from_program = any(symbol and not symbol.ref for symbol in map(rec.symbols.varying, items))
    if key is None and _are_scalars(items) and (not from_program or len(set(map(type, items))) == 1):
        return derive(rec, function, items)
    return rec.call(prelude.extreme, (operator.lt if function is min else operator.gt, items, key))


@rule(sorted)
def _sorted(rec: Recording, _: Any, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> Any:
    items = listed(rec, iterable)
    if items is None:
        return rec.call(prelude.with_items, (sorted, 0, iterable), {"key": key, "reverse": reverse})
    if key is None and _are_scalars(items) and not any(map(rec.symbols.varying, items)):
        return rec.native(sorted, items, reverse=pinned(rec, reverse))
    return rec.call(prelude.sort, (items, key, reverse))
