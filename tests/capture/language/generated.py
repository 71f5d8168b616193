"""Writes random programs that read and change every kind of outside state."""

import random

_SETUP = """
import collections, contextlib

class Base:
    shared = 2
    def method(self, k): return self.x + k
    @property
    def doubled(self): return self.y * 2

class Thing(Base):
    def __init__(self): self.x, self.y = 1, 2

class Slotted:
    __slots__ = ("v",)

def make_cell():
    held = 5
    def get(): return held
    def put(v):
        nonlocal held
        held = v
    return get, put

def helper(k, extra=1): return k + extra

@contextlib.contextmanager
def tagged(tag):
    log.append(tag)
    try:
        yield tag
    finally:
        log.append(-tag)

a, b, s, log = Thing(), Thing(), Slotted(), []
get, put = make_cell()
xs, ys, d, e, members, queue = [], [], {}, collections.OrderedDict(), set(), collections.deque(maxlen=3)

def rewind():
    global g
    g = s.v = 3
    a.x, a.y, b.x, b.y, Base.shared = 1, 2, 4, 5, 2
    put(5)
    xs[:], ys[:] = [1, 2, 3], [7, 8]
    for container, contents in ((d, {0: 1, 1: 5}), (e, {1: 2, 2: 3}), (members, {1})):
        container.clear()
        container.update(contents)
    queue.extend([4, 5, 6])

def snapshot():
    return repr((g, vars(a), vars(b), s.v, Base.shared, get(), xs, ys, d, e, sorted(members), queue, log))

rewind()
"""

CHANGES = [
    *("g += 1", "g = 2.5", "a.x = -1", "b.y = True", "s.v = 0", "Base.shared = 9", "Thing.shared = 6", "a.shared = 4"),
    *("put(0)", "xs.append(4)", "xs.reverse()", "ys.clear()", "d[2] = 0", "d.pop(0, None)", "e[0] = 1"),
    *("b = a", "b = Thing()", "ys = xs", "ys = list(ys)", "e = d", "b.__dict__ = a.__dict__", "members.add(2)"),
    *("helper.__defaults__ = (3,)", "helper = lambda k, extra=2: k - extra", "get, put = make_cell()"),
    *("Thing.method = lambda self, k: k * 2", "a.method = abs", "Thing.doubled = 1", "queue.pop()", "abs = int"),
]
_PLACES = ("u", "v", "g", "a.x", "a.y", "b.x", "b.y", "s.v", "Base.shared", "xs[0]", "ys[-1]", "d[1]", "e[2]")


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def fill(self, templates, depth):
        text = self.random.choice(templates)
        for mark, write in (("$e", self.number), ("$c", self.condition), ("$i", self.iterable)):
            while mark in text:
                text = text.replace(mark, write(depth - 1), 1)
        return text.replace("$p", self.random.choice(_PLACES))

    def number(self, depth):
        if depth <= 0:
            leaves = ("n", "n", "0", "1", "2", "a.shared", "b.doubled", "get()", "len(xs)", "len(d)", "queue[-1]")
            return self.random.choice(leaves + _PLACES)
        return self.fill(
            (
                *("($e + $e)", "($e - $e)", "($e * 3 % 7)", "($e // 2)", "(7 // $e)", "abs($e)", "min($e, $e)", "$p"),
                *("($e if $c else $e)", "($e or $e)", "helper($e)", "helper($e, extra=$e)", "a.method($e)"),
                *("d.get($e % 3, $e)", "xs[int($e) % 3]", "sum($i)", "max($i, default=0)", "len(list($i))"),
                *("(lambda k=$e: k + u)()", "len(f'{$e:>3}{$e!r}')", "next(iter($i), 0)", "e.setdefault(4, $e)"),
                *("helper(*[$e], **{'extra': $e})", "len({**d, 3: $e, **e})", "len({$e, *$i})"),
            ),
            depth,
        )

    def condition(self, depth):
        return self.fill(
            (
                *("$e < $e", "$e == $e", "$e <= $e < $e", "$e in d", "$e in members", "$e not in ys", "a is b"),
                *("xs == ys", "not ys", "isinstance($e, int)", "hasattr(a, 'z')", "any(k > 3 for k in $i)"),
            ),
            depth,
        )

    def iterable(self, depth):
        if depth < 0:
            return self.random.choice(("xs[:4]", "list(d)", "tuple(ys[:3])", "range(2)"))
        return self.fill(
            (
                *("xs[-2:]", "list(d.values())", "sorted(e)", "list(queue)", "range(int($e) % 3)", "($e, $e)"),
                *("[k + $e for k in $i]", "(k for k in $i if $c)", "map(helper, $i)", "reversed(ys[:3])", "pump($e)"),
                *("(i * j for i, j in zip($i, $i))", "[$e, *$i]", "{k % 3: $e for k in $i}"),
            ),
            depth,
        )

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            lines += self.statement(depth, in_loop)
        return [f"    {line}" for line in lines]

    def statement(self, depth, in_loop):
        if depth <= 0 or self.random.random() < 0.45:
            simple = (
                *("$p = $e", "$p += $e", "$p = $e", "u, v = $e, $e", "put($e)", "log.append($e)", "xs.append($e)"),
                *("ys.insert(0, $e)", "d[$e % 3] = $e", "d.pop(0, None)", "members.add($e % 4)", "queue.append($e)"),
                *("a.z = $e", "vars(a).pop('z', 0)", "log.append([u, {'v': v}])", "print($e, u)", "u, *_ = $i"),
                *("if $c: return $e", "if $c: raise KeyError($e)", "xs[:2] = $i", "e.update(d)", "ys.sort()"),
                *(("if $c: break", "if $c: continue") * 2 * in_loop),
            )
            return [self.fill(simple, 2)]
        shape = self.random.choice(
            (
                ("if $c:", "else:"),
                ("for v in $i:", "else:"),
                ("for u, v in enumerate($i):",),
                ("try:", "except (LookupError, ZeroDivisionError, ValueError):"),
                ("try:", "finally:"),
                ("with tagged($e) as u:",),
                ("with contextlib.suppress(LookupError), tagged(1):",),
            )
        )
        lines = []
        for header in shape:
            looping = (in_loop or header.startswith("for")) and header != "finally:"
            body = ["    log.append(u)"] if header == "finally:" else self.block(depth - 1, looping)
            lines += [self.fill((header,), 2), *body]
        return lines


def program(seed):
    writer = _Writer(seed)
    pump = ["def pump(k):", "    yield k", "    a.y += 1", "    yield from xs[:2]"]
    body = [line for _ in range(2) for line in writer.block(3)]
    return "\n".join([*pump, "def main(n):", "    global g", "    u = v = 1", *body, "    return u, v"])


def load(source):
    world = {"__name__": "generated"}
    exec(_SETUP, world)
    exec(compile(source, "<generated>", "exec"), world)
    return world
