"""Programs that use the builtins and the standard library. See `samples`."""
# ruff: noqa

import bisect
import collections
import collections.abc
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import importlib.util
import itertools
import json
import math
import operator
import os
import pickle
import re
import sys
import tempfile
import threading
import types
import typing
import weakref
import zlib

from capture.language.samples import Point, attempt, breaks


def sample_lists(n, state):
    items = state.items
    items.insert(1, n)
    items.extend(i for i in range(2))
    items += [9]
    seen = [items.pop(), items.index(n), items.count(1), items[::2], items * 2, items + [0], items == [1]]
    del items[-2:]
    items.remove(n)
    items.sort(key=lambda i: -i)
    return seen, attempt(items.remove, 99), attempt(lambda: items[9]), items.copy(), list(reversed(items))


def sample_dicts(n, state):
    table = state.table
    table[n] = "new"
    seen = [list(table), table.pop(n), table.get("z"), table.setdefault("a", 0), len(table), "b" in table.keys()]
    table |= {"c": n}
    seen += [table.popitem(), table == {"a": 1, "b": 2.5}, table | {1: 2}, dict(table, k=n), dict([(1, n)])]
    return seen, dict.fromkeys("ab", n), table.keys() & {"a"}, attempt(lambda: table["z"]), list(reversed(table))


def sample_dict_changed_while_iterating(n, state):
    table = dict(state.table)
    for key, value in table.items():
        table["b"] = n
        state.log.append(value)
    return attempt(lambda: [table.pop(key) for key in table])


def sample_sets(n, state):
    members = state.members
    members.add(7)
    seen = [n in members, sorted(members | {n}), members >= {1}, sorted(members.difference([1])), len(members)]
    members -= {7}
    return seen, n in frozenset(members), n in {0, 2}, attempt(members.remove, 9), attempt(lambda: {[]})[0]


def sample_checksums(n, state):
    state.count += 1
    seed = zlib.crc32(b"dropout", state.count)
    return seed, zlib.crc32(f"layer.{n}".encode()) % 8, zlib.adler32(b"ab", n), attempt(zlib.crc32, "text")


@breaks
def sample_checksum_of_a_buffer_that_changes(n, state):
    buffer = vars(state).setdefault("buffer", bytearray(1))
    buffer[0] += 1
    return zlib.crc32(buffer)


def sample_builtins(n, state):
    items = state.items
    return (
        *(sum(items, n), sum(i / 10 for i in items), min(items), max(n, 1), max(items, key=lambda i: -i), abs(-n)),
        *(round(n / 3, 2), int(n * 1.5), float(n), str(n), repr([n]), pow(2, n), any(items), all([]), callable(len)),
        *(list(map(pow, items, [n, 2])), list(filter(None, [0, n])), list(enumerate(items, n)), sorted(items)[n]),
        *(attempt(list, zip(items, [n], strict=True)), attempt(max, []), issubclass(bool, (str, int)), hash((1, n))),
    )


def sample_math(n, state):
    x = n / 4
    return (
        math.cos(x),
        math.floor(x),
        math.prod([n, 2]),
        attempt(math.log, x)[:1] if n == 0 else math.log(x),
        bisect.bisect_right(state.items, n),
    )


def sample_itertools(n, state):
    items = state.items
    return (
        list(itertools.chain(items, [n])),
        list(itertools.chain.from_iterable([items, (n,)])),
        list(itertools.islice(itertools.cycle(items), n, 5, 2)),
        list(zip(itertools.count(n), itertools.repeat("x", 2))),
        list(itertools.product([n, 1], "ab")),
        list(itertools.accumulate(items)),
        list(itertools.zip_longest(items, [n])),
        list(itertools.starmap(pow, itertools.pairwise(items))),
        list(itertools.dropwhile(lambda item: item < 2, [0, n, 5, 0])),
    )


@functools.lru_cache(maxsize=None)
def _squared(k):
    return k * k


@functools.singledispatch
def _kind(value):
    return "other"


_kind.register(int, lambda value: "int")


class Lazy:
    def __init__(self, log):
        self.log = log

    @functools.cached_property
    def value(self):
        self.log.append("computed")
        return 4

    def scaled(self, factor, k):
        return factor * k

    doubled = functools.partialmethod(scaled, 2)


def sample_functools(n, state):
    add = functools.partial(functools.partial(operator.add), n)

    @functools.wraps(attempt)
    def wrapper():
        pass

    return add(1), functools.reduce(operator.mul, state.items, n), _squared(n), wrapper.__name__, _kind(n), _kind("")


def sample_cached_property(n, state):
    lazy = Lazy(state.log)
    return lazy.value + lazy.value + n, lazy.doubled(n)


def sample_operator(n, state):
    return operator.itemgetter(n)(state.items), operator.attrgetter("x", "y")(Point(n, 1)), operator.not_(n)


@contextlib.contextmanager
def _counting(state):
    state.count += 1
    try:
        yield state.count
    except KeyError:
        state.log.append("handled")
    finally:
        state.count -= 1


def sample_contextlib(n, state):
    with contextlib.ExitStack() as stack, contextlib.nullcontext(n) as same:
        stack.callback(state.log.append, "callback")
        depth = stack.enter_context(_counting(state))
        with _counting(state) as deeper, contextlib.suppress(IndexError):
            [][0] if n == 1 else {}[n] if n else None
    return same, depth, deeper, _counting(state)(lambda: state.count)()


@breaks
def sample_context_manager_across_a_break(n, state):
    with _counting(state) as depth:
        os.getpid()
        state.log.append((depth, state.count))
        if n:
            raise KeyError(n)
    return state.count


@breaks
def sample_object_kept_alive_by_a_dead_local(n, state):
    folder = tempfile.TemporaryDirectory()
    path = folder.name
    os.getpid()
    return os.path.isdir(path)


@breaks
def sample_native_code_sees_the_handled_exception(n, state):
    import traceback

    try:
        raise KeyError(n)
    except KeyError:
        return traceback.format_exc().splitlines()[-1], sys.exc_info()[0]


@dataclasses.dataclass(order=True)
class Settings:
    rate: float
    tags: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.tags.append("checked")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: int


def sample_dataclasses(n, state):
    settings = Settings(n / 2)
    changed = dataclasses.replace(settings, rate=1.0)
    names = [field.name for field in dataclasses.fields(settings)]
    frozen = Frozen(n)
    return (
        settings,
        changed == settings,
        changed < settings,
        names,
        dataclasses.asdict(settings),
        frozen,
        attempt(setattr, frozen, "value", 1),
    )


class Colour(enum.Enum):
    RED = 0
    GREEN = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1


class Mode(str, enum.Enum):
    FAST = "fast"


def sample_enums(n, state):
    colour = Colour(n)
    table = {Colour.RED: "r", Mode.FAST: "f"}
    return (
        colour,
        colour.name,
        colour is Colour.RED,
        table.get(colour),
        Colour["BLUE"].value,
        Level.LOW + n,
        Mode.FAST == "fast",
        table["fast"],
        list(Colour),
    )


Pair = collections.namedtuple("Pair", "left right")


class Typed(typing.NamedTuple):
    first: int
    second: int = 2


ORIGIN = Pair(0, [1])


def sample_named_tuples(n, state):
    pair = Pair(n, right=2)
    left, right = ORIGIN
    return (
        pair._replace(left=5),
        pair.left,
        pair._asdict(),
        Typed(n),
        pair == (n, 2),
        ORIGIN.right is right,
        pair + ORIGIN,
    )


def sample_collections(n, state):
    groups = collections.defaultdict(list)
    groups[n].append(1)
    ordered = collections.OrderedDict(a=1, b=n)
    ordered.move_to_end("a")
    recent = collections.deque(state.items, maxlen=3)
    recent.appendleft(n)
    counts = collections.Counter([n, 1, 1])
    space = types.SimpleNamespace(k=n)
    return (
        groups,
        ordered,
        recent,
        recent[0],
        counts[1],
        space,
        isinstance(ordered, collections.abc.Mapping),
        collections.ChainMap({}, ordered)["b"],
    )


class Registry(dict):
    def __missing__(self, key):
        return key * 2

    def __setitem__(self, key, value):
        super().__setitem__(key, [value])


class Stack(list):
    def top(self):
        return self[-1]


def sample_container_subclasses(n, state):
    registry, stack = Registry(a=1), Stack(state.items)
    registry["b"] = n
    registry.note = stack.top()
    return registry, registry[n], vars(registry), stack, dict(**registry), types.MappingProxyType(registry)["a"]


def sample_copy(n, state):
    original = {"point": Point(n, state.items), "again": state.items, "pair": (n, [n])}
    deep, shallow = copy.deepcopy(original), copy.copy(original["point"])
    return deep, deep["again"] is deep["point"].y, deep["again"] is state.items, shallow.y is state.items


def sample_inspect(n, state):
    signature = inspect.signature(Lazy(state.log).scaled)
    return list(signature.parameters), signature.bind(n, k=1).arguments, inspect.isfunction(attempt)


_variable = contextvars.ContextVar("variable", default="unset")
_per_thread = threading.local()


def sample_context_variables(n, state):
    token = _variable.set([n])
    inside = _variable.get()
    _variable.reset(token)
    _per_thread.value = n
    return inside, _variable.get(), _per_thread.value, getattr(_per_thread, "other", None)


def sample_imports(n, state):
    import json.decoder as decoder
    from os import path

    try:
        from os import no_such_name
    except ImportError:
        pass
    return decoder.__name__, path.sep, os.getenv("LOCKSTEP_NO_SUCH_VARIABLE", n), typing.Optional[int], list[int]


def sample_regular_expressions(n, state):
    return re.match(r"layer\.(\d+)", f"layer.{n}").group(1), re.compile("a+").sub("b", "caa" * n)


def sample_weak_references(n, state):
    return weakref.ref(Point)() is Point


def sample_print(n, state):
    print("step", n, state.items, Point(n, 1), sep=" | ", end="!\n")
    state.items.reverse()
    print(state.items)
    state.items.reverse()


def sample_json(n, state):
    parsed = json.loads(f'{{"n": [{n}]}}')
    parsed["n"].append(state.count)
    state.log.append(parsed)
    return json.dumps([n, state.table], sort_keys=True), attempt(json.loads, "{")[:1]


def sample_installed_packages(n, state):
    return importlib.util.find_spec("json") is not None, importlib.util.find_spec(f"no_such_package_{n}")


class Holder(list):
    def __call__(self, k):
        return k * 2


_HOLDERS = [Holder([k]) for k in range(3)]
_PROXIES = [weakref.proxy(each) for each in _HOLDERS]


def sample_weak_proxy(n, state):
    proxy = _PROXIES[n]
    proxy.mark = n + 1
    kinds = isinstance(proxy, Holder), isinstance(proxy, collections.abc.Sequence), isinstance(proxy, dict)
    return kinds, proxy.mark, _HOLDERS[n].mark, proxy[0], len(proxy), proxy(n), getattr(proxy, "absent", None)


def sample_copy_of_a_partial(n, state):
    twin = copy.deepcopy(functools.partial(sorted, state.items, reverse=bool(n)))
    state.log.append(twin())
    return twin.args[0] is state.items, twin.keywords, "<lambda>" in str(lambda: n), "attempt" in repr(attempt)


class _Wrapper(functools.partial):
    __slots__ = ("mark",)


def sample_subclass_of_partial(n, state):
    wrapper = _Wrapper(functools.partial(max, n), 1)
    wrapper.mark = n
    state.log.append(wrapper(0))
    return wrapper.args, wrapper.mark, type(wrapper).__name__


def sample_pickle_as_a_key(n, state):
    return {pickle.dumps({}): 1, pickle.dumps({"upper": bool(n), "size": n}): 2}


def _callers_line():
    frame = sys._getframe(1)
    return frame.f_code.co_name, frame.f_lineno


def sample_helper_reads_its_callers_line(n, state):
    first = _callers_line()
    return first, _callers_line()


@breaks
def sample_frame_outlives_the_reading_of_its_line(n, state):
    def find():
        frame = sys._getframe(1)
        return frame, frame.f_lineno

    frame, line = find()
    return line, frame.f_locals["n"]


def _callers_local(name, depth=1):
    return sys._getframe(depth).f_locals[name]


def _evaluate(expression):
    os.getpid()  # by this break, no line of the caller reads its locals any more
    frame = inspect.currentframe().f_back
    return eval(expression, frame.f_globals, frame.f_locals), frame.f_code.co_name


@breaks
def sample_helper_reads_its_callers_locals(n, state):
    doubled, shared = n * 2, [n]

    def nested(depth):
        return nested(depth - 1) if depth else (_callers_local("doubled", 4), shared)

    first = _callers_local("doubled"), nested(2)
    tripled = n * 3
    return first, _evaluate("tripled + shared[0]")


@breaks
def sample_helper_reads_the_stack(n, state):
    def describe():
        entry = inspect.stack(0)[1]
        return entry.function, entry.lineno, sorted(entry.frame.f_locals)

    unused = n
    return describe()


@breaks
def sample_frame_is_kept_while_its_locals_change(n, state):
    def own_locals(k):
        return sys._getframe().f_locals

    frame, value = sys._getframe(), n
    before = frame.f_locals["value"]
    value += 10
    return before, frame.f_locals["value"], own_locals(n)["k"], frame.f_back.f_code.co_name


@contextlib.contextmanager
def _tidying(log):
    try:
        yield
    finally:
        log.append("tidied")


def sample_print_in_blocks_that_catch_nothing(n, state):
    try:
        with _tidying(state.log), contextlib.nullcontext():
            print(n)
    except OSError:
        state.log.append("failed")
        raise
    finally:
        state.count += 1


@breaks
def sample_print_in_a_block_that_suppresses(n, state):
    with contextlib.suppress(OSError), _tidying(state.log):
        print(n)


@breaks
def sample_print_in_a_generator_that_catches(n, state):
    with _counting(state):
        print(n)
