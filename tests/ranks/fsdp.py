"""FSDP2, whose hooks gather each module's parameters around its forward and its backward."""

import functools

import torch
import torch.distributed as dist
from ranks.ddp import training_step
from ranks.pair import compare, own_batches, scenario
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lockstep

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "foreach adam": functools.partial(torch.optim.Adam, foreach=True, amsgrad=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 5), nn.Linear(5, 4)

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(self.norm(x)).tanh(), 0.25))


def sharded_model(compile_block=lambda block: block, **options):
    """Its 5 rows are split unevenly, and the last layer's single row leaves rank 1 with nothing."""
    model = nn.Sequential(Block(), Block(), nn.Linear(4, 1))
    mesh = init_device_mesh("cpu", (2,))
    for block in model[:2]:
        fully_shard(compile_block(block), mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole_weights(model):
    return [weight.detach().full_tensor() for weight in model.parameters()]


@scenario(*OPTIMIZERS)
def a_whole_step(name):
    def train(jit):
        model = sharded_model()
        step = training_step(jit, "step", model, kind=OPTIMIZERS[name])
        return list(map(step, own_batches(5))), whole_weights(model)

    # The graphs are two blocks, the last layer, the loss and the update. Each sharded module has two breaks.
    jit = compare(train, graphs=5, breaks=3 * 2 + 3)
    assert jit.last.kernels > 5


@scenario("blocks", "root")
def compiled_modules(which):
    def train(jit):
        model = sharded_model(jit) if which == "blocks" else jit(sharded_model())
        return list(map(training_step(jit, which, model), own_batches(4))), whole_weights(model)

    compare(train, **({"graphs": 1, "breaks": 2} if which == "blocks" else {"graphs": 3, "breaks": 6}))


@scenario()
def mixed_precision_and_accumulation_while_one_rank_starts_again():
    def train(jit):
        model = sharded_model(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @jit
        def step(x):
            for last, half in enumerate(x.chunk(2)):
                model.set_requires_gradient_sync(bool(last))
                model(half).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for number, x in enumerate(own_batches(6)):
            if (number, dist.get_rank()) == (3, 1):
                lockstep.reset()
            step(x)
        return whole_weights(model)

    jit = compare(train, backend="aten", graphs=None)
    assert jit.last.compiled and jit.last.graphs >= 9
