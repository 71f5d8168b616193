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


class Pair:
    """Two processes that take the names of scenarios on standard input. After a failure they start anew."""

    def __init__(self):
        self.ranks = []

    def run(self, name, folder):
        """What the ranks printed if the scenario failed, and otherwise None."""
        self.ranks = self.ranks or [_start(rank, folder / "store") for rank in "01"]
        for process in self.ranks:
            print(name, folder, sep="\t", file=process.stdin, flush=True)
        if all([process.stdout.readline() == "passed\n" for process in self.ranks]):  # noqa: C419 (wait for both)
            return None
        self.close()
        return "\n".join(f"rank {log.stem}: {log.read_text()}" for log in sorted(folder.glob("*.log")))

    def close(self):
        while self.ranks:
            with self.ranks.pop() as process:
                process.kill()


def _start(rank, store):
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-c", "from ranks.pair import serve; serve()", rank, store]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": path}
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def serve():
    rank, store = sys.argv[1:]
    patience = datetime.timedelta(minutes=15)  # after which a hang is an error
    dist.init_process_group("gloo", Path(store).as_uri(), patience, world_size=2, rank=int(rank))
    warnings.filterwarnings("error", "Grad strides do not match")
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    for line in sys.stdin:
        name, folder = line.rstrip("\n").split("\t")
        with Path(folder, f"{rank}.log").open("w") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        importlib.import_module(name.partition(":")[0])
        function, arguments = SCENARIOS[name]
        function(*arguments)
        dist.barrier()
        print("passed", file=replies, flush=True)
