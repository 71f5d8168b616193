"""Times the `padded` suite on half-padded and on full batches, in turns: `python benchmarks/padding.py`."""

from statistics import median

from threads import seconds

import lockstep
from lockstep.tools.bench import workloads
from lockstep.tools.bench.job import Mode

ROUNDS = 7


def measure(padded):
    (full,) = workloads.select([padded.name.removesuffix("_padded")], ())
    works = [Mode().build(source.load()) for source in (full, padded)]
    runs = [(lockstep.compile(work.training.step), work.batch) for work in works]
    times = [[seconds(step, batch()) for step, batch in runs] for _ in range(Mode().warm_up_steps + ROUNDS)][-ROUNDS:]
    assert all(lockstep.stats(step).compiled for step, _ in runs)
    whole, half = (median(each) * 1000 for each in zip(*times, strict=True))
    print(f"{full.name:16} {whole:8.0f} {half:16.0f} {median(b / a for a, b in times):6.2f}", flush=True)


if __name__ == "__main__":
    print(f"{'model':16} full, ms half padding, ms  ratio")
    for source in workloads.select(["padded"], ()):
        measure(source)
