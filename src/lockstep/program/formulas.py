"""Numbers in a table that depend on a call's sizes, so that one table serves every shape.

Each is a polynomial in the sizes and in further variables: an arena offset, or a share of work that a function chooses.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from lockstep.graph.signature import Batch, Binding
from lockstep.graph.sizes import Monomial, Size, hint, measured, variable


class Formulas:
    def __init__(self) -> None:
        self._calls: dict[tuple[Any, ...], list[str]] = {}
        self._makers: dict[str, tuple[Any, ...]] = {}  # the call that gives each variable

    def of(self, function: Callable[..., Sequence[int]], *arguments: Any) -> Sequence[int]:
        """What `function` will return once its arguments are plain numbers. Identical layers share one call."""
        example = function(*map(hint, arguments))
        if Size not in map(type, arguments):
            return example
        names = [f"share{len(self._calls)}_{place}" for place in range(len(example))]
        names = self._calls.setdefault(call := (function, *arguments), names)
        self._makers.update(dict.fromkeys(names, call))
        return list(map(variable, names, example))

    def behind(self, words: Iterable[Any]) -> Formulas:
        """Only the calls whose results are in these words."""
        names, subset = {each.source for word in words for monomial, _ in word.terms for each in monomial}, Formulas()
        subset._calls = {self._makers[name]: self._calls[self._makers[name]] for name in names & self._makers.keys()}
        return subset

    def measured_in(self, word: int) -> set[str]:
        return measured(word, *(argument for call in self.behind([word])._calls for argument in call))

    @cached_property
    def _remembered(self) -> Callable[..., Sequence[int]]:
        """Where sizes vary independently, nearly every shape is new, but few of these calls are."""
        return lru_cache(maxsize=4096)(operator.call)

    @cached_property
    def _arguments(self) -> Batch:
        return Batch(dict.fromkeys(each for call in self._calls for each in call if type(each) is Size))

    def at(self, binding: Binding) -> dict[str, int]:
        known: Any = dict(zip(self._arguments.sizes, binding.all_of(self._arguments), strict=True))
        found: dict[str, int] = {}
        for call, names in self._calls.items():
            arguments = [known[each] if type(each) is Size else each for each in call]
            found.update(zip(names, self._remembered(*arguments), strict=True))
        return found


class Words:
    """An array of sizes. A shape is kept as the values of their few distinct monomials."""

    def __init__(self, words: Sequence[int]) -> None:
        self._monomials: dict[Monomial, int] = {}
        terms = [
            (place, scale, self._monomials.setdefault(monomial, len(self._monomials)))
            for place, word in enumerate(words)
            if type(word) is Size
            for monomial, scale in word.terms
        ]
        self._batch = Batch(Size(((monomial, 1),)) if monomial else 1 for monomial in self._monomials)
        self.fixed = np.array([0 if type(word) is Size else word for word in words], np.int64)
        places, self._scales, self._which = np.array(terms, np.int64).reshape(-1, 3).T.copy()
        self._places, self._starts = np.unique(places, return_index=True)

    def values(self, binding: Binding) -> np.ndarray:
        return np.array(binding.all_of(self._batch), np.int64)

    def fill(self, array: np.ndarray, values: np.ndarray) -> None:
        """`array` started as a copy of `fixed`."""
        if len(values):
            array[self._places] = np.add.reduceat(self._scales * values[self._which], self._starts)
