"""Evaluates tens of thousands of guards by running all the steps of one shape in one loop.

A model's layers repeat, so its guards do. Straight-line code for them takes seconds to compile, where a few
hundred short loops are ready at once and run as fast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from lockstep.capture.steps import EACH, NAMESPACE, Ref, Step, fill

_TYPE = "type({0})"


class Batches:
    """`run` returns None if a guard fails, and otherwise a list with each variable's value at `places[name]`."""

    def __init__(self, roots: Sequence[Ref], guards: Sequence[Step]) -> None:
        self.size = len(guards)
        depths = dict.fromkeys((root.name for root in roots), 0)
        groups: dict[tuple[Any, ...], list[Step]] = {}
        for step in guards:
            refs = [each for each in (*step.operands, step.expected) if type(each) is Ref]
            depth = 1 + max([depths[ref.name] for ref in refs], default=0)
            if step.target:
                depths[step.target] = depth
            elif step.template == _TYPE and len(refs) > 1:  # a class that is held weakly
                depths[refs[0].name] = depth - 1
            # Nothing is done to a value before its type is known, or it could run the user's code.
            rank = 0 if step.template == _TYPE else 1 if step.test else 2
            shape = id(step) if EACH in step.template else len(step.operands)
            groups.setdefault((depth, rank, step.template, step.test, shape), []).append(step)
        self.places = {root.name: place for place, root in enumerate(roots)}
        self._loops = [self._loop(groups[key]) for key in sorted(groups, key=itemgetter(0, 1))]

    def _loop(self, steps: list[Step]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        first = steps[0]
        if EACH in first.template:
            columns = [first.operands, *[(first.expected,)] * bool(first.test)]
        else:
            columns = list(zip(*((*s.operands, s.expected) if s.test else s.operands for s in steps), strict=True))
        kinds, arguments = zip(*map(self._column, columns), strict=True)
        for step in steps:
            if step.target:
                self.places[step.target] = len(self.places)
        return _compile_loop(first.template, first.test, kinds), arguments

    def _column(self, operands: Sequence[Any]) -> tuple[str, Any]:
        """How a loop gets one operand for each of its steps."""
        places: list[Any] = [self.places[each.name] if type(each) is Ref else None for each in operands]
        if places and None not in places:
            return "variables", itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
        if all(place is None for place in places):
            return "constants", tuple(operands)
        return "mixed", [
            (place, None if place is not None else each) for place, each in zip(places, operands, strict=True)
        ]

    def run(self, *roots: Any) -> list[Any] | None:
        found = list(roots)
        try:
            for loop, arguments in self._loops:
                if loop(found, *arguments):
                    return None
        except Exception:
            return None
        return found


_COLUMNS = {
    "variables": "{0}(found)",
    "constants": "{0}",
    "mixed": "[constant if place is None else found[place] for place, constant in {0}]",
}


@lru_cache(maxsize=2048)
def _compile_loop(template: str, test: str | None, kinds: tuple[str, ...]) -> Callable[..., Any]:
    """A function that appends its steps' results to `found`, or returns True if one of its guards fails."""
    parameters = [f"p{position}" for position in range(len(kinds))]
    columns = [_COLUMNS[kind].format(name) for kind, name in zip(kinds, parameters, strict=True)]
    names = [f"a{position}" for position in range(len(kinds))]
    if EACH in template:
        columns[0], value = f"[{columns[0]}]", fill(template, ["*a0"])
    else:
        value = fill(template, names)
    rows = f"for {', '.join(names)} in " + (f"zip({', '.join(columns)})" if len(columns) > 1 else columns[0])
    if test is None:
        body = f" found += [{value} {rows}]"
    else:
        body = f" {rows}:\n  if ({value}) {'is not' if test == 'is' else '!='} {names[-1]}: return True"
    namespace = dict(NAMESPACE)
    exec(compile(f"def loop(found, {', '.join(parameters)}):\n{body}", "<lockstep guards>", "exec"), namespace)
    return namespace["loop"]
