"""Dicts, their subclasses and views, and mapping proxies."""

from __future__ import annotations

import collections
import operator
import types
from collections import OrderedDict, defaultdict
from typing import Any

from lockstep.capture.contents import (
    DICT_VIEWS,
    as_key,
    attribute,
    change_keyed,
    entries_of,
    fetch,
    instance_dict,
    keyed_view,
    keys_of,
    length_of,
    listed,
    lookup,
    store,
    unwrap,
)
from lockstep.capture.heap import base_of
from lockstep.capture.interpreter import prelude, primitives
from lockstep.capture.interpreter.iterators import KEYS
from lockstep.capture.interpreter.machine import Raised
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break, methods, redirect, rule
from lockstep.capture.rules.calls import call_special

_DICTS = (dict, OrderedDict)


def _is_dict(obj: Any) -> bool:
    return issubclass(type(obj), dict)


@rule(primitives.make_dict)
def _make_dict(rec: Recording, make: Any, *keys_and_values: Any) -> Any:
    for key in keys_and_values[::2]:
        as_key(rec, key)
    return make(*keys_and_values)


@rule(dict)
def _dict(rec: Recording, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args:
        return kwargs
    if len(args) == 1 and type(args[0]) is dict:
        return dict(entries_of(rec, args[0]), **kwargs)
    return rec.call(prelude.construct, (dict, *args), kwargs)


@rule(dict.__getitem__)
def _getitem(rec: Recording, _: Any, mapping: Any, key: Any) -> Any:
    value = fetch(rec, mapping, key)
    if value is not MISSING:
        return value
    if type(mapping) is not dict and lookup(rec, type(mapping), "__missing__") is not MISSING:
        return call_special(rec, mapping, "__missing__", key)
    raise Raised(KeyError(key))


@rule(dict.get)
def _get(rec: Recording, _: Any, mapping: Any, key: Any, default: Any = None, /) -> Any:
    value = fetch(rec, mapping, key)
    return default if value is MISSING else value


@rule(dict.__contains__)
def _contains(rec: Recording, _: Any, mapping: Any, key: Any) -> bool:
    return fetch(rec, mapping, key) is not MISSING


@rule(*methods(_DICTS, "__setitem__"))
def _setitem(rec: Recording, _: Any, mapping: Any, key: Any, value: Any) -> None:
    store(rec, mapping, key, value)


@rule(*methods(_DICTS, "pop __delitem__"))
def _pop(rec: Recording, method: Any, mapping: Any, key: Any, default: Any = MISSING) -> Any:
    value = fetch(rec, mapping, as_key(rec, key, mapping))
    if value is not MISSING:
        store(rec, mapping, key)
        return value if method.__name__ == "pop" else None
    if default is MISSING:
        raise Raised(KeyError(key))
    return default


@rule(dict.setdefault)
def _setdefault(rec: Recording, _: Any, mapping: Any, key: Any, default: Any = None, /) -> Any:
    value = fetch(rec, mapping, as_key(rec, key, mapping))
    if value is not MISSING:
        return value
    store(rec, mapping, key, default)
    return default


@rule(*methods(_DICTS, "popitem"))
def _popitem(rec: Recording, method: Any, mapping: Any, last: Any = True) -> Any:
    keys = keys_of(rec, mapping)
    if not keys:
        return rec.native(method, mapping)
    key = keys[-1 if rec.pin(last) else 0]
    return key, _pop(rec, dict.pop, mapping, key)


@rule(*methods(_DICTS, "clear"))
def _clear(rec: Recording, method: Any, mapping: Any) -> None:
    change_keyed(rec, method, mapping)
    if view := keyed_view(rec, mapping):
        view.known.clear()
        view.keys_guarded = True  # whatever was there, nothing is now


@rule(OrderedDict.move_to_end)
def _move_to_end(rec: Recording, method: Any, mapping: Any, key: Any, last: Any = True) -> None:
    fetch(rec, mapping, as_key(rec, key, mapping))
    change_keyed(rec, method, mapping, key, rec.pin(last))


@rule(dict.__len__, *methods(tuple(DICT_VIEWS), "__len__"))
def _length(rec: Recording, _: Any, mapping: Any) -> int:
    mapping = unwrap(rec, mapping) if type(mapping) in DICT_VIEWS else mapping
    view = keyed_view(rec, mapping)
    if view is None:
        return dict.__len__(mapping)
    if view.entry is None and not view.keys_guarded:
        return length_of(rec, view, dict, dict.__len__(mapping))
    return len(keys_of(rec, mapping))


@rule(*methods(_DICTS, "keys values items"))
def _view(rec: Recording, method: Any, mapping: Any) -> Any:
    return rec.native(method, mapping)


@rule(*methods(tuple(DICT_VIEWS), "__contains__"))
def _view_contains(rec: Recording, _: Any, view: Any, item: Any) -> Any:
    if DICT_VIEWS[type(view)] == KEYS:
        return fetch(rec, unwrap(rec, view), item) is not MISSING
    return rec.call(prelude.contains, (listed(rec, view), item))


def _shows_its_entries(rec: Recording, mapping: Any) -> bool:
    """Whether `dict`'s own methods read a source's entries directly, and not through `keys` and `__getitem__`."""
    return type(mapping) in _DICTS or lookup(rec, type(mapping), "__iter__") is dict.__iter__


@rule(dict.copy)
def _copy(rec: Recording, _: Any, mapping: Any) -> Any:
    return dict(entries_of(rec, mapping)) if _shows_its_entries(rec, mapping) else rec.call(dict, (mapping,))


@rule(*methods(defaultdict, "copy __copy__"))
def _copy_defaultdict(rec: Recording, _: Any, mapping: Any) -> Any:
    return rec.call(type(mapping), (attribute(rec, mapping, "default_factory"), mapping))


@rule(*methods(_DICTS, "__init__ update"))
def _update(rec: Recording, method: Any, mapping: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1:
        return rec.native(method, mapping, *args)
    if args and (type(args[0]) is dict or (method.__objclass__ is dict and _shows_its_entries(rec, args[0]))):
        args = (dict(entries_of(rec, args[0])),)
    # An OrderedDict goes through its subclass's `__setitem__`, and a dict does not.
    direct = method.__objclass__ is dict or type(mapping) is OrderedDict
    if (args and type(args[0]) is not dict) or (not direct and (args or kwargs)):
        return rec.call(prelude.update, (dict.__setitem__ if direct else operator.setitem, mapping, *args), kwargs)
    entries = dict(*args, **kwargs)
    for key in entries:
        as_key(rec, key, mapping)
    for key, value in entries.items():
        store(rec, mapping, key, value)
    return None


@rule(prelude.merge_mapping)
def _merge(rec: Recording, merge: Any, into: dict[Any, Any], source: Any, keywords: bool) -> Any:
    if type(source) is dict:
        entries = dict(entries_of(rec, source))
        if id(into) not in rec.outside:
            return rec.native(merge, into, entries, keywords)
        if not keywords or all(fetch(rec, into, key) is MISSING for key in entries):
            return _update(rec, dict.update, into, entries)
    return rec.call(prelude.merge_any_mapping, (into, source, keywords))


@rule(*methods(dict, "__or__ __ror__"))
def _union(rec: Recording, method: Any, left: Any, right: Any) -> Any:
    if not _is_dict(right):
        return NotImplemented
    return rec.call(prelude.union, (left, right) if method.__name__ == "__or__" else (right, left))


@rule(*methods(_DICTS, "__eq__ __ne__"))
def _compare(rec: Recording, method: Any, left: Any, right: Any) -> Any:
    if not _is_dict(right):
        return NotImplemented
    first, second = entries_of(rec, left), entries_of(rec, right)
    if method.__objclass__ is OrderedDict and base_of(right) is OrderedDict:
        return rec.call(getattr(operator, method.__name__), (first, second))
    return rec.call(prelude.compare_dicts, (dict(first), dict(second), method.__name__ == "__eq__"))


redirect(OrderedDict.copy, prelude.copy_ordered)
redirect(OrderedDict.setdefault, prelude.set_default)
redirect(defaultdict.__init__, prelude.init_defaultdict)
redirect(defaultdict.__missing__, prelude.default_for)
redirect(vars(collections)["_count_elements"], prelude.count_elements)
for _kind in _DICTS:
    redirect(vars(_kind)["fromkeys"], prelude.from_keys)
    redirect(_kind.__ior__, prelude.updated, _kind)


@rule(*methods(types.MappingProxyType, "__getitem__ __len__ __iter__ __reversed__ __contains__ __eq__ __ne__"))
@rule(*methods(types.MappingProxyType, "get keys values items copy"))
def _through_proxy(rec: Recording, method: Any, proxy: Any, *args: Any) -> Any:
    return call_special(rec, unwrap(rec, proxy), method.__name__, *args)


@rule(types.SimpleNamespace.__init__)
def _init_namespace(rec: Recording, _: Any, namespace: Any, /, **kwargs: Any) -> Any:
    if id(namespace) in rec.outside:
        raise Break("an existing SimpleNamespace is initialised again")
    return _update(rec, dict.update, instance_dict(rec, namespace), **kwargs)
