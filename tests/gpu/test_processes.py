"""Fake CUDA tensors, which need a process of their own. `make sweep-triton` runs every test for a GPU on them."""

import os
import sys
from pathlib import Path

import pytest
import torch
from tools.run.commands import assert_same_output, both, python, training_steps

TESTS = Path(__file__).parents[1]
PATH = {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.version.cuda or torch.cuda.is_available(),
    reason="needs PyTorch's CUDA build for Linux, and no GPU",
)

SCRIPT = """
import torch
from gpu import fake_cuda

fake_cuda.install()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for x in torch.randn(8, 4, 8):
    loss = model(x.to("cuda")).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.6f}")
"""


def test_lowering():
    run = python(TESTS.parent, "-m", "pytest", "-q", "-p", "gpu.fake_cuda", "tests/gpu/test_lowering.py", env=PATH)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr


def test_lockstep_run_compiles_a_script_for_cuda(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    eager, run = both(tmp_path, "train.py", env=PATH)
    assert_same_output(eager, run)
    assert training_steps(run) >= 5 and "Warning" not in run.stderr
