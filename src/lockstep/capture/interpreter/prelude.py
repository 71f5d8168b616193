"""Python's protocols, written in Python.

A recording interprets these functions like any others, so C code never calls back into the user's, and a break can
fall anywhere inside them. Their globals are trusted not to change.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from copyreg import __newobj__  # type: ignore[attr-defined]
from importlib import import_module
from operator import add, index
from re import findall
from typing import Any

from lockstep.capture.interpreter.primitives import ABSENT, has_type_flag, lookup, special

_MATCHES_SELF = 1 << 22
_SEQUENCES = (list, tuple, str, bytes)
# CPython reaches these fields directly, whatever a subclass has made of their names or of `__setattr__`.
_FACTORY: Any = vars(defaultdict)["default_factory"]
_CAUSE: Any = vars(BaseException)["__cause__"]


class Thrown:
    """What a generator is resumed with in order to raise `error` in it."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    obj = cls.__new__(cls, *args, **kwargs)
    if type.__subclasscheck__(cls, type(obj)):
        result = special(obj, "__init__")(*args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return obj


def call_special(obj: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return special(obj, name)(*args, **kwargs)


def call_method(obj: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(obj, name)(*args, **kwargs)


def get_attribute(obj: Any, name: str, default: Any) -> Any:
    try:
        try:
            return special(obj, "__getattribute__")(name)
        except AttributeError:
            if lookup(type(obj), "__getattr__") is ABSENT:
                raise
        return special(obj, "__getattr__")(name)
    except AttributeError:
        if default is ABSENT:
            raise
        return default


def has_attribute(obj: Any, name: str) -> bool:
    try:
        getattr(obj, name)
    except AttributeError:
        return False
    return True


def get_path(obj: Any, path: str) -> Any:
    for name in path.split("."):
        obj = getattr(obj, name)
    return obj


def get_each(getter: Any, keys: tuple[Any, ...], obj: Any) -> Any:
    values = []
    for key in keys:
        values.append(getter(obj, key))
    return values[0] if len(keys) == 1 else tuple(values)


def truth(obj: Any) -> bool:
    method = special(obj, "__bool__")
    if method is ABSENT:
        return len(obj) != 0
    result = method()
    if type(result) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(result).__name__}")
    return result


def length(obj: Any) -> int:
    count = index(special(obj, "__len__")())
    if count < 0:
        raise ValueError("__len__() should return >= 0")
    return int(count)


def negation(obj: Any) -> bool:
    return not obj


def hash_of(obj: Any) -> int:
    return hash(special(obj, "__hash__")())


def truth_of_call(function: Any, /, *args: Any) -> bool:
    return bool(function(*args))


def _attempt(obj: Any, name: str, other: Any) -> Any:
    method = special(obj, name)
    return NotImplemented if method is ABSENT else method(other)


def _is_sequence_method(obj: Any, name: str) -> bool:
    """Concatenation and repetition are only tried after both operands' numeric methods."""
    if isinstance(obj, _SEQUENCES) and name in ("__add__", "__mul__"):
        for kind in _SEQUENCES:
            if lookup(type(obj), name) is lookup(kind, name):
                return True
    return False


def binary(left: Any, right: Any, name: str, reflected: str, in_place: str | None, symbol: str) -> Any:
    if in_place is not None:
        result = _attempt(left, in_place, right)
        if result is not NotImplemented:
            return result
    first, second = type(left), type(right)
    reflect = first is not second
    overrides = reflect and issubclass(second, first) and lookup(second, reflected) is not lookup(first, reflected)
    if overrides or (reflect and _is_sequence_method(left, name) and not isinstance(right, _SEQUENCES)):
        result = _attempt(right, reflected, left)
        if result is not NotImplemented:
            return result
        reflect = False
    result = _attempt(left, name, right)
    if result is NotImplemented and reflect:
        result = _attempt(right, reflected, left)
    if result is NotImplemented:
        raise TypeError(f"unsupported operand type(s) for {symbol}: {first.__name__!r} and {second.__name__!r}")
    return result


def compare(left: Any, right: Any, name: str, reflected: str, symbol: str) -> Any:
    first, second = type(left), type(right)
    swap = first is not second and type.__subclasscheck__(first, second)
    result = _attempt(right, reflected, left) if swap else _attempt(left, name, right)
    if result is NotImplemented:
        result = _attempt(left, name, right) if swap else _attempt(right, reflected, left)
    if result is not NotImplemented:
        return result
    if symbol == "==":
        return left is right
    if symbol == "!=":
        return left is not right
    raise TypeError(f"{symbol!r} not supported between instances of {first.__name__!r} and {second.__name__!r}")


def round_towards(value: float, direction: int) -> int:
    """`math.floor` or `math.ceil`, in operations that a program has."""
    whole = int(value)
    return whole + direction if (value - whole) * direction > 0 else whole


def not_equal(left: Any, right: Any) -> Any:
    result = special(left, "__eq__")(right)
    return result if result is NotImplemented else not result


def compare_sequences(left: list[Any], right: list[Any], relation: Any, equality: bool, is_list: bool) -> Any:
    if not (equality and is_list and len(left) != len(right)):
        for position in range(min(len(left), len(right))):
            a, b = left[position], right[position]
            if not (a is b or a == b):
                return relation(0, 1) if equality else relation(a, b)
    return relation(len(left), len(right))


def compare_dicts(left: dict[Any, Any], right: dict[Any, Any], equal: bool) -> bool:
    if len(left) != len(right):
        return not equal
    for key, value in left.items():
        if key not in right or not (value is right[key] or value == right[key]):
            return not equal
    return equal


def contains(items: Any, wanted: Any) -> bool:
    return find(items, wanted) >= 0


def find(items: Any, wanted: Any) -> int:
    position = 0
    for item in items:
        if item is wanted or item == wanted:
            return position
        position += 1  # noqa: SIM113 (`enumerate` takes far longer to interpret)
    return -1


def index_of(items: list[Any], wanted: Any) -> int:
    position = find(items, wanted)
    return items.index(wanted, 0, 0) if position < 0 else position


def count_of(items: list[Any], wanted: Any) -> int:
    total = 0
    for item in items:
        if item is wanted or item == wanted:
            total += 1
    return total


def remove(kind: Any, sequence: Any, wanted: Any) -> None:
    position = find(kind.__iter__(sequence), wanted)
    if position < 0:
        raise ValueError(f"{kind.__name__}.remove(x): x not in {kind.__name__}")
    kind.__delitem__(sequence, position)


def with_items(function: Any, position: int, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the iterable at `position` replaced by a list of its items."""
    items = []
    for item in args[position]:
        items.append(item)
    return function(*args[:position], items, *args[position + 1 :], **kwargs)


def with_converted(function: Any, position: int, convert: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args[:position], convert(args[position]), *args[position + 1 :], **kwargs)


def append_each(extend: Any, append: Any, sequence: Any, iterable: Any) -> Any:
    for item in iterable:
        append(sequence, item)
    return extend(sequence, ())


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """Has a rule, which is quick for a list or tuple of the right length."""
    return unpack_any(iterable, before, after)


def unpack_any(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    if lookup(type(iterable), "__iter__") is ABSENT and lookup(type(iterable), "__getitem__") is ABSENT:
        raise TypeError(f"cannot unpack non-iterable {type(iterable).__name__} object")
    items: list[Any] = []
    for item in iterable:
        if after is None and len(items) == before:
            raise ValueError(f"too many values to unpack (expected {before})")
        items.append(item)
    if len(items) < before + (after or 0):
        expected = before if after is None else f"at least {before + after}"
        raise ValueError(f"not enough values to unpack (expected {expected}, got {len(items)})")
    if after is None:
        return tuple(items)
    return (*items[:before], items[before : len(items) - after], *items[len(items) - after :])


def each_row(array: Any) -> Any:
    return map(array.__getitem__, range(len(array)))


def next_or(iterator: Any, default: Any) -> Any:
    try:
        return next(iterator)
    except StopIteration:
        return default


def any_of(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(iterable: Any, /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def fold(function: Any, iterable: Any, total: Any = ABSENT, /) -> Any:
    for item in iterable:
        total = item if total is ABSENT else function(total, item)
    if total is ABSENT:
        raise TypeError("reduce() of empty iterable with no initial value")
    return total


def sum_of(iterable: Any, total: Any) -> Any:
    """`sum`, which compensates for rounding as long as it sees only numbers, and so needs those all at once."""
    numbers: list[Any] = []
    source = iter(iterable)
    for item in source:
        if type(item) is not float and type(item) is not int:
            return fold(add, source, sum(numbers, total) + item)
        numbers.append(item)
    return sum(numbers, total)


def compensated_sum(numbers: list[Any], adds_ints_plainly: bool) -> Any:
    """`sum` from Python 3.12 on, with no branch on a value. The first number is the start."""
    total, lost = numbers[0], 0.0
    for number in numbers[1:]:
        before, total = total, total + number
        if type(before) is float and (type(number) is float or not adds_ints_plainly):
            taken = total - before
            lost += (before - (total - taken)) + (number - taken)
    # `lost` is NaN where the total isn't finite, and `max` then passes it over. Subtracting keeps the sign of a zero.
    return total - max(-1.0e308, 0.0 - lost) if type(total) is float else total


def extreme(better: Any, items: list[Any], key: Any) -> Any:
    best = best_key = ABSENT
    for item in items:
        item_key = item if key is None else key(item)
        if best is ABSENT or better(item_key, best_key):
            best, best_key = item, item_key
    return best


def sort(items: list[Any], key: Any, reverse: bool) -> list[Any]:
    pairs = []
    for item in items:
        pairs.append((item if key is None else key(item), item))
    result = []
    for _, item in _merge_sort(pairs[::-1] if reverse else pairs):
        result.append(item)
    return result[::-1] if reverse else result


def _merge_sort(pairs: list[Any]) -> list[Any]:
    if len(pairs) < 2:
        return pairs
    left, right = _merge_sort(pairs[: len(pairs) // 2]), _merge_sort(pairs[len(pairs) // 2 :])
    merged = []
    while left and right:
        merged.append(right.pop(0) if right[0][0] < left[0][0] else left.pop(0))
    return merged + left + right


def sort_in_place(items: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    list.__setitem__(items, slice(None), sorted(list.copy(items), key=key, reverse=reverse))


def update(store: Any, mapping: Any, source: Any = (), /, **more: Any) -> None:
    if hasattr(source, "keys"):
        for key in source.keys():  # noqa: SIM118
            store(mapping, key, source[key])
    else:
        for key, value in source:
            store(mapping, key, value)
    for key in more:
        store(mapping, key, more[key])


def updated(kind: Any, mapping: Any, source: Any) -> Any:
    kind.update(mapping, source)
    return mapping


def union(left: Any, right: Any) -> Any:
    return updated(dict, dict.copy(left), right)


def copy_ordered(mapping: Any) -> Any:
    twin = type(mapping)()
    for key in OrderedDict.__iter__(mapping):
        twin[key] = mapping[key]
    return twin


def init_defaultdict(mapping: Any, factory: Any = None, /, *args: Any, **kwargs: Any) -> None:
    _FACTORY.__set__(mapping, factory)
    dict.update(mapping, *args, **kwargs)


def default_for(mapping: Any, key: Any) -> Any:
    factory = _FACTORY.__get__(mapping)
    if factory is None:
        raise KeyError(key)
    mapping[key] = value = factory()
    return value


def set_default(mapping: Any, key: Any, default: Any = None) -> Any:
    if key in mapping:
        return mapping[key]
    mapping[key] = default
    return default


def from_keys(cls: Any, keys: Any, value: Any = None) -> Any:
    mapping = cls()
    for key in keys:
        mapping[key] = value
    return mapping


def count_elements(mapping: Any, iterable: Any) -> None:
    for item in iterable:
        mapping[item] = mapping.get(item, 0) + 1


def merge_mapping(into: dict[Any, Any], source: Any, keywords: bool) -> None:
    """Has a rule, which is quick for a plain dict."""
    merge_any_mapping(into, source, keywords)


def merge_any_mapping(into: dict[Any, Any], source: Any, keywords: bool) -> None:
    if lookup(type(source), "__iter__") is dict.__iter__:
        source = dict.copy(source)  # which passes over a subclass's `keys` and `__getitem__`
    elif not hasattr(source, "keys"):
        if keywords:
            raise TypeError(f"argument after ** must be a mapping, not {type(source).__name__}")
        raise TypeError(f"{type(source).__name__!r} object is not a mapping")
    for key in source.keys():  # noqa: SIM118
        if keywords and key in into:
            raise TypeError(f"got multiple values for keyword argument {key!r}")
        into[key] = source[key]


def is_any(test: Any, obj: Any, kinds: tuple[Any, ...]) -> bool:
    for kind in kinds:  # noqa: SIM110
        if test(obj, kind):
            return True
    return False


def claims_class(obj: Any, cls: type) -> bool:
    claimed = getattr(obj, "__class__", None)
    return isinstance(claimed, type) and type.__subclasscheck__(cls, claimed)


def with_texts(function: Any, /, *values: Any, **options: Any) -> Any:
    texts = []
    for value in values:
        texts.append(str(value))
    return function(*texts, **options)


def print_to(file: Any, texts: tuple[str, ...], sep: Any = None, end: Any = None, flush: Any = False) -> None:
    for position in range(len(texts)):
        if position:
            file.write(" " if sep is None else sep)
        file.write(texts[position])
    file.write("\n" if end is None else end)
    if flush:
        file.flush()


def choose(source: Any, seq: Any) -> Any:
    if not len(seq):
        raise IndexError("Cannot choose from an empty sequence")
    return seq[source._randbelow(len(seq))]


def log_as_text(log: Any, logger: Any, level: int, message: Any, args: tuple[Any, ...], **options: Any) -> None:
    log(logger, level, interpolate(str(message), args) if args else str(message), (), **options)


def interpolate(template: str, values: Any) -> str:
    """`template % values`, with each object turned into what its field asks for."""
    values = list(values) if type(values) is tuple else [values]
    kinds = findall(r"%[-#0 +]*\d*(?:\.\d+)?([a-zA-Z])", template.replace("%%", ""))
    for position in range(min(len(kinds), len(values))):
        kind = kinds[position]
        convert = str if kind == "s" else repr if kind == "r" else int if kind in "dixXo" else float
        values[position] = convert(values[position])
    return str.__mod__(template.replace("%r", "%s"), tuple(values))


def cached_property(descriptor: Any, obj: Any, owner: Any = None) -> Any:
    """Without the lock that it has in Python 3.11."""
    if obj is None:
        return descriptor
    if descriptor.attrname not in obj.__dict__:
        obj.__dict__[descriptor.attrname] = descriptor.func(obj)
    return obj.__dict__[descriptor.attrname]


def reduce_instance(obj: Any) -> tuple[Any, ...]:
    return __newobj__, (type(obj),), obj.__getstate__(), None, None


def context_method(manager: Any, name: str) -> Any:
    method = special(manager, name)
    if method is ABSENT:
        raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
    return method


def exit_with_error(error: BaseException, method: Any) -> Any:
    return method(type(error), error, error.__traceback__)


def make_exception(error: Any, cause: Any = ABSENT) -> BaseException:
    if isinstance(error, type) and issubclass(error, BaseException):
        error = error()
    if not isinstance(error, BaseException):
        raise TypeError("exceptions must derive from BaseException")
    if cause is not ABSENT:
        _CAUSE.__set__(error, None if cause is None else make_exception(cause))
    return error


def delegate(inner: Any, sent: Any) -> Any:
    """One step of `yield from`."""
    if type(sent) is not Thrown:
        return next(inner) if sent is None else inner.send(sent)
    if isinstance(sent.error, GeneratorExit):
        if hasattr(inner, "close"):
            inner.close()
    elif hasattr(inner, "throw"):
        return inner.throw(sent.error)
    raise sent.error


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        pass
    try:
        return import_module(f"{module.__name__}.{name}")
    except ImportError:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}", name=module.__name__) from None


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(subject.get(key, ABSENT))
        if values[-1] is ABSENT:
            return None
    return tuple(values)


def match_class(subject: Any, cls: Any, names: tuple[str, ...], positional: int) -> tuple[Any, ...] | None:
    if not isinstance(cls, type):
        raise TypeError("called match pattern must be a type")
    if not isinstance(subject, cls):
        return None
    values = []
    if positional:
        declared = getattr(cls, "__match_args__", None)
        allowed = int(has_type_flag(subject, _MATCHES_SELF)) if declared is None else len(declared)
        if positional > allowed:
            plural = "" if allowed == 1 else "s"
            raise TypeError(f"{cls.__name__}() accepts {allowed} positional sub-pattern{plural} ({positional} given)")
        if declared is None:
            values.append(subject)
        else:
            names = declared[:positional] + names
    for name in names:
        values.append(getattr(subject, name, NotImplemented))
        if values[-1] is NotImplemented:
            return None
    return tuple(values)


def count_and_call(obj: Any, counter: str, method: str, argument: Any) -> None:
    setattr(obj, counter, getattr(obj, counter) + 1)
    getattr(obj, method)(argument)
