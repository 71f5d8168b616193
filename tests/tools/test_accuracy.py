"""`bench --accuracy` accepts rounding, and names the tensor that a planted fault has changed."""

import pytest
import torch
from tools.faults import plant

from lockstep.fuse import chunks
from lockstep.tools.bench.accuracy import AccuracyCheck
from lockstep.tools.bench.job import Job, Mode
from lockstep.tools.bench.workloads import select
from lockstep.tools.usage import UsageError

MODEL = """
import torch
from torch import nn

def net():
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))
    def loss(model, batch):
        logits = model(batch[0])
        return nn.functional.cross_entropy(logits, batch[1], reduction="none"), logits
    return {"model": model, "loss": loss, "batch": lambda: (torch.randn(64, 8), torch.randint(4, (64,))), "clip": 1.0}

def varying():
    sizes = iter([64] * 4 + list(range(30, 90)))
    return net() | {"batch": lambda: (torch.randn(rows := next(sizes), 8), torch.randint(4, (rows,)))}

def tagger():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 300, bias=False))
    def loss(model, batch):
        logits = model(batch[0])
        return nn.functional.cross_entropy(logits, batch[1]), logits
    labels = torch.randint(300, (64,)).masked_fill(torch.arange(64) % 3 == 0, -100)
    return {"model": model, "loss": loss, "batch": lambda: (torch.randn(64, 8), labels)}

def noisy():
    return net() | {"loss": lambda model, batch: model(batch[0]).mean() + torch.rand((), dtype=batch[0].dtype)}
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)

    def make(runner="lockstep:eager", function="net", **mode):
        return AccuracyCheck(Job(select([f"{tmp_path}/model.py:{function}"], [])[0], runner, Mode(**mode)))

    return make


@pytest.mark.parametrize("mode", [{}, {"inference": True}, {"amp": "bf16"}], ids=str)
def test_generated_kernels_pass(check, mode):
    found = check("lockstep:fuse", **mode).measure()
    assert found.passed and found.ran_compiled


def test_the_fused_optimizer_differs_by_rounding_only(check):
    assert 0 < check("tuned").measure().ratio < 3


def test_a_slightly_wrong_gradient_is_named(check):
    faulty = check("eager")
    faulty._subject.model[1].bias.register_hook(lambda grad: grad * 1.0001)
    found = faulty.measure()
    assert (found.passed, found.worst) == (False, "gradient 1.bias")


def test_a_missing_gradient_is_named(check):
    faulty = check("eager")
    faulty._subject.model[4].bias.requires_grad_(False)
    found = faulty.measure()
    assert (found.passed, found.worst) == (False, "gradient 4.bias")


def test_a_slightly_wrong_update_is_named(check):
    faulty = check("eager")
    weight = faulty._subject.model[0].weight
    faulty._subject.optimizer.register_step_post_hook(lambda *_: weight.data.mul_(1.00001))
    found = faulty.measure()
    assert (found.passed, found.worst) == (False, "weight 0.weight")


def test_a_wrong_output_is_named(check):
    faulty = check("eager", inference=True)
    faulty._subject.model.register_forward_hook(lambda module, inputs, output: output + torch.tensor(1e-4))
    found = faulty.measure()
    assert (found.passed, found.worst) == (False, "output 1")


def test_a_step_that_float64_does_not_follow_is_not_passed(check):
    with pytest.raises(UsageError, match="there is no reference"):
        check("eager", "noisy").measure()


def test_a_fault_in_chunking_the_timed_step_is_found(check, monkeypatch):
    """Only a step that drops its logits can take them in chunks, so the variant that returns them has no such fault."""
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 16)
    monkeypatch.setattr(chunks, "_FEWEST_ELEMENTS", 1)
    assert check("lockstep:fuse", "tagger").measure().passed
    planted = []

    def from_the_first_rows(node, sums_rows, part, start, small, sound=chunks._product_part):
        planted.append(start)
        return sound(node, sums_rows, part, start if sums_rows or node.out.value not in small else 0, small)

    monkeypatch.setattr(chunks, "_product_part", from_the_first_rows)
    found = check("lockstep:fuse", "tagger").measure()
    assert any(planted) and (found.passed, found.ran_compiled) == (False, True)


def test_a_fault_for_symbolic_sizes_is_found(check, monkeypatch):
    plant(monkeypatch, "gelu_backward", only_symbolic=True)
    found = check("lockstep:fuse", "varying").measure()
    assert (found.passed, found.ran_compiled) == (False, True)
