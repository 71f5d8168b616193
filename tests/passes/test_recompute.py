import pytest
import torch
from operators.against_eager import agree, programs
from torch.nn import functional as F

from lockstep.plan.memory import plan_memory

ROWS, WIDTH, LAYERS = 2048, 32, 12


@pytest.mark.parametrize("activation", [F.gelu, F.silu, lambda x: F.layer_norm(x, (WIDTH,))])
def test_a_layer_keeps_one_tensor_and_not_two(activation):
    def step(x, weight):
        for _ in range(LAYERS):
            x = activation(x @ weight)
        return torch.autograd.grad((x @ weight).square().mean(), weight)

    torch.manual_seed(0)
    x, weight = torch.randn(ROWS, WIDTH).double(), (torch.randn(WIDTH, WIDTH) / 4).double().requires_grad_()
    with programs() as graphs:
        agree(step, x, weight, library_calls=None)
    assert plan_memory(graphs[0]).arena_bytes < (LAYERS + 5) * x.nbytes
