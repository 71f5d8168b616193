"""`lockstep.verify` passes a sound step, leaves nothing changed, and traces a fault planted in each stage."""

import copy
import inspect
import runpy
import tempfile

import pytest
import torch
from tools.faults import plant
from torch import nn

import lockstep
from lockstep import CannotVerify, Mismatch, backends
from lockstep.lower.recorder import GraphRecorder
from lockstep.verification import check


@pytest.fixture(autouse=True)
def scripts_in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(0.2))
        self.second = nn.Linear(16, 16)
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        x = self.second(self.first(x))
        x = torch.tanh(x)  # the faults are planted here
        return self.last(x)


def training():
    torch.manual_seed(0)
    model, losses = Net(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        return loss.detach()

    return step, (torch.randn(32, 8), torch.randint(4, (32,))), model


def planted_line():
    lines, first = inspect.getsourcelines(Net.forward)
    return __file__, first + next(i for i, line in enumerate(lines) if "planted here" in line)


def mismatch_of(step, *args):
    with pytest.raises(Mismatch) as caught:
        lockstep.verify(step, *args)
    return caught.value


def test_a_sound_step_passes_and_training_goes_on_as_if_nothing_had_run():
    step, batch, model = training()
    expected = [step(*batch) for _ in range(3)], copy.deepcopy(model.state_dict())
    step, batch, model = training()
    verified = lockstep.verify(step, *batch)
    assert verified.graphs == 1 and verified.kernels > 0 and verified.tensors > 3 * len(list(model.parameters()))
    torch.testing.assert_close(([step(*batch) for _ in range(3)], model.state_dict()), expected, rtol=0, atol=0)


def test_a_compiled_step_is_checked_on_its_own_backend_and_keeps_its_code():
    step, batch, _ = training()
    compiled = lockstep.compile(step, backend="aten")
    for _ in range(3):
        compiled(*batch)
    before = lockstep.stats(compiled)
    verified = lockstep.verify(compiled, *batch)
    assert (verified.graphs, verified.kernels) == (1, 0)
    assert lockstep.stats(compiled) == before
    compiled(*batch)
    assert lockstep.stats(compiled).compiled and lockstep.stats(compiled).compilations == before.compilations


def test_rounding_under_autocast_is_no_mismatch():
    model = Net()

    def step(x):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x).float().square().mean()
        model.zero_grad()
        loss.backward()

    assert lockstep.verify(step, torch.randn(32, 8)).kernels > 0


@pytest.mark.parametrize("operator", ["tanh", "tanh_backward"])
def test_a_wrong_kernel_is_found_with_its_line_and_a_script(monkeypatch, operator):
    step, batch, model = training()
    weights = copy.deepcopy(model.state_dict())
    with monkeypatch.context() as patch:
        plant(patch, operator)
        found = mismatch_of(step, *batch)
        with pytest.raises(Mismatch):
            runpy.run_path(found.script)
    assert (found.stage, (found.where.file, found.where.line)) == ("fuse", planted_line())
    assert found.kernel is not None and ("tanh" in found.kernel) == (operator == "tanh")
    assert all(str(part) in str(found) for part in (found.kernel, found.where, found.script))
    assert len(found.script.read_text().splitlines()) < 30
    runpy.run_path(found.script)  # with the fault gone, it passes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_fault_in_lowering_is_told_from_one_in_a_kernel(monkeypatch):
    def dispatch(self, op, types, args=(), kwargs=None, sound=GraphRecorder.__torch_dispatch__):
        return sound(self, torch.ops.aten.sin.default if op is torch.ops.aten.tanh.default else op, types, args, kwargs)

    monkeypatch.setattr(GraphRecorder, "__torch_dispatch__", dispatch)
    step, batch, _ = training()
    found = mismatch_of(step, *batch)
    assert (found.stage, found.kernel, (found.where.file, found.where.line)) == ("lower", None, planted_line())
    with pytest.raises(Mismatch):
        runpy.run_path(found.script)


@pytest.mark.parametrize("only_symbolic", [True, False])
def test_the_program_with_symbolic_sizes_is_the_one_checked(monkeypatch, only_symbolic):
    model = Net().eval()
    step = lockstep.compile(lambda x: model(x).sum(0).detach() / len(x))
    with monkeypatch.context() as patch:
        plant(patch, "tanh", only_symbolic)
        for rows in (5, 6, 7):
            step(torch.randn(rows, 8))
        found = mismatch_of(step, torch.randn(40, 8))
        with pytest.raises(Mismatch):
            runpy.run_path(found.script)
    assert (found.stage, (found.where.file, found.where.line)) == ("fuse", planted_line())
    assert mismatch_of(step, torch.randn(9, 8)).stage == "fuse"  # the fault is still in the program that the step has
    lockstep.reset()
    assert lockstep.verify(step, torch.randn(9, 8)).kernels


def test_a_plain_step_around_a_compiled_model_is_checked_with_its_backward(monkeypatch):
    model = lockstep.compile(Net())

    def step(x):
        model.zero_grad()
        model(x).square().mean().backward()

    with monkeypatch.context() as patch:
        plant(patch, "tanh_backward")
        for _ in range(2):
            step(torch.randn(32, 8))
    assert mismatch_of(step, torch.randn(32, 8)).stage == "fuse"
    lockstep.reset()
    assert lockstep.verify(step, torch.randn(32, 8)).kernels


def test_a_stale_number_from_capture_is_found(monkeypatch):
    def stale(self, tensors, numbers, sound=check._Watched.__call__):
        return sound(self, tensors, [var.example for var in self.trace.numbers])

    monkeypatch.setattr(check._Watched, "__call__", stale)
    step, batch, _ = training()
    found = mismatch_of(lockstep.compile(step, backend="eager"), *batch)
    assert found.stage == "capture" and any(line.startswith("`model.last.weight` is") for line in found.differences)


def test_a_step_that_never_runs_compiled_is_not_passed(monkeypatch):
    def refuse(trace):
        raise lockstep.errors.Unsupported("not today")

    monkeypatch.setattr(backends, "resolve", lambda *args: refuse)
    with pytest.warns(lockstep.EagerWarning), pytest.raises(CannotVerify, match="did not run compiled"):
        lockstep.verify(lambda x: x + 1, torch.ones(2))


@pytest.mark.parametrize(
    "effect",
    [lambda path: path.write_text("new"), lambda path: torch.save(1, path), lambda path: path.unlink()],
    ids=["write", "save", "remove"],
)
def test_a_step_is_stopped_before_it_changes_a_file(tmp_path, effect):
    path, weight, calls = tmp_path / "checkpoint", torch.zeros(2), []
    path.write_text("old")

    def step():
        calls.append(weight.add_(1))
        if len(calls) == 3:
            effect(path)

    with pytest.raises(CannotVerify, match=r"test_verify.py:\d+, which can't be undone"):
        lockstep.verify(step)
    assert (path.read_text(), weight.tolist(), calls) == ("old", [0, 0], [])


def test_a_step_that_draws_from_an_iterator_is_refused():
    batches = iter([torch.ones(2)] * 9)
    with pytest.raises(CannotVerify, match="`batches`, an iterator"):
        lockstep.verify(lambda: next(batches).sum())
    assert len(list(batches)) == 9


def test_an_argument_with_a_history_is_refused():
    with pytest.raises(CannotVerify, match=r"`args\[0\]` has an autograd history"):
        lockstep.verify(lambda x: x.sum().backward(), torch.ones(2, requires_grad=True) * 2)


def with_python_in_backward():
    torch.manual_seed(0)
    model = Net()

    def step(x):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
        y.register_hook(lambda grad: grad * 2)
        y.square().mean().backward()

    return step, torch.randn(32, 8)


def test_a_step_with_python_in_its_backward_passes():
    assert lockstep.verify(*with_python_in_backward()).graphs == 1


def test_a_wrong_kernel_is_found_where_the_step_cannot_be_cut(monkeypatch):
    plant(monkeypatch, "tanh")
    found = mismatch_of(*with_python_in_backward())
    assert (found.stage, found.script) == ("fuse", None) and "tanh" in found.kernel
