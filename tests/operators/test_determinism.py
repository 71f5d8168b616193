"""Graphs, partitions, kernel names and the bits of results are the same in every process."""

import os
import subprocess
import sys

PROGRAM = """
import hashlib, torch, lockstep
from torch import nn

torch.set_num_threads(2)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 4, 128), nn.BatchNorm1d(96), nn.Linear(64, 50)
)
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(50, (16, 96))

def forward():
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

def step():
    optimizer.zero_grad()
    forward().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

whole, cut = lockstep.compile(step), lockstep.compile(forward)
for _ in range(4):
    whole()
for _ in range(2):
    cut().backward()
for each in (whole, cut):
    assert lockstep.stats(each).compiled and lockstep.stats(each).kernels
tensors = [*model.state_dict().values(), *(each.grad for each in model.parameters())]
print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
"""


def test_the_hash_seed_changes_nothing(tmp_path):
    def run(seed):
        settings = os.environ | {
            "PYTHONHASHSEED": seed,
            "LOCKSTEP_LOG": "graphs",
            "LOCKSTEP_CACHE_DIR": str(tmp_path / seed),
        }
        return subprocess.check_output(
            [sys.executable, "-c", PROGRAM], env=settings, stderr=subprocess.STDOUT, text=True
        )

    first = run("1")
    assert "kernel " in first
    assert run("2") == first
