"""Reads and writes what is inside objects: dict entries, list items, set members, fields and class attributes.

Guards run before any effect, so each read is stated in terms of the container as it was on entry. A view remembers
what the segment has read or written since.
"""

from __future__ import annotations

import enum
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from lockstep.capture.interpreter.iterators import ITEMS, KEYS, VALUES
from lockstep.capture.interpreter.primitives import MISSING
from lockstep.capture.recording import Fresh, Recording, adjust
from lockstep.capture.registry import Break
from lockstep.capture.script import is_mutable_class
from lockstep.capture.steps import underlying
from lockstep.capture.values import SCALARS, is_constant

IDENTITY_HASHES: list[Any] = [object.__hash__, enum.Enum.__hash__]
DICT_VIEWS = {type(getattr(kind(), part)()): part for kind in (dict, OrderedDict) for part in (KEYS, VALUES, ITEMS)}
_DIRECT = (dict, OrderedDict, set, frozenset)  # their own operators are safe to use in guards


class KeyedView:
    """An outside dict or set."""

    __slots__ = ("direct", "entry", "keys_guarded", "known", "label", "lazy", "ref")

    def __init__(self, ref: Any, direct: bool, label: str = "{0}[{1}]") -> None:
        self.ref = ref
        self.direct = direct
        self.label = label
        self.known: dict[Any, Any] = {}
        self.entry: list[Any] | None = None  # the keys on entry, once there has been a write
        self.keys_guarded = False
        self.lazy = False  # whether entries may appear by themselves, as a module's attributes do on import


class SequenceView:
    """An outside list or deque, or an instance of a subclass of tuple. Appending needs no guard."""

    __slots__ = ("appended", "base", "direct", "entry", "items", "known", "length", "ref")

    def __init__(self, ref: Any, sequence: Any) -> None:
        self.ref = ref
        self.base: Any = base_of(sequence)
        self.direct = type(sequence) is self.base
        self.length = self.base.__len__(sequence)
        self.entry = list(deque.__iter__(sequence)) if self.base is deque else None
        self.known: dict[int, Any] = {}  # the items that have been read one by one, by their index on entry
        self.appended: list[Any] = []
        self.items: Any = None  # a copy that holds the tracked items, once all of them have been read


def base_of(container: Any) -> Any:
    """The builtin type whose methods reach a container's real contents."""
    for base in (list, tuple, OrderedDict, dict, set, frozenset, deque):
        if issubclass(type(container), base):
            return base
    return None


def keyed_view(rec: Recording, container: Any) -> KeyedView | None:
    view = rec.views.get(id(container))
    if view is None and id(container) in rec.outside:
        view = rec.views[id(container)] = KeyedView(rec.outside[id(container)], type(container) in _DIRECT)
        view.lazy = container is sys.modules
    return view


def sequence_view(rec: Recording, sequence: Any) -> SequenceView | None:
    view = rec.views.get(id(sequence))
    if view is None and type(sequence) is not tuple and id(sequence) in rec.outside:
        view = rec.views[id(sequence)] = SequenceView(rec.outside[id(sequence)], sequence)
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
        if method is tuple.__hash__ or method is frozenset.__hash__:
            for part in items_of(rec, key):
                as_key(rec, part, container)
        elif isinstance(key, tuple(SCALARS)):
            rec.fix(key)
        elif kind is weakref.ref:
            as_key(rec, rec.call(key, ()))
        elif method is None:
            rec.native(hash, key)
        elif any(method is each for each in IDENTITY_HASHES):
            rec.distinct.add(kind)
        else:
            raise Break(f"a {kind.__name__}, which has a hash of its own, is used as a key")
    return key


def fetch(rec: Recording, mapping: Any, key: Any) -> Any:
    """`mapping[key]`, or MISSING."""
    view = rec.views.get(id(mapping)) or keyed_view(rec, mapping)
    if id(key) in rec.symbols or type(key) is not str:
        symbol = rec.varying(key)
        if view and view.entry is None and symbol and symbol.ref:
            return read_at(rec, mapping, key, dict.get(mapping, key, MISSING), partial(_read_entry, rec, view))
        as_key(rec, key, mapping)
    if view is None:
        return dict.get(mapping, key, MISSING)
    if key not in view.known:
        value = dict.get(mapping, key, MISSING)
        try:
            if value is MISSING and view.keys_guarded:
                view.known[key] = value
            elif value is not MISSING and view.entry is None and rec.is_heavy(key):
                view.known[key] = _read_by_position(rec, view, mapping, key, value)
            else:
                view.known[key] = _read_entry(rec, view, rec.operand(key), value)
        except Fresh:
            if value is not MISSING:
                raise Break(f"a new {type(key).__name__} is used to look up an existing entry") from None
            view.known[key] = MISSING
    elif not (view.known[key] is MISSING and view.lazy):
        rec.confirm(view.known[key], dict.get(mapping, key, MISSING))
    return view.known[key]


def read_at(rec: Recording, container: Any, key: Any, value: Any, read: Callable[[Any, Any], Any]) -> Any:
    """An item whose key or index varies, from a container that has not been changed. `read` takes the key's operand."""
    place = id(container), id(key)
    if place in rec.varying_items:
        rec.confirm(rec.varying_items[place], value)
    else:
        rec.varying_items[place] = read(rec.operand(key), value)
    return rec.varying_items[place]


def keep_item(rec: Recording, view: KeyedView | SequenceView, container: Any, key: Any) -> None:
    """Once its key is pinned, what `read_at` found is known like any other item. Call this before the first change."""
    if (place := (id(container), id(key))) in rec.varying_items:
        view.known.setdefault(key, rec.varying_items[place])


def _read_entry(rec: Recording, view: KeyedView, key: Any, value: Any) -> Any:
    if value is MISSING:
        template = "{1} in {0}" if view.direct else "dict.__contains__({0}, {1})"
        rec.expect(template, (view.ref, key), False, f"the presence of {view.label}")
        return MISSING
    return rec.read("{0}[{1}]" if view.direct else "dict.get({0}, {1}, MISSING)", (view.ref, key), value, view.label)


def _read_by_position(rec: Recording, view: KeyedView, mapping: Any, key: Any, value: Any) -> Any:
    """Hashing a tensor runs Python, which an optimizer's state would do for every parameter on every call."""
    if id(mapping) not in rec.cache.entries:
        keys, values = (rec.bind(f"[*dict.{part}({{0}})]", (view.ref,), f"{{0}}.{part}()") for part in (KEYS, VALUES))
        rec.cache.entries[id(mapping)] = keys, values, {}
    keys, values, positions = rec.cache.entries[id(mapping)]
    if id(key) not in positions:
        positions.update((id(each), at) for at, each in enumerate(dict.keys(mapping)))
    operand, position = rec.operand(key), positions[id(key)]
    rec.expect("{0}[{1}]", (keys, position), operand)
    return rec.read("{0}[{1}]", (values, position, view.ref, operand), value, "{2}[{3}]")


def raw_keys(container: Any) -> list[Any]:
    return list(base_of(container).__iter__(container))


def keys_of(rec: Recording, container: Any) -> list[Any]:
    """The keys of a dict or the members of a set. Scalars among them are constants."""
    view, keys = keyed_view(rec, container), raw_keys(container)
    if view is not None and not view.keys_guarded:
        entry = keys if view.entry is None else view.entry
        template, operands = ("[*{0}]", (view.ref,)) if view.direct else ("{1}({0})", (view.ref, raw_keys))
        if not entry and view.direct:
            rec.expect("not {0}", operands, True, "the emptiness of {0}")
        elif all(type(key) in SCALARS for key in entry):
            rec.expect(template, operands, list(entry), "the keys of {0}", "==")
        else:
            listed = rec.bind(template, operands, "list({0})")
            rec.expect("len({0})", (listed,), len(entry), test="==")
            for position, key in enumerate(entry):
                as_key(rec, rec.read("{0}[{1}]", (listed, position), key))
        view.keys_guarded = True
    return keys


def change_keyed(rec: Recording, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
    view = keyed_view(rec, container)
    if view is not None and view.entry is None:
        view.entry = [] if view.keys_guarded else raw_keys(container)
    return rec.write(method, container, *args, **kwargs)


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
    elif view and (how := rec.increment(view.known.get(key), value, dict.__getitem__, base.__setitem__)):
        change_keyed(rec, adjust, mapping, key, *how)
    else:
        change_keyed(rec, base.__setitem__, mapping, key, value)
    if view:
        view.known[key] = value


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
        length = rec.bind("len({0})" if view.direct else "{1}({0})", (view.ref, view.base.__len__), "len({0})")
        rec.pin(rec.symbol(view.length, ref=length))
        entry = view.entry if view.base is deque else view.base.__getitem__(sequence, slice(view.length))
        items = [
            view.known[position] if position in view.known else read_item(rec, view, position, item)
            for position, item in enumerate(entry or ())
        ] + view.appended
        limit = (field(rec, sequence, vars(deque)["maxlen"]),) if view.base is deque else ()
        view.items = view.base(items, *map(rec.pin, limit))
    return view.items


def read_item(rec: Recording, view: SequenceView, position: Any, item: Any) -> Any:
    template = "{0}[{1}]" if view.direct else "{2}({0}, {1})"
    return rec.read(template, (view.ref, position, view.base.__getitem__), item, "{0}[{1}]")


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
        mapping = rec.unwrap(iterable)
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
    if key in rec.fields:
        if type(obj) is types.CellType or (is_mutable_class(descriptor.__objclass__) and key[1] is descriptor):
            rec.confirm(rec.fields[key], read_field(descriptor, obj))
        return rec.fields[key]
    value = read_field(descriptor, obj)
    if id(obj) in rec.outside or (isinstance(obj, type) and is_mutable_class(obj)):
        operands = rec.operand(obj), descriptor, descriptor.__name__, read_field
        template = "{3}({1}, {0})" if value is MISSING else "{1}.__get__({0})"
        if value is not MISSING and type(obj) in _PLAIN_FIELDS:
            template = f"{{0}}.{descriptor.__name__}"
        label = "{0}" if descriptor.__name__ in ("__dict__", "cell_contents", "__func__") else "{0}.{2!s}"
        value = rec.fields[key] = rec.read(template, operands, value, label)
    elif type(obj) in SCALARS or is_constant(obj):
        rec.pin(obj)
        rec.fixed(value)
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
    if is_slot and _changes_no_flag(rec.fields.get(_field_key(obj, descriptor), MISSING), value):
        return
    if value is MISSING:
        field(rec, obj, descriptor)
        rec.write(_delete_field, obj, descriptor)
    elif how := rec.increment(rec.fields.get(_field_key(obj, descriptor)), value, _get_field, _set_field):
        rec.write(adjust, obj, descriptor, *how)
    else:
        rec.write(_set_field, obj, descriptor, value)
    if id(obj) in rec.outside:
        rec.fields[_field_key(obj, descriptor)] = value


def _get_field(obj: Any, descriptor: Any) -> Any:
    return descriptor.__get__(obj)


def _set_field(obj: Any, descriptor: Any, value: Any) -> None:
    descriptor.__set__(obj, value)


def _delete_field(obj: Any, descriptor: Any) -> None:
    descriptor.__delete__(obj)


def instance_dict(rec: Recording, obj: Any) -> dict[str, Any] | None:
    key = id(obj), "__dict__"
    if key in rec.fields:
        return rec.fields[key]
    kind = type(obj)
    if issubclass(kind, threading.local):
        get = vars(threading.local)["__getattribute__"]
        rec.fields[key] = rec.read("{1}({0}, '__dict__')", (rec.operand(obj), get), get(obj, "__dict__"), "{0}")
        return rec.fields[key]
    if not kind.__dictoffset__:
        return None
    if id(obj) not in rec.outside and is_constant(obj):
        return rec.fixed(vars(obj))
    if type(lookup(rec, kind, "__dict__")) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        if id(obj) in rec.outside or lookup(rec, kind, "__dict__") is not MISSING:
            raise Break(f"the attributes of a {kind.__name__} are out of reach")
        return None
    namespace = object.__getattribute__(obj, "__dict__")
    if id(obj) in rec.outside:
        plain = type(lookup(rec, kind, "__getattribute__")) is types.WrapperDescriptorType
        template = "{0}.__dict__" if plain else "object.__getattribute__({0}, '__dict__')"
        alias = namespace.get("__name__") if isinstance(obj, types.ModuleType) else None
        if alias and hasattr(ref := rec.outside[id(obj)], "alias"):
            ref.alias = alias
        rec.fields[key] = rec.read(template, (rec.outside[id(obj)],), namespace, "{0}")
        if view := keyed_view(rec, namespace):
            view.label, view.lazy = "{0}.{1!s}", True
    return namespace


def behind_proxy(rec: Recording, obj: Any) -> Any:
    """What a weak proxy stands for. Anything else passes through."""
    if type(obj) not in weakref.ProxyTypes:
        return obj
    try:
        referent = obj.__sizeof__.__self__
    except (AttributeError, ReferenceError):
        raise Break("it uses a weak proxy of a class, or of an object that has gone") from None
    return rec.read("{0}.__sizeof__.__self__", (rec.operand(obj),), referent, "{0}")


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
    if rec.cache.is_first(cls, "bases") and _can_change(cls):
        rec.expect("{0}.__mro__", (rec.operand(cls),), rec.operand(order), "the bases of {0}", "==")
    return order


_MRO: Any = vars(type)["__mro__"]


def _can_change(cls: type) -> bool:
    return is_mutable_class(cls) and not str(cls.__module__).startswith("lockstep.capture.")


def class_view(rec: Recording, cls: type) -> KeyedView:
    namespace = underlying(vars(cls))
    if id(namespace) not in rec.views:
        rec.objects.append(cls)
        proxy = rec.bind("{0}.__dict__", (rec.operand(cls),), "{0}")
        rec.views[id(namespace)] = KeyedView(proxy, True, "{0}.{1!s}")
    return rec.views[id(namespace)]


def class_entry(rec: Recording, cls: type, name: str) -> Any:
    value = vars(cls).get(name, MISSING)
    if not _can_change(cls):
        return rec.fixed(value)
    view = class_view(rec, cls)
    if name not in view.known:
        view.known[name] = _read_entry(rec, view, name, value)
    elif view.known[name] is not MISSING:
        rec.confirm(view.known[name], value)
    return view.known[name]
