"""The public functions, the warnings and the logs."""

import copy
import inspect
import io
import logging
import os
import pickle
import subprocess
import sys
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn

import lockstep
from lockstep import backends
from lockstep.capture.tensors.builder import TraceBuilder
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.errors import Unsupported
from lockstep.trace.eager import EagerProgram

X = torch.ones(2)


@lockstep.compile(backend="eager")
def doubled(x, factor=2):
    """Twice."""
    return x * factor


def test_a_compiled_function_looks_like_the_original():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice.")
    assert str(inspect.signature(doubled)) == "(x, factor=2)"
    assert copy.deepcopy(doubled) is doubled


def test_counters():
    f = lockstep.compile(lambda x: x.sin() + 1)
    assert lockstep.stats(f) == lockstep.Stats(0, 0, 0, [], 0, 0, False)
    f(X)
    assert lockstep.stats(f) == lockstep.Stats(1, 0, 0, [], 0, 0, False)
    f(X)
    assert lockstep.stats(f) == lockstep.Stats(2, 1, 1, [], 1, 0, True)
    lockstep.reset()
    f(X)
    assert not lockstep.stats(f).compiled
    assert torch.allclose(f(X), X.sin() + 1) and lockstep.stats(f).compilations == 2


def test_replaying_runs_no_user_python():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    f = lockstep.compile(lambda x: model(x).sum().backward(), backend="fuse")
    for _ in range(3):
        f(X)
    files = set()
    sys.setprofile(lambda frame, event, arg: event == "call" and files.add(frame.f_code.co_filename))
    try:
        f(X)
    finally:
        sys.setprofile(None)
    assert files and not any(name == __file__ or f"torch{os.sep}nn" in name for name in files)


def test_methods_callable_objects_and_nesting():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @lockstep.compile(backend="eager", fullgraph=True)
        def scale(self, x):
            return doubled(x) * self.factor

        def __call__(self, x):
            return self.scale(x)

    whole = lockstep.compile(Scaler(5), backend="eager", fullgraph=True)
    assert [Scaler(k).scale(X)[0].item() for k in (1, 2, 3)] + [whole(X)[0].item() for _ in "ab"] == [2, 4, 6, 10, 10]
    assert lockstep.stats(Scaler(1).scale).compilations == lockstep.stats(whole).graphs == 1


def test_a_native_function_compiles():
    f = lockstep.compile(torch.add, backend="eager", fullgraph=True)
    assert [f(X, X, alpha=k).tolist() for k in (1, 2)] == [[2, 2], [3, 3]]
    assert lockstep.stats(f).graphs == 1


@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), lambda: nn.RNN(2, 2)])
def test_a_module_is_compiled_in_place(make):
    model = make()
    kind, keys, signature, x = type(model), list(model.state_dict()), inspect.signature(model.forward), X[None]
    want = model(x)
    assert lockstep.compile(model, backend="eager") is model
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == (kind, keys, signature)
    for _ in range(2):
        torch.testing.assert_close(model(x), want)
    assert lockstep.stats(model).graphs == 1
    saved = io.BytesIO()
    torch.save(model, saved)
    assert b"lockstep" not in saved.getvalue()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(x), want)
        with pytest.raises(TypeError, match="did not come from"):
            lockstep.stats(twin)
    watcher = weakref.ref(model)
    del model
    assert watcher() is None


class Scale(nn.Module):
    factor = 2

    def forward(self, x):
        return x * self.factor

    def __getstate__(self):
        return vars(self).copy()  # as the recurrent layers do


def by_hand(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
@pytest.mark.parametrize("mark", [lockstep.compile, lockstep.disable])
@pytest.mark.parametrize("clone", [copy.copy, by_hand, nn.Module._replicate_for_data_parallel])
def test_a_shallow_copy_runs_itself(clone, mark):
    original = mark(Scale())
    twin = clone(original)
    twin.factor = 3
    outer = lockstep.compile(lambda module: module(X + 0), backend="eager")
    assert [each(X)[0].item() for each in (original, twin) * 3] == [2, 3] * 3
    assert [outer(each)[0].item() for each in (original, original, twin) * 2] == [2, 2, 3] * 2
    assert lockstep.stats(outer).compiled and len(lockstep.stats(outer).breaks) == (mark is lockstep.disable)
    with pytest.raises(TypeError, match="did not come from"):
        lockstep.stats(twin)
    del original
    assert twin(X)[0].item() == 3
    lockstep.compile(twin)
    assert [twin(X)[0].item() for _ in "ab"] == [3, 3] and lockstep.stats(twin).compiled


def test_a_replica_says_that_it_is_not_compiled():
    model = lockstep.compile(Scale())
    with pytest.warns(lockstep.EagerWarning, match="DataParallel") as caught:
        [model._replicate_for_data_parallel()(X) for _ in "ab"]
    assert (len(caught), lockstep.stats(model).calls) == (1, 0)


@pytest.mark.parametrize("kind", ["function", "method", "module"])
def test_disable(kind):
    seen = []

    class Probe(nn.Module):
        def forward(self, x):
            seen.append(sys._getframe().f_code.co_argcount)  # an interpreted frame's stand-in has three
            return x + 1

    probe = {"function": lambda x: Probe.forward(None, x), "method": Probe().forward, "module": Probe()}[kind]
    probe = lockstep.disable(probe)
    f = lockstep.compile(lambda x: probe(x * 2) * 2, backend="eager")
    with pytest.warns(lockstep.EagerWarning, match="marked with lockstep.disable") as caught:
        assert [f(X)[0].item() for _ in range(3)] == [6] * 3
    assert (len(caught), seen, lockstep.stats(f).graphs) == (1, [2] * 3, 2)


@pytest.mark.parametrize("is_made_again", [False, True])
def test_disable_inside_a_step_keeps_what_is_compiled(is_made_again):
    def same(x):
        return x + 1

    @lockstep.compile(backend="eager")
    def f(x):
        return lockstep.disable((lambda y: y + 1) if is_made_again else same)(x * 2) * 2

    other = lockstep.compile(lambda x: x * 3, backend="eager")
    with pytest.warns(lockstep.EagerWarning) as caught:
        assert [(f(X)[0].item(), other(X)[0].item()) for _ in range(12)] == [(6, 3)] * 12
    assert lockstep.stats(other).graphs == 1
    if not is_made_again:
        assert (len(caught), lockstep.stats(f).graphs) == (1, 2)


def test_fullgraph_raises_past_the_users_handlers_and_unwinds():
    @lockstep.compile(fullgraph=True)
    def f(x):
        try:
            with torch.no_grad():
                os.getpid()
        except Exception:
            return "swallowed"

    line = inspect.unwrap(f).__code__.co_firstlineno + 4
    with pytest.raises(lockstep.GraphBreak, match=rf"test_api.py:{line}: \w+.getpid"):
        f(X)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("failure", [lambda x: x @ torch.ones(3), lambda x: {}[x.ndim]])
def test_an_error_keeps_the_users_traceback(failure):
    def outer(x):
        return failure(x + 1)

    def user_lines(function):
        with pytest.raises((RuntimeError, KeyError)) as caught:
            function(X)
        entries = traceback.extract_tb(caught.tb)
        assert entries[-1].filename == __file__
        return str(caught.value), [(each.name, each.line) for each in entries if each.filename == __file__]

    assert user_lines(lockstep.compile(outer)) == user_lines(outer)


def test_an_uncaught_error_is_printed_without_blank_lines(capsys):
    with pytest.raises(KeyError) as caught:
        lockstep.compile(lambda x: {}[x.ndim])(X)
    sys.__excepthook__(caught.type, caught.value, caught.tb)
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1] == "KeyError: 1"
    assert all(map(str.strip, lines))


def test_recompilations_are_logged_and_explained(caplog):
    settings = {"mode": "sum"}

    @lockstep.compile(backend="eager")
    def f(x):
        y = getattr(x, settings["mode"])()
        os.getpid()
        return y + 1

    with caplog.at_level(logging.INFO, "lockstep"), warnings.catch_warnings(action="ignore"):
        f(X), f(X)
        settings["mode"] = "mean"
        f(X), f(X)
    where = f"{__file__}:{inspect.unwrap(f).__code__.co_firstlineno + 2}"
    change = f"the value of settings['mode'] was 'sum', and is now 'mean' (read at {where})"
    messages = [each.getMessage() for each in caplog.records if each.name == "lockstep.recompiles"]
    assert messages[-2].startswith("call 3: recording") and messages[-2].endswith(change)
    assert all(part in messages[-1] for part in ("call 4: compiled", change, "recording 0.", "backend 0.", "guards 0."))
    text = lockstep.explain(f, details=True)
    assert all(part in text for part in ("4 calls, 3 compilations", "Graph 3", "os.getpid()", change, "= mean(t0)"))


def run_python(source, **environment):
    run = subprocess.run([sys.executable, "-c", source], env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run


def test_the_environment_switches_logging_on_and_torch_compile_stays_unloaded():
    source = "import sys, torch, lockstep; f = lockstep.compile(lambda x: x + 1); [f(torch.ones(1)) for _ in 'ab']\n"
    run = run_python(source + "assert 'torch._dynamo' not in sys.modules", LOCKSTEP_LOG="1")
    assert "lockstep.recompiles: call 2: compiled" in run.stderr


def test_importing_is_light():
    run_python("import sys, lockstep; assert not {'torch', 'llvmlite', 'lockstep.capture'} & set(sys.modules)")


def counting_step():
    total, log = torch.zeros(2), []

    def step():
        log.append("before")
        total.add_(1)
        result = total.mul(2)
        log.append("after")
        return result

    return step, total, log


@pytest.mark.parametrize("where", ["variable", "add_call", "graph", "backend"])
def test_a_fault_falls_back_with_no_effect_repeated(where, monkeypatch):
    def fault(*args):
        raise ZeroDivisionError("injected")

    if where == "backend":
        monkeypatch.setattr(backends, "resolve", lambda *args: fault)
    else:
        monkeypatch.setattr(TensorRecording if where == "graph" else TraceBuilder, where, fault)
    with pytest.raises(ZeroDivisionError, match="injected"):
        strict = lockstep.compile(counting_step()[0])
        strict(), strict()
    monkeypatch.setenv("LOCKSTEP_STRICT", "0")
    step, total, log = counting_step()
    f = lockstep.compile(step)
    with pytest.warns(lockstep.EagerWarning, match="internal fault.*injected") as caught:
        assert [f()[0].item() for _ in range(12)] == list(range(2, 26, 2))
    assert (len(caught), total[0].item(), log) == (1, 12, ["before", "after"] * 12)
    assert not lockstep.stats(f).compiled


def test_a_trace_that_the_backend_refuses_runs_eagerly(monkeypatch):
    def refuse(trace):
        raise Unsupported("no kernel for this")

    monkeypatch.setattr(backends, "resolve", lambda *args: refuse)
    step, total, _ = counting_step()
    f = lockstep.compile(step)
    with pytest.warns(lockstep.EagerWarning, match=r"test_api.py:\d+: .*no kernel for this") as caught:
        f(), f(), f()
    assert (len(caught), total[0].item(), lockstep.stats(f).compiled) == (1, 3, False)
    whole = lockstep.compile(step, fullgraph=True)
    with pytest.raises(lockstep.GraphBreak, match="no kernel for this"):
        whole(), whole()


def test_only_the_line_that_the_backend_refuses_runs_eagerly(monkeypatch):
    def refuse_cosines(trace):
        for node in trace.nodes:
            if node.target.__name__ == "cos":
                raise Unsupported("no kernel for this", node.where)
        return EagerProgram(trace)

    def step(x):
        y = x.sin()
        y = y.cos()
        return y + 1

    monkeypatch.setattr(backends, "resolve", lambda *args: refuse_cosines)
    f = lockstep.compile(step)
    with pytest.warns(lockstep.EagerWarning, match=f":{step.__code__.co_firstlineno + 2}: .*no kernel") as caught:
        assert all(torch.equal(f(X), step(X)) for _ in range(3))
    assert (len(caught), lockstep.stats(f).graphs, lockstep.stats(f).compiled) == (1, 2, True)


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a callable"):
        lockstep.compile(3)
    with pytest.raises(ValueError, match="backend"):
        lockstep.compile(abs, backend="no such backend")
    with pytest.raises(ValueError, match="dynamic"):
        lockstep.compile(abs, dynamic="yes")
    with pytest.raises(TypeError, match="did not come from"):
        lockstep.explain(abs)


def test_a_callable_objects_attributes_are_reached_through_the_compiled_one():
    class Step:
        def __init__(self):
            self.calls, self.scale = 0, 1.0

        def __call__(self, x):
            self.calls += 1
            return x * self.scale

    step, x = lockstep.compile(Step()), torch.ones(1)
    results = [step(x).item() for _ in range(3)]
    step.scale = 2.0
    twin = copy.copy(step)
    twin.scale = 5.0
    assert [*results, step(x).item(), twin(x).item(), step.calls] == [1, 1, 1, 2, 5, 4]
    assert lockstep.stats(step).compiled
