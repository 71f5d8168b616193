"""How a kernel's space is cut into tiles, and how many blocks of threads that takes.

A tile is `rows` x `columns`, both powers of two. A kernel with no inner axes is one long row.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from lockstep.fuse.ir import LONG, Kernel, Launch, size_number
from lockstep.graph import sizes
from lockstep.graph.sizes import Size, hint

_ELEMENTS = 1024  # in a tile of four warps: eight to a thread, which is one load of a 16-bit float
_WIDEST_HELD_ROW = 4096  # a longer row is not kept in registers, and is read once for each pass
_TRANSPOSED = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int = 4


def extents(launch: Launch) -> tuple[int, int]:
    """A launch's rows, and their width."""
    kernel = launch.kernel
    if not kernel.inner:
        return 1, launch.length
    rows, width = (
        sizes.evaluate(size.terms, lambda each: launch.sizes[size_number(each)]) if type(size) is Size else size
        for size in (launch.length * prod(kernel.outer), kernel.width)
    )
    return rows, width


def holds_row(kernel: Kernel, tile: Tile) -> bool:
    return type(kernel.width) is not Size and kernel.width <= tile.columns


def peeled_columns(kernel: Kernel, tile: Tile) -> int:
    """How many columns of a long row with a ragged end get code of their own, which needs no mask.

    Under a mask, Triton loads no more elements at once than divide the width.
    """
    width = kernel.width
    ragged = type(width) is not Size and width % 8 and width > 4 * tile.columns
    return width - width % tile.columns if ragged else 0


def blocks(launch: Launch, tile: Tile) -> int:
    """A block has a tile, or all the tiles along a row that it reduces, or all those down a band that it sums."""
    rows, width = extents(launch)
    across = 1 if launch.kernel.has("reduce") else -(-width // tile.columns)
    return across * (launch.bands or -(-rows // tile.rows))


def choose(launch: Launch) -> Tile:
    """The choice depends on the kernel and not on the launch's sizes, so that new sizes need no new code."""
    kernel = launch.kernel
    if not kernel.inner:
        return Tile(1, 1 if launch.length == 1 else _ELEMENTS)
    width, sums_columns = kernel.width, kernel.has("accumulate")
    if not kernel.has("reduce"):
        columns = _columns(width, _TRANSPOSED if _transposes(kernel) else 256 if sums_columns else _ELEMENTS)
        return Tile((2 if sums_columns else 1) * _ELEMENTS // columns, columns)
    if type(width) is not Size and width <= _WIDEST_HELD_ROW:
        columns = _power_of_two(width)
        large = sums_columns or columns > 2 * _ELEMENTS
        return Tile(max((2 if large else 1) * _ELEMENTS // columns, 1), columns, 8 if large else 4)
    if type(width) is Size and hint(width) < LONG:
        return Tile(_ELEMENTS // 128, 128)
    return Tile(1, 2 * _ELEMENTS, 8)


def alternatives(kernel: Kernel, tile: Tile) -> list[Tile]:
    """`tile`, and those with twice and half the work for each thread."""
    by_rows = kernel.inner and (holds_row(kernel, tile) or tile.rows > 1 or not kernel.has("reduce"))
    larger = tile._replace(rows=2 * tile.rows) if by_rows else tile._replace(columns=2 * tile.columns)
    return [tile, larger, tile._replace(warps=2 * tile.warps)]


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _columns(width: int, most: int) -> int:
    """The widest tile that leaves at most an eighth of its threads idle, if one of 32 columns or more does."""
    if type(width) is Size:
        return min(most, 128 if hint(width) < LONG else _ELEMENTS)
    columns = min(most, _power_of_two(width))
    while columns > 32 and 8 * (-width % columns) > width:
        columns //= 2
    return columns


def _transposes(kernel: Kernel) -> bool:
    last_row_axis = len(kernel.outer)
    return any(
        each.strides[last_row_axis] == 1 and each.strides[-1] not in (0, 1) for each in kernel.body if each.strides
    )
