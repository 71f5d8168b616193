"""The wheel is whole, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TRAIN = """
import sys, torch, lockstep
assert lockstep.__file__.startswith(sys.argv[1])
weight = torch.ones(3, requires_grad=True)
step = lockstep.compile(lambda x: (weight * x).square().sum().backward())
for _ in range(4):
    step(torch.arange(3.0))
assert weight.grad.tolist() == [0, 8, 32] and lockstep.stats(step).kernels
"""


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_an_installed_wheel_has_every_file_and_compiles_a_step(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src/lockstep", source / "src/lockstep", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(installed)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", source)
    (wheel,) = tmp_path.glob("torch_lockstep-*-py3-none-any.whl")
    shutil.rmtree(source)
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", installed, wheel)

    assert files_in(installed / "lockstep") == files_in(ROOT / "src/lockstep")
    assert "converge" in run(installed / "bin/lockstep", "--help")
    run(sys.executable, "-c", TRAIN, installed)
