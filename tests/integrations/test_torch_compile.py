"""Lockstep as a backend of torch.compile."""

import inspect
import subprocess
import sys

import pytest
import torch
from capture.harness import assert_same, compare, small_model, weights
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.integrations import _dynamo


def both_ways(scenario, **options):
    results = []
    for jit in (lambda f: f, lambda f: torch.compile(f, backend=_dynamo.backend, **options)):
        torch.manual_seed(0)
        results.append((scenario(jit), torch.get_rng_state()))
    assert_same(*reversed(results))


def test_the_name_needs_no_import():
    source = """
import sys, torch
assert "lockstep" not in sys.modules
f, x = torch.compile(lambda x: x.sin() + 1, backend="lockstep"), torch.randn(5)
for _ in range(2):
    torch.testing.assert_close(f(x), x.sin() + 1)
(dispatcher,) = sys.modules["lockstep.wrappers"]._dispatchers
assert dispatcher.latest.kernels == 1
"""
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.filterwarnings("error::lockstep.EagerWarning")
@pytest.mark.parametrize("sizes", [(6,) * 4, (6, 5, 7, 8, 9, 3)])
def test_a_model_trains(sizes, handed_over):
    def scenario(jit):
        model = small_model()
        forward, optimizer = jit(model), torch.optim.SGD(model.parameters(), 0.1)
        for size in sizes:
            forward(torch.randn(size, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    both_ways(scenario, mode="max-autotune")
    stats = lockstep.stats(handed_over[-1])
    assert stats.compiled and stats.kernels and stats.compilations == 1


def test_a_size_that_is_used_before_its_tensor_does_not_recompile(handed_over):
    def scenario(jit):
        table = torch.randn(20, 3)
        f = jit(lambda x: table[1 : x.shape[0] + 1].sin() + x)
        return [f(torch.randn(size, 3)) for size in range(2, 12)]

    both_ways(scenario)
    assert (lockstep.stats(handed_over[-1]).compiled, lockstep.stats(handed_over[-1]).compilations) == (True, 1)


def test_dynamo_does_not_trace_the_backward_or_a_compiled_function(handed_over):
    def scenario(jit):
        model, inner = small_model(), lockstep.compile(torch.cos)

        @jit
        def step(x):
            model(inner(x)).view(x.shape[0] * 2).sum().backward()

        for _ in range(3):
            step(torch.randn(6, 4))
        return [parameter.grad for parameter in model.parameters()]

    both_ways(scenario)
    assert len(handed_over) == 3  # `inner` twice, and the model
    assert all(lockstep.stats(each).compiled for each in handed_over)


def test_a_step_that_makes_a_module_is_still_one_graph_once_dynamo_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    compare(lambda jit: [*map(jit(lambda x: torch.nn.Softmax(0)(x)), torch.randn(3, 4))])


def test_options_go_to_lockstep(handed_over):
    both_ways(lambda jit: [*map(jit(lambda x: x.sin() * 2), torch.randn(3, 4))], options={"backend": "aten"})
    assert (lockstep.stats(handed_over[0]).kernels, lockstep.stats(handed_over[0]).library_calls) == (0, 2)


def test_a_warning_names_the_users_line(handed_over):
    def f(x):
        y = x.sin()
        return y + checkpoint(torch.cos, y, use_reentrant=False)

    def scenario(jit):
        x, g = torch.randn(4, requires_grad=True), jit(f)
        for _ in range(3):
            g(x).sum().backward()
        return x.grad

    with pytest.warns(lockstep.EagerWarning) as caught:
        both_ways(scenario)
    places = {(each.filename, each.lineno) for each in caught if each.category is lockstep.EagerWarning}
    assert places == {(__file__, inspect.getsourcelines(f)[1] + 2)}
