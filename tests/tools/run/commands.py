"""Runs a script with `python` and with `lockstep run`."""

import os
import re
import subprocess
import sys

import pytest

NUMBER = r"-?\d+\.\d+"


def python(folder, *arguments, env=None):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)


def both(folder, *arguments, options=(), env=None):
    return python(folder, *arguments, env=env), python(folder, "-m", "lockstep", "run", *options, *arguments, env=env)


def assert_same_output(eager, run):
    """Numbers may differ by rounding."""
    assert (eager.returncode, run.returncode) == (0, 0), eager.stderr + run.stderr
    assert eager.stdout and re.sub(NUMBER, "", run.stdout) == re.sub(NUMBER, "", eager.stdout)
    expected, found = ([*map(float, re.findall(NUMBER, each.stdout))] for each in (eager, run))
    assert found == pytest.approx(expected, rel=1e-4, abs=2e-5)


def training_steps(run):
    return int(re.search(r"lockstep: (\d+) training step", run.stderr)[1])
