"""Presents the outcome of `converge` as a table and curves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lockstep.tools import page as pages
from lockstep.tools.converge import verdict
from lockstep.tools.converge.outcome import Outcome
from lockstep.tools.converge.record import Record
from lockstep.tools.page import COLOURS, GREY, Page, Table, figure
from lockstep.tools.runners import WARM_UP_STEPS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BARS = "▁▂▃▄▅▆▇█"
_SKETCH_WIDTH = 40
_NO_GAP = 1e-8  # where a gap of zero is drawn, since the axis is logarithmic


def title(settings: dict[str, Any]) -> str:
    return f"{settings['model']}: {settings['objective']} on {settings['data']}"


def publish(folder: Path, outcome: Outcome, result: dict[str, Any]) -> None:
    summary = [*_summary(outcome, result["settings"]["steps"]), *result["notes"]]
    page = Page(title(result["settings"]), outcome.verdict, outcome.problems, summary, _tables(outcome))
    if outcome.steps:
        _plot(page, outcome)
        pages.console().print(_sketches(outcome))
    pages.write_page(folder, page, result)
    pages.show(page)
    pages.console().print(f"Report: {folder / 'report.html'}")


def _summary(outcome: Outcome, asked: int) -> list[str]:
    lines = [f"Stopped after {outcome.steps} of {asked} steps."] if outcome.interrupted else []
    if outcome.loss_before is not None and outcome.loss_after is not None:
        lines.append(
            f"In {outcome.steps} steps the loss on the first batches went from {outcome.loss_before:.4g} "
            f"to {outcome.loss_after:.4g}."
        )
    for run in outcome.compiled:
        if run.compile_seconds is not None:
            lines.append(
                f"{run.runner} ran at {run.speedup(outcome.eager):.2f} times eager's speed after "
                f"{run.compile_seconds:.1f} s of compiling. "
                f"Its loss was within {outcome.largest_gap(run):.1e} of eager's."
            )
    return lines


def _tables(outcome: Outcome) -> list[Table]:
    runs = [outcome.eager, outcome.perturbed, *outcome.compiled]
    agreement = [
        (
            run.runner,
            figure(run.losses[0] if run.losses else None, "{:.5f}"),
            figure(run.losses[-1] if run.losses else None, "{:.5f}"),
            figure(None if run is outcome.eager else outcome.largest_gap(run), "{:.1e}"),
            figure(run.evaluation and run.evaluation.loss, "{:.5f}"),
            figure(run.evaluation and run.evaluation.accuracy, "{:.1%}"),
        )
        for run in runs
    ]
    speed = [
        (
            run.runner,
            figure(run.step_seconds and run.step_seconds * 1e3, "{:.1f}"),
            figure(run.speedup(outcome.eager), "{:.2f}x"),
            figure(run.compile_seconds, "{:.1f}"),
            figure(None if run is outcome.eager else run.recompilations),
            *map(figure, (run.graphs, run.breaks, run.kernels)),
        )
        for run in (outcome.eager, *outcome.compiled)
    ]
    return [
        Table("Loss", ("Run", "First", "Last", "Largest gap", "Held-out", "Accuracy"), agreement),
        Table("Speed", ("Run", "Step ms", "Speed-up", "Compile s", "Recompiles", "Graphs", "Breaks", "Kernels"), speed),
    ]


def _sketches(outcome: Outcome) -> str:
    """The loss curves as a line of bars each, on one scale."""
    runs = [run for run in (outcome.eager, *outcome.compiled) if run.losses]
    stride = -(-outcome.steps // _SKETCH_WIDTH)
    curves = [[float(np.mean(run.losses[i : i + stride])) for i in range(0, len(run.losses), stride)] for run in runs]
    finite = [value for curve in curves for value in curve if np.isfinite(value)] or [0]
    edges = np.linspace(min(finite), max(finite), len(_BARS) + 1)[1:-1]
    width = max(len(run.runner) for run in runs)
    lines = [
        f"{run.runner:{width}}  {''.join(_BARS[level] for level in np.digitize(curve, edges))}"
        for run, curve in zip(runs, curves, strict=True)
    ]
    return "\n".join(["", "Loss curves", *lines])


def _plot(page: Page, outcome: Outcome) -> None:
    with page.plot("Loss", "Where the runs agree, the compiled curve lies on top of eager's.") as axes:
        _curves(axes, outcome, lambda run: run.losses, "loss")
    with page.plot("Gap to eager's loss", "A run fails at the first step above the shaded area.") as axes:
        _gaps(axes, outcome, verdict.compare_losses)
    with page.plot(
        "Gradient norm", "Before clipping. It shows errors of scale, which Adam hides from the loss."
    ) as axes:
        _curves(axes, outcome, lambda run: run.grad_norms, "norm")
    with page.plot("Gap to eager's gradient norm", "Judged in the same way as the loss.") as axes:
        _gaps(axes, outcome, verdict.compare_norms)
    if outcome.steps > WARM_UP_STEPS:
        with page.plot("Time of a step", "The runs take turns. Steps that record or compile run off the top.") as axes:
            _curves(axes, outcome, lambda run: [seconds * 1e3 for seconds in run.seconds], "milliseconds")
            axes.set_ylim(0, 2e3 * max(run.step_seconds or 0 for run in (outcome.eager, *outcome.compiled)))


def _draw(axes: Axes, values: Sequence[float] | verdict.Series, **style: Any) -> None:
    axes.plot(np.arange(len(values)) + 1, values, **style)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)


def _curves(axes: Axes, outcome: Outcome, series: Callable[[Record], Sequence[float]], unit: str) -> None:
    _draw(axes, series(outcome.eager), label=outcome.eager.runner, color="#b8b8b8", linewidth=3)
    for run, colour in zip(outcome.compiled, cycle(COLOURS)):
        _draw(axes, series(run), label=run.runner, color=colour, linewidth=0.9)
    axes.set_ylabel(unit)


def _gaps(axes: Axes, outcome: Outcome, compare: Callable[[Record, Record, Record], verdict.Comparison]) -> None:
    own = compare(outcome.eager, outcome.perturbed, outcome.perturbed)
    axes.fill_between(np.arange(len(own.allowed)) + 1, _NO_GAP, own.allowed, color="#e3f2e9", label="allowed")
    _draw(axes, np.maximum(own.gaps, _NO_GAP), label=outcome.perturbed.runner, color=GREY, linewidth=0.6, alpha=0.6)
    for run, colour in zip(outcome.compiled, cycle(COLOURS)):
        comparison = compare(outcome.eager, outcome.perturbed, run)
        _draw(axes, np.maximum(comparison.gaps, _NO_GAP), label=run.runner, color=colour, linewidth=0.8)
        if comparison.first_parting is not None:
            axes.axvline(comparison.first_parting, color=colour, linestyle="--", linewidth=1)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:.0e}")
    axes.yaxis.set_minor_formatter("")
    axes.set_ylim(bottom=_NO_GAP)
    axes.set_ylabel("relative gap")
