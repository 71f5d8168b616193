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
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import lockstep
from lockstep.native import symbols
from lockstep.program import costs, native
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
            call.walk = partial(self.walk, code, call.walk)

        self.enter_context(mock.patch.object(symbols, "address", lambda name: ours.get(name) or address(name)))
        self.enter_context(mock.patch.object(torch, "get_num_threads", lambda: self.cores))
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

    def walk(self, code, walk, start, number, then, bases):
        """Walks the table a wave at a time."""
        began, status, wave = time.thread_time(), 0, []
        nodes = [node for node, word in code._starts.items() if word >= start][:number]
        for node in nodes:
            wave.append(node)
            if node in code.plan.with_next and node is not nodes[-1]:
                continue
            self.regions, self.in_regions = [], 0.0
            seconds, status = timed(walk, code._starts[wave[0]], len(wave), then if node is nodes[-1] else None, bases)
            name = costs.name_of(wave[0]) + (f" and {len(wave) - 1} more" if wave[1:] else "")
            self.stretches.append(Stretch(name, max(seconds - self.in_regions - self.clock, 0), self.regions))
            wave = []
            if status:
                break
        self.in_stages += time.thread_time() - began
        return status

    def run(self, step, batch, cores):
        self.cores, self.stretches, self.in_stages = cores, [], 0.0
        seconds, _ = timed(step, batch)
        return [*self.stretches, Stretch("Python and library calls", seconds - self.in_stages, [])]


def least(runs):
    """Each part's least time in several steps."""
    return [
        Stretch(
            same[0].name,
            min(each.serial for each in same),
            [np.min(shares, axis=0) for shares in zip(*(each.regions for each in same), strict=True)],
        )
        for same in zip(*runs, strict=True)
    ]


def report(stretches, cores, alone, options):
    seconds, work, counts = Counter(), Counter(), Counter(each.name for each in stretches)
    for each in stretches:
        seconds[each.name] += each.seconds(options.barrier / 1e6)
        work[each.name] += each.work
    serial, barriers = sum(each.serial for each in stretches), sum(len(each.regions) for each in stretches)
    print(
        f"  {cores} cores, predicted: {seconds.total() * 1000:.1f} ms, {alone / seconds.total():.1f} times one thread, "
        f"{serial / alone:.2%} serial, {barriers} barriers, {work.total() / alone:.2f} times the work"
    )
    idle = Counter({name: seconds[name] - work[name] / cores for name in counts})
    for name, lost in idle.most_common(options.launches):
        busy = work[name] / seconds[name]
        print(f"    {lost * 1000:6.2f} ms idle, {busy:5.1f} cores busy: {counts[name]:3} x {name}")


def predict(simulator, source, options):
    workload = Mode().build(source.load())
    step, batch = lockstep.compile(workload.training.step), workload.batch()
    simulator.cores = max(options.cores)  # one program serves all the counts
    for _ in range(Mode().warm_up_steps):
        step(batch)
    assert lockstep.stats(step).compiled
    rounds = [[simulator.run(step, batch, cores) for cores in (1, *options.cores)] for _ in range(options.rounds)]
    on_one, *on_many = map(least, zip(*rounds, strict=True))
    alone = sum(each.work for each in on_one)
    print(f"{source.name}\n  1 thread, measured: {alone * 1000:.1f} ms")
    for cores, stretches in zip(options.cores, on_many, strict=True):
        report(stretches, cores, alone, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="as for `lockstep bench`")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--barrier", type=float, default=5, help="microseconds to start a parallel region and end it")
    parser.add_argument("--launches", type=int, default=8, help="how many to list of those that bound the step")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with Simulator() as simulator:
        for source in workloads.select(options.models, ()):
            predict(simulator, source, options)
