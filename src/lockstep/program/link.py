"""Turns a fused graph and its memory plan into the driver's entries."""

from __future__ import annotations

from lockstep.fuse.ir import Launch
from lockstep.graph.ir import Failure, Graph, Node, Value
from lockstep.graph.loops import Bernoulli, Matmul, Partition
from lockstep.kernels.cpu import blas, routines, twister
from lockstep.plan.memory import Plan, Region
from lockstep.program import driver
from lockstep.program.driver import Argument, Entry

_WORD = 8


class Linked:
    """An entry for each node but the library calls. The frame has the numbers, the tensors, then what calls return."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.places = plan.places
        self.first_tensor = driver.NAMED_WORDS + plan.numbers
        self.first_returned = self.first_tensor + len(graph.tensors) + len(graph.outputs)
        self.frame_words = self.first_returned + len(plan.last_uses)
        self.failures: list[Failure] = []  # the status is a position in this list, plus one
        self.kernels = routines.compile_kernels(node.kernel for node in graph.nodes if isinstance(node, Launch))
        self.entries: dict[Node, Entry] = {}
        for node in graph.nodes:
            match node:
                case Launch():
                    self.entries[node] = self._launch(node)
                case Matmul():
                    self.entries[node] = self._matmul(node)
                case Bernoulli():
                    self.entries[node] = self._bernoulli(node)
                case Partition():
                    addresses = map(self.address, (*node.reads, *node.defines))
                    self.entries[node] = Entry(
                        routines.partition().address, 1, 1, [*addresses, *_plain(node.flags.size)]
                    )

    def address(self, value: Value, elements: int = 0) -> Argument:
        region, index = self.places[value]
        offset = elements * value.dtype.itemsize
        match region:
            case Region.ARENA:
                return driver.ARENA, index + offset
            case Region.CONSTANT:
                return driver.CONSTANTS, index + offset
            case Region.NUMBER:
                return driver.FRAME, self._word(value) * _WORD
            case Region.TENSOR:
                return self.first_tensor + index, offset
            case Region.RETURNED:
                return self.first_returned + index, offset

    def _launch(self, node: Launch) -> Entry:
        kernel = self.kernels[node.kernel]
        status = (driver.FRAME, driver.STATUS * _WORD)
        arguments = [*_plain(node.length, node.bands), status, *_plain(len(self.failures) + 1)]
        self.failures += node.failures
        arguments += [*(self.address(*buffer) for buffer in node.buffers), *_plain(*node.sizes)]
        units, grain = kernel.schedule.split(node)
        if node.live:
            arguments[0] = (self._word(node.live.length), 0)
            if not node.bands:
                return Entry(kernel.address, units // node.length, grain, arguments, self._word(node.live.length))
        return Entry(kernel.address, units, grain, arguments)

    def _word(self, number: Value) -> int:
        return driver.NAMED_WORDS + self.places[number].where

    def _matmul(self, node: Matmul) -> Entry:
        words, units, grain = blas.describe(node)
        addresses = [self.address(view.value, view.offset) for view in (node.left, node.right, node.out)]
        arguments = [*addresses, *_plain(*words)]
        if node.live:
            arguments[blas.DEPTH if node.live.summed else blas.ROWS] = (self._word(node.live.length), 0)
        return Entry(routines.matmul(node.out.dtype).address, units, grain, arguments)

    def _bernoulli(self, node: Bernoulli) -> Entry:
        routine = routines.bernoulli()
        assert routine is not None
        numbers = _plain(node.result.size, twister.threshold(node.probability))
        return Entry(routine.address, 1, 1, [(driver.RANDOM_STATE, 0), self.address(node.result), *numbers])


def _plain(*numbers: int) -> list[Argument]:
    return [(driver.ZERO, number) for number in numbers]
