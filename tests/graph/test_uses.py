"""Use-def queries and renaming, on graphs that are built by hand."""

import torch

from lockstep.errors import Location
from lockstep.graph import uses
from lockstep.graph.ir import Graph, Op, Scalar, Value
from lockstep.graph.loops import Apply, Gather, Loop, Scatter

HERE = Location("uses.py", 1)


def values(count):
    return [Value(torch.float32, 4) for _ in range(count)]


def add(left, right, result):
    return Op(torch.ops.aten.add.Tensor, (left.flat(),), {"other": Scalar(right)}, (result.flat(),), (), HERE)


def test_queries_follow_the_order_of_the_nodes():
    x, y, z = values(3)
    first, second = nodes = add(x, x, y), add(y, x, z)
    assert uses.definers(nodes) == {y: first, z: second}
    assert uses.readers(nodes) == {x: [first, first, second], y: [second]}
    assert uses.last_reads(nodes) == {x: 1, y: 1}
    assert uses.last_uses(nodes) == {x: 1, y: 1, z: 1}


def test_renaming_reaches_every_value_of_a_graph_and_leaves_the_original():
    old, new = values(6), values(6)

    def graph_on(x, y, table, count, base, result):
        body = Apply("neg", torch.float32, (Gather(table.flat(), y.flat()),))
        scatter = Loop(Scatter("add", base.flat()), 4, (body, x.flat()), result, HERE)
        return Graph((x, table, base), (count,), {}, (add(x, count, y), scatter), {base: result}, (y.flat(),))

    def contents(graph):
        return graph.tensors, graph.numbers, graph.updates, graph.outputs, [(n.reads, n.defines) for n in graph.nodes]

    original = graph_on(*old)
    assert contents(uses.renamed(original, dict(zip(old, new, strict=True)).get)) == contents(graph_on(*new))
    assert contents(original) == contents(graph_on(*old))


def test_only_a_reader_is_copied_to_read_other_values():
    x, y, z, other = values(4)
    node = add(x, y, z)
    assert uses.with_values(node, {other: x}) is node
    assert uses.with_values(node, {y: other}).reads == [x, other]
