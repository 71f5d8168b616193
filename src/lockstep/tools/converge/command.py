"""Trains every run on the same batches, taking turns step by step, and gathers the result."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lockstep.errors import in_one_line
from lockstep.tools import page, results, runners
from lockstep.tools.converge import report
from lockstep.tools.converge.batches import Batch, Batches, make_batches
from lockstep.tools.converge.models import Model, load_model
from lockstep.tools.converge.outcome import Outcome
from lockstep.tools.converge.ranks import OutOfStep, Ranks, joined, stop_if_distributed
from lockstep.tools.converge.run import PERTURBED, Run, start_run
from lockstep.tools.converge.settings import ROW_LENGTH, Settings
from lockstep.tools.data import builtin
from lockstep.tools.data.examples import Examples, read_examples
from lockstep.tools.devices import map_tensors

_EVALUATION_BATCHES = 12
_SAMPLE_BATCHES = 4


def converge(settings: Settings, out: Path | None) -> str:
    """Run the command and return its verdict."""
    with joined(settings.device) as ranks:
        return _converge(settings, out, ranks)


def _converge(settings: Settings, out: Path | None, ranks: Ranks) -> str:
    device = ranks.device
    names = [runners.EAGER, PERTURBED, *map(runners.runner_of_backend, settings.backends)]
    examples = _examples(settings)
    torch.manual_seed(settings.seed)
    model = load_model(settings.model, examples)
    length = min(ROW_LENGTH[settings.task], getattr(model.module.config, "max_position_embeddings", None) or 1 << 30)
    batches = ranks.share(make_batches(examples, model, settings.rows, length, settings.seed))
    folder = results.output_folder(out, "converge") if ranks.leads else None

    result = results.header("converge", settings.seed, device)
    result["settings"] = _described(settings, model, examples, length) | {"ranks": ranks.count}
    result["notes"] = examples.notes + model.notes + ranks.notes
    for line in (report.title(result["settings"]), *result["notes"]):
        page.console(stderr=True).print(line)

    runs = [start_run(name, model, settings, device) for name in names]
    del model
    outcome = Outcome(runs[0].record, runs[1].record, [run.record for run in runs[2:]])
    try:
        ranks.replicate(runs, batches, settings.seed)
        _train(runs, batches, settings.steps, outcome)
        ranks.agree(outcome)
    except KeyboardInterrupt:
        outcome.interrupted = True
    except OutOfStep:
        pass  # the run's record has the error
    except Exception as error:
        traceback.print_exc()
        outcome.eager.error = f"after {outcome.steps} steps: {in_one_line(error)}"
    for run in runs:
        run.record.keep(outcome.steps)

    if folder is not None:
        result |= outcome.as_json()
        results.write_result(folder, result)
        report.publish(folder, outcome, result)
    return outcome.verdict


def _train(runs: list[Run], batches: Batches, steps: int, outcome: Outcome) -> None:
    eager = runs[0]

    def first(series: Iterator[Batch], count: int) -> Iterator[Batch]:
        return (map_tensors(lambda t: t.to(eager.training.device), batch) for batch in islice(series, count))

    # The curve is too noisy to show a fall in a short run, so that is measured on fixed batches with dropout off.
    sample = list(first(batches.training(), _SAMPLE_BATCHES))
    outcome.loss_before = eager.evaluate(sample).loss
    with page.progress(steps) as advance:
        for batch in first(batches.training(), steps):
            for run in _surviving(runs):
                with _contained(run, f"at step {outcome.steps + 1}"):
                    run.train(batch)
            outcome.steps += 1
            shown = [run.record for run in _surviving(runs) if run.record.runner != PERTURBED]
            advance("loss: " + "  ".join(f"{record.runner} {record.losses[-1]:.5f}" for record in shown))
    page.console(stderr=True).print("Evaluating")
    outcome.loss_after = eager.evaluate(sample).loss
    held_out = list(first(batches.held_out(), min(steps, _EVALUATION_BATCHES)))
    for run in _surviving(runs):
        with _contained(run, "in evaluation"):
            run.record.evaluation = run.evaluate(held_out)


def _surviving(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.record.error is None]


@contextmanager
def _contained(run: Run, when: str) -> Iterator[None]:
    """A compiler's exception ends its own run, and the others go on."""
    try:
        yield
    except Exception as error:
        if not runners.compiles(run.record.runner):
            raise
        traceback.print_exc()
        run.record.error = f"{when}: {in_one_line(error)}"
        stop_if_distributed()


def _examples(settings: Settings) -> Examples:
    labelled = settings.task == "finetune"
    if settings.data is None:
        return builtin.docstrings() if labelled else builtin.reference_manual()
    return read_examples(
        settings.data,
        labelled=labelled,
        text_column=settings.text_column,
        label_column=settings.label_column,
        most=max(20_000, settings.steps * settings.rows),
    )


def _described(settings: Settings, model: Model, examples: Examples, length: int) -> dict[str, Any]:
    """The settings with every default filled in, and the size of the model and the data."""
    described = asdict(settings) | {
        "objective": model.objective,
        "parameters": sum(weight.numel() for weight in model.module.parameters()),
        "data": examples.source,
        "examples": len(examples.texts),
        "classes": examples.classes or None,
        "batch_size": settings.rows,
        "sequence_length": length,
        "lr": settings.learning_rate(model.pretrained),
    }
    del described["seed"]
    return described
