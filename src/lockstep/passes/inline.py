"""Substitutes a loop's body for loads of its result, where computing it again beats storing it.

This is how copies, casts and broadcasts disappear, and how backward recomputes a cheap value from what forward kept.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from lockstep.graph import layout, loops
from lockstep.graph.ir import Graph, Node, Value, View
from lockstep.graph.loops import (
    CHEAP_OPS,
    POSITION,
    STORE,
    Apply,
    Assert,
    Attention,
    Expr,
    Gather,
    Loop,
    Matmul,
    Recurrence,
    Scatter,
)
from lockstep.graph.sizes import hint
from lockstep.graph.uses import with_values

_CHEAP_STEPS = 8  # distinct operations that are worth repeating to avoid a trip to memory
_LONG_ROW = 128
_LARGEST_BODY = 160  # counted as a tree, which is what later passes walk


class _NotAffine(Exception):
    pass


def inline(graph: Graph, free_per_row: bool = False) -> Graph:
    """With `free_per_row`, work that is done once for each long row is taken to be free, as it is on a GPU."""
    readers: Counter[Value] = Counter()
    stored = graph.escaping
    for node in graph.nodes:
        if isinstance(node, Loop):
            readers.update(() if isinstance(node.action, Assert) else {view.value for view in node.loads})
            stored.update(view.value for view in node.gathers)
            if isinstance(node.action, Scatter):
                stored.add(node.action.target.value)
        else:
            stored.update(node.reads)

    cheap: dict[Value, Expr] = {}
    nearby: dict[Value, Expr] = {}  # read once: worth inlining unless that holds its operands across a library call
    copies: dict[Value, Value] = {}
    taken = loops.taken_values(graph)
    depending: dict[Value, list[Value]] = defaultdict(list)  # on a value that will be changed in place
    nodes: list[Node] = []
    for node in graph.nodes:
        for changed in loops.takes(node).values():
            for value in depending.pop(changed, ()):
                for definitions in (cheap, nearby, copies):
                    definitions.pop(value, None)
        if isinstance(node, Matmul | Attention | Recurrence):
            node = with_values(node, copies)
        if isinstance(node, Loop):
            node = _substitute(node, cheap, nearby)
            if original := _copied(node):
                copies[node.defines[0]] = copies.get(original, original)
            if node.action is STORE and node.result is not None:
                for value in taken.intersection(node.reads):
                    depending[value].append(node.result)
                if original or not node.reads or (node.result not in stored and _is_cheap(node, free_per_row)):
                    cheap[node.result] = node.body[0]
                elif node.result not in stored and readers[node.result] <= 1:
                    nearby[node.result] = node.body[0]
        elif node.reads:
            nearby.clear()
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _copied(node: Loop) -> Value | None:
    """The value that a loop only copies, as when one transposing copy has undone another."""
    source = node.body[0]
    plain = node.action is STORE and type(source) is View and source.value is not POSITION
    return (
        source.value
        if plain and isinstance(source, View) and source.value.size == node.size and layout.is_sequential(source)
        else None
    )


def _is_cheap(node: Loop, free_per_row: bool) -> bool:
    """Little arithmetic, on operands that take hardly more memory than the result would."""
    assert node.result is not None
    steps = {part for part in loops.subexpressions(node.body[0]) if type(part) is Apply or type(part) is Gather}
    lookups = [step for step in steps if type(step) is Gather and _is_in_small_table(step, node.result)]
    steps.difference_update(*map(loops.subexpressions, lookups))
    if free_per_row and any(map(_is_per_row, steps)):  # then what is the same for all rows is free too
        steps = {step for step in steps if _varying_views(step) and not _is_per_row(step)}
    if len(steps) > _CHEAP_STEPS or any(type(step) is not Apply or step.op not in CHEAP_OPS for step in steps):
        return False
    touched = sum(layout.distinct(view) * view.dtype.itemsize for view in set(node.loads) if view.value is not POSITION)
    return 2 * hint(touched) <= 3 * hint(node.result.nbytes)


def _varying_views(expr: Expr) -> list[View]:
    parts = (part.source if type(part) is Gather else part for part in loops.subexpressions(expr))
    return [part for part in parts if type(part) is View and part.shape]


def _is_per_row(expr: Expr) -> bool:
    views = _varying_views(expr)
    return bool(views) and all(view.strides[-1] == 0 and hint(view.shape[-1]) >= _LONG_ROW for view in views)


def _substitute(node: Loop, cheap: dict[Value, Expr], nearby: dict[Value, Expr]) -> Loop:
    candidates = Counter(view for view in node.loads if view.value in cheap or view.value in nearby)
    if not candidates:
        return node
    cuts, room = node.cuts(), _LARGEST_BODY - sum(map(_tree_size, node.body))
    chosen: dict[View, Expr] = {}
    for view, uses in candidates.items():
        definition = cheap.get(view.value) or nearby[view.value]
        needed = set(cuts)
        try:
            body = _read_through(definition, view, needed)
        except _NotAffine:
            continue
        repeats = layout.distinct(view) != node.size and not isinstance(node.action, Assert)
        if repeats and (_is_strided(body) if view.value in cheap else not _is_row_lookup(body)):
            continue  # a broadcast would repeat the work
        growth = uses * (_tree_size(body) - 1)
        if growth <= room and loops.nests(needed):
            chosen[view], cuts, room = body, needed, room - growth
    bodies = tuple(loops.rewrite(expr, lambda view: chosen.get(view, view), lambda view: view) for expr in node.body)
    return Loop(node.action, node.size, bodies, node.result, node.where)


def _is_in_small_table(lookup: Gather, result: Value) -> bool:
    return 2 * hint(lookup.source.value.nbytes) <= hint(result.nbytes) and _is_row_lookup(lookup)


def _is_strided(body: Expr) -> bool:
    views = (part for part in loops.subexpressions(body) if type(part) is View and part.value is not POSITION)
    return any(view.shape and view.strides[-1] not in (0, 1) for view in views)


def _is_row_lookup(body: Expr) -> bool:
    """Whether it only reads a table, at a place that changes between rows. That costs what any load does."""
    if type(body) is not Gather:
        return False
    views = [part.source if type(part) is Gather else part for part in loops.subexpressions(body.shift)]
    return not any(type(view) is View and view.shape and view.strides[-1] for view in views)


def _read_through(definition: Expr, access: View, cuts: set[int]) -> Expr:
    """What `access` reads of the value that `definition` computes. Adds the axes that this needs to `cuts`."""
    same_walk = layout.is_sequential(access)

    def composed(view: View) -> View:
        result = view if same_walk or not view.shape else layout.compose(view, access)
        if result is None:
            raise _NotAffine
        cuts.update(loops.cuts_of(result))
        return loops.uniform_or(result)

    return loops.rewrite(definition, composed, composed)


def _tree_size(expr: Expr) -> int:
    return sum(1 for _ in loops.subexpressions(expr))
