"""Turns a fused graph and its memory plan into the driver's entries."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lockstep.fuse.ir import Launch
from lockstep.graph.ir import Failure, Graph, Node, Value
from lockstep.graph.loops import Attention, Bernoulli, Matmul, Partition, Recurrence
from lockstep.kernels.cpu import attention, blas, products, recurrence, rounds, routines, twister
from lockstep.kernels.cpu.schedule import Schedule
from lockstep.native import fields, jit
from lockstep.plan.check import Poison
from lockstep.plan.memory import Place, Plan, Region
from lockstep.program import driver
from lockstep.program.driver import Argument, Entry
from lockstep.program.formulas import Formulas

_WORD = 8
_FEW_THREADS = 3


class Linked:
    """An entry for each node but the library calls. The frame has the numbers, the tensors, then what calls return."""

    def __init__(self, graph: Graph, plan: Plan, nodes: Sequence[Node]) -> None:
        self.places = plan.places
        self.first_tensor = driver.NAMED_WORDS + plan.numbers
        self.first_returned = self.first_tensor + len(graph.tensors) + len(graph.outputs)
        self.frame_words = self.first_returned + len(plan.last_uses)
        self.failures: list[Failure] = []  # the status is a position in this list, plus one
        with jit.in_parallel():
            for node in nodes:
                if isinstance(node, Attention):
                    routines.start_attention(node.out.dtype)
                elif isinstance(node, Matmul) and not blas.suits(node):
                    routines.product(node.right.dtype, node.left.dtype)
            self.kernels = routines.compile_kernels(node.kernel for node in nodes if isinstance(node, Launch))
        self.formulas = Formulas()
        self.entries: dict[Node, Entry] = {}
        for node in nodes:
            match node:
                case Launch():
                    self.entries[node] = self._launch(node)
                case Matmul():
                    self.entries[node] = self._matmul(node)
                case Attention():
                    self.entries[node] = self._attention(node)
                case Recurrence():
                    self.entries[node] = self._recurrence(node)
                case Bernoulli():
                    self.entries[node] = self._bernoulli(node)
                case Poison(offset, size):
                    self.entries[node] = Entry(routines.poison().address, 1, 1, [(driver.ARENA, offset), *_plain(size)])
                case Partition():
                    addresses = map(self.address, (*node.reads, *node.defines))
                    self.entries[node] = Entry(
                        routines.partition().address, 1, 1, [*addresses, *_plain(node.flags.size)]
                    )
            if node in plan.with_next:
                self.entries[node] = self.entries[node]._replace(with_next=True)

    def address(self, value: Value, elements: int = 0) -> Argument:
        return self.address_of(self.places[value], elements * value.dtype.itemsize)

    def address_of(self, place: Place, offset: int = 0) -> Argument:
        region, index = place
        match region:
            case Region.ARENA:
                return driver.ARENA, index + offset
            case Region.CONSTANT:
                return driver.CONSTANTS, index + offset
            case Region.NUMBER:
                return driver.FRAME, (driver.NAMED_WORDS + index) * _WORD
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
        units, grain = self.formulas.of(Schedule.split, kernel.schedule, node.length, node.bands, *node.sizes)
        return Entry(kernel.address, units, grain, arguments)

    def _matmul(self, node: Matmul) -> Entry:
        addresses = [self.address(view.value, view.offset) for view in (node.left, node.right, node.out)]
        if blas.suits(node):
            words, work = blas.describe(node)
            units, grain = self.formulas.of(blas.split, *work)
            return Entry(routines.matmul(node.out.dtype).address, units, grain, [*addresses, *_plain(*words)])
        arguments = [*addresses, *_plain(*products.describe(node))]
        lengths = (size for _, size in arguments[products.BATCH : products.ADDS])
        word, units, board = self.formulas.of(_workers, *lengths)
        arguments[products.WORKERS] = (word, units - 1)
        arguments[products.BOARD] = (board, 0)
        return Entry(routines.product(node.right.dtype, node.left.dtype).address, units, 1, arguments, word)

    def _attention(self, node: Attention) -> Entry:
        words, views, work = attention.describe(node, routines.product(node.out.dtype).library.address("block"))
        units, grain = self.formulas.of(attention.split, *work)
        assert node.keep is None or node.keep.dtype is torch.uint8
        arguments = _plain(*words)
        for view in views:
            strides = (*view.strides, 0, 0)[:4] if view else ()
            arguments += [self.address(view.value, view.offset), *_plain(*strides)] if view else _plain(0) * 5
        if node.grad:  # it shares out its own work
            arguments += [*_plain(units, grain), (driver.THREADS, 0), (driver.BOARD, 0)]
            arguments += _plain(0) * (rounds.WORDS - 4)
            units = grain = 1
        return Entry(routines.attention(node.out.dtype, node.grad is not None), units, grain, arguments)

    def _recurrence(self, node: Recurrence) -> Entry:
        words, views, work = recurrence.describe(node)
        units, grain, shares_columns = self.formulas.of(recurrence.split, *work)
        arguments = _plain(*words, shares_columns)
        for view in views:
            arguments += [self.address(view.value, view.offset), *_plain(view.strides[0])] if view else _plain(0, 0)
        routine = routines.recurrence(node.cell, node.is_backward, node.given["rows"].dtype)
        return Entry(
            routine.address, units, grain, arguments, is_whole=True
        )  # its sequences share reads of the weights

    def _bernoulli(self, node: Bernoulli) -> Entry:
        routine = routines.packed_bernoulli() if node.bits else routines.bernoulli()
        assert routine is not None
        generator = _plain(*fields.generator_parts(torch.default_generator))
        numbers = _plain(node.bits or node.result.size, twister.threshold(node.probability))
        return Entry(routine.address, 1, 1, [*generator, self.address(node.result), *numbers])


def can_join_wave(node: Node) -> bool:
    """Not those that may share out their own work, which they can't do from inside a parallel region."""
    if isinstance(node, Matmul):
        return not blas.suits(node)
    return isinstance(node, Launch) or (isinstance(node, Attention) and node.grad is None)


def _workers(*lengths: int) -> tuple[int, int, int]:
    """A word of the frame and a factor that give a product's units, and the word with its board.

    Work for only a few threads has that many units, and no board, since other products may be running beside it.
    """
    threads = products.threads_worth_waking(*lengths)
    if threads > _FEW_THREADS:
        return driver.THREADS, 1, driver.BOARD
    return driver.ONE, 1 << max(threads.bit_length() - 1, 0), driver.ZERO


def _plain(*numbers: int) -> list[Argument]:
    return [(driver.ZERO, number) for number in numbers]
