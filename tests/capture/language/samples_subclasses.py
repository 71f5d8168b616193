"""Subclasses of builtin types that override what the builtin's own code never asks for, or does. See `samples`."""
# ruff: noqa

import collections
import enum
import functools
import operator
import os
import types

from capture.language.samples import attempt, breaks


def _everything(*args, **kwargs):
    return args, kwargs


class Disguised(functools.partial):
    args = ("not these",)
    keywords = property(lambda self: {"nor": "these"})

    @property
    def func(self):
        return len


class SlottedPartial(functools.partial):
    __slots__ = ("func",)

    def __init__(self, func, *args):
        self.func = func


class Relaying(functools.partial):
    def __call__(self, *args):
        return "relayed", super().__call__(*args)


PARTIALS = [
    Disguised(_everything, 1, k=2),
    SlottedPartial(functools.partial(_everything, 1), 2),
    Relaying(_everything, 3),
]


def sample_partial_subclasses(n, state):
    names = type(PARTIALS[1].func).__name__, PARTIALS[0].args
    return names, [each(n) for each in PARTIALS], [functools.partial(each, 5)(n) for each in PARTIALS]


def sample_partial_of_a_partial(n, state):
    inner = vars(state).setdefault("inner", functools.partial(max, 1, default=None))
    del state.inner
    outer = functools.partial(functools.partial(_everything, n, a=1), 2, b=n)
    return outer.func is _everything, outer.args, outer.keywords, outer(3), inner.args


@breaks
def sample_wrappers_keep_their_state_across_a_break(n, state):
    bound, plain = functools.partial(_everything, k=0), staticmethod(_everything)
    keywords = bound.keywords
    bound.tag = plain.tag = n
    bound.itself = bound
    os.getpid()
    keywords["k"] = n
    return bound(), bound.tag, plain.tag, bound.itself is bound


class OddProperty(property):
    fget = fset = fdel = staticmethod(lambda *args: "decoy")


class OddStatic(staticmethod):
    __func__ = len


class OddClass(classmethod):
    __func__ = len


class Owner:
    value = OddProperty(lambda self: self.held, lambda self, value: setattr(self, "held", value * 2))
    plain = OddStatic(_everything)
    bound = OddClass(lambda cls, k: (cls.__name__, k))
    chained = classmethod(staticmethod(lambda *args: len(args)))


def sample_descriptor_subclasses(n, state):
    owner = Owner()
    owner.value = n
    direct = vars(Owner)["plain"](n)
    return owner.value, owner.plain(n), Owner.bound(n), direct, owner.chained()


class Masked(dict):
    """`**` and `dict()` read a dict's own entries unless `__iter__` is overridden."""

    def __getitem__(self, key):
        return "masked"

    def keys(self):
        return ["a"]


class Listed(Masked):
    def __iter__(self):
        return iter(self.keys())


SOURCES = [Masked(a=1, b=2), Listed(a=1, b=2), collections.OrderedDict(a=1, b=2)]


def sample_dict_subclasses_as_sources(n, state):
    source, ordered, plain = SOURCES[n], collections.OrderedDict(), {}
    ordered.update(source)
    plain |= source
    return {**source}, _everything(**source), dict(source), dict.copy(source), dict.__or__({}, source), ordered, plain


class Bounded(collections.OrderedDict):
    def __init__(self, limit=2):
        self.limit = limit

    def __setitem__(self, key, value):
        super().__setitem__(key, [value])


class Attributes(collections.defaultdict):
    __setattr__ = dict.__setitem__


class Misleading(collections.defaultdict):
    default_factory = str


def sample_mapping_subclasses_as_targets(n, state):
    bounded = Bounded(5)
    bounded |= {"a": n}
    twin, attributes, misleading = bounded.copy(), Attributes(list), Misleading(list)
    made = attributes[n], misleading[n], misleading.copy()[7]
    return list(twin.items()), twin.limit, made, list(attributes)


class Hiding(set):
    def __iter__(self):
        return iter([9])


class Backwards(list):
    def __getitem__(self, index):
        return "unused"

    def __len__(self):
        return 0


def sample_set_and_list_subclasses(n, state):
    hiding, members, work, seen = Hiding([n]), set(), Backwards([n]), []
    members.update(hiding)
    for item in work:
        seen.append(item)
        if item < 3:
            work.append(item + 1)
    return set(hiding), frozenset(hiding), members, {n, 5} - hiding, list(hiding), seen


class Window(collections.deque):
    made = 0

    def __init__(self, *args):
        Window.made += 1
        super().__init__(*args)


WINDOW = Window([1, 2])


@breaks
def sample_deque_subclass(n, state):
    Window.made = 0
    copies = WINDOW.copy(), WINDOW + WINDOW, Window([n]) * 2
    return [type(each).__name__ for each in copies], Window.made


UNITS = ["s"]


class Seconds(float):
    def __repr__(self):
        return UNITS[0]


class Phase(enum.Enum):
    TRAIN = 0

    def __str__(self):
        return UNITS[0]


class Span(collections.namedtuple("Span", "length")):
    __slots__ = ()

    def __repr__(self):
        return UNITS[0]


SHOWN = Seconds(1.5), Phase.TRAIN, Span(2)


@breaks
def sample_native_formatting_calls_overrides(n, state):
    state.log.append("%s" % (SHOWN[n],) + "{}".format(SHOWN[n]))
    UNITS[0] = f"after {len(state.log)}"
    state.log.append("%s" % (SHOWN[n],))
    UNITS[0] = "s"


class Counted:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


def sample_length_is_converted_and_checked(n, state):
    return len(Counted(n == 1)), attempt(len, Counted(n - 1)), attempt(len, Counted("long"))[0]


class Options(types.SimpleNamespace):
    pass


class Shadowed(Exception):
    args = "decoy"


def sample_subclasses_outlive_the_call(n, state):
    state.log[:] = [Options(k=n), Shadowed(n)]
    return str(Shadowed(n))


@breaks
def sample_property_is_initialised_again(n, state):
    vars(Reused)["value"].__init__(operator.attrgetter(("real", "imag", "both")[n]))
    return Reused().value


class Reused:
    real, imag, both = 1, 2, 3
    value = property()


class Immutable(Exception):
    def __setattr__(self, name, value):
        raise TypeError(name)


def sample_exception_that_refuses_attributes(n, state):
    try:
        raise Immutable(n) from KeyError(n)
    except Immutable as error:
        return error.__cause__, error.__suppress_context__


@breaks
def sample_break_while_handling_such_an_exception(n, state):
    try:
        raise Immutable(n)
    except Immutable as error:
        os.getpid()
        return error.args
