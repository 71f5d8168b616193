import pytest
import torch

import lockstep


@pytest.mark.parametrize("foreach", [False, True])
def test_counts_share_their_arithmetic_until_they_drift_apart(foreach):
    def run(jit):
        weights = [torch.full((2,), float(number), requires_grad=True) for number in range(70)]
        optimizer = torch.optim.Adam(weights, lr=0.1, foreach=foreach)

        def step():
            torch.stack(weights).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step, compilations = jit(step), []
        for number in range(12):
            if number in (4, 8):
                optimizer.state[weights[number]]["step"].fill_(1)
            step()
            compilations.append(lockstep.stats(step).compilations if jit is lockstep.compile else None)
        return weights, step, compilations

    (expected, *_), (weights, step, compilations) = run(lambda step: step), run(lockstep.compile)
    torch.testing.assert_close(weights, expected)
    assert (compilations[3], compilations[-1]) == (1, 2) and lockstep.stats(step).compiled
