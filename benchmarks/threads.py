"""Times eager and compiled steps side by side on several numbers of threads: `python benchmarks/threads.py llama`."""

import argparse
import time
from statistics import median

import torch

import lockstep
from lockstep.tools.bench import workloads
from lockstep.tools.bench.job import Mode


def seconds(step, batch):
    start = time.perf_counter()
    step(batch)
    return time.perf_counter() - start


def measure(source, counts, rounds):
    eager, ours = (Mode().build(source.load()) for _ in range(2))
    steps = eager.training.step, lockstep.compile(ours.training.step)
    torch.set_num_threads(max(counts))
    for _ in range(Mode().warm_up_steps):
        for step in steps:
            step(eager.batch())
    for count in counts:
        torch.set_num_threads(count)
        times = [[seconds(step, eager.batch()) for step in steps] for _ in range(rounds)]
        assert lockstep.stats(steps[1]).compiled
        theirs, compiled = (median(each) * 1000 for each in zip(*times, strict=True))
        print(f"{source.name:16} {count:7} {theirs:9.1f} {compiled:12.1f} {theirs / compiled:8.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="as for `lockstep bench`")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'model':16} threads eager, ms compiled, ms speed-up")
    for source in workloads.select(options.models, ()):
        measure(source, options.threads, options.rounds)
