"""The interpreter against CPython itself, on every supported version."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from capture.language import compare

ROOT = Path(__file__).parents[2]
OTHER_VERSIONS = [each for each in ("3.11", "3.12", "3.13", "3.14") if not sys.version.startswith(f"{each}.")]

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")


@pytest.mark.parametrize("period", compare.BREAK_PERIODS)
@pytest.mark.parametrize("name", compare.SAMPLES)
def test_sample(name, period):
    compare.check_sample(compare.SAMPLES[name], period)


@pytest.mark.parametrize("name", compare.SAMPLES)
def test_sample_with_a_break_after_every_call(name):
    hits = compare.check_sample(compare.SAMPLES[name], compare.AFTER_EVERY_CALL, arguments=(1, 1, 1))
    assert hits or name == "sample_exception_groups"  # which is not interpreted


@pytest.mark.parametrize(("period", "native"), [(0, True), *((period, False) for period in compare.BREAK_PERIODS)])
def test_generated_programs_under_random_changes_of_state(period, native, monkeypatch):
    monkeypatch.setattr("lockstep.capture.script._TABLE_FROM", 1 if native else 10**6)
    replays = sum(compare.check_generated(seed, period) for seed in compare.SEEDS)
    assert replays > len(compare.SEEDS)


def is_version(python, version):
    answer = subprocess.run([python, "--version"], capture_output=True, text=True)
    return answer.stdout.startswith(f"Python {version}.")


def find_python(version):
    """On the PATH, in pyenv, or else installed from conda-forge beside the virtual environment."""
    own = Path(sys.prefix, "pythons", version)
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python"), own / "bin/python"]
    for python in candidates:
        if python and Path(python).exists() and is_version(python, version):
            return python
    if shutil.which("micromamba"):
        command = ["micromamba", "create", "-yq", "-p", own, "-c", "conda-forge", f"python={version}"]
        if subprocess.run(command, capture_output=True).returncode == 0:
            return own / "bin/python"
    pytest.skip(f"Python {version} is not installed, and micromamba could not install it")


@pytest.mark.parametrize("version", OTHER_VERSIONS)
def test_other_python(version):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests"))}
    command = [find_python(version), "-m", "capture.language.compare"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
