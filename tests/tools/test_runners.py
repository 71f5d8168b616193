"""Lockstep's rivals take the same step as eager, and account for what they compiled."""

import pytest
import torch
from torch import nn

from lockstep.tools import runners
from lockstep.tools.training import Training


def train(runner, scheduled=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) if scheduled else None
    training = Training(model, optimizer, lambda m, x: m(x).square(), torch.device("cpu"), scheduler=scheduler)
    step, x = runners.prepare(runner, training, training.step, same_dropout=True), torch.randn(16, 4)
    with torch.autograd.profiler.profile() as profile:
        losses = [step.call(x)[0].item() for _ in range(5)]
    return losses, step.counters(), {event.name for event in profile.function_events}


def test_tuned_uses_the_fused_optimizer():
    losses, counters, ops = train("tuned")
    assert losses == pytest.approx(train("eager")[0], rel=1e-5)
    assert "aten::_fused_sgd_" in ops and not counters.compiled


def test_torch_compile_is_counted_and_a_schedule_does_not_recompile_it(monkeypatch):
    compile = torch.compile  # without Inductor, which needs a C++ compiler and half a minute
    monkeypatch.setattr(torch, "compile", lambda function, options: compile(function, backend="aot_eager"))
    losses, counters, _ = train("torch.compile", scheduled=True)
    assert losses == pytest.approx(train("eager", scheduled=True)[0], rel=1e-5)
    assert (counters.compiled, counters.compilations, counters.breaks) == (True, 1, 0)


def test_reduce_overhead_asks_for_cuda_graphs_and_marks_each_step(monkeypatch):
    asked, marks = [], []
    monkeypatch.setattr(torch, "compile", lambda function, options: asked.append(options) or function)
    monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", lambda: marks.append(1))
    losses, _, _ = train(runners.runner_of_backend("reduce-overhead"))
    assert [options["triton.cudagraphs"] for options in asked] == [True, True] and len(marks) == len(losses)
