"""A seeded slice of the long sweeps: PyTorch's own samples, and the model zoo."""

import random

import pytest
from sweeps import models, samples

CASES = samples.cases(limit=2, seed=1)
SLICE = sorted(random.Random(0).sample(sorted(CASES), 240))


@pytest.mark.parametrize("part", range(8))
def test_samples(part):
    records = {name: CASES[name]() for name in SLICE[part::8]}
    assert not {name: each for name, each in records.items() if each["outcome"] in samples.runner.FAILURES}
    assert sum(each["outcome"] in ("fused", "library") for each in records.values()) >= len(records) / 2


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("transformers/MixtralForCausalLM", "float32"),
        ("transformers/LlamaForCausalLM", "bfloat16"),
        ("timm/resnet18", "bfloat16"),
        ("torch/gan", "float32"),
        ("torch/graph_attention", "float32"),
        ("torch/lstm", "float32"),
    ],
)
def test_models(name, precision):
    pytest.importorskip(name.partition("/")[0])
    assert models.train(name, precision)["outcome"] == "one graph"
