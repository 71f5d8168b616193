"""`check=N` compares calls with the `aten` backend during training."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.fuse.ir import Launch
from lockstep.program import check, pipeline, reference

pytestmark = pytest.mark.filterwarnings("error:Lockstep:RuntimeWarning")


@pytest.fixture
def compared(monkeypatch):
    """Grows by one for each call that is compared."""
    seen, expected = [], check.Expected
    monkeypatch.setattr(check, "Expected", lambda *args: seen.append(None) or expected(*args))
    return seen


def miscompile(monkeypatch, right, wrong):
    def changed(node):
        if not isinstance(node, Launch):
            return node
        body = tuple(each._replace(op=wrong) if each.op == right else each for each in node.kernel.body)
        return replace(node, kernel=node.kernel._replace(body=body))

    passes = [*pipeline.cpu_passes(), lambda graph: replace(graph, nodes=tuple(map(changed, graph.nodes)))]
    monkeypatch.setattr(pipeline, "cpu_passes", lambda: passes)


def train(compiler, lengths=(6,) * 8, part="step"):
    """Returns what the run leaves, and the compiled callable."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(x, labels):
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    compiled = compiler(step if part == "step" else model)
    run = compiled if part == "step" else step
    losses = [run(torch.randn(length, 8), torch.randint(4, (length,))) for length in lengths]
    return (losses, list(model.parameters()), torch.get_rng_state()), compiled


def test_the_first_call_and_every_nth_are_compared_and_keep_their_own_results(compared):
    counts = []

    def counting(step):
        compiled = lockstep.compile(step, check=3)
        return lambda *args: (compiled(*args), counts.append(len(compared)))[0]

    torch.testing.assert_close(train(counting)[0], train(lockstep.compile)[0], rtol=0, atol=0)
    assert counts == [0, 1, 1, 1, 2, 2, 2, 3]


@pytest.mark.parametrize(("variable", "argument", "count"), [("", None, 0), ("4", None, 2), ("4", 0, 0), ("0", 1, 7)])
def test_the_variable_is_the_default(compared, monkeypatch, variable, argument, count):
    monkeypatch.setenv("LOCKSTEP_CHECK", variable)
    assert lockstep.stats(train(lockstep.compile(check=argument))[1]).kernels and len(compared) == count


@pytest.mark.parametrize("part", ["step", "model"])
@pytest.mark.parametrize("lengths", [(6,) * 4, (6, 7, 9, 30, 5)], ids=["fixed", "varying"])
def test_a_wrong_kernel_is_reported_once_and_changes_nothing(monkeypatch, lengths, part):
    expected = train(lambda step: step, lengths, part)[0]
    miscompile(monkeypatch, "tanh", "sin")
    with pytest.raises(AssertionError):
        torch.testing.assert_close(train(lockstep.compile, lengths, part)[0], expected)
    name = r"\.weight|\['0'\]" if part == "step" else r"the result computed at .*\.py:\d+"
    with pytest.warns(RuntimeWarning, match=f"differs from the aten backend .*({name})") as caught:
        found, compiled = train(lockstep.compile(check=100), lengths, part)
    torch.testing.assert_close(found, expected)
    assert len(caught) == 1 and "differs from the aten backend" in lockstep.explain(compiled)


def test_a_fault_that_needs_certain_data_is_found_later(monkeypatch):
    miscompile(monkeypatch, "max", "min")
    weight = torch.ones(50, requires_grad=True)
    compiled = lockstep.compile(lambda x: (weight * x.maximum(x.flip(0))).sum().backward(), check=2)
    for _ in range(3):
        compiled(torch.ones(50))
    weight.grad, x = torch.zeros(50), torch.randn(50)
    with pytest.warns(RuntimeWarning, match=r"weight\.grad"):
        for _ in range(2):
            compiled(x)
    weight.grad.zero_()
    compiled(x)
    torch.testing.assert_close(weight.grad, x.maximum(x.flip(0)))


def test_a_gradient_is_named_after_its_parameter(monkeypatch):
    miscompile(monkeypatch, "cos", "sin")
    weight = torch.ones(5, requires_grad=True)

    def step():
        weight.grad = None
        weight.sin().sum().backward()

    compiled = lockstep.compile(step, check=1)
    with pytest.warns(RuntimeWarning, match=r"the gradient of weight, of shape \[5\]"):
        for _ in range(3):
            compiled()
    torch.testing.assert_close(weight.grad, weight.detach().cos())


def test_both_sides_of_a_break_and_the_backward_are_compared(compared):
    weight, pause = torch.randn(5, requires_grad=True), lockstep.disable(lambda: None)

    def step(x):
        hidden = (x * weight).sin()
        pause()
        return torch.autograd.grad(hidden.square().sum(), weight)

    compiled, x = lockstep.compile(step, check=9), torch.randn(5)
    with warnings.catch_warnings(action="ignore", category=lockstep.EagerWarning):
        for _ in range(3):
            torch.testing.assert_close(compiled(x), step(x))
    assert len(compared) == 4


def test_branches_and_errors_in_a_compared_call_are_no_mismatch():
    def step(table, index):
        row = table[index]
        return table.add_(1).clone() if row.sum() > 0 else row

    compiled, ours = lockstep.compile(step, check=1), torch.tensor([[1.0], [-9.0]])
    theirs = ours.clone()
    for index in torch.tensor([[0], [0], [1], [1], [0]]):
        assert torch.equal(compiled(ours, index), step(theirs, index))
    with pytest.raises(IndexError):
        compiled(ours, torch.tensor([2]))
    assert torch.equal(ours, theirs)


SENSITIVE = {
    "cancellation": lambda x: (x * 1e-4).exp() - 1 - x * 1e-4,
    "quantising": lambda x: ((x.tanh() * 127).round().to(torch.int8), (x.sigmoid() * 255).to(torch.uint8)),
    "saturation": lambda x: (1 - (x * 3).tanh().square() + 1e-6).log().mean(),
    "a long sum": lambda x: x.repeat(40, 1).norm(),
    "a threshold": lambda x: F.gelu(x) > 0.1,
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_rounding_that_later_operators_magnify_is_no_mismatch(compared, name):
    torch.manual_seed(0)
    compiled = lockstep.compile(SENSITIVE[name], check=1)
    for _ in range(8):
        compiled(torch.randn(1000, 384))
    assert len(compared) == 7


def test_a_nudge_on_a_gpu_leaves_probabilities_and_indices_valid():
    probabilities, positions = torch.tensor([0.0, 0.5, 1.0]), torch.tensor([1.0, 6.999999, 7.9999995])
    assert reference.stays_in_range(probabilities, probabilities * 1.00001).tolist() == [True, True, False]
    assert reference.stays_in_range(positions, positions * 1.00001).tolist() == [True, True, False]
    assert reference.stays_in_range(positions, positions * 0.99999).tolist() == [False, True, True]


def test_another_backend_is_compared():
    def doubling(module, examples):
        return lambda *args: [each * 2 for each in module(*args)]

    compiled, x = lockstep.compile(torch.sin, backend=doubling, check=1), torch.randn(4)
    with pytest.warns(RuntimeWarning, match="differs from the aten backend"):
        assert all(torch.equal(compiled(x), x.sin()) for _ in range(3))


@pytest.mark.parametrize("stage", ["__init__", "difference"])
def test_a_comparison_that_runs_out_of_memory_is_skipped(monkeypatch, stage):
    monkeypatch.setattr(check.Expected, stage, lambda *args: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.warns(RuntimeWarning, match="unchecked: there is too little memory") as caught:
        found, compiled = train(lockstep.compile(check=2))
    torch.testing.assert_close(found, train(lambda step: step)[0])
    assert len(caught) == 1 and lockstep.stats(compiled).compiled


def test_a_program_on_disk_is_not_taken_unchecked(cache_folder, compared):
    train(lockstep.compile)
    train(lockstep.compile(check=100))
    assert len(compared) == 1


@pytest.mark.parametrize("value", [-1, 0.5, "often"])
def test_a_bad_interval_is_refused(monkeypatch, value):
    with pytest.raises(ValueError, match="check must be a number of calls"):
        lockstep.compile(torch.sin, check=value)
    monkeypatch.setenv("LOCKSTEP_CHECK", str(value))
    with pytest.raises(ValueError, match="LOCKSTEP_CHECK must be a number of calls"):
        lockstep.compile(torch.sin)
