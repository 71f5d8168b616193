"""Decides whether a compiled run followed eager.

Training amplifies rounding, by an amount that depends on the model and the data, so no fixed tolerance fits. The
measure is a second eager run whose first weights were moved by a rounding error: a compiled run may stray from
eager about as far as that one does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lockstep.tools.converge.record import Record
from lockstep.tools.runners import WARM_UP_STEPS

Series = NDArray[np.float64]

# Two runs that differ by rounding drift apart at one rate, but from a random start: hence a factor, and a head start.
FACTOR = 10
LOOK_AHEAD = 10
# Both eager runs add up nearly all their sums in the same order, so their gap does not show the error of those.
LOSS_FLOOR = 1e-5
NORM_FLOOR = 1e-3


@dataclass(frozen=True)
class Comparison:
    """One series of a run against eager's, step by step."""

    gaps: Series
    allowed: Series

    @property
    def first_parting(self) -> int | None:
        """The first step outside what is allowed, counted from 1."""
        outside = np.flatnonzero(self.gaps > self.allowed)
        return int(outside[0]) + 1 if len(outside) else None


def gaps(eager: Sequence[float], other: Sequence[float]) -> Series:
    """Differences relative to the size of eager's values. A NaN or infinity that eager lacks is infinitely far."""
    steps = min(len(eager), len(other))
    ours, theirs = np.array(other[:steps], dtype=float), np.array(eager[:steps], dtype=float)
    # Where eager itself overflows, as a float16 step may, there is nothing to compare with.
    comparable = np.isfinite(theirs)
    if not comparable.any():
        return np.zeros(steps)
    # A loss near zero is a difference of large logits, and has their rounding error, not one in proportion to itself.
    size = np.maximum(np.abs(theirs), max(np.abs(theirs[comparable]).mean() / 10, np.finfo(float).tiny))
    with np.errstate(invalid="ignore", over="ignore"):
        relative = np.abs(ours - theirs) / size
    return np.where(comparable, np.where(np.isfinite(ours), relative, np.inf), 0.0)


def compare(eager: Sequence[float], perturbed: Sequence[float], other: Sequence[float], floor: float) -> Comparison:
    own = gaps(eager, perturbed)
    drift = np.maximum.accumulate(np.where(np.isfinite(own), own, 0.0))
    found = gaps(eager, other)
    ahead = np.minimum(np.arange(len(found)) + LOOK_AHEAD, len(drift) - 1)
    return Comparison(found, np.maximum(FACTOR * drift[ahead], floor))


def compare_losses(eager: Record, perturbed: Record, run: Record) -> Comparison:
    return compare(eager.losses, perturbed.losses, run.losses, LOSS_FLOOR)


def compare_norms(eager: Record, perturbed: Record, run: Record) -> Comparison:
    return compare(eager.grad_norms, perturbed.grad_norms, run.grad_norms, NORM_FLOOR)


def first_parting(eager: Record, perturbed: Record, run: Record) -> tuple[int, str] | None:
    """The first step at which `run` leaves eager, and a sentence that says how."""
    partings = []
    for name, comparison, theirs, ours in (
        ("loss", compare_losses(eager, perturbed, run), eager.losses, run.losses),
        ("gradient norm", compare_norms(eager, perturbed, run), eager.grad_norms, run.grad_norms),
    ):
        if (step := comparison.first_parting) is not None:
            i = step - 1
            how = _how(name, ours[i], theirs[i], comparison.gaps[i], comparison.allowed[i])
            partings.append((step, f"{run.runner} parts from eager at step {step}: {how}"))
    return min(partings, key=lambda parting: parting[0], default=None)


def judge(eager: Record, perturbed: Record, run: Record) -> list[str]:
    """What is wrong with a compiled run, as sentences. It passes if there are none."""
    problems = []
    if parting := first_parting(eager, perturbed, run):
        problems.append(parting[1])
    elif eager.evaluation and perturbed.evaluation and run.evaluation:
        # The held-out loss is one more point on the curve, so it has the allowance of the last step.
        curves = [[*r.losses, r.evaluation.loss] for r in (eager, perturbed, run) if r.evaluation]
        final = compare(curves[0], curves[1], curves[2], LOSS_FLOOR)
        if final.gaps[-1] > final.allowed[-1]:
            how = _how("held-out loss", run.evaluation.loss, eager.evaluation.loss, final.gaps[-1], final.allowed[-1])
            problems.append(f"{run.runner} parts from eager in evaluation: {how}")
    if run.error:
        problems.append(f"{run.runner} failed {run.error}")
    if fallback := _fallback(run):
        problems.append(fallback)
    return problems


def _how(name: str, ours: float, theirs: float, gap: float, allowed: float) -> str:
    return f"its {name} is {ours:.7g} against {theirs:.7g}, a gap of {gap:.1e} where rounding explains {allowed:.1e}."


def _fallback(run: Record) -> str | None:
    """A run that was not compiled agrees with eager and proves nothing."""
    steady = run.ran_compiled[WARM_UP_STEPS:]
    missed = [step for step, compiled in enumerate(steady, WARM_UP_STEPS + 1) if not compiled]
    # A batch that takes a new branch is recorded once, and that step is not compiled.
    if missed and (len(missed) == len(steady) or len(missed) > 1 + len(steady) // 20):
        return (
            f"{run.runner} fell back to eager in {len(missed)} of the {len(steady)} steps after warm-up, "
            f"first at step {missed[0]}."
        )
    if run.evaluation and not run.evaluation.ran_compiled:
        return f"{run.runner} fell back to eager in evaluation."
    return None
