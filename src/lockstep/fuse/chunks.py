"""Takes the logits from their product, through the loss, to their gradient's products a few hundred rows at a time.

Only one chunk of them is then ever in memory. Smaller chunks would fit a cache, but each reads the whole weight again.
This runs when a shape is linked, and is not in the list of passes, because the number of chunks depends on the call's
sizes. The nodes for all the chunks define the same values, a part each, so no pass could follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from lockstep.fuse.commit import overwrites
from lockstep.fuse.ir import Instruction, Kernel, Launch
from lockstep.graph import uses
from lockstep.graph.ir import Graph, Live, Node, Value, View
from lockstep.graph.loops import Matmul
from lockstep.graph.sizes import Size, hint, variable

_FEWEST_ROWS = 512
_FEWEST_ELEMENTS = 1 << 22

# How many of a chunk's rows are live, from how many are in all, its first row and its height.
_STEPS = (
    Instruction("load", torch.int64, (), 0, (0,)),
    Instruction("size", torch.int64, (), 0),
    Instruction("sub", torch.int64, (0, 1)),
    Instruction("const", torch.int64, detail="0"),
    Instruction("max", torch.int64, (2, 3)),
    Instruction("size", torch.int64, (), 1),
    Instruction("min", torch.int64, (4, 5)),
    Instruction("store", torch.int64, (6,), 1, (0,)),
)
_COUNT = Kernel((), (), sizes=2, buffers=2, body=_STEPS, serial=False)


def chunk_counts(graph: Graph, size_of: Callable[[int], int] = hint) -> tuple[int, ...]:
    """How many chunks each product's live rows would make in a call with these sizes."""
    counts = [(size_of(live.rows), _rows_in_chunk(live)) for _, live in _makers(graph)]
    return tuple([-(-rows // height) if rows >= 2 * height else 1 for rows, height in counts])


def in_chunks(graph: Graph, counts: Sequence[int]) -> Graph:
    for (maker, live), count in zip(_makers(graph), counts, strict=True):
        if count > 1:
            graph = _chunked(graph, maker, live, count) or graph
    return graph


def _makers(graph: Graph) -> list[tuple[Matmul, Live]]:
    return [(node, node.live) for node in graph.nodes if type(node) is Matmul and node.live and not node.live.summed]


def _rows_in_chunk(live: Live) -> int:
    return max(_FEWEST_ROWS, _FEWEST_ELEMENTS // hint(live.width))


def _chain(graph: Graph, maker: Matmul, live: Live) -> tuple[list[Launch | Matmul], set[Value]] | None:
    """The nodes that touch a product's result or what kernels make of it, and those values. Products end the chain."""
    members: list[Launch | Matmul] = [maker]
    local = {maker.out.value}
    for node in graph.nodes:
        if local.isdisjoint(node.reads):
            continue
        if not isinstance(node, Launch | Matmul) or not node.live or node.live.length is not live.length:
            return None
        members.append(node)
        if isinstance(node, Launch):
            if node.live.width != live.width or _pitches(node) is None:
                return None
            local.update(value for value in node.defines if value.size == maker.out.value.size)
    return (members, local) if len(members) > 1 and local.isdisjoint(graph.escaping) else None


def _chunked(graph: Graph, maker: Matmul, live: Live, count: int) -> Graph | None:
    chain = _chain(graph, maker, live) if maker in graph.nodes else None
    if chain is None:
        return None
    (members, local), rows = chain, _rows_in_chunk(live)
    starts = range(0, count * rows, rows)
    # They all move next to the second, which may have had to wait for the labels.
    first, second = (graph.nodes.index(node) for node in members[:2])
    passed = {value for node in graph.nodes[first:second] for value in node.defines}
    by_row = {v for node in members if isinstance(node, Launch) for v in node.defines if v.size == live.rows}
    later = {value for node in graph.nodes[second:] for value in node.defines} - local - by_row
    finals = overwrites(graph).keys()
    if not finals.isdisjoint(passed.union(*(node.defines for node in members))):
        return None
    if any(not later.isdisjoint(node.reads) for node in members):
        return None
    if any(type(node.bands) is Size or 0 < node.bands < count for node in members if isinstance(node, Launch)):
        return None
    nodes: list[Node] = []
    for number, start in enumerate(starts):
        part = Live(Value(torch.int64, 1), _rest(live.rows, start, rows) if start == starts[-1] else rows, live.width)
        small = {value: Value(value.dtype, rows * live.width) for value in local}
        nodes.append(_count(maker, live, part, start))
        for node in members:
            if isinstance(node, Matmul):
                nodes.append(_product_part(node, part, start, small))
            else:
                bands = range(*(node.bands * edge // count for edge in (number, number + 1)))
                nodes.append(_launch_part(node, part, start, bands, small))
    return uses.spliced(graph, {**dict.fromkeys(members, ()), members[1]: nodes})


def _rest(rows: int, start: int, most: int) -> int:
    """The rows of the last chunk. Where they vary, the recording may have had none there, so their hint is `most`."""
    return variable(f"({rows} - {start})", most) if type(rows) is Size else rows - start


def _pitches(launch: Launch) -> list[int] | None:
    """How far each buffer moves with a row, or -1 for one that has a row for each band."""
    kernel, found = launch.kernel, dict[int, int]()
    for each in kernel.body:
        pitch = -1 if each.op == "accumulate" else each.strides[0] if each.strides else None
        if pitch is None or (each.op == "position" and pitch == 0):
            continue
        if (
            each.op in ("position", "load_bit")
            or type(pitch) is not int
            or found.setdefault(each.buffer, pitch) != pitch
        ):
            return None
    return None if kernel.outer else [found[buffer] for buffer in range(kernel.buffers)]


def _count(maker: Matmul, whole: Live, part: Live, start: int) -> Launch:
    buffers, sizes = ((whole.length, 0), (part.length, 0)), (start, part.rows)
    return Launch(_COUNT, 1, None, 0, sizes, buffers, (), (whole.length,), (part.length,), {}, {}, maker.where)


def _launch_part(launch: Launch, part: Live, start: int, bands: range, small: dict[Value, Value]) -> Launch:
    def renamed(values: Sequence[Value]) -> list[Value]:
        return [small.get(value, value) for value in values]

    moved = [start * pitch if pitch >= 0 else bands.start * part.width for pitch in _pitches(launch) or ()]
    buffers = zip(launch.buffers, moved, strict=True)
    return replace(
        launch,
        length=part.rows,
        live=part,
        bands=len(bands),
        buffers=tuple(
            (small[value], offset) if value in small else (value, offset + by) for (value, offset), by in buffers
        ),
        reads=(*renamed(launch.reads), part.length),
        defines=tuple(renamed(launch.defines)),
        may_overwrite={small[made]: renamed(read) for made, read in launch.may_overwrite.items() if made in small},
    )


def _product_part(node: Matmul, part: Live, start: int, small: dict[Value, Value]) -> Matmul:
    def rows_of(view: View, dim: int) -> View:
        shape = (part.rows, view.shape[1]) if dim == 0 else (view.shape[0], part.rows)
        return view._replace(
            shape=shape, offset=view.offset + (0 if view.value in small else start * view.strides[dim])
        )

    assert node.live is not None
    if node.live.summed:
        onto = node.out.value if start else node.onto
        node = replace(node, left=rows_of(node.left, 1), right=rows_of(node.right, 0), onto=onto)
    else:
        node = replace(node, left=rows_of(node.left, 0), out=rows_of(node.out, 0))
    live = part._replace(summed=node.live.summed) if node.live else None
    return uses.renamed(replace(node, live=live), lambda value: small.get(value, value))
