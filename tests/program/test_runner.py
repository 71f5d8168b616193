"""What the runner of passes logs, and that each pass leaves the graph that it is given alone."""

import logging

import torch
from torch import nn

import lockstep
from lockstep.fuse.text import fused_text
from lockstep.program import pipeline, runner


def run_convolution():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))

    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()

    compiled = lockstep.compile(step, check=1)  # a checked program is never taken from the cache
    for _ in range(3):
        compiled(torch.randn(2, 8, 8, 8))
    assert lockstep.stats(compiled).compiled


def test_each_pass_is_timed_and_each_changed_graph_is_printed(caplog):
    with caplog.at_level(logging.DEBUG, "lockstep.compile"), caplog.at_level(logging.DEBUG, "lockstep.passes"):
        run_convolution()
    timed = {message.partition(" took ")[0] for message in caplog.messages}
    assert timed >= set(map(runner.name_of, pipeline.cpu_passes()))
    printed = dict(record.args for record in caplog.records if record.name == "lockstep.passes")
    assert "aten.convolution" in printed["channels_last"] and "aten.convolution" not in printed["decompose"]
    assert "\nkernel " in printed["fuse"] and "find_attention" not in printed


def test_a_pass_keeps_no_state_and_leaves_its_graph_alone(monkeypatch):
    run_pass, seen = runner.run_pass, set()

    def twice(change, graph):
        before, result = fused_text(graph), run_pass(change, graph)
        assert fused_text(run_pass(change, graph)) == fused_text(result) and fused_text(graph) == before
        seen.add(runner.name_of(change))
        return result

    monkeypatch.setattr(runner, "run_pass", twice)
    run_convolution()
    assert seen == set(map(runner.name_of, pipeline.cpu_passes()))
