"""The table of rules.

A rule takes an `Emitter` and the operator's arguments, with a `Term` for each tensor or run-time number. It returns a
term for each result, followed by one for each argument written in place. Terms are broadcast and cast to fit, and
None leaves a result undefined. One rule also serves the operator's in-place and `out=` forms.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from lockstep.graph import schema
from lockstep.torch_private import Operator, schema_of

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

_RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    """Register a rule for operators, each given as `name` for all its overloads or as `name.overload`."""

    def register(function: R) -> R:
        for name in names:
            assert name not in _RULES, name
            _RULES[name] = function
        return function

    return register


@cache
def rule_for(op: Operator) -> Rule | None:
    name = schema.name_of(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    return _RULES.get(f"{name}.{schema_of(op).overload_name or 'default'}") or _RULES.get(name)
