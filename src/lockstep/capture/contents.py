"""Reads and writes what is inside objects: dict entries, list items, set members, fields and class attributes.

Guards run before any effect, so each read is stated in terms of the container as it was on entry. A view remembers
what the segment has read or written since.
"""

from __future__ import annotations

import enum
import operator
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.capture.effects import adjust
from lockstep.capture.expressions import Apply, Attribute, Item, Label, Ref
from lockstep.capture.guards import Fresh
from lockstep.capture.heap import KeyedView, SequenceView, base_of
from lockstep.capture.interpreter.iterators import ITEMS, KEYS, VALUES
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.recording import Recording
from lockstep.capture.registry import Break
from lockstep.capture.values import SCALARS, TUPLE_LIKE, is_constant, is_mutable_class, underlying

IDENTITY_HASHES: list[Any] = [object.__hash__, enum.Enum.__hash__]
DICT_VIEWS = {type(getattr(kind(), part)()): part for kind in (dict, OrderedDict) for part in (KEYS, VALUES, ITEMS)}
_DIRECT = (dict, OrderedDict, set, frozenset)  # their own operators are safe to use in guards


def keyed_view(rec: Recording, container: Any) -> KeyedView | None:
    view = rec.heap.keyed.get(id(container))
    if view is None and id(container) in rec.outside:
        view = rec.heap.keyed[id(container)] = KeyedView(rec.outside[id(container)], type(container) in _DIRECT)
        view.lazy = container is sys.modules
    return view


def sequence_view(rec: Recording, sequence: Any) -> SequenceView | None:
    view = rec.heap.sequences.get(id(sequence))
    if view is None and type(sequence) is not tuple and id(sequence) in rec.outside:
        view = rec.heap.sequences[id(sequence)] = SequenceView(rec.outside[id(sequence)], sequence)
    return view


def as_key(rec: Recording, key: Any, container: Any = None) -> Any:
    """Account for hashing `key` and comparing it with others."""
    kind = type(key)
    if kind in SCALARS:
        symbol = rec.symbols.get(id(key))
        # In a fresh container, ids only have to differ when their objects do.
        if symbol and not (symbol.call and symbol.call[0] is id and id(container) not in rec.outside):
            rec.pin(key)
    elif not is_constant(key):
        method = lookup(rec, kind, "__hash__")
        if method is tuple.__hash__ or method is frozenset.__hash__ or kind in TUPLE_LIKE:
            for part in items_of(rec, key):
                as_key(rec, part, container)
        elif isinstance(key, tuple(SCALARS)):
            rec.guards.fix(key)
        elif kind is weakref.ref:
            as_key(rec, rec.call(key, ()))
        elif method is None:
            rec.native(hash, key)
        elif any(method is each for each in IDENTITY_HASHES):
            rec.guards.distinct.add(kind)
        else:
            raise Break(f"a {kind.__name__}, which has a hash of its own, is used as a key")
    return key


def fetch(rec: Recording, mapping: Any, key: Any) -> Any:
    """`mapping[key]`, or MISSING."""
    view = rec.heap.keyed.get(id(mapping)) or keyed_view(rec, mapping)
    if id(key) in rec.symbols or type(key) is not str:
        symbol = rec.symbols.varying(key)
        if view and view.entry is None and symbol and symbol.ref:
            return read_at(rec, mapping, key, dict.get(mapping, key, MISSING), partial(_read_entry, rec, view))
        as_key(rec, key, mapping)
    if view is None:
        return dict.get(mapping, key, MISSING)
    if view.steady is not None and key not in view.steady and dict.__contains__(mapping, key):
        raise Break(f"it reads `{key}` of a progress bar or writer whose updates wait until the graph has run")
    if key not in view.known:
        value = dict.get(mapping, key, MISSING)
        try:
            if value is MISSING and view.keys_guarded:
                view.known[key] = value
            elif value is not MISSING and view.entry is None and rec.is_tensor(key):
                view.known[key] = _read_by_position(rec, view, mapping, key, value)
            else:
                view.known[key] = _read_entry(rec, view, rec.guards.operand(key), value)
        except Fresh:
            if value is not MISSING:
                raise Break(f"a new {type(key).__name__} is used to look up an existing entry") from None
            view.known[key] = MISSING
    elif not (view.known[key] is MISSING and view.lazy):
        rec.guards.confirm(view.known[key], dict.get(mapping, key, MISSING))
    return view.known[key]


def read_at(rec: Recording, container: Any, key: Any, value: Any, read: Callable[[Any, Any], Any]) -> Any:
    """An item whose key or index varies, from a container that has not been changed. `read` takes the key's operand."""
    place = id(container), id(key)
    if place in rec.heap.varying_items:
        rec.guards.confirm(rec.heap.varying_items[place], value)
    else:
        rec.heap.varying_items[place] = read(rec.guards.operand(key), value)
    return rec.heap.varying_items[place]


def keep_item(rec: Recording, view: KeyedView | SequenceView, container: Any, key: Any) -> None:
    """Once its key is pinned, what `read_at` found is known like any other item. Call this before the first change."""
    if (place := (id(container), id(key))) in rec.heap.varying_items:
        view.known.setdefault(key, rec.heap.varying_items[place])


def _read_entry(rec: Recording, view: KeyedView, key: Any, value: Any) -> Any:
    if value is MISSING:
        present = Apply(operator.contains if view.direct else dict.__contains__, view.ref, key)
        rec.guards.expect(present, False, Label(f"the presence of {view.label}", view.ref, key))
        return MISSING
    entry = Item(view.ref, key) if view.direct else Apply(dict.get, view.ref, key, MISSING)
    return rec.guards.read(entry, value, Label(view.label, view.ref, key))


def _read_by_position(rec: Recording, view: KeyedView, mapping: Any, key: Any, value: Any) -> Any:
    """Hashing a tensor runs Python, which an optimizer's state would do for every parameter on every call."""
    if id(mapping) not in rec.cache.entries:
        keys, values = (
            rec.guards.bind(Apply(list, Apply(part, view.ref)), Label("{}.{!s}()", view.ref, part.__name__))
            for part in (dict.keys, dict.values)
        )
        rec.cache.entries[id(mapping)] = keys, values, {}
    keys, values, positions = rec.cache.entries[id(mapping)]
    if id(key) not in positions:
        positions.update((id(each), at) for at, each in enumerate(dict.keys(mapping)))
    operand, position = rec.guards.operand(key), positions[id(key)]
    rec.guards.expect(Item(keys, position), operand)
    return rec.guards.read(Item(values, position), value, Item(view.ref, operand))


def raw_keys(container: Any) -> list[Any]:
    return list(base_of(container).__iter__(container))


def keys_of(rec: Recording, container: Any) -> list[Any]:
    """The keys of a dict or the members of a set. Scalars among them are constants."""
    view, keys = keyed_view(rec, container), raw_keys(container)
    if view is not None and not view.keys_guarded:
        entry = keys if view.entry is None else view.entry
        source = Apply(list if view.direct else raw_keys, view.ref)
        if not entry and view.direct:
            expect_truth(rec, view.ref, False)
        elif all(type(key) in SCALARS for key in entry):
            rec.guards.expect_equal(source, list(entry), Label("the keys of {}", view.ref))
        else:
            listed = rec.guards.bind(source, Apply(list, view.ref))
            rec.guards.expect_equal(Apply(len, listed), len(entry))
            for position, key in enumerate(entry):
                as_key(rec, rec.guards.read(Item(listed, position), key))
        view.keys_guarded = True
    return keys


def expect_truth(rec: Recording, container: Any, has_items: bool) -> None:
    rec.guards.expect(Apply(operator.not_, container), not has_items, Label("the emptiness of {}", container))


def length_of(rec: Recording, view: KeyedView | SequenceView, base: Any, length: int) -> int:
    """The symbol for a container's length on entry."""
    ref = rec.guards.bind(Apply(len if view.direct else base.__len__, view.ref), Apply(len, view.ref))
    return rec.symbols.add(length, ref=ref)


def increment(rec: Recording, old: Any, new: Any, get: Any, put: Any) -> tuple[Any, ...] | None:
    """If `new` is `old` plus or minus something, the arguments with which `adjust` can write it."""
    function, left, right = rec.symbols.sums.get(id(new), (None, None, None))
    return (rec.guards.fixed(get), rec.guards.fixed(put), function, right) if function and left is old else None


def unwrap(rec: Recording, view: Any) -> Any:
    """The mapping behind a dict view or a mapping proxy."""
    if id(view) in rec.outside and rec.cache.is_first(view, "mapping"):
        rec.guards.read(Apply(underlying, ref := rec.outside[id(view)]), underlying(view), ref)
    return underlying(view)


def change_keyed(rec: Recording, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    view = keyed_view(rec, container)
    if view is not None and view.entry is None:
        view.entry = [] if view.keys_guarded else raw_keys(container)
    if view is not None and method is not dict.__setitem__:
        view.replaceable.clear()
    return rec.effects.write(method, container, *args, **kwargs)


def store(rec: Recording, mapping: Any, key: Any, value: Any = MISSING) -> None:
    """Set an entry, or with no value, delete one that is known to be there."""
    base = base_of(mapping)
    as_key(rec, key, mapping)
    view = keyed_view(rec, mapping)
    if view and view.entry is None:
        keep_item(rec, view, mapping, key)
    if view and _changes_no_flag(view.known.get(key, MISSING), value):
        return
    if value is MISSING:
        change_keyed(rec, base.__delitem__, mapping, key)
    elif view and (how := increment(rec, view.known.get(key), value, dict.__getitem__, base.__setitem__)):
        change_keyed(rec, adjust, mapping, key, *how)
    else:
        change_keyed(rec, base.__setitem__, mapping, key, value)
        if view and base is dict and view.known.get(key, MISSING) is not MISSING:
            _drop_dead_store(rec, view, key)
    if view:
        view.known[key] = value


def _drop_dead_store(rec: Recording, view: KeyedView, key: Any) -> None:
    """A value that is swapped in for a while, as by `functional_call`, then need not be a result of the program."""
    if key in view.replaceable and not rec.effects.last_outputs:  # failed output would stop between the two
        rec.effects.cancel(view.replaceable[key])
    view.replaceable[key] = rec.effects.entries[-1]


def entries_of(rec: Recording, mapping: Any) -> list[tuple[Any, Any]]:
    if id(mapping) not in rec.outside:
        return list(base_of(mapping).items(mapping))
    return [(key, fetch(rec, mapping, key)) for key in keys_of(rec, mapping)]


def open_sequence(rec: Recording, sequence: Any) -> Any:
    """The sequence itself if it is fresh, or else its view's copy."""
    view = sequence_view(rec, sequence)
    if view is None:
        return sequence
    if view.items is None:
        # Pinned like any number, so that reading all of a history that grows by the step learns to be a break.
        rec.pin(length_of(rec, view, view.base, view.length))
        entry = view.entry if view.base is deque else view.base.__getitem__(sequence, slice(view.length))
        items = [
            view.known[position] if position in view.known else read_item(rec, view, position, item)
            for position, item in enumerate(entry or ())
        ] + view.appended
        limit = (field(rec, sequence, vars(deque)["maxlen"]),) if view.base is deque else ()
        view.items = view.base(items, *map(rec.pin, limit))
    return view.items


def read_item(rec: Recording, view: SequenceView, position: Any, item: Any) -> Any:
    plain = Item(view.ref, position)
    return rec.guards.read(plain if view.direct else Apply(view.base.__getitem__, view.ref, position), item, plain)


def items_of(rec: Recording, container: Any) -> list[Any]:
    """What a builtin container holds, whatever its class's `__iter__` does."""
    base = base_of(container)
    if base in (list, tuple, deque):
        return list(base.__iter__(open_sequence(rec, container)))
    return keys_of(rec, container)


def listed(rec: Recording, iterable: Any) -> list[Any] | None:
    """What iterating would give, or None if that would take running code."""
    kind = type(iterable)
    if kind is tuple:
        return list(iterable)
    if kind in DICT_VIEWS:
        mapping = unwrap(rec, iterable)
        if DICT_VIEWS[kind] == KEYS:
            return keys_of(rec, mapping)
        return [pair if DICT_VIEWS[kind] == ITEMS else pair[1] for pair in entries_of(rec, mapping)]
    if kind in (str, bytes, range):
        return list(rec.pin(iterable))
    base = base_of(iterable)
    if base is not None and (kind is base or lookup(rec, kind, "__iter__") is base.__iter__):
        return items_of(rec, iterable)
    return None


def members_of(rec: Recording, iterable: Any) -> list[Any] | None:
    """Like `listed`, for the methods of sets, which pass over another set's `__iter__`."""
    return keys_of(rec, iterable) if base_of(iterable) in (set, frozenset) else listed(rec, iterable)


def field(rec: Recording, obj: Any, descriptor: Any) -> Any:
    """Read through a C descriptor: a slot, or a builtin type's attribute. MISSING if it is not set."""
    key = _field_key(obj, descriptor)
    if key in rec.heap.fields:
        if type(obj) is types.CellType or (is_mutable_class(descriptor.__objclass__) and key[1] is descriptor):
            rec.guards.confirm(rec.heap.fields[key], read_field(descriptor, obj))
        return rec.heap.fields[key]
    value = read_field(descriptor, obj)
    if id(obj) in rec.outside or (isinstance(obj, type) and _can_change(rec, obj)):
        owner, name = rec.guards.operand(obj), descriptor.__name__
        source: Any = Attribute(owner, name)
        label = owner if name in ("__dict__", "cell_contents", "__func__") else source
        if value is MISSING:
            source = Apply(read_field, descriptor, owner)
        elif type(obj) not in _PLAIN_FIELDS:
            source = Apply(descriptor.__get__, owner)
        value = rec.heap.fields[key] = rec.guards.read(source, value, label)
    elif type(obj) in SCALARS or is_constant(obj):
        rec.pin(obj)
        rec.guards.fixed(value)
    return value


def _field_key(obj: Any, descriptor: Any) -> tuple[int, Any]:
    """A subclass's slot may have the name of one of its base's fields, but an object has only one `__dict__`."""
    return id(obj), "__dict__" if descriptor.__name__ == "__dict__" else descriptor


_PLAIN_FIELDS = (types.FunctionType, types.MethodType, types.CellType, property, staticmethod, classmethod)


def read_field(descriptor: Any, obj: Any) -> Any:
    try:
        return descriptor.__get__(obj, type(obj))
    except (AttributeError, ValueError):  # an empty cell raises the second
        return MISSING


def attribute(rec: Recording, obj: Any, name: str) -> Any:
    """A field as a builtin type's own code reads it, whatever a subclass has put under its name."""
    descriptor = vars(native_base(type(obj))).get(name) or lookup(rec, type(obj), name)
    return field(rec, obj, descriptor) if id(obj) in rec.outside else descriptor.__get__(obj)


def native_base(cls: type) -> type:
    if not is_mutable_class(cls):
        return cls
    return next(base for base in cls.__mro__ if not is_mutable_class(base))


def _changes_no_flag(known: Any, value: Any) -> bool:
    """Clearing a flag that was read as clear is left out. After the program, it would wipe another thread's request."""
    return known is value and (value is None or type(value) is bool)


def set_field(rec: Recording, obj: Any, descriptor: Any, value: Any = MISSING) -> None:
    is_slot = id(obj) in rec.outside and (type(obj) is types.CellType or is_mutable_class(descriptor.__objclass__))
    if is_slot and _changes_no_flag(rec.heap.fields.get(_field_key(obj, descriptor), MISSING), value):
        return
    if value is MISSING:
        field(rec, obj, descriptor)
        rec.effects.write(_delete_field, obj, descriptor)
    elif how := increment(rec, rec.heap.fields.get(_field_key(obj, descriptor)), value, _get_field, _set_field):
        rec.effects.write(adjust, obj, descriptor, *how)
    else:
        rec.effects.write(_set_field, obj, descriptor, value)
    if id(obj) in rec.outside:
        rec.heap.fields[_field_key(obj, descriptor)] = value


def _get_field(obj: Any, descriptor: Any) -> Any:
    return descriptor.__get__(obj)


def _set_field(obj: Any, descriptor: Any, value: Any) -> None:
    descriptor.__set__(obj, value)


def _delete_field(obj: Any, descriptor: Any) -> None:
    descriptor.__delete__(obj)


def instance_dict(rec: Recording, obj: Any) -> dict[str, Any] | None:
    key = id(obj), "__dict__"
    if key in rec.heap.fields:
        return rec.heap.fields[key]
    kind = type(obj)
    if issubclass(kind, threading.local):
        get, owner = vars(threading.local)["__getattribute__"], rec.guards.operand(obj)
        rec.heap.fields[key] = rec.guards.read(Apply(get, owner, "__dict__"), get(obj, "__dict__"), owner)
        return rec.heap.fields[key]
    if not kind.__dictoffset__:
        return None
    if id(obj) not in rec.outside and is_constant(obj):
        return rec.guards.fixed(vars(obj))
    if type(lookup(rec, kind, "__dict__")) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        if id(obj) in rec.outside or lookup(rec, kind, "__dict__") is not MISSING:
            raise Break(f"the attributes of a {kind.__name__} are out of reach")
        return None
    namespace = object.__getattribute__(obj, "__dict__")
    if id(obj) in rec.outside:
        plain = type(lookup(rec, kind, "__getattribute__")) is types.WrapperDescriptorType
        owner = rec.outside[id(obj)]
        source = Attribute(owner, "__dict__") if plain else Apply(object.__getattribute__, owner, "__dict__")
        alias = namespace.get("__name__") if isinstance(obj, types.ModuleType) else None
        if alias and type(owner) is Ref:
            owner.alias = alias
        rec.heap.fields[key] = rec.guards.read(source, namespace, owner)
        if view := keyed_view(rec, namespace):
            view.label, view.lazy = "{}.{!s}", True
    return namespace


def behind_proxy(rec: Recording, obj: Any) -> Any:
    """What a weak proxy stands for. Anything else passes through."""
    if type(obj) not in weakref.ProxyTypes:
        return obj
    try:
        referent = obj.__sizeof__.__self__
    except (AttributeError, ReferenceError):
        raise Break("it uses a weak proxy of a class, or of an object that has gone") from None
    proxy = rec.guards.operand(obj)
    return rec.guards.read(Attribute(Attribute(proxy, "__sizeof__"), "__self__"), referent, proxy)


def lookup(rec: Recording, cls: type, name: str, after: type | None = None) -> Any:
    """What `cls` or a base defines as `name`, or MISSING. With `after`, only the bases that follow it count."""
    if after is None and (found := rec.cache.lookups.get((id(cls), name), rec)) is not rec:
        return found
    order = bases_of(rec, cls)
    found = MISSING
    for base in order if after is None else order[order.index(after) + 1 :]:
        found = class_entry(rec, base, name)
        if found is not MISSING:
            break
    if after is None:
        rec.cache.lookups[id(cls), name] = found
    return found


def bases_of(rec: Recording, cls: type) -> tuple[type, ...]:
    order = _MRO.__get__(cls)
    if rec.cache.is_first(cls, "bases") and _can_change(rec, cls):
        owner = rec.guards.operand(cls)
        bases = rec.guards.operand(order)
        expected = bases if type(bases) is Ref else order  # the very tuple is the quickest to compare
        rec.guards.expect_equal(Attribute(owner, "__mro__"), expected, Label("the bases of {}", owner))
    return order


_MRO: Any = vars(type)["__mro__"]


def _can_change(rec: Recording, cls: type) -> bool:
    is_own = str(cls.__module__).startswith("lockstep.capture.") or id(cls) in rec.heap.new_classes
    return is_mutable_class(cls) and not is_own


def class_view(rec: Recording, cls: type) -> KeyedView:
    namespace = underlying(vars(cls))
    if id(namespace) not in rec.heap.keyed:
        rec.guards.objects.append(cls)
        owner = rec.guards.operand(cls)
        source = Attribute(owner, "__dict__") if type(owner) is Ref else namespace  # a class keeps one dict for life
        rec.heap.keyed[id(namespace)] = KeyedView(rec.guards.bind(source, owner), True, "{}.{!s}")
    return rec.heap.keyed[id(namespace)]


def class_entry(rec: Recording, cls: type, name: str) -> Any:
    value = vars(cls).get(name, MISSING)
    if not _can_change(rec, cls):
        return rec.guards.fixed(value)
    view = class_view(rec, cls)
    if name not in view.known:
        view.known[name] = _read_entry(rec, view, name, value)
    elif view.known[name] is not MISSING:
        rec.guards.confirm(view.known[name], value)
    return view.known[name]
