"""Predicts a compiled step's time on more cores than this machine has: `python benchmarks/cores.py llama`.

The program runs on one thread, but cuts its work as it would for each number of cores, and every share is timed. A
parallel region is taken to last as long as its longest share, plus a barrier. All other time, Python's included, is
serial. Memory bandwidth and traffic between caches are left out, so a real machine will be slower.
"""

import argparse
import ctypes
import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import lockstep
from lockstep.native import symbols
from lockstep.program import costs, driver, native
from lockstep.tools.bench import workloads
from lockstep.tools.bench.job import Mode

WORD = ctypes.c_int64
ROUTINE = ctypes.CFUNCTYPE(None, WORD, WORD, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(ctypes.c_int32, WORD, WORD, WORD, ROUTINE, ctypes.c_void_p)


class Stretch(NamedTuple):
    """Launches that run together, with the seconds that they took outside parallel regions and in each one's shares."""

    name: str
    serial: float
    regions: list[np.ndarray]

    def seconds(self, barrier):
        return self.serial + sum(shares.max() + barrier for shares in self.regions)

    @property
    def work(self):
        return self.serial + sum(shares.sum() for shares in self.regions)


def timed(function, *args):
    start = time.thread_time()
    result = function(*args)
    return time.thread_time() - start, result


class Simulator(ExitStack):
    """Programs that are compiled inside this context give their shares to it, and not to PyTorch's threads."""

    def __enter__(self):
        self.cores, self.stretches, self.regions, self.is_nested = 1, [], [], False
        self.in_regions = self.in_stages = 0.0
        self.clock = np.median([timed(ROUTINE(symbols.address("labs")), 0, 0, None)[0] for _ in range(1000)])
        self.callback, address, start_call = PARALLEL_FOR(self.parallel_for), symbols.address, native._Call.__init__
        ours = {"torch_parallel_for": ctypes.cast(self.callback, ctypes.c_void_p).value}

        def start_watched_call(call, code):
            start_call(call, code)
            nodes, walk = {start: node for node, start in code._starts.items()}, call.walk
            call.walk = lambda *args: self.walk(nodes, walk, *args)

        self.enter_context(mock.patch.object(symbols, "address", lambda name: ours.get(name) or address(name)))
        self.enter_context(mock.patch.object(native._Call, "__init__", start_watched_call))
        return self

    def parallel_for(self, first, end, grain, routine, arguments):
        """Cuts the range as `at::parallel_for` does."""
        start = time.thread_time()
        if self.is_nested or self.cores == 1 or end - first <= grain:
            routine(first, end, arguments)
            return 0
        size = -(-(end - first) // min(self.cores, -(-(end - first) // grain)))
        self.is_nested = True
        shares = [timed(routine, at, min(at + size, end), arguments)[0] for at in range(first, end, size)]
        self.is_nested = False
        self.regions.append(np.maximum(np.array(shares) - self.clock, 0))
        self.in_regions += time.thread_time() - start + 2 * self.clock
        return 0

    def walk(self, nodes, walk, table, start, number, frame, arguments):
        began, status, starts = time.thread_time(), 0, list(nodes)
        frame[driver.THREADS] = self.cores
        first = starts.index(start)
        for start in starts[first : first + number]:
            self.regions, self.in_regions = [], 0.0
            seconds, status = timed(walk, table, start, 1, frame, arguments)
            serial = max(seconds - self.in_regions - self.clock, 0)
            self.stretches.append(Stretch(costs.name_of(nodes[start]), serial, self.regions))
            if status:
                break
        self.in_stages += time.thread_time() - began
        return status

    def measure(self, step, batch, cores, rounds):
        """Each part's least time in several steps."""
        self.cores, runs = cores, []
        for _ in range(rounds):
            self.stretches, self.in_stages = [], 0.0
            seconds, _ = timed(step, batch)
            runs.append([*self.stretches, Stretch("Python and library calls", seconds - self.in_stages, [])])
        return [
            Stretch(
                same[0].name,
                min(each.serial for each in same),
                [np.min(shares, axis=0) for shares in zip(*(each.regions for each in same), strict=True)],
            )
            for same in zip(*runs, strict=True)
        ]


def report(stretches, cores, alone, options):
    barrier = options.barrier / 1e6
    seconds, serial = sum(each.seconds(barrier) for each in stretches), sum(each.serial for each in stretches)
    barriers = sum(len(each.regions) for each in stretches)
    print(
        f"  {cores} cores, predicted: {seconds * 1000:.1f} ms, {alone / seconds:.1f} times one thread, "
        f"{serial / alone:.2%} serial, {barriers} barriers, {sum(each.work for each in stretches) / alone:.2f} of the work"
    )
    lost, counts, shares = Counter(), Counter(), {}
    for each in stretches:
        lost[each.name] += each.seconds(barrier) - each.work / cores
        counts[each.name] += 1
        shares[each.name] = max(map(len, each.regions), default=1)
    for name, idle in lost.most_common(options.launches):
        print(f"    {idle * 1000:7.2f} ms over an even split: {counts[name]:3} x {name}, in {shares[name]} shares")


def predict(simulator, source, options):
    workload = Mode().build(source.load())
    step, batch = lockstep.compile(workload.training.step), workload.batch()
    for _ in range(Mode().warm_up_steps):
        step(batch)
    assert lockstep.stats(step).compiled
    alone = sum(each.work for each in simulator.measure(step, batch, 1, options.rounds))
    print(f"{source.name}\n  1 thread, measured: {alone * 1000:.1f} ms")
    for cores in options.cores:
        report(simulator.measure(step, batch, cores, options.rounds), cores, alone, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="as for `lockstep bench`")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 16, 64])
    parser.add_argument("--barrier", type=float, default=5, help="microseconds to start a parallel region and end it")
    parser.add_argument("--launches", type=int, default=8, help="how many to list of those that bound the step")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with Simulator() as simulator:
        for source in workloads.select(options.models, ()):
            predict(simulator, source, options)
