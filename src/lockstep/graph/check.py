"""Catches a pass that leaves a reader without its value, which would otherwise read whatever is in memory."""

from __future__ import annotations

from lockstep.graph.ir import Graph


def checked(before: Graph, after: Graph) -> Graph:
    """`after`, if every value that either graph defines is defined in it before it is read."""
    if after.nodes != before.nodes:
        missing = {value for graph in (before, after) for node in graph.nodes for value in node.defines}
        for node in after.nodes:
            if not missing.isdisjoint(node.reads):
                raise AssertionError(f"a pass removed or delayed a value that is read at {node.where}")
            missing.difference_update(node.defines)
        if not missing.isdisjoint(after.escaping):
            raise AssertionError("a pass removed a result")
    return after
