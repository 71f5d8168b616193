"""Stand-ins for Python's iterators. Their state is in ordinary attributes, so it can be guarded and rebuilt."""

from __future__ import annotations

from typing import Any

from lockstep.capture.interpreter.primitives import ABSENT

KEYS, VALUES, ITEMS = "keys", "values", "items"


class Iterator:
    __slots__ = ()

    def __iter__(self) -> Any:
        return self


class SequenceIterator(Iterator):
    __slots__ = ("items", "position")

    def __init__(self, items: Any) -> None:
        self.items = items
        self.position = 0

    def __next__(self) -> Any:
        if self.position >= len(self.items):
            self.items = ()
            raise StopIteration
        self.position += 1
        return self.items[self.position - 1]


class ListIterator(SequenceIterator):
    """For a subclass of list, whose own `__len__` and `__getitem__` play no part in iteration."""

    __slots__ = ()

    def __next__(self) -> Any:
        if self.position >= list.__len__(self.items):
            self.items = []
            raise StopIteration
        self.position += 1
        return list.__getitem__(self.items, self.position - 1)


class DictIterator(Iterator):
    __slots__ = ("keys", "mapping", "part", "position")

    def __init__(self, mapping: dict[Any, Any], keys: list[Any], part: str) -> None:
        self.mapping = mapping
        self.keys = keys
        self.part = part
        self.position = 0

    def __next__(self) -> Any:
        if dict.__len__(self.mapping) != len(self.keys):
            raise RuntimeError("dictionary changed size during iteration")
        if self.position >= len(self.keys):
            raise StopIteration
        key = self.keys[self.position]
        self.position += 1
        if self.part == KEYS:
            return key
        value = dict.__getitem__(self.mapping, key)
        return value if self.part == VALUES else (key, value)


class Count(Iterator):
    """Serves both `itertools.count` and `range`."""

    __slots__ = ("step", "stop", "value")

    def __init__(self, start: Any = 0, step: Any = 1, stop: int | None = None) -> None:
        self.value = start
        self.step = step
        self.stop = stop

    def __next__(self) -> Any:
        value = self.value
        if self.stop is not None and (value >= self.stop if self.step > 0 else value <= self.stop):
            raise StopIteration
        self.value = value + self.step
        return value


class IndexIterator(Iterator):
    """Iterates by `__getitem__`."""

    __slots__ = ("positions", "sequence")

    def __init__(self, sequence: Any, backwards: bool) -> None:
        self.sequence = sequence
        self.positions = Count(len(sequence) - 1, -1, -1) if backwards else Count()

    def __next__(self) -> Any:
        try:
            return self.sequence[next(self.positions)]
        except IndexError:
            self.positions = Count(0, 1, 0)
        raise StopIteration


class Enumerate(Iterator):
    __slots__ = ("count", "source")

    def __init__(self, iterable: Any, start: int = 0) -> None:
        self.source = iter(iterable)
        self.count = start

    def __next__(self) -> Any:
        pair = self.count, next(self.source)
        self.count += 1
        return pair


class Zip(Iterator):
    __slots__ = ("sources", "strict")

    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        self.sources = []
        self.strict = strict
        for iterable in iterables:
            self.sources.append(iter(iterable))

    def __next__(self) -> Any:
        row = []
        try:
            for source in self.sources:
                row.append(next(source))
            if row:
                return tuple(row)
        except StopIteration:
            pass
        if self.strict:
            self._check_lengths(len(row))
        raise StopIteration

    def _check_lengths(self, ended: int) -> None:
        for position in range(1, len(self.sources)):
            if position == ended or (not ended and next(self.sources[position], ABSENT) is not ABSENT):
                others = "argument 1" if position == 1 else f"arguments 1-{position}"
                raise ValueError(f"zip() argument {position + 1} is {'shorter' if ended else 'longer'} than {others}")


class Map(Iterator):
    __slots__ = ("function", "rows")

    def __init__(self, function: Any, first: Any, /, *others: Any, strict: bool = False) -> None:
        self.function = function
        self.rows = Zip(first, *others, strict=strict)

    def __next__(self) -> Any:
        return self.function(*next(self.rows))


class Filter(Iterator):
    __slots__ = ("source", "test")

    def __init__(self, test: Any, iterable: Any, /) -> None:
        self.test = bool if test is None else test
        self.source = iter(iterable)

    def __next__(self) -> Any:
        for item in self.source:
            if self.test(item):
                return item
        raise StopIteration


def chain(*iterables: Any) -> Any:
    return chain_from(iterables)


def chain_from(iterables: Any) -> Any:
    for iterable in iterables:
        for item in iterable:  # noqa: UP028 (`yield from` would close the inner iterator with the outer)
            yield item


def repeat(object: Any, times: int | None = None) -> Any:
    for _ in Count(0, 1, times):
        yield object


def cycle(iterable: Any) -> Any:
    seen = []
    for item in iterable:
        seen.append(item)
        yield item
    while seen:
        yield from seen


def islice(iterable: Any, *bounds: Any) -> Any:
    span = slice(*bounds)
    wanted, position, source = span.start or 0, 0, iter(iterable)
    while span.stop is None or position < max(span.stop, span.start or 0):
        item = next(source, ABSENT)
        if item is ABSENT:
            return
        if position == wanted:
            yield item
            wanted += span.step or 1
        position += 1


def starmap(function: Any, rows: Any) -> Any:
    for row in rows:
        yield function(*row)


def dropwhile(predicate: Any, iterable: Any) -> Any:
    is_dropping = True
    for item in iterable:
        if is_dropping and predicate(item):
            continue
        is_dropping = False
        yield item


def pairwise(iterable: Any) -> Any:
    previous = ABSENT
    for item in iterable:
        if previous is not ABSENT:
            yield previous, item
        previous = item


def accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    total = ABSENT if initial is None else initial
    if initial is not None:
        yield total
    for item in iterable:
        total = item if total is ABSENT else total + item if func is None else func(total, item)
        yield total


def zip_longest(*iterables: Any, fillvalue: Any = None) -> Any:
    sources = list(map(iter, iterables))
    while True:
        row, alive = [], False
        for source in sources:
            item = next(source, ABSENT)
            alive = alive or item is not ABSENT
            row.append(fillvalue if item is ABSENT else item)
        if not alive:
            return
        yield tuple(row)


def product(*iterables: Any, repeat: int = 1) -> Any:
    rows: list[tuple[Any, ...]] = [()]
    for pool in list(map(tuple, iterables)) * repeat:
        longer = []
        for row in rows:
            for item in pool:
                longer.append((*row, item))
        rows = longer
    return iter(rows)
