"""Functions under `functools.lru_cache`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lockstep.capture.contents import items_of
from lockstep.capture.expressions import Apply, Label
from lockstep.capture.interpreter.machine import Machine, Raised
from lockstep.capture.policy import Kind
from lockstep.capture.pure import data, query
from lockstep.capture.recording import Recording
from lockstep.capture.registry import RULES, Break, type_rule
from lockstep.capture.rules.calls import find_rule
from lockstep.capture.values import SCALARS, TUPLE_LIKE, Symbol

# The modules whose rules change nothing, except through `effects.write`.
_QUIET_RULES = {"registry", "pure", "attributes", "calls", "containers", "iteration", "mappings", "operators", "sizes"}


@type_rule(type(functools.cache(int)))
def _cached(rec: Recording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A cache that hits runs nothing, so the guards may ask it."""
    given = (*args, *kwargs.values())
    if id(function) not in rec.outside or function.cache_info().maxsize == 0:
        raise Break(f"the cache of {function.__name__}() is new or keeps nothing")
    if any(map(rec.is_tensor, given)):
        raise Break(f"the cached function {function.__name__}() is passed a tensor")
    for each in (function, *given):
        if id(each) in rec.outside and type(each) is not tuple:
            rec.guards.fix(each)  # for another object it would miss, and run early
    hint = rec.attempt.hint(Kind.UNTRACEABLE_CALL, function.__name__)
    if _holds_a_size(rec, given) and hint not in rec.attempt.policy.hints:
        try:
            cached = rec.native(function, *args, **kwargs)
        except Raised:
            rec.attempt.abandon(f"the cached function {function.__name__}() raised an exception", hint)
            raise
        try:
            if _is_data(cached):
                return _Calculator(rec).reproduce(cached, functools.partial(function.__wrapped__, *args, **kwargs))
        except Exception:
            rec.attempt.abandon(f"the cached function {function.__name__}() does more than calculate", hint)
            return cached
    if not _holds_an_integer(given):  # then its arguments follow no input's size, which guards check last
        return query(rec, function, *args, **kwargs)
    rec.guards.expect(Apply(entries := _Entries(function)), True, Label("the cache of {!s}()", function.__name__))
    try:
        return query(rec, function, *args, **kwargs)
    finally:
        entries.recorded = entries.counts()


class _Entries:
    """Says whether a cache still has what it had. If not, asking it could run the function for old arguments."""

    def __init__(self, function: Any) -> None:
        self._info, self.recorded, self._is_whole = function.cache_info, (0, 0), True

    def counts(self) -> tuple[int, int]:
        """The entries that it has dropped, and those that it has."""
        _, misses, _, size = self._info()
        return misses - size, size

    def __call__(self) -> bool:
        dropped, size = self.counts()
        self._is_whole &= dropped == self.recorded[0] and size >= self.recorded[1]  # a cleared one may fill again
        return self._is_whole


def _holds_an_integer(value: Any) -> bool:
    return any(map(_holds_an_integer, value)) if type(value) in (tuple, *TUPLE_LIKE) else type(value) is int


def _holds_a_size(rec: Recording, value: Any) -> bool:
    if type(value) is tuple or type(value) in TUPLE_LIKE:
        return any(_holds_a_size(rec, item) for item in items_of(rec, value))
    symbol = rec.symbols.varying(value)
    return type(value) is int and symbol is not None and symbol.ref is None


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return _is_data(list(value.items()))
    if type(value) in (list, tuple, *TUPLE_LIKE):
        return all(map(_is_data, value))
    return value is None or type(value) in (bool, *SCALARS)


class _Calculator(Machine):
    """Interprets a cached function, so that its result follows a size that varies. Eager may not run the function at
    all, so this stops with `Break` before anything that would have an effect."""

    def __init__(self, rec: Recording) -> None:
        super().__init__(rec.frames)
        self.rec = rec

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        handler = RULES.get(id(function)) or find_rule(function)
        if handler and handler.__module__.rpartition(".")[2] not in _QUIET_RULES:
            raise Break("")
        self._pin_outside([symbol for symbol in map(self.rec.symbols.varying, args) if symbol])
        return type(self.rec).call(self.rec, function, args, kwargs)

    def _pin_outside(self, symbols: list[Symbol]) -> None:
        """If what the function reads changes, the cache is out of date, which the next recording finds."""
        for symbol in symbols:
            if symbol.ref:
                self.rec.pin(symbol.value)

    def reproduce(self, cached: Any, call: functools.partial[Any]) -> Any:
        rec, symbols = self.rec, list[Symbol]()
        rec.guards.fixed(call.func)
        vars(rec)["call"], rec.effects.is_closed = self.call, True  # for rules that hand over to others
        try:
            result = self.call_back(call, ())
        finally:
            del vars(rec)["call"]
            rec.effects.is_closed = False
        if data(rec, result, symbols) != cached:
            raise Break("")
        self._pin_outside(symbols)
        return result
