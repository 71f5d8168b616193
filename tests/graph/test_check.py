from dataclasses import replace

import pytest
import torch

from lockstep.errors import Location
from lockstep.graph.check import checked
from lockstep.graph.ir import Graph, Op
from lockstep.graph.layout import new_dense

X, Y, Z = (new_dense(torch.float32, (2,)) for _ in range(3))
FIRST, SECOND, DIRECT = (
    Op(torch.ops.aten.neg.default, (source,), {}, (result,), (), Location("step.py", 1))
    for source, result in ((X, Y), (Y, Z), (X, Z))
)
GRAPH = Graph((X.value,), (), {}, (FIRST, SECOND), {}, (Z,))


@pytest.mark.parametrize("nodes", [(SECOND,), (SECOND, FIRST), (FIRST,)])
def test_a_lost_or_late_value_is_caught(nodes):
    with pytest.raises(AssertionError, match="a pass removed"):
        checked(GRAPH, replace(GRAPH, nodes=nodes))


def test_a_value_may_go_with_its_readers():
    assert checked(GRAPH, replace(GRAPH, nodes=(DIRECT,))).nodes == (DIRECT,)
