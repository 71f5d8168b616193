"""Which differences between two states `verify` puts down to rounding."""

import math

import pytest
import torch

from lockstep.verification.compare import differences

ONES = torch.ones(4)


def differs(eager, compiled, before=None, perturbed=None):
    return bool(
        differences({"x": before}, {"x": eager}, {"x": eager if perturbed is None else perturbed}, {"x": compiled})
    )


@pytest.mark.parametrize(
    ("eager", "near", "far"),
    [
        (ONES, ONES + 1e-6, ONES + 1e-3),
        (ONES, ONES, ONES.double()),
        (ONES, ONES, ONES * math.nan),
        (ONES * math.inf, ONES * math.inf, ONES * -math.inf),
        (ONES.long() * 10**6, ONES.long() * 10**6, ONES.long() * 10**6 + 1),
        (0.5, 0.5000001, 0.501),
        (3, 3, 3.0),
        ("step 3: 0.1638748", "step 3: 0.1638747", "step 4: 0.1638748"),
    ],
)
def test_rounding_passes_and_more_does_not(eager, near, far):
    assert (differs(eager, near), differs(eager, far)) == (False, True)


def test_a_weight_is_judged_by_its_update_not_its_size():
    assert not differs(ONES + 1e-3, ONES + 1.01e-3)
    assert differs(ONES + 1e-3, ONES + 1.01e-3, before=ONES)


def test_a_value_that_eager_itself_cannot_hold_steady_gets_more_room():
    assert not differs(ONES, ONES + 1e-2, perturbed=ONES - 5e-3)


def test_state_that_only_one_side_has_is_reported():
    assert differences({}, {"a": 1}, {"a": 1}, {"b": 1}) == [
        "`b` is set only by the compiled step",
        "`a` is set only by eager",
    ]
