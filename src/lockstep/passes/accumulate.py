"""Makes a sum of two products, such as the gradient of a shared weight, one product that adds to the other."""

from __future__ import annotations

from dataclasses import replace

from lockstep.graph import layout, uses
from lockstep.graph.ir import Graph, Node, Value, View
from lockstep.graph.loops import STORE, Apply, Expr, Loop, Matmul, taken_values


def accumulate_products(graph: Graph) -> Graph:
    readers = uses.readers(graph.nodes)
    escaping, taken, products = graph.escaping, taken_values(graph), dict[Value, Matmul]()

    def only_use(expr: Expr) -> Matmul | None:
        alone = type(expr) is View and expr.value not in escaping and len(readers[expr.value]) == 1
        return products.get(expr.value) if alone and isinstance(expr, View) and layout.is_sequential(expr) else None

    nodes: list[Node] = []
    for node in graph.nodes:
        body = node.body[0] if isinstance(node, Loop) and node.action is STORE else None
        if type(body) is Apply and body.op == "add":
            total, added = map(only_use, body.args)
            if total and added and added.onto is None and taken.isdisjoint(added.reads):
                node = replace(added, out=added.out._replace(value=node.defines[0]), onto=total.out.value)
        if isinstance(node, Matmul) and layout.covers(node.out):
            products[node.out.value] = node
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
