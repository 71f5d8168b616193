import pytest
import torch
from operators.against_eager import agree, programs
from torch import nn

from lockstep.plan.memory import plan_memory


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"scale_grad_by_freq": True}], ids=str)
def test_an_embeddings_gradient_is_never_dense(options):
    def step(table, ids):
        table(ids).sin().sum().backward()
        norm = nn.utils.clip_grad_norm_(table.parameters(), 1.0)
        with torch.no_grad():
            table.weight.sub_(table.weight.grad, alpha=0.5)
        table.zero_grad()
        return norm

    table, ids = nn.Embedding(3000, 48, **options), torch.tensor([[3, 7, 2999, 7], [0, 3, 7, 41]])
    with programs() as graphs:
        agree(step, table, ids, library_calls=None)
    assert plan_memory(graphs[0]).arena_bytes < table.weight.nbytes / 4
