"""`lockstep bench` from its command line, with real processes. Faults are planted by the model's own file."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lockstep.cli import main
from lockstep.tools import runners
from lockstep.tools.bench import meter, schedule
from lockstep.tools.bench.job import Mode
from lockstep.tools.bench.process import Lost, Process
from lockstep.tools.bench.row import Row
from lockstep.tools.bench.suites import LIBRARIES, SUITES

FIELDS = str(Path(__file__).parents[2] / "benchmarks/fields.py")
MODEL = """
import os
import torch
import lockstep

def net():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    model.ballast = torch.ones(50_000_000)  # so that the process's peak is steady
    return {"model": model, "loss": lambda model, x: model(x).square().mean(), "batch": torch.randn(32, 8)}

sound_compile, hoard = lockstep.compile, []

def faulty_compile(step, backend):
    if backend == "fuse":  # takes more memory
        hoard.append(torch.ones(50_000_000))
    if backend == "aten":  # compiles a trifle, and runs the step eagerly while its counters say all is well
        trifle, one = sound_compile(lambda x: x + 1, backend=backend), torch.ones(1)
        stats = lockstep.stats
        lockstep.stats = lambda _: stats(trifle)
        return lambda batch: (trifle(one), step(batch))
    if backend == "eager":
        os.abort()
    return sound_compile(step, backend=backend)

if os.environ.get("PLANT_FAULTS"):
    lockstep.compile = faulty_compile
"""


def bench(*options):
    code = main(["bench", "--rounds", "2", "--out", "out", *options])
    with open("out/result.json") as file:
        return code, json.load(file)


def test_figures_are_recorded_and_then_each_planted_fault_is_caught(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "$a<b>$.py").write_text(MODEL)
    model, gate = "$a<b>$.py:net", ("--expected", "expected.csv")
    code, result = bench(model, "--backend", "fuse", *gate, "--update")
    eager, fuse = result["rows"]
    assert (code, result["format"], eager["runner"], fuse["status"]) == (0, 1, "eager", "ok")
    assert (fuse["graphs"], fuse["breaks"], fuse["compiled_share"]) == (1, 0, 1.0)
    assert fuse["speedup_range"][0] <= fuse["speedup"] <= fuse["speedup_range"][1]
    assert None not in (fuse["cold_start_seconds"], fuse["warm_start_seconds"])
    assert 190 < eager["peak_mb"] < 240 if sys.platform == "linux" else eager["peak_mb"] is None
    page = (tmp_path / "out/report.html").read_text()
    assert "$a&lt;b&gt;$.py:net" in page and "<b>" not in page

    monkeypatch.setenv("PLANT_FAULTS", "1")
    code, result = bench(model, "--backend", "fuse", "--backend", "aten", "--backend", "eager", *gate)
    assert code == 1
    assert [row["status"] for row in result["rows"]] == ["ok", "ok", "fell back", "crashed"]
    problems = "\n".join(result["problems"])
    assert (f"{model}, lockstep:fuse: memory compression is" in problems) == (sys.platform == "linux")
    assert f"{model}, lockstep:aten: fell back: only 0% of its ops ran compiled" in problems
    assert f"{model}, lockstep:eager: crashed: ended by SIGABRT" in problems


class _InThisProcess:
    """Stands in for `Process`, which would spend most of a test on imports."""

    def __init__(self, kind, argument, **_):
        self.served = kind(argument)

    def call(self, method):
        return getattr(self.served, method)()

    def close(self):
        pass


def test_a_job_is_timed_over_its_whole_run(tmp_path, monkeypatch):
    """On a clock of the test's own, a step takes 3 in eager and 1 compiled, but for a stall of 50 at the fifth."""
    clock, sound_prepare = [0.0], runners.prepare

    def prepare(runner, *args, **options):
        step, costs = sound_prepare(runner, *args, **options), iter([1] * 4 + [50] + [1] * 99)

        def call(batch):
            clock[0] += 3 if runner == "eager" else next(costs)
            return step.call(batch)

        return runners.Runnable(call, step.counters)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(schedule, "Process", _InThisProcess)
    monkeypatch.setattr(runners, "prepare", prepare)
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    code, result = bench(FIELDS, "--only", "matrix_factorisation", "--backend", "fuse")
    eager, fuse = result["rows"]
    assert (code, fuse["model"], fuse["breaks"], fuse["compiled_share"]) == (0, "matrix_factorisation", 0, 1.0)
    assert (eager["run_seconds"], fuse["run_seconds"], fuse["run_speedup"]) == (69, 72, 69 / 72)
    assert (eager["most_behind_seconds"], fuse["most_behind_seconds"], fuse["speedup"]) == (0, 39, 3)
    assert "Most behind" in (tmp_path / "out/report.html").read_text()


def test_a_stored_result_has_no_field_that_a_new_one_lacks(tmp_path, monkeypatch):
    """The stored one was written before there were jobs."""
    stored = json.loads(Path(__file__).with_name("stored_bench_result.json").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(schedule, "measure", lambda *_: [Row(**row) for row in stored["rows"]])
    code, result = bench("small_mlp", "--backend", "fuse")
    assert (code, result["format"]) == (0, stored["format"])
    assert all(set(stored[part]) <= set(result[part]) for part in ("settings", "hardware")) and set(stored) <= set(
        result
    )
    assert all(old.items() <= new.items() for old, new in zip(stored["rows"], result["rows"], strict=True))


def test_ctrl_c_keeps_the_models_so_far(tmp_path, monkeypatch):
    def measure(source, *_):
        if source.name == "linear_1000":
            signal.raise_signal(signal.SIGINT)
        return [Row(source.name, "eager")]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(schedule, "measure", measure)
    code, result = bench("small")
    assert (code, result["verdict"], [row["model"] for row in result["rows"]]) == (130, "interrupted", ["small_mlp"])


def test_a_hang_is_ended_at_the_time_limit(tmp_path):
    process = Process(time.sleep, 1000, environment={}, limit=0.5, log=tmp_path / "log")
    with closing(process), pytest.raises(Lost, match="timed out"):
        process.call("anything")
    with pytest.raises(ProcessLookupError):
        os.kill(process._process.pid, 0)


def test_running_out_of_memory_is_reported_as_that(tmp_path):
    process = Process(torch.empty, 2**60, environment={}, limit=120, log=tmp_path / "log")
    with closing(process), pytest.raises(Lost, match="out of memory"):
        process.call("sum")
    assert "Traceback" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("suite", "name"), [("huggingface", "llama"), ("timm", "regnety_002"), ("small", "linear_1000")]
)
def test_a_model_of_each_suite_takes_a_step(suite, name):
    pytest.importorskip(LIBRARIES.get(suite, "torch"))
    work = Mode().build(SUITES[suite][name])
    weight = list(work.training.model.parameters())[-1]
    before = weight.detach().clone()
    loss, _ = work.training.step({key: tensor[:2] for key, tensor in work.batch().items()})
    assert loss.isfinite() and not torch.equal(weight, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "resnet"], "Did you mean resnet18?"),
        (["vision"], "'vision' is not a suite"),
        (["absent.py:net"], "absent.py does not exist"),
        (["absent.py"], "absent.py does not exist"),
        ([__file__], "has no function called job_NAME"),
        ([FIELDS, "--only", "pp"], "Did you mean ppo?"),
        ([FIELDS, "--amp", "bf16"], "run as they are written"),
        (["--update"], "Give both"),
        (["--expected", "absent.csv"], "Create it with --update"),
        (["--expected", "absent.csv", "--backend", "tuned"], "no --backend is one of Lockstep's"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *options]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seconds", ["1e12", "inf", "nan", "0"])
def test_a_time_limit_that_cannot_be_kept_is_refused(capsys, seconds):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "--timeout", seconds])
    assert stop.value.code == 2 and "above zero and at most 2,000,000" in capsys.readouterr().err
