"""Real processes on one cache: starting together, killed in the middle of a write, and refused by the disk."""

import signal
import subprocess
import sys

import pytest

from lockstep import store

JOB = """
import resource, signal, sys
import torch, lockstep
from lockstep.native import jit
from lockstep.program import pipeline

work = []
for owner, name in ((jit, "_optimised"), (pipeline, "lower")):
    setattr(owner, name, lambda *args, real=getattr(owner, name): work.append(1) or real(*args))
if sys.argv[1] != "plain":  # no file may grow past 100 bytes, which is in the middle of any entry
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[1] == "killed" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

def step(x, weight):
    weight.grad = None
    torch.nn.functional.dropout(x @ weight).tanh().square().mean().backward()
    return weight.grad

print("ready", flush=True)
input()
compiled, x, weight = lockstep.compile(step), torch.randn(8, 16), torch.randn(16, 4, requires_grad=True)
results = []
for function in (compiled, compiled, compiled, step):
    torch.manual_seed(0)
    results.append(function(x, weight).clone())
assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).kernels
torch.testing.assert_close(results[2], results[3])
print("built" if work else "loaded")
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX limits on a file's size")


def run(*modes):
    """Start a job for each mode, release them at one moment, and return each one's exit code, output and errors."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    jobs = [subprocess.Popen([sys.executable, "-B", "-c", JOB, mode], text=True, **pipes) for mode in modes]
    for job in jobs:
        assert job.stdout.readline() == "ready\n", job.stderr.read()
    for job in jobs:
        job.stdin.write("\n")
        job.stdin.flush()
    outputs = [job.communicate(timeout=300) for job in jobs]
    return [(job.returncode, out.strip(), errors) for job, (out, errors) in zip(jobs, outputs, strict=True)]


def test_four_processes_start_on_an_empty_cache_and_a_fifth_compiles_nothing(cache_folder):
    assert [(code, errors) for code, _, errors in run(*["plain"] * 4)] == [(0, "")] * 4
    assert not list(cache_folder.glob("*.partial"))
    assert run("plain") == [(0, "loaded", "")]


def test_a_writer_that_is_killed_or_refused_leaves_no_bad_entry(cache_folder):
    killed, refused = run("killed", "refused")
    assert killed[0] == -signal.SIGXFSZ
    assert refused[:2] == (0, "built") and refused[2].count("RuntimeWarning: Lockstep can't write") == 1
    assert [(entry.kind, entry.size) for entry in store.entries()] == [("partial", 100)]
    assert run("plain") == [(0, "built", "")]
