"""Runs scenarios on two gloo ranks. Starting the processes costs more than most scenarios do, so they share a pair."""

import datetime
import importlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from capture import harness

TESTS = Path(__file__).parents[1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
SCENARIOS = {}


def scenario(*variants):
    """Registers a function that both ranks run, once for each variant if it has any."""

    def register(function):
        name = f"{function.__module__}:{function.__name__}"
        SCENARIOS.update({f"{name}[{each}]": (function, (each,)) for each in variants} or {name: (function, ())})
        return function

    return register


def compare(train, *, backend="fuse", **expected):
    """`train(jit)` must give eager's results with as many collectives, and no backward may fall back to eager."""

    def counted(jit):
        before = dist.group.WORLD._get_sequence_number_for_group()
        result = train(jit)
        collectives = dist.group.WORLD._get_sequence_number_for_group() - before
        assert collectives > 0
        return result, collectives

    jit = harness.compare(counted, backend=backend, **expected)
    assert not [text for text in jit.warnings if "runs its backward eagerly" in text], jit.warnings
    return jit


def own_batches(count, rows=6, width=4):
    """Different data for each rank, so that a skipped reduction shows in the weights."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [torch.randn(rows, width, generator=generator) for _ in range(count)]


def assert_same_on_both_ranks(tensors):
    for tensor in tensors:
        theirs = tensor.detach().clone()
        dist.broadcast(theirs, 0)
        assert torch.equal(theirs, tensor)


def run_all(names, folder):
    """What went wrong in each scenario, or None. A failure ends its pair, and a new one takes the rest."""
    outcomes = {}
    while remaining := [name for name in names if name not in outcomes]:
        attempt = folder / str(len(outcomes))
        attempt.mkdir()
        logs = _run_pair(remaining, attempt)
        passed = min(log.count("\npassed ") for log in logs)
        outcomes |= dict.fromkeys(remaining[:passed])
        if passed < len(remaining):
            tails = [log.rpartition("\npassed ")[2] for log in logs]
            outcomes[remaining[passed]] = "\n".join(f"rank {rank}: {tail}" for rank, tail in enumerate(tails))
    return outcomes


def _run_pair(names, folder):
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    ranks = []
    try:
        for rank in "01":
            with (folder / rank).open("w") as log:
                command = [sys.executable, "-c", "from ranks.pair import main; main()", rank, folder / "store", *names]
                environment = os.environ | LOOPBACK | {"PYTHONPATH": path}
                ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        for process in ranks:
            process.wait()
    finally:
        for process in ranks:
            process.kill()
    return [(folder / rank).read_text() for rank in "01"]


def main():
    rank, store, *names = sys.argv[1:]
    patience = datetime.timedelta(minutes=15)  # after which a hang is an error
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=int(rank))
    warnings.filterwarnings("error", "Grad strides do not match")
    for name in names:
        importlib.import_module(name.partition(":")[0])
        function, arguments = SCENARIOS[name]
        function(*arguments)
        dist.barrier()
        print(f"\npassed {name}", flush=True)
    dist.destroy_process_group()
