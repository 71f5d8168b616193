"""Cuts a program for a GPU into the stages that are captured as CUDA graphs. The plan is data, and needs no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from itertools import accumulate
from typing import NamedTuple

import torch

from lockstep import properties
from lockstep.fuse.commit import overwrites
from lockstep.fuse.ir import Launch
from lockstep.graph import run, schema
from lockstep.graph.gpu import Batch, HostOp, Philox
from lockstep.graph.ir import Graph, Node, Op, Scalar, Value
from lockstep.plan.check import verify_plan
from lockstep.plan.memory import Plan, Region, plan_memory

Launches = tuple[Launch | Philox, ...]
Step = Launches | Op

_CARRIED_BYTES = 1 << 12


class End(Enum):
    """Why a stage ends where it does."""

    COMMIT = "inputs are written next, so the checks must have passed"
    ASSERT = "the next call could assert on the device, so the checks must have passed"
    DRAW = "the next mask follows a library's draw, whose length only the generator knows"
    UNCAPTURED = "this call or the next can't be captured"
    LAST = "the program ends"


class Stage(NamedTuple):
    steps: tuple[Step, ...]
    captured: bool  # if not, it is one library call
    waits: bool  # the host then waits, and reads the status and the small results that belong on the host
    end: End


@dataclass(frozen=True, slots=True)
class ReplayPlan:
    """Positions count the inputs, the outputs, and then the new contents of the host's inputs."""

    memory: Plan
    stages: tuple[Stage, ...]
    values: tuple[Value, ...]  # for each position
    homes: tuple[int, ...]  # for each position, that of the caller's tensor
    written: set[int]
    static: set[int]  # library calls use these, so a graph is captured for their addresses
    carried: set[int]  # small and on the host: they travel in the frame
    uploaded: set[int]  # the host's others, which are copied to or from the arena
    pool_bytes: int  # the most that library calls' results take at once


def host_updates_as_outputs(graph: Graph, on_host: Sequence[Value]) -> Graph:
    """A host's input is written by the host, so the device may compute its new contents before the commit point."""
    moved = {target: graph.updates[target] for target in on_host if target in graph.updates}
    updates = {target: final for target, final in graph.updates.items() if target not in moved}
    return replace(graph, updates=updates, outputs=(*graph.outputs, *(final.flat() for final in moved.values())))


def writes_in_place(node: Node) -> bool:
    """A matrix product is told where to put its result."""
    if type(node) is not Op or not can_capture(node):
        return False
    return node.op in properties.MATRIX_PRODUCT and node.op is node.op.overloadpacket.default


def can_capture(node: Op) -> bool:
    if isinstance(node, HostOp) or run.is_foreign(node) or node.op in properties.SYNCHRONISES:
        return False
    return not any(type(part) is Scalar for part in node.operands)


def plan_replay(graph: Graph, device: torch.device) -> ReplayPlan:
    """The inputs and outputs of `graph` name their devices."""
    on_host = [value for value in graph.tensors if value.device != device]
    places = {value: position for position, value in enumerate(graph.tensors)}
    visible = len(graph.tensors) + len(graph.outputs)
    homes = (*range(visible), *(places[value] for value in on_host if value in graph.updates))
    graph = host_updates_as_outputs(graph, on_host)
    memory = plan_memory(graph, {node for node in graph.nodes if writes_in_place(node)})
    verify_plan(replace(graph, nodes=tuple(node for node in graph.nodes if not isinstance(node, Batch))), memory)
    values = (*graph.tensors, *(view.value for view in graph.outputs))
    hosted = {position for position, home in enumerate(homes) if values[home].device != device}
    carried = {position for position in hosted if values[position].nbytes <= _CARRIED_BYTES}
    written = {*(places[value] for value in graph.updates), *range(len(graph.tensors), len(values))}
    stages = tuple(_stages(graph, {values[position] for position in carried & written}))
    captured = [step for stage in stages if stage.captured for step in stage.steps if isinstance(step, Op)]
    used = {memory.places[view.value] for node in captured for view in node.views}
    static = {place.where for place in used if place.region is Region.TENSOR} - hosted
    return ReplayPlan(
        memory, stages, values, homes, written, static, carried, hosted - carried, _pool_bytes(graph, memory)
    )


def _steps(nodes: Sequence[Node]) -> list[Step]:
    steps: list[Step] = []
    for node in nodes:
        if isinstance(node, Batch):
            steps[-node.count :] = [tuple(step[0] for step in steps[-node.count :] if isinstance(step, tuple))]
        elif isinstance(node, Op):
            steps.append(node)
        else:
            assert isinstance(node, Launch | Philox)
            steps.append((node,))
    return steps


def _stages(graph: Graph, carried_home: set[Value]) -> Iterator[Stage]:
    finals = overwrites(graph).keys()
    steps: list[Step] = []
    unchecked = unread = drawn = False
    for step in _steps(graph.nodes):
        nodes: Sequence[Node] = step if isinstance(step, tuple) else (step,)
        defined = {value for node in nodes for value in node.defines}
        end = None
        if steps and not (_captured(step) and _captured(steps[-1])):
            end = End.UNCAPTURED
        elif unchecked and not finals.isdisjoint(defined):
            end = End.COMMIT
        elif unchecked and isinstance(step, Op) and _may_assert(step):
            end = End.ASSERT
        elif drawn and any(isinstance(node, Philox) for node in nodes):
            end = End.DRAW
        if end is not None:
            waits = unchecked and end is not End.DRAW
            yield Stage(tuple(steps), _captured(steps[0]), waits, end)
            steps, drawn, unchecked, unread = [], False, unchecked and not waits, unread and not waits
        steps.append(step)
        unchecked |= any(isinstance(node, Launch) and bool(node.failures) for node in nodes)
        unread |= not carried_home.isdisjoint(defined)
        drawn |= isinstance(step, Op) and schema.draws_random_numbers(step.op)
    if steps:
        yield Stage(tuple(steps), _captured(steps[0]), unchecked or unread, End.LAST)


def _captured(step: Step) -> bool:
    return not isinstance(step, Op) or can_capture(step)


def _may_assert(node: Op) -> bool:
    """After a failed check, a call may get arguments that eager would never have given it."""
    indexed = any(value.dtype in (torch.int32, torch.int64) for value in node.reads)
    return node.op in properties.ASSERTS or (
        indexed and node.op not in properties.ATTENTION
    )  # whose integers are seeds


def _pool_bytes(graph: Graph, memory: Plan) -> int:
    changes, seen = [0] * (len(graph.nodes) + 1), set()
    for position, node in enumerate(graph.nodes):
        for value in node.defines:
            place = memory.places[value]
            if place.region is Region.RETURNED and place not in seen:
                seen.add(place)
                changes[position] += value.nbytes
                changes[memory.last_uses[place.where] + 1] -= value.nbytes
    return max(accumulate(changes))


def replay_text(replay: ReplayPlan) -> str:
    lines = [f"library results: {replay.pool_bytes} bytes", f"static tensors: {len(replay.static)}"]
    for number, (steps, captured, waits, end) in enumerate(replay.stages):
        calls = [step for step in steps if isinstance(step, Op)]
        work = f"{len(steps) - len(calls)} launches, {len(calls)} library calls" if captured else f"{calls[0].op} alone"
        lines.append(f"stage {number}: {work}{', then waits' if waits else ''}  # {end.value}")
    return "\n".join(lines)
