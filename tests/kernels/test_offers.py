"""A thread that runs out of work takes some of another's, and the result has the same bits."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lockstep.graph.ir import Value, View
from lockstep.graph.loops import Matmul
from lockstep.kernels.cpu import offers, products, routines
from lockstep.native import jit
from lockstep.native.ir import I64, PTR, VOID, Module
from lockstep.native.tensors import int64_array

ROUTINE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
ATTEMPTS = 200  # a thread can take work only while the system runs it beside the other


class Product:
    """Adds to a result of ones, so that a part which is done twice shows."""

    def __init__(self, left, right, workers=3):
        self.out, self.board = torch.ones(*left.shape[:-1], right.shape[-1]), torch.zeros(workers, offers.WORDS).long()
        views = [View(Value(each.dtype, 0), tuple(each.shape), each.stride(), 0) for each in (left, right, self.out)]
        self.words = [each.data_ptr() for each in (left, right, self.out)] + products.describe(Matmul(*views, None))
        self.words[products.ADDS], self.words[products.WORKERS] = 1, workers
        self.words[products.BOARD] = self.board.data_ptr()
        self.routine = ROUTINE(routines.product(torch.float32).address)

    def run(self, first, end):
        self.routine(first, end, int64_array(self.words))

    def help_until(self, work, unit):
        """With no share of its own. Returns whether it was given any job."""
        helped = False
        while not work.done():
            self.board[unit, offers.ROW_COST] = 0
            self.run(unit, unit)
            helped |= bool(self.board[unit, offers.ROW_COST])
        return helped


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns", "transposed"),
    [(1, 1501, 1100, 70, False), (1, 700, 300, 1400, True), (1, 4000, 64, 300, False), (50, 100, 330, 90, False)],
    ids=["deep", "wide", "one pass", "many jobs"],
)
def test_work_that_is_taken_over_has_the_same_bits(batch, rows, depth, columns, transposed):
    left = torch.randn(batch, depth, rows).mT if transposed else torch.randn(batch, rows, depth)
    right = torch.randn(batch, depth, columns)
    (alone := Product(left, right, workers=1)).run(0, 1)
    torch.testing.assert_close(alone.out, left @ right + 1, atol=1e-3, rtol=1e-4)
    times_helped = 0
    with ThreadPoolExecutor(2) as pool:
        for _ in range(ATTEMPTS):
            shared = Product(left, right)
            work = pool.submit(shared.run, 0, 3)
            other = pool.submit(shared.help_until, work, 2)
            times_helped += shared.help_until(work, 1) | other.result()
            assert torch.equal(shared.out, alone.out)
            if times_helped == 5:
                break
    assert times_helped


def test_nothing_is_taken_from_another_product():
    left, right = torch.randn(1, 1500, 600), torch.randn(1, 600, 400)
    busy, idle = Product(left, right), Product(left, right)
    idle.board, idle.words[products.BOARD] = busy.board, busy.board.data_ptr()
    with ThreadPoolExecutor(1) as pool:
        assert not idle.help_until(pool.submit(busy.run, 0, 3), 1)
    assert (idle.out == 1).all()
    torch.testing.assert_close(busy.out, left @ right + 1, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("units", [8, 13, 1000])
def test_the_jobs_of_a_stalled_thread_are_taken_and_each_unit_runs_once(units):
    offers.write(module := Module())
    f = module.function("share", VOID, I64, PTR, PTR)
    number, board, run = f.parameters
    seat = offers.Seat(board, number, f.constant(2), f.constant(1))
    offers.run_share(seat, f.constant(units), f.constant(1), lambda *edges: f.call(run, VOID, number, *edges))
    library, words, ran = jit.Library(module), torch.zeros(2, offers.WORDS).long(), ([], [])
    callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    share = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, callback)(library.address("share"))

    @callback
    def note(thread, first, end):
        ran[thread].extend(range(first, end) or [-1])  # no job may be empty
        if (thread, first) == (0, 0):  # the other thread does all that it can in the meantime
            share(1, words.data_ptr(), note)

    share(0, words.data_ptr(), note)
    assert sorted(ran[0] + ran[1]) == list(range(units))
    assert len(ran[0]) == -(-(units // 2) // 2)
