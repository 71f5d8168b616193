"""Where Lockstep can't compile, everything runs eagerly after one warning that names the cause."""

import copy
import ctypes
import importlib
import platform
import sys
import sysconfig
import warnings
from unittest import mock

import llvmlite.binding
import pytest
import torch
import transformers
from tools.run.commands import python

import lockstep
from lockstep import cli, torch_private
from lockstep.errors import Unsupported
from lockstep.native import symbols, tensors


def without_symbol(patch):
    find = ctypes.CDLL.__getitem__
    patch.setattr(ctypes.CDLL, "__getitem__", lambda self, name: find(self, name.replace("get_dtype", "get_gone")))


def refuse_jitlink(patch):
    patch.setattr(llvmlite.binding, "create_lljit_compiler", mock.Mock(side_effect=RuntimeError("no JITLink here")))


def change(module, name, value):
    return lambda patch: patch.setattr(importlib.import_module(f"lockstep.capture.{module}"), name, value)


BOUND_AT_IMPORT = "lacks a name .*'_storage_Use_Count'"
CAUSES = {
    BOUND_AT_IMPORT: lambda patch: patch.delattr(torch._C, "_storage_Use_Count"),
    "lacks a name .*'_will_engine_execute_node'": lambda patch: patch.delattr(torch._C, "_will_engine_execute_node"),
    "lacks a name .*'_compiled_call_impl'": lambda patch: patch.delattr(torch.nn.Module, "_compiled_call_impl"),
    "no libtorch_cpu in /nowhere/lib": lambda patch: patch.setattr(torch, "__file__", "/nowhere/__init__.py"),
    "doesn't export aoti_torch_get_dtype": without_symbol,
    "no JITLink on Windows": lambda patch: patch.setattr(platform, "system", lambda: "Windows"),
    "LLVM can't load machine code .*no JITLink here": refuse_jitlink,
    "LLVM can't load machine code .*llvmlite": lambda patch: patch.setitem(sys.modules, "llvmlite", None),
    "NumPy can't be imported": lambda patch: patch.setitem(sys.modules, "numpy", None),
    "Python is newer than 3.10": change("interpreter.opcodes", "NEWEST_VERSION", (3, 10)),
    "lays out its integers": change("values", "CAN_COPY_INTS", False),
    "free-threaded": lambda patch: patch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1),
}


def own_modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "lockstep"}


@pytest.fixture
def fresh(monkeypatch):
    """Another copy of Lockstep, as a new process would import it."""
    monkeypatch.delenv("LOCKSTEP_STRICT")
    usual = own_modules()
    for name in usual:
        del sys.modules[name]
    try:
        yield importlib.import_module("lockstep")
    finally:
        for name in own_modules():
            del sys.modules[name]
        sys.modules.update(usual)


@pytest.fixture
def renamed(fresh, monkeypatch):
    """The same, with a private name missing. The test has to give one warning."""
    CAUSES[BOUND_AT_IMPORT](monkeypatch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield fresh
    (warning,) = [each for each in caught if each.category is fresh.EagerWarning]
    assert "_storage_Use_Count" in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("cause", CAUSES)
def test_one_warning_names_the_cause_and_the_step_runs_eagerly(cause, fresh, monkeypatch, capsys):
    CAUSES[cause](monkeypatch)
    weight = torch.ones(3, requires_grad=True)
    with pytest.warns(fresh.EagerWarning, match=f"runs everything eagerly: .*{cause}") as caught:
        square = fresh.compile(torch.square)
        step = fresh.compile(lambda x: square(weight * x).sum().backward())
        for _ in range(4):
            step(torch.arange(3.0))
    assert [each.filename for each in caught] == [__file__]
    assert weight.grad.tolist() == [0, 8, 32] and not fresh.stats(step).compiled

    assert importlib.import_module("lockstep.cli").main(["doctor"]) == 1
    reason = str(caught[0].message).partition(": ")[2]
    assert capsys.readouterr().out.endswith(f"FAILED\n\nLockstep can't compile here: {reason}\n")


def test_the_rest_of_the_api_still_works(renamed, tmp_path):
    model = torch.nn.Linear(2, 2)
    assert renamed.compile(model) is model and renamed.disable(abs) is abs and renamed.reset() is None
    renamed.explain(model).save(tmp_path / "page.html")
    assert "_storage_Use_Count" in renamed.explain(model) and "_Use_Count" in (tmp_path / "page.html").read_text()
    with pytest.raises(renamed.CannotVerify, match=BOUND_AT_IMPORT):
        renamed.verify(model, torch.ones(2))
    with pytest.raises(TypeError, match="needs a callable"):
        renamed.compile(3)


def test_fullgraph_and_strict_raise(renamed, monkeypatch):
    renamed.compile(abs)
    with pytest.raises(renamed.GraphBreak, match=BOUND_AT_IMPORT):
        renamed.compile(abs, fullgraph=True)
    monkeypatch.setenv("LOCKSTEP_STRICT", "false")
    assert renamed.compile(abs)(-1) == 1
    monkeypatch.setenv("LOCKSTEP_STRICT", "1")
    with pytest.raises(RuntimeError, match=BOUND_AT_IMPORT) as raised:
        renamed.compile(abs)
    assert type(raised.value.__cause__) is AttributeError


def test_the_trainer_trains_as_the_stock_one(renamed, tmp_path):
    ours = importlib.import_module("lockstep.integrations.transformers").Trainer

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    def make(kind, **options):
        torch.manual_seed(0)
        settings = transformers.TrainingArguments(tmp_path, max_steps=3, save_strategy="no", use_cpu=True)
        return kind(Model(2, 2), settings, train_dataset=[{"x": x} for x in torch.randn(8, 2)], **options)

    assert copy.copy(make(ours)).train().training_loss == make(transformers.Trainer).train().training_loss
    with pytest.raises(renamed.GraphBreak, match=BOUND_AT_IMPORT):
        make(ours, compile_options={"fullgraph": True})


def test_the_accelerator_prepares_as_the_stock_one(renamed):
    accelerator = importlib.import_module("lockstep.integrations.accelerate").Accelerator(cpu=True)
    model = torch.nn.Linear(1, 1, bias=False)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    before = model.weight.item()
    accelerator.backward(model(torch.full([1], 2.0)).sum())
    accelerator.clip_grad_value_(model.parameters(), 0.5)
    optimizer.step()
    assert model.weight.item() == pytest.approx(before - 0.5)


def test_the_backend_of_torch_compile_leaves_the_function_to_python(renamed):
    backend = importlib.import_module("lockstep.integrations._dynamo").backend
    function = torch.compile(lambda x: x * 2 + torch.compiler.is_compiling(), backend=backend)
    assert [function(torch.ones(size)).tolist() for size in (1, 2)] == [[2], [2, 2]]


SCRIPT = """
import torch
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
for _ in range(8):
    model(torch.ones(1)).sum().backward()
    with torch.no_grad():
        model.weight -= model.weight.grad
print(model.weight.item())
"""
LAUNCHER = """
import sys, torch
{}
from lockstep import cli
cli.main(["run", "script.py"])
"""
NO_OPERATOR = """
find = torch._C._jit_get_operation
torch._C._jit_get_operation = lambda name: find(name.replace("isinf", "gone"))
vars(torch.ops.aten).pop("isinf", None)
"""


@pytest.mark.parametrize(
    ("damage", "name"),
    [("del torch._C._storage_Use_Count", "_storage_Use_Count"), (NO_OPERATOR, "isinf")],
    ids=["private name", "operator"],
)
def test_lockstep_run_runs_the_script(damage, name, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = python(tmp_path, "-c", LAUNCHER.format(damage), env={"LOCKSTEP_STRICT": "0"})
    assert (run.returncode, run.stdout) == (0, "-35.0\n"), run.stderr
    (warning,) = [line for line in run.stderr.splitlines() if "Warning" in line]
    summary = run.stderr.splitlines()[-1]
    assert name in warning and name in summary and summary.startswith("lockstep: nothing was compiled")


def test_a_name_in_a_module_that_is_loaded_late(monkeypatch):
    monkeypatch.delenv("LOCKSTEP_STRICT")
    torch_private.new_fake_mode()  # PyTorch's own imports of the module must not be the ones that fail
    monkeypatch.setitem(sys.modules, "torch._dispatch.python", None)
    step = lockstep.compile(lambda x: x.cumsum(0) * 2, dynamic=True)
    with pytest.warns(lockstep.EagerWarning, match="this PyTorch lacks a name .*torch._dispatch.python") as caught:
        assert [step(torch.ones(size)).sum().item() for size in (2, 3, 4)] == [6, 12, 20]
    assert len(caught) == 1


def test_a_wrong_argument_is_not_blamed_on_pytorch(monkeypatch):
    monkeypatch.delenv("LOCKSTEP_STRICT")
    with pytest.raises(AttributeError) as raised:
        torch_private.version_of(None)
    assert "internal fault" in lockstep.errors.describe_fault(raised.value)


def test_a_missing_symbol_is_never_called(monkeypatch):
    monkeypatch.setattr(symbols, "address", lambda name: None)
    with pytest.raises(Unsupported, match="doesn't export aoti_torch_get_dtype"):
        tensors.dtype_code.__wrapped__(torch.float32)


def test_the_doctor_compiles_a_step(capsys):
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in (torch.__version__.partition("+")[0], "-bit vectors", "threads", "cache"))
    assert "tensors agree with eager's" in report and report.endswith("Lockstep compiles here.\n")


def test_the_doctor_notices_wrong_results(capsys, monkeypatch):
    from lockstep.passes.rules import registry

    monkeypatch.setitem(registry._RULES, "gelu", registry._Entry(lambda out, x, **options: x, False))
    monkeypatch.setattr(registry, "_entry", registry._entry.__wrapped__)
    assert cli.main(["doctor"]) == 1
    assert "can't compile here: Mismatch: the compiled step differs from eager" in capsys.readouterr().out


def test_the_doctor_says_what_a_gpu_lacks(capsys, monkeypatch):
    monkeypatch.setattr("lockstep.tools.doctor._tiny_step", str)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert cli.main(["doctor"]) == 1
    assert "can't compile here: generating GPU kernels needs the triton package" in capsys.readouterr().out


def test_pytorch_is_not_the_users_code_wherever_it_is(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    ask = "import torch; from lockstep.errors import is_users_file as f; print(f(torch.__file__), f('/train.py'))"
    assert python(tmp_path, "-c", ask).stdout == "False True\n"
