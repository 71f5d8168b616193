"""The table of rules, and which calls a rule is offered.

A rule takes an `Emitter` and the operator's arguments, with a `Term` for each tensor or run-time number. It returns a
term for each result, followed by one for each argument written in place. Terms are broadcast and cast to fit, and
None leaves a result undefined. One rule also serves the operator's in-place and `out=` forms.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from lockstep.graph import layout, schema
from lockstep.graph.ir import CPU, Op
from lockstep.graph.loops import FUSED_DTYPES
from lockstep.passes.emitter import Emitter
from lockstep.torch_private import Operator, schema_of

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


class _Entry(NamedTuple):
    rule: Rule
    takes_empty: bool


_RULES: dict[str, _Entry] = {}


def rule(*names: str, takes_empty: bool = False) -> Callable[[R], R]:
    """Register a rule for operators, each given as `name` for all its overloads or as `name.overload`.

    Empty tensors have many special cases and nothing to gain from fusing, so a rule meets them only if it asks to.
    """

    def register(function: R) -> R:
        for name in names:
            assert name not in _RULES, name
            _RULES[name] = _Entry(function, takes_empty)
        return function

    return register


def undefined(out: Emitter, *args: Any, **kwargs: Any) -> tuple[None, ...]:
    return (None,) * len(out.results)


def rule_for(node: Op) -> Rule | None:
    entry = _entry(node.op)
    if entry is None:
        return None
    made = node.views_made
    if entry.rule is undefined or (made and not any(view.numel for view in made)):
        return undefined
    views = made + node.views_read
    if not all(map(layout.covers, made)) or not (entry.takes_empty or all(view.numel for view in views)):
        return None
    if "out" in node.kwargs and any(view.dtype is not made[0].dtype for view in views):
        return None  # a rule can't tell the dtype that eager computes in from the one that it stores
    return entry.rule if all(view.dtype in FUSED_DTYPES and view.value.device == CPU for view in views) else None


@cache
def _entry(op: Operator) -> _Entry | None:
    name = schema.name_of(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    return _RULES.get(f"{name}.{schema_of(op).overload_name or 'default'}") or _RULES.get(name)
