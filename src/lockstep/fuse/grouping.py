"""Decides which loops share a kernel, in one pass over the graph.

Loops of one size share a kernel when each reads the others' results at its own count, or reads a row's result from
within that row. Each group has a place in the order. A group that nothing outside it reads yet can move down to join
a later loop, and a loop can move up to an earlier group if its other operands are ready by then. So no cycle can form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from lockstep.graph import layout, loops
from lockstep.graph.ir import Measure, Node, Value, View
from lockstep.graph.loops import Assert, Loop, ReduceColumns, ReduceRows, Scatter, Store
from lockstep.graph.sizes import hint

_MOST_LOOPS = 24  # bounds the registers that a kernel needs and the time to compile it


class Extent(Enum):
    """How much of a kernel's space has one element of a value."""

    ELEMENT = auto()
    ROW = auto()


@dataclass(slots=True, eq=False)
class Group:
    nodes: list[Node]
    place: float
    stretch: int = 0  # which run of loops between library calls it lies in
    size: int = 0  # 0 for a node that fuses with nothing
    width: int | None = None
    bands: int | None = None
    cuts: set[int] = field(default_factory=set)
    local: dict[Value, Extent] = field(default_factory=dict)  # results that the kernel itself can read
    row_loops: set[Node] = field(default_factory=set)
    ready: float = -1  # the latest place of a group that it reads
    fixed: bool = False
    merged_into: Group | None = None


def group(nodes: Sequence[Node], commit: int, writes: Container[Value] = ()) -> list[Group]:
    """Groups in a valid order. No node from position `commit` on is moved before it, and none before a `Measure`.

    No check is moved past a scatter that defines one of `writes`, and no reader of a value past a scatter into it.
    """
    state = _Grouping()
    for place, node in enumerate(nodes):
        if place == commit or isinstance(node, Measure):
            state.earliest = place
        if place == commit or any(value in writes for value in loops.takes(node)):
            _fix(state.checks)
        state.add(node, place)
    return sorted((each for each in state.groups if each.merged_into is None), key=lambda each: each.place)


class _Grouping:
    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.producer: dict[Value, Group] = {}
        self.last_reader: dict[Value, Group] = {}
        self.readers: dict[Value, list[Group]] = defaultdict(list)
        self.checks: list[Group] = []
        self.stretch = 0
        self.earliest = -1

    def add(self, node: Node, place: int) -> None:
        producers = list(dict.fromkeys(_current(self.producer[v]) for v in node.reads if v in self.producer))
        home = Group([node], place, self.stretch)
        self.groups.append(home)
        if isinstance(node, Loop) and not isinstance(node.action, Scatter):
            _start(home, node)
            home = self._join(node, home, producers)
            for view in node.loads:
                if node.size != 1 and layout.is_sequential(view):
                    self.last_reader[view.value] = home
        elif not isinstance(node, Loop) and node.reads:
            self.stretch += 1
        for producer in producers:
            if _current(producer) is not home:
                producer.fixed = True
                home.ready = max(home.ready, producer.place)
        for value in node.defines:
            self.producer[value] = home
        for value in loops.takes(node).values():
            _fix(self.readers[value])
        for value in node.reads:
            self.readers[value].append(home)
        if isinstance(node, Loop) and isinstance(node.action, Assert):
            self.checks.append(home)

    def _join(self, node: Loop, home: Group, producers: list[Group]) -> Group:
        siblings = [
            _current(self.last_reader[view.value])
            for view in node.loads
            if view.value in self.last_reader and layout.is_sequential(view)
        ]
        candidates = sorted(producers, key=lambda each: -each.place) + siblings
        reduces = isinstance(node.action, ReduceRows | ReduceColumns)
        for other in dict.fromkeys(candidates):
            if other.merged_into is not None or other is home or len(other.nodes) + len(home.nodes) > _MOST_LOOPS:
                continue
            if other.stretch != self.stretch and not reduces and (other.fixed or other not in producers):
                continue  # its result would be held in memory across the library calls in between
            by_row = len(home.nodes) == 1 and self._fits_by_row(node, other)
            outside = [each for each in producers if each is not other and _current(each) is not home]
            if (by_row or self._fits(node, home, other)) and self._make_room(home, other, outside):
                if by_row:
                    _become_row_loop(home, node, other)
                home = _merge(home, other)
                if by_row:
                    break
        return home

    def _inside(self, views: list[View], other: Group) -> list[View]:
        return [view for view in views if view.value in self.producer and _current(self.producer[view.value]) is other]

    def _fits(self, node: Loop, home: Group, other: Group) -> bool:
        if other.size != home.size or self._inside(node.gathers, other):
            return False
        if any(
            ours and theirs and ours != theirs
            for ours, theirs in ((home.width, other.width), (home.bands, other.bands))
        ):
            return False
        for view in self._inside(node.loads, other):
            extent = other.local.get(view.value)
            if not (layout.is_sequential(view) if extent is Extent.ELEMENT else extent and _is_own_row(view, other)):
                return False
        return loops.nests(home.cuts | other.cuts)

    def _fits_by_row(self, node: Loop, other: Group) -> bool:
        if not other.width or node.size * other.width != other.size or not isinstance(node.action, Store | Assert):
            return False
        inside = self._inside(node.loads, other)
        if not inside or self._inside(node.gathers, other):
            return False
        aligned = all(other.local.get(view.value) is Extent.ROW and layout.is_sequential(view) for view in inside)
        return aligned and loops.nests(other.cuts | {cut * other.width for cut in node.cuts()})

    def _make_room(self, home: Group, other: Group, outside: list[Group]) -> bool:
        """Whether the merged group has a valid place, if need be after moving smaller groups up out of its way."""
        if home.fixed and other.fixed:
            return False
        if not home.fixed and not other.fixed:
            return True
        anchor, moving = (home, other) if home.fixed else (other, home)
        late = [each for each in outside if each.place >= anchor.place]
        if anchor.place < self.earliest or moving.ready >= anchor.place:
            return False
        if not all(0 < hint(each.size) < hint(anchor.size) and each.ready < anchor.place for each in late):
            return False
        for each in late:
            each.place = (max(each.ready, anchor.place - 1) + anchor.place) / 2
        return True


def _current(group: Group) -> Group:
    while group.merged_into is not None:
        group = group.merged_into
    return group


def _fix(groups: list[Group]) -> None:
    """Keep `groups` from moving down, and empty the list."""
    while groups:
        _current(groups.pop()).fixed = True


def _start(home: Group, node: Loop) -> None:
    home.size, home.cuts = node.size, node.cuts()
    match node.action:
        case Store():
            home.local = dict.fromkeys(node.defines, Extent.ELEMENT)
        case ReduceRows(_, width):
            home.width, home.local = width, dict.fromkeys(node.defines, Extent.ROW)
        case ReduceColumns(_, width, bands):
            home.width, home.bands = width, bands


def _is_own_row(view: View, group: Group) -> bool:
    rows = view.value.size
    return not view.shape if rows == 1 else view[1:] == ((rows, group.width), (1, 0), 0)


def _become_row_loop(home: Group, node: Loop, host: Group) -> None:
    assert host.width
    home.cuts = {cut * host.width for cut in home.cuts}
    home.local = dict.fromkeys(node.defines, Extent.ROW)
    home.row_loops.add(node)


def _merge(home: Group, other: Group) -> Group:
    if not other.fixed:
        other.place, other.stretch, other.fixed = home.place, home.stretch, home.fixed
    other.nodes += home.nodes
    other.width, other.bands = other.width or home.width, other.bands or home.bands
    other.cuts |= home.cuts
    other.local |= home.local
    other.row_loops |= home.row_loops
    other.ready = max(other.ready, home.ready)
    home.merged_into = other
    return other
