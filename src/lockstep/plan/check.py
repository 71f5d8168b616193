"""Verifies a memory plan by following what each place holds, and marks the memory that holds nothing."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

from lockstep.errors import Location
from lockstep.fuse.commit import commit_point, overwrites
from lockstep.fuse.ir import Launch
from lockstep.graph.check import Malformed, SizeOf
from lockstep.graph.ir import Graph, Node, Value
from lockstep.graph.loops import takes
from lockstep.graph.sizes import hint
from lockstep.plan.memory import Place, Plan, Region


def verify_plan(graph: Graph, plan: Plan, size_of: SizeOf = hint) -> None:
    """Each value is still in its place when it is read, and no input is written for good before the commit point.

    No node touches memory that another in its wave writes.
    """
    memory, commit, written = _Memory(plan, size_of), commit_point(graph.nodes), overwrites(graph)
    saved = [value for node in graph.undo.values() for value in node.reads if value not in graph.updates]
    for value in graph.given:
        memory.put(value)
    wave_reads, wave_defines = set[Value](), set[Value]()
    for position, node in enumerate(graph.nodes):
        reads, changed = node.reads, list(node.defines)
        memory.require(node, [value for value in reads if value in memory.seen])
        for value in reads:
            if value not in memory.seen:  # it holds anything, but it has its place
                changed += memory.put(value)
        for result, base in takes(node).items():
            if plan.places[result] != plan.places[base]:
                raise Malformed(f"a result at {node.where} is not in the place of the operand that it changes")
        for value in node.defines:
            if value in written and position < commit and value not in graph.undo:
                raise Malformed(f"an input is written at {node.where}, before the commit point")
            for lost in memory.put(value):
                changed.append(lost)
                if lost in node.defines or (lost in reads and not _may_replace(node, value, lost, plan)):
                    raise Malformed(f"a result at {node.where} overlaps another of its node's values")
        if not wave_reads.isdisjoint(changed) or not wave_defines.isdisjoint((*reads, *changed)):
            raise Malformed(f"a node at {node.where} shares memory with another that runs at the same time")
        if node in plan.with_next:
            wave_reads.update(reads)
            wave_defines.update(node.defines)
        else:
            wave_reads, wave_defines = set(), set()
        if position == commit - 1:
            memory.require(node, [value for value in saved if value in memory.seen])
    if any(value in memory.seen and value not in memory.held for value in graph.escaping):
        raise Malformed("a result has been overwritten")


def _may_replace(node: Node, result: Value, operand: Value, plan: Plan) -> bool:
    allowed = takes(node).get(result) is operand
    allowed = allowed or (isinstance(node, Launch) and operand in node.may_overwrite.get(result, ()))
    return allowed and plan.places[result] == plan.places[operand]


class _Memory:
    def __init__(self, plan: Plan, size_of: SizeOf) -> None:
        self.places, self.size_of, self.arena_bytes = plan.places, size_of, size_of(plan.arena_bytes)
        self.seen: set[Value] = set()
        self.held: set[Value] = set()
        self._outside: dict[Place, Value] = {}
        self._starts: list[int] = []
        self._blocks: list[tuple[int, Value]] = []  # in the arena, in order: the end of each, and what it holds

    def require(self, node: Node, values: list[Value]) -> None:
        if not self.held.issuperset(values):
            raise Malformed(f"a value has been overwritten before it is read at {node.where}")

    def put(self, value: Value) -> list[Value]:
        """Returns the values that this one overwrites."""
        place = self.places[value]
        if place.region is Region.ARENA:
            lost = self._put_in_arena(value, self.size_of(place.where), self.size_of(value.nbytes))
        else:
            lost = [self._outside[place]] if place in self._outside else []
            self._outside[place] = value
        self.held.difference_update(lost)
        self.held.add(value)
        self.seen.add(value)
        return [each for each in lost if each is not value]  # chunks define a value a part at a time

    def _put_in_arena(self, value: Value, start: int, size: int) -> list[Value]:
        if start < 0 or start + size > self.arena_bytes:
            raise Malformed(f"bytes {start} to {start + size} are planned in an arena of {self.arena_bytes}")
        if not size:
            return []
        first, end = bisect_left(self._starts, start), bisect_left(self._starts, start + size)
        first -= first > 0 and self._blocks[first - 1][0] > start
        lost = [held for _, held in self._blocks[first:end]]
        self._starts[first:end], self._blocks[first:end] = [start], [(start + size, value)]
        return lost


@dataclass(frozen=True, slots=True, eq=False)
class Poison:
    """Fills bytes of the arena with NaN, so that a kernel which reads them by mistake gives itself away."""

    offset: int
    size: int
    where: Location
    reads: tuple[Value, ...] = ()
    defines: tuple[Value, ...] = ()


def with_poison(graph: Graph, plan: Plan) -> list[Node]:
    """The graph's nodes, with the arena poisoned at the start, and each block again when it is given back."""
    nodes: list[Node] = [Poison(0, plan.arena_bytes, node.where) for node in graph.nodes[:1] if plan.arena_bytes]
    for position, node in enumerate(graph.nodes):
        nodes.append(node)
        nodes += [Poison(plan.places[v].where, v.nbytes, node.where) for v in plan.freed.get(position, ())]
    return nodes
