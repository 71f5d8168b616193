"""Places each value of a fused graph: in an input, an output, the arena, or a tensor that a library call returned."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from lockstep.fuse.ir import Launch
from lockstep.graph import uses
from lockstep.graph.ir import Graph, Node, Op, Value
from lockstep.graph.loops import Matmul
from lockstep.graph.sizes import measured
from lockstep.plan.allocator import Allocator, DeferredAllocator, padded


class Region(Enum):
    ARENA = auto()
    TENSOR = auto()  # the inputs, followed by the outputs
    NUMBER = auto()
    CONSTANT = auto()
    RETURNED = auto()


class Place(NamedTuple):
    """`where` is an offset in bytes in the arena or among the constants, and otherwise a position."""

    region: Region
    where: int


@dataclass(frozen=True, slots=True)
class Plan:
    places: dict[Value, Place]
    numbers: int
    arena_bytes: int
    constant_bytes: int
    last_uses: list[int]  # for each returned tensor, the position of the last node that needs it
    freed: dict[int, list[Value]]  # by a node's position, the values whose blocks in the arena are free after it
    with_next: Container[Node] = ()  # the nodes that may run at the same time as the next


def plan_memory(
    graph: Graph,
    told_where: Container[Node] = (),
    deferred: DeferredAllocator | None = None,
    with_next: Container[Node] = (),
) -> Plan:
    """The library calls in `told_where` write their results to planned memory. Varying sizes need `deferred`.

    What one node of a wave uses is given to no other value until the wave has ended.
    """
    places = {
        value: Place(Region.TENSOR, n) for n, value in enumerate((*graph.tensors, *(v.value for v in graph.outputs)))
    }
    places |= {final: places[target] for target, final in graph.updates.items()}
    places |= {value: Place(Region.NUMBER, n) for n, value in enumerate(graph.numbers)}
    constant_bytes = 0
    for value in graph.constants:
        places[value] = Place(Region.CONSTANT, constant_bytes)
        constant_bytes += padded(value.nbytes)
    for node in reversed(graph.nodes):  # what is scattered into an output is built there from the start
        if isinstance(node, Launch | Matmul):
            places |= {base: places[result] for result, base in node.takes.items() if result in places}

    last_use = uses.last_uses(graph.nodes)
    last_use |= {value: len(graph.nodes) for node in graph.undo.values() for value in node.reads}
    fixed, arena, last_uses = set(places), deferred or Allocator(), list[int]()
    freed: dict[int, list[Value]] = {}
    in_wave, dead = set[Value](), list[Value]()
    for position, node in enumerate(graph.nodes):
        used = [value for value in dict.fromkeys((*node.reads, *node.defines)) if value not in fixed]
        dying = {value: None for value in used if last_use[value] == position}
        returned = (
            {view.value for view in node.results if view} if isinstance(node, Op) and node not in told_where else ()
        )
        for value in used:
            if value in places:
                continue
            donors = [node.takes[value]] if isinstance(node, Launch | Matmul) and value in node.takes else []
            donors += node.may_overwrite.get(value, ()) if isinstance(node, Launch) else ()
            donor = next((each for each in donors if each in dying and each not in in_wave), None)
            if donor is not None:
                places[value] = places[donor]
                del dying[donor]
            elif value in returned and not measured(value.size):  # which would have less room than is planned
                places[value] = Place(Region.RETURNED, len(last_uses))
                last_uses.append(position)
            else:
                places[value] = Place(Region.ARENA, arena.take(value.nbytes))
        dead += dying
        if node in with_next:
            in_wave.update(used)
            continue
        for value in dead:
            region, index = places[value]
            if region is Region.ARENA:
                arena.give_back(index, value.nbytes)
                freed.setdefault(position, []).append(value)
            else:
                last_uses[index] = position
        in_wave, dead = set(), []
    return Plan(places, len(graph.numbers), arena.size, constant_bytes, last_uses, freed, with_next)
