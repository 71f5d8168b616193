"""Writes a group of loops as one kernel and its launch."""

from __future__ import annotations

from collections.abc import Container
from functools import lru_cache
from itertools import pairwise

from lockstep.fuse.grouping import Extent, Group
from lockstep.fuse.ir import LONG, Instruction, Kernel, Launch, size_variable
from lockstep.graph import layout
from lockstep.graph.ir import Failure, Value, View
from lockstep.graph.loops import POSITION, Apply, Assert, Const, Expr, Loop, ReduceColumns, ReduceRows, Scatter
from lockstep.graph.sizes import Size, hint


@lru_cache(maxsize=1024)
def _shared(kernel: Kernel) -> Kernel:
    """One object for equal kernels, so that thousands of launches don't each keep, and store, their own."""
    return kernel


def assemble(group: Group, needed_outside: Container[Value]) -> Launch:
    members = [node for node in group.nodes if isinstance(node, Loop)]
    size = group.size or members[0].size
    cuts = sorted({size, 1, *(group.cuts or members[0].cuts())}, key=hint, reverse=True)
    if size in (1, group.width):
        cuts.insert(0, size)  # a kernel always has a first axis that is not part of a row
    extents = [outer // inner for outer, inner in pairwise(cuts)]
    width = group.width or (extents[-1] if len(extents) > 1 else 1)
    outer_axes = sum(hint(cut) >= hint(width) for cut in cuts[1:])

    body = _Body(cuts[1:], width)
    for node in members:
        body.add(node, node in group.row_loops, node.result in needed_outside)
    instructions = tuple(body.instructions)
    outer, inner = (tuple(map(body.size, part)) for part in (extents[1:outer_axes], extents[outer_axes:]))
    kernel = _shared(Kernel(outer, inner, len(body.sizes), len(body.buffers), instructions, body.serial, body.in_slabs))

    defines = tuple(node.result for node in members if node.result in needed_outside and node.result is not None)
    reads = tuple(dict.fromkeys(value for node in members for value in node.reads if value not in body.results))
    in_step = [value for value in reads if value not in body.read_elsewhere]
    may_overwrite = {
        result: [value for value in in_step if (value.size, value.nbytes) == (result.size, result.nbytes)]
        for result in defines
        if group.local.get(result) is Extent.ELEMENT
    }
    takes = {result: base for node in members for result, base in node.takes.items()}
    return Launch(
        kernel,
        extents[0],
        group.bands or 0,
        tuple(body.sizes),
        tuple(body.buffers),
        tuple(body.failures),
        reads,
        defines,
        may_overwrite,
        takes,
        members[0].where,
    )


class _Body:
    """Instructions in SSA form, each computed once."""

    def __init__(self, cuts: list[int], width: int) -> None:
        self.cuts = cuts  # for each axis, how many counts one step along it is
        self.width = width
        self.instructions: dict[Instruction, int] = {}
        self.buffers: dict[tuple[Value, int], int] = {}
        self.sizes: dict[int, int] = {}
        self.failures: list[Failure] = []
        self.results: dict[Value, int] = {}
        self.read_elsewhere: set[Value] = set()  # operands that are read anywhere but at the count itself
        self.serial = self.in_slabs = False
        self._scale = 1

    def _number(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def size(self, size: int) -> int:
        if type(size) is not Size:
            return size
        return size_variable(self.sizes.setdefault(size, len(self.sizes)), size.hint >= LONG // 16)

    def _buffer(self, value: Value, offset: int = 0) -> int:
        return self.buffers.setdefault((value, offset), len(self.buffers))

    def _strides(self, view: View, scale: int) -> tuple[int, ...]:
        """A step along each axis, for a view that moves once every `scale` counts."""
        if not view.shape:
            return (0,) * len(self.cuts)
        strides = []
        dims = list(zip(layout.dense_strides(view.shape), view.shape, view.strides, strict=True))
        for cut in self.cuts:
            steps = (
                cut // (unit * scale) * step
                for unit, size, step in dims
                if hint(unit * scale) <= hint(cut) < hint(unit * scale * size)
            )
            strides.append(self.size(next(steps, 0)))
        return tuple(strides)

    def add(self, node: Loop, by_row: bool, stored: bool) -> None:
        self._scale = self.width if by_row else 1
        value = self._expression(node.body[0])
        dtype, result = node.body[0].dtype, node.result
        match node.action:
            case Assert(failure):
                self._number(Instruction("check", dtype, (value,), len(self.failures)))
                self.failures.append(failure)
                return
            case Scatter(combine, target):
                assert result is not None
                self.serial = node.can_collide()
                self.in_slabs = self.serial and node.action.apart and self._strides(target, 1)[0] != 0
                op, rest = ("store_if", node.body[2:]) if node.body[2:] else ("scatter", node.body[1:])
                args = (value, *map(self._expression, rest)) if node.body[2:] or node.is_shifted() else (value,)
                buffer = self._buffer(result, target.offset)
                self._number(Instruction(op, dtype, args, buffer, self._strides(target, 1), combine or ""))
                return
            case ReduceColumns(combine):
                assert result is not None
                self._number(Instruction("accumulate", dtype, (value,), self._buffer(result), (), combine))
                return
            case ReduceRows(combine):
                value, by_row = self._number(Instruction("reduce", dtype, (value,), detail=combine)), True
        assert result is not None
        self.results[result] = value
        if stored:
            strides = self._strides(result.flat(), self.width if by_row else 1)
            self._number(
                Instruction("store_row" if by_row else "store", dtype, (value,), self._buffer(result), strides)
            )

    def _expression(self, expr: Expr) -> int:
        if isinstance(expr, Apply):
            return self._number(Instruction(expr.op, expr.dtype, tuple([self._expression(arg) for arg in expr.args])))
        if isinstance(expr, Const):
            return self._number(Instruction("const", expr.dtype, detail=expr.digits))
        if isinstance(expr, View):
            if expr.value in self.results:
                return self.results[expr.value]
            view, shift = expr, tuple[int, ...]()
        else:
            view, shift = expr.source, (self._expression(expr.shift),)
        strides = self._strides(view, self._scale)
        if view.value is POSITION:
            if type(view.offset) is not Size:
                return self._number(Instruction("position", view.dtype, (), -1, strides, str(view.offset)))
            start = self._number(
                Instruction("size", view.dtype, (), self.sizes.setdefault(view.offset, len(self.sizes)))
            )
            moved = self._number(Instruction("position", view.dtype, (), -1, strides, "0"))
            return self._number(Instruction("add", view.dtype, (start, moved)))
        if shift or self._scale != 1 or not layout.is_sequential(view):
            self.read_elsewhere.add(view.value)
        return self._number(Instruction("load", view.dtype, shift, self._buffer(view.value, view.offset), strides))
