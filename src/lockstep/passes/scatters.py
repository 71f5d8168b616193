"""Lets scatters work in the memory that is already there."""

from __future__ import annotations

from dataclasses import replace

from lockstep.graph import layout, uses
from lockstep.graph.ir import Graph, Node, Value, View
from lockstep.graph.loops import POSITION, STORE, Apply, Const, Expr, Loop, Scatter, taken_values


def scatter_in_place(graph: Graph) -> Graph:
    """Turns `x + scatter_add(zeros)` into `scatter_add(x)`, and drops the copy of a base that nothing else reads.

    The first is for the gradient of a tied embedding, which then needs no dense table of zeros. In a user's own sum,
    such as a running count, each term could be lost in rounding against `x`.
    """
    readers = uses.readers(graph.nodes)
    shared = graph.given | graph.escaping | {POSITION}
    taken, producers = taken_values(graph), dict[Value, Loop]()

    def only_use(expr: Expr) -> Value | None:
        if type(expr) is not View or expr.value in shared or not layout.is_sequential(expr):
            return None
        return expr.value if len(set(readers[expr.value])) == 1 else None

    def stored(value: Value) -> Expr | None:
        return producers[value].body[0] if value in producers and producers[value].action is STORE else None

    def onto(scatter: Loop, base: Value, result: Value | None) -> Loop:
        assert isinstance(scatter.action, Scatter)
        action = replace(scatter.action, target=scatter.action.target._replace(value=base))
        return Loop(action, scatter.size, scatter.body, result, scatter.where)

    def adds_to_zeros(value: Value) -> bool:
        action = producers[value].action if value in producers else None
        if not isinstance(action, Scatter) or not action.regroups:
            return False
        if not taken.isdisjoint(view.value for view in producers[value].loads):
            return False
        return stored(action.target.value) == Const.of(0, action.target.dtype)

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Loop) and node.result is not None:
            body = node.body[0]
            if isinstance(node.action, Scatter):
                copied = stored(node.action.target.value)
                if copied is not None and (base := only_use(copied)):
                    node = onto(node, base, node.result)
            elif node.action is STORE and type(body) is Apply and body.op == "add":
                left, right = map(only_use, body.args)
                for dense, sparse in ((left, right), (right, left)):
                    if dense and sparse and dense is not sparse and adds_to_zeros(sparse):
                        node = onto(producers[sparse], dense, node.result)
                        break
            producers[node.defines[0]] = node
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
