"""Programs that use each part of the language. Each takes a small number and a namespace of outside state."""
# ruff: noqa

import os

TOTAL = 0


def breaks(sample):
    sample.breaks = True
    return sample


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__, str(error)


def sample_arithmetic(n, state):
    x = n + 1.5
    x **= 2
    return x, -n, +n, ~n, n << 2, n & 1, n | 4, n ^ 3, 7 // (n + 1), 7 % (n + 2), divmod(x, 2), 0 < n <= 1, not n


def sample_counters(n, state):
    state.count += 1
    state.table["a"] += 0.5
    state.log.append((state.count, len(state.log), state.count % 3 == 5))
    return state.count * 2, state.log[-1], state.table["a"] / state.count


def sample_identity_of_small_numbers(n, state):
    zero, one = 0, 1
    return n is zero, n is one, type(n), n is None, [10, 20, 30][n], {0: "a", 1: "b"}.get(n), n is n


def sample_strings(n, state):
    name = "ab" * n
    return f"{n:03d}|{n / 3:.2f}|{name!r:>8}|{n=}", "%s-%d" % (name, n), "{}".format(n), name.upper().split("B")


def sample_string_iteration(n, state):
    return [c for c in "xyz"[n:]], "".join(str(i) for i in range(n)), "y" in "xyz"[n:], sorted("cab"), b"ab"[n % 2]


def sample_unpacking(n, state):
    a, (b, *c), d = n, state.items, "d"
    *e, f = range(n + 1)
    return a, b, c, d, e, f, [*c, *e], {**state.table, "c": n}, {*e}, (*c,)


def sample_unpacking_errors(n, state):
    try:
        a, b = iter([1, 2, 3][: n + 1])
    except ValueError as error:
        return str(error)
    return a, b


def sample_calls(n, state):
    def f(a, b=2, /, c=3, *rest, d, e=5, **more):
        return a, b, c, rest, d, e, more

    return (
        f(1, d=n),
        f(*state.items, 4, d=1, a=n),
        f(0, **{"d": 1}, **state.table),
        attempt(f, 1),
        attempt(f, 1, 2, 3, c=1),
    )


def sample_closures(n, state):
    total = n

    def add(k):
        nonlocal total
        total += k
        return lambda: total + k

    readers = [add(k) for k in range(3)]
    return [read() for read in readers], total


@breaks
def sample_closure_escapes(n, state):
    box = [n]

    def reader(extra=n, *, scale=2):
        return (box[0] + extra) * scale

    reader.tag = n
    os.getpid()
    box[0] += 1
    return reader(), reader.tag, reader.__name__, reader.__defaults__


def sample_unbound(n, state):
    if n:
        x = 1
    if n == 2:
        del x
    try:
        return x
    except UnboundLocalError as error:
        return str(error), attempt(lambda: undefined_name)


def sample_globals(n, state):
    global TOTAL, TEMPORARY
    TOTAL = n
    TEMPORARY = TOTAL + 1
    seen = TEMPORARY
    del TEMPORARY
    return TOTAL, seen, "TEMPORARY" in globals()


def sample_locals(n, state):
    k = n + 1
    return sorted(locals()), locals()["k"]


def sample_loops(n, state):
    out = []
    for i in range(4):
        if i == n:
            continue
        j = 0
        while j < i:
            j += 1
            if j == 2:
                break
        else:
            out.append("else")
        out.append((i, j))
    else:
        out.append("done")
    return out


def sample_loop_over_growing_list(n, state):
    work = [n]
    for item in work:
        if item < 3:
            work.append(item + 1)
    return work


def sample_comprehensions(n, state):
    x = "outer"
    pairs = [(x, y) for x in range(n + 1) for y in state.items if (z := x + y) % 2]
    return (
        pairs,
        x,
        z,
        {k: v for k, v in state.table.items()},
        {i % 2 for i in range(n)},
        [f() for f in [lambda: i for i in range(2)]],
    )


def _echo(log):
    try:
        received = yield "ready"
        while True:
            try:
                received = yield received * 2
            except KeyError as error:
                received = error.args[0]
    finally:
        log.append("closed")


def sample_generator_protocol(n, state):
    echo = _echo(state.log)
    seen = [next(echo), echo.send(n), echo.throw(KeyError(5))]
    echo.close()
    return seen, next(echo, "finished")


def sample_yield_from(n, state):
    def inner():
        try:
            got = yield 1
        except ValueError:
            got = yield "caught"
        return got

    def outer():
        result = yield from inner()
        yield from [result, n]
        yield from _echo(state.log)

    g = outer()
    seen = [next(g), g.throw(ValueError()), g.send("sent"), next(g), next(g)]
    g.close()
    return seen


def sample_generator_misuse(n, state):
    def leaky():
        yield next(iter(()))

    def selfish():
        yield next(me)

    me = selfish()
    return attempt(list, leaky()), attempt(list, me), attempt(leaky().send, n + 1)


@breaks
def sample_generator_across_breaks(n, state):
    def numbers():
        for i in state.items:
            os.getpid()
            yield i + n

    out = []
    for key, value in zip(state.table, numbers()):
        os.getpid()
        out.append((key, value))
    return out


def sample_exceptions(n, state):
    try:
        try:
            [1 // n, {}["missing"] if n == 1 else 0]
        except ZeroDivisionError as error:
            raise ValueError("bad") from error
        except (KeyError, IndexError):
            state.log.append("key")
            raise
        else:
            state.log.append("fine")
        finally:
            state.log.append("finally")
    except Exception as error:
        return type(error), error.args, type(error.__cause__), type(error.__context__)


class Problem(Exception):
    def __init__(self, code):
        super().__init__(f"problem {code}")
        self.code = code


def sample_exception_escapes(n, state):
    state.log.append("before")
    if n == 1:
        try:
            {}[n]
        except KeyError:
            raise Problem(n)
    assert n < 5, "too large"
    problem = Problem(n)
    return problem, problem.code, str(problem)


def sample_finally_overrides(n, state):
    for i in range(3):
        try:
            if i == n:
                return "returned"
            continue
        finally:
            state.log.append(i)


class Manager:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallow


def sample_with(n, state):
    with Manager(state.log, True), Manager(state.log, False) as inner:
        if n:
            raise KeyError(n)
        return inner.swallow
    return "swallowed"


class Point:
    __match_args__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __repr__(self):
        return f"Point({self.x}, {self.y})"


def sample_match(n, state):
    out = []
    for subject in (n, "text", [n, 2, 3], state.table, Point(n, 0), (n,), None, 2.5):
        match subject:
            case 0 | 1 as small:
                out.append(small)
            case str(text) | float(text):
                out.append(text)
            case [1, *rest] if rest:
                out.append(rest)
            case [only]:
                out.append(only)
            case {"a": value, **others}:
                out.append((value, others))
            case Point(0, y=y):
                out.append(("axis", y))
            case None:
                out.append("none")
            case _:
                out.append("other")
    return out


class Tenfold:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, obj, owner=None):
        return self if obj is None else getattr(obj, self.name) * 10

    def __set__(self, obj, value):
        setattr(obj, self.name, value)


class Base:
    field = Tenfold()
    made = 0

    def __init__(self, value):
        self.field = value

    def describe(self):
        return ["base"]

    @classmethod
    def make(cls, value):
        return cls(value)

    @staticmethod
    def twice(value):
        return value * 2

    @property
    def size(self):
        return self._size

    @size.setter
    def size(self, value):
        self._size = abs(value)

    @size.deleter
    def size(self):
        del self._size


class Left(Base):
    def describe(self):
        return ["left", *super().describe()]

    @classmethod
    def make(cls, value):
        return super().make(value + 1)


class Right(Base):
    def describe(self):
        return ["right", *super(Right, self).describe()]


class Both(Left, Right):
    def __getattr__(self, name):
        if name in ("size", "virtual"):
            return f"no {name}"
        raise AttributeError(name)


def sample_descriptors_and_super(n, state):
    obj = Both.make(n)
    seen = [obj.field, obj.describe(), obj.twice(n), obj.size, obj.virtual, hasattr(obj, "other")]
    obj.size = -n
    seen.append(obj.size)
    del obj.size
    return seen, vars(obj), getattr(obj, "other", None), type(Base.field).__name__, attempt(lambda: Base(1).other)


def sample_class_attributes(n, state):
    Left.made = n
    seen = Both.made, Base.made, Left(0).made
    del Left.made
    return seen, Both.made, Both.__name__, [cls.__name__ for cls in Both.__mro__], "made" in vars(Left)


class Slots:
    __slots__ = ("a", "b")

    def __repr__(self):
        return f"Slots({getattr(self, 'a', None)}, {getattr(self, 'b', None)})"


def sample_slots(n, state):
    obj = Slots()
    obj.a = n
    state.log.append(obj)
    return hasattr(obj, "b"), attempt(setattr, obj, "c", 1)[0], obj


class Vector:
    def __init__(self, *parts):
        self.parts = list(parts)

    def __repr__(self):
        return f"Vector{tuple(self.parts)}"

    def __add__(self, other):
        return Vector(*(p + other for p in self.parts)) if isinstance(other, int) else NotImplemented

    def __radd__(self, other):
        return "reflected"

    def __imul__(self, factor):
        self.parts = [p * factor for p in self.parts]
        return self

    def __eq__(self, other):
        return self.parts == other.parts if isinstance(other, Vector) else NotImplemented

    def __lt__(self, other):
        return self.parts < other.parts

    def __neg__(self):
        return Vector(*(-p for p in self.parts))

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        return self.parts[index]

    def __setitem__(self, index, value):
        self.parts[index] = value

    def __call__(self, scale=1):
        return sum(self) * scale

    def __index__(self):
        return self.parts[0]


def sample_operator_protocols(n, state):
    v = Vector(n, 2)
    v *= 1
    v[1:] = [5, 6]
    return (
        *(v + 1, 1 + v, [1] + v, attempt(lambda: v + "x"), -v, v == Vector(n, 5, 6), v != 3, v > Vector(1), v(scale=2)),
        *(bool(Vector()), 5 in v, list(reversed(v)), [7, 8, 9][v], max(v, Vector(1)), sorted([v, Vector(1)]), f"{v}"),
        *(
            attempt(lambda: v <= v),
            attempt(lambda: None + 1),
            attempt(lambda: (1).x),
            attempt(len, 3),
            attempt(iter, 3),
        ),
    )


class Meta(type):
    def __call__(cls, *args):
        return "made by", cls.__name__, args

    def __instancecheck__(cls, obj):
        return obj == 1


class Odd(metaclass=Meta):
    pass


class Interned:
    def __new__(cls, value):
        return super().__new__(cls) if value else "empty"

    def __init__(self, value):
        self.value = value

    def __setattr__(self, name, value):
        super().__setattr__(name, value * 2)

    def __getattribute__(self, name):
        return "hidden" if name == "secret" else object.__getattribute__(self, name)


def sample_metaclasses_and_construction(n, state):
    obj = Interned(n)
    return Odd(n), isinstance(n, Odd), isinstance(n, int | str), getattr(obj, "value", obj), getattr(obj, "secret", 0)


def sample_cycles_and_sharing(n, state):
    shared = [n]
    holder = {"first": shared, "second": shared, "outside": state.items}
    holder["self"] = holder
    shared.append((holder,))
    state.log[:] = [holder]
    return holder["first"] is holder["second"], holder["outside"] is state.items, holder


def sample_recursion(n, state):
    def fibonacci(k):
        return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)

    return fibonacci(n + 2)


def sample_decorators(n, state):
    def logged(function):
        def wrapper(*args: int, **kwargs) -> int:
            state.log.append(function.__name__)
            return function(*args, **kwargs)

        return wrapper

    @logged
    @logged
    def square(x):
        return x * x

    return square(n)


@breaks
def sample_class_definition(n, state):
    class Local(Base):
        extra = n

    return Local(n).field, Local.extra


@breaks
def sample_exception_groups(n, state):
    try:
        raise ExceptionGroup("both", [KeyError(n), ValueError(n)])
    except* KeyError:
        state.log.append("key")
    except* ValueError:
        state.log.append("value")


@breaks
def sample_eval(n, state):
    k = n * 2
    return eval("k + n")


def _interrupted(value):
    os.getpid()
    return value


@breaks
def sample_displays_span_a_break(n, state):
    return (
        {"first": n, **_interrupted({"second": n}), **_interrupted(state.table), "last": _interrupted(n)},
        [n, *_interrupted([1]), _interrupted(2)],
        (n, *_interrupted([1])),
        {7, *_interrupted([n]), _interrupted(8)},
        {k: _interrupted(n) for k in "ab"},
        {_interrupted(k) for k in (n, 5)},
        [_interrupted(k) for k in (n, 5)],
    )


@breaks
def sample_arguments_span_a_break(n, state):
    def collect(*args, **kwargs):
        return args, kwargs

    try:
        collect(a=1, **_interrupted({"ab"[n % 2]: n}))
    except TypeError:
        state.log.append("twice")
    return collect(**_interrupted({"a": n})), collect(0, *_interrupted([n]), b=1, **_interrupted({"a": n}))


def sample_each_call_makes_its_own_result(n, state):
    text = f"a {n}"
    first, second = text.split(), text.split()
    first.append("more")
    return first, second


@breaks
def sample_local_that_only_a_handler_reads(n, state):
    def fail():
        os.getpid()
        os.getpid()
        raise KeyError

    if n:
        value = n
    try:
        return fail()
    except KeyError:
        try:
            return value
        except UnboundLocalError:
            return "unbound"
