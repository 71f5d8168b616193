"""`lockstep converge` from its command line: it passes a sound compiler and catches each planted fault."""

import importlib.util
import json
import random
import re
import signal

import pytest
import safetensors.torch
import torch
import transformers

import lockstep
from lockstep.cli import main
from lockstep.tools import runners
from lockstep.tools.converge import report

WORDS = {"sky": ["cloud", "rain", "wind", "sun"], "sea": ["wave", "tide", "salt", "fish"]}
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def converge(tmp_path, monkeypatch):
    """Runs the command on a tiny model in a folder, and returns its exit code and `result.json`."""
    chooser = random.Random(0)
    rows = [f"{' '.join(chooser.choices(WORDS[label], k=chooser.randint(3, 9)))},{label}" for label in [*WORDS] * 40]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows]))
    transformers.BertConfig(**SIZES, intermediate_size=32, max_position_embeddings=16).save_pretrained(
        tmp_path / "bert"
    )
    monkeypatch.chdir(tmp_path)

    def run(*options, plots=False):
        with monkeypatch.context() as patch:
            if not plots:
                patch.setattr(report, "_plot", lambda page, outcome: None)
            code = main(
                ["converge", "--model", "bert", "--data", "data.csv", "--steps", "20", "--out", "out", *options]
            )
        return code, json.loads((tmp_path / "out/result.json").read_text())

    return run


@pytest.fixture
def plant(monkeypatch):
    """`plant(fault)` calls `fault(training, step)` before each training step of the compiled run, and of no other."""

    def install(fault):
        prepare = runners.prepare

        def faulty(runner, training, function, **options):
            sound = prepare(runner, training, function, **options)
            if not runners.is_lockstep(runner) or function != training.step:
                return sound
            steps = iter(range(1, 1000))

            def call(batch):
                fault(training, next(steps))
                return sound.call(batch)

            return runners.Runnable(call, sound.counters)

        monkeypatch.setattr(runners, "prepare", faulty)

    return install


def test_the_defaults_train_a_compiled_bert_that_follows_eager(tmp_path, capsys):
    assert main(["converge", "--steps", "8", "--batch-size", "4", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    eager, compiled = result["eager"], result["compiled"]
    assert (result["format"], result["verdict"], result["seed"]) == (1, "passed", 0)
    assert result["versions"]["torch"] and result["hardware"]["cpu"]
    assert len(eager["losses"]) == 8
    assert compiled["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert compiled["grad_norms"] == pytest.approx(eager["grad_norms"], rel=1e-3)
    assert compiled["ran_compiled"][2:] == [True] * 6 and compiled["evaluation"]["ran_compiled"]
    assert (compiled["graphs"], compiled["breaks"], sum(compiled["compilations"][3:])) == (1, 0, 0)
    assert compiled["kernels"] > 0
    assert result["perturbed"]["grad_norms"] != eager["grad_norms"]
    assert "times eager's speed" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert [source[:15] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:image/png;"] * 5


def test_fine_tuning_with_two_backends(converge):
    code, result = converge("--task", "finetune", "--optimizer", "sgd", "--backend", "eager", "--backend", "aten")
    assert (code, result["problems"], result["settings"]["classes"]) == (0, [], ["sea", "sky"])
    runs = [result["compiled"], *result["also_compiled"]]
    assert [run["runner"] for run in runs] == ["lockstep:eager", "lockstep:aten"]
    assert all(run["ran_compiled"][-1] for run in runs)


def test_a_decoder_is_trained_to_predict_the_next_token(converge):
    transformers.GPT2Config(**SIZES, n_positions=16).save_pretrained("gpt")
    code, result = converge("--model", "gpt", "--backend", "eager")
    assert (code, result["settings"]["objective"]) == (0, "causal language modelling")
    assert result["compiled"]["ran_compiled"][-1]


def test_a_slightly_wrong_gradient_is_caught(converge, plant):
    def steeper(training, step):
        if step == 1:
            sound = training.loss

            def loss(model, batch):
                value, logits = sound(model, batch)
                return value + 0.005 * (value - value.detach()), logits

            training.loss = loss

    plant(steeper)
    code, result = converge("--backend", "eager")
    assert (code, result["compiled"]["parts_at_step"]) == (1, 1)
    assert "at step 1: its gradient norm" in result["problems"][0]
    assert result["compiled"]["ran_compiled"][-1]


def test_a_stale_learning_rate_is_caught(converge, plant, capsys):
    def stale(training, step):
        if step >= 3:
            training.optimizer.param_groups[0]["lr"] = training.optimizer.defaults["lr"]

    plant(stale)
    code, result = converge("--backend", "eager", plots=True)
    step = result["compiled"]["parts_at_step"]
    assert code == 1 and 5 <= step <= 8  # the rate first differs in step 4, and that shows in the loss of step 5
    assert f"parts from eager at step {step}" in capsys.readouterr().out
    assert result["compiled"]["ran_compiled"][-1]


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
def test_a_silent_fallback_is_caught(converge, monkeypatch):
    compile = lockstep.compile
    monkeypatch.setattr(lockstep, "compile", lambda step, **options: compile(lockstep.disable(step), **options))
    code, result = converge("--backend", "eager")
    assert result["compiled"]["losses"] == result["eager"]["losses"]
    assert code == 1 and "fell back to eager in 17 of the 17 steps" in result["problems"][0]


def test_a_crash_of_the_compiler_fails_and_leaves_the_other_runs(converge, plant):
    plant(lambda training, step: 1 / (step - 6))
    code, result = converge("--backend", "eager")
    assert code == 1 and "failed at step 6: ZeroDivisionError" in result["problems"][0]
    assert (len(result["compiled"]["losses"]), len(result["eager"]["losses"])) == (5, 20)


@pytest.mark.parametrize("at_step", [1, 7])
def test_ctrl_c_keeps_the_steps_so_far(converge, plant, tmp_path, at_step):
    plant(lambda training, step: step == at_step and signal.raise_signal(signal.SIGINT))
    code, result = converge("--backend", "eager")
    assert (code, result["verdict"]) == (130, "interrupted")
    assert len(result["eager"]["losses"]) == len(result["compiled"]["losses"]) == at_step - 1
    assert f"Stopped after {at_step - 1} of 20 steps" in (tmp_path / "out/report.html").read_text()


def test_a_users_text_stays_text(converge, tmp_path, capsys):
    data = tmp_path / "[red]<img src=x>.csv"
    data.write_text((tmp_path / "data.csv").read_text().replace("sky", "<script>alert(1)</script>"))
    converge("--task", "finetune", "--data", data.name, "--backend", "eager", "--steps", "4")
    page = (tmp_path / "out/report.html").read_text()
    assert "<script>" not in page and "<img src=x>" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert data.name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "2"], "--steps must be at least 4"),
        (["--data", "absent.csv"], "absent.csv does not exist"),
        (["--data", "x" * 300], "File name too long"),
        (["--text-column", "a"], "Give it with --data"),
        (["--backend", "fast"], "'fast'"),
        (["--device", "abacus"], "--device abacus can't be used"),
        (["--model", "."], "can't load --model ."),
        (["--out", "data.csv"], "can't make the output folder data.csv"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(converge, tmp_path, capsys, options, message):
    assert main(["converge", "--steps", "4", *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("damage", ["pointer", "cut short", "empty"])
def test_unreadable_weights_are_named(converge, tmp_path, capsys, name, damage):
    path = tmp_path / "bert" / name
    (torch.save if name.endswith(".bin") else safetensors.torch.save_file)({"weight": torch.ones(999)}, path)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 4000\n"
    path.write_bytes({"pointer": pointer, "cut short": path.read_bytes()[:-900], "empty": b""}[damage])
    assert main(["converge", "--model", "bert", "--data", "data.csv"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert (f"{name} is a Git LFS pointer" if damage == "pointer" else "download it again") in message


@pytest.mark.parametrize("obstacle", ["result.json", "report.html", "result.json.partial"])
def test_an_output_that_cannot_be_written_stops_it_before_training(converge, tmp_path, capsys, obstacle):
    (tmp_path / "out" / obstacle).mkdir(parents=True)
    assert main(["converge", "--model", "bert", "--data", "data.csv", "--out", "out"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"can't write out/{obstacle.removesuffix('.partial')}" in message


def test_a_missing_extra_is_named(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find_spec(name))
    assert main(["converge"]) == 2
    assert "torch-lockstep[plots]" in capsys.readouterr().err
