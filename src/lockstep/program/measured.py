"""What a running program does when it learns a size that depends on data.

Memory is planned for each size's upper bound, so nothing moves. Only the words of the table that mention the size are
filled in again, and library calls are given their true shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lockstep.errors import Misfit
from lockstep.graph.ir import Measure
from lockstep.graph.signature import Batch, Binding, names_in
from lockstep.graph.sizes import Size
from lockstep.program.formulas import Formulas
from lockstep.program.sized import Recent

T = TypeVar("T")


class Late(Generic[T]):
    """Something that is made from the values of a few measured sizes, and kept for those seen last."""

    def __init__(self, binding: Binding, names: Collection[str], make: Callable[[Binding], T]) -> None:
        self._binding, self._make = binding, make
        self._names = tuple(name for name in names if not binding.has([name]))  # a backward is given its forward's
        self._recent: Recent[T] = Recent()

    def at(self, found: Mapping[str, int]) -> T:
        key = tuple([found[name] for name in self._names])
        return self._recent.get(key, self._made_for, key)

    def _made_for(self, values: tuple[int, ...]) -> T:
        return self._make(self._binding.with_symbols(dict(zip(self._names, values, strict=True))))


class Patch(NamedTuple):
    """The guards and the words that can be worked out once a `Measure` has run, and not before."""

    node: Measure
    names: set[str]  # all the measured sizes that they need
    guards: list[str]
    places: np.ndarray
    words: Batch
    formulas: Formulas

    def values(self, binding: Binding) -> np.ndarray:
        for guard in self.guards:
            if not binding.holds(guard):
                raise Misfit(f"the size that {self.node.where} finds doesn't satisfy {guard}", self.node.where)
        return np.array(binding.with_symbols(self.formulas.at(binding)).all_of(self.words), np.int64)


def patches(nodes: Sequence[Any], guards: Sequence[str], words: Sequence[int], formulas: Formulas) -> dict[Any, Patch]:
    measures = [node for node in nodes if isinstance(node, Measure)]
    everything = {name for node in measures for name in node.names}
    sized = [(place, word) for place, word in enumerate(words) if type(word) is Size] if measures else []
    needs = {word: formulas.measured_in(word) & everything for _, word in sized}
    found, known = {}, set[str]()
    for node in measures:
        known.update(node.names)

        def is_due(names: Any, node: Measure = node) -> bool:
            return names <= known and not names.isdisjoint(node.names)

        conditions = [guard for guard in guards if is_due(names_in(guard) & everything)]
        due = {place: word for place, word in sized if is_due(needs[word])}
        names = everything & set().union(*map(names_in, conditions), *map(needs.__getitem__, due.values()))
        places = np.array(list(due), np.int64)
        found[node] = Patch(node, names, conditions, places, Batch(due.values()), formulas.behind(due.values()))
    return found
