"""The rule that decides whether a curve followed eager, on curves made for the purpose."""

import math

import numpy as np
import pytest

from lockstep.tools.converge.outcome import Outcome
from lockstep.tools.converge.record import Evaluation, Record

STEPS = 200
LOSSES = np.linspace(7, 3, STEPS)
CHAOS = 1e-7 * np.exp(np.arange(STEPS) / 20)


def record(gap=0.0, norm_gap=0.0, eager_steps=(0, 1), held_out=3.0):
    return Record(
        "run",
        losses=list(LOSSES * (1 + gap)),
        grad_norms=list(np.ones(STEPS) * (1 + norm_gap)),
        ran_compiled=[step not in eager_steps for step in range(STEPS)],
        evaluation=Evaluation(held_out, 0.5, ran_compiled=True),
    )


def problems(run, drift=1e-7, eager=None, loss_after=3.0):
    return Outcome(eager or record(), record(drift), [run], STEPS, 7.0, loss_after).problems


def from_step(step, value):
    return np.where(np.arange(1, STEPS + 1) >= step, value, 0.0)


def test_drift_is_allowed_only_where_eager_drifts_too():
    assert problems(record(3 * CHAOS), drift=CHAOS) == []
    assert "parts from eager at step 72" in problems(record(3 * CHAOS))[0]


def test_late_chaos_does_not_excuse_an_early_error():
    assert CHAOS[-1] > 1e-3
    assert "at step 5: its loss" in problems(record(from_step(5, 1e-4)), drift=CHAOS)[0]


def test_the_gradient_norm_is_judged_as_well():
    assert "at step 9: its gradient norm" in problems(record(from_step(30, 1e-2), norm_gap=from_step(9, 1e-2)))[0]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_parts(value):
    assert "at step 40" in problems(record(from_step(40, value)))[0]


def test_a_step_that_overflows_in_eager_too_is_passed_over():
    overflow = np.where(np.arange(STEPS) == 0, math.inf, 0.0)
    assert problems(record(norm_gap=overflow), eager=record(norm_gap=overflow)) == []


def test_the_held_out_loss_is_judged():
    assert "in evaluation" in problems(record(held_out=3.01))[0]


@pytest.mark.parametrize("loss_after", [7.0, math.nan])
def test_the_loss_must_fall(loss_after):
    assert "did not fall" in problems(record(), loss_after=loss_after)[0]


def test_recording_a_new_branch_is_no_fallback_but_staying_eager_is():
    assert problems(record(eager_steps=(0, 1, 50, 120))) == []
    assert "fell back to eager in 50 of" in problems(record(eager_steps=range(150, STEPS)))[0]
