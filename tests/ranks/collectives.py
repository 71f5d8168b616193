"""Collectives that the step calls itself."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from capture.harness import small_model, weights
from ranks.pair import assert_same_on_both_ranks, compare, own_batches, scenario
from torch.nn import functional as F

import lockstep


@scenario("blocking", "in the background")
def gradients_averaged_by_hand(how):
    def train(jit):
        model = small_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)

        @jit
        def step(x):
            model(x).square().mean().backward()
            works = [dist.all_reduce(weight.grad, async_op=how != "blocking") for weight in model.parameters()]
            for work in filter(None, works):
                work.wait()
            for weight in model.parameters():
                weight.grad /= dist.get_world_size()
            optimizer.step()
            optimizer.zero_grad()

        for x in own_batches(5):
            step(x)
        assert_same_on_both_ranks(model.parameters())
        return weights(model)

    compare(train, graphs=2, breaks=4 if how == "blocking" else 8)


@scenario()
def asking_for_the_rank_is_no_break():
    group = dist.new_group([0, 1])

    @lockstep.compile(fullgraph=True)
    def f(x):
        assert dist.is_available() and dist.is_initialized() and dist.get_backend() == "gloo"
        return x * dist.get_rank() + dist.get_world_size(group) + dist.group.WORLD.size() + group.rank()

    assert [f(torch.ones(())).item() for _ in range(3)] == [4 + 2 * dist.get_rank()] * 3
    assert lockstep.stats(f).compiled
    with pytest.raises(lockstep.GraphBreak, match=r"all_reduce\(\) runs natively"):
        lockstep.compile(lambda x: dist.all_reduce(x + 1), fullgraph=True)(torch.ones(2))


@scenario()
def every_kind_in_one_step():
    def step(x):
        rank = dist.get_rank()
        gathered, scattered, exchanged, received = x.new_empty(12, 4), x.new_empty(3, 4), x * 0, x * 0
        dist.all_gather_into_tensor(gathered, x.sin())
        dist.reduce_scatter_tensor(scattered, gathered[3:9] * 2)
        dist.all_to_all_single(exchanged, x.cos())
        dist.broadcast(shared := exchanged + 1, 1)
        dist.recv(received, 0) if rank else dist.send(shared * x, 1)
        dist.all_gather_object(objects := [None, None], {"sum": x.sum().item()})
        dist.barrier()
        total = functional.all_reduce(scattered + 1, "sum", dist.group.WORLD)
        return total * 2 + received[:3] + shared[3:], objects

    def train(jit):
        return [(total.clone(), objects) for total, objects in map(jit(step), own_batches(4))]

    jit = compare(train, graphs=None)
    assert jit.last.compiled and jit.last.graphs >= 5


@scenario()
def a_contrastive_loss_gathers_with_gradients():
    def train(jit):
        model = small_model()

        @jit
        def step(x):
            own = F.normalize(model(x))
            everyone = torch.cat(differentiable.all_gather(own))
            F.cross_entropy(own @ everyone.T, torch.arange(6) + 6 * dist.get_rank()).backward()

        for x in own_batches(4):
            step(x)
        return [weight.grad for weight in model.parameters()]

    compare(train, graphs=2, breaks=2)


@torch.library.custom_op("lockstep_tests::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(result := x.clone())
    return result


total.register_fake(torch.empty_like)


def summed(x):
    dist.all_reduce(x)
    return x


@scenario("function", "custom operator")
def a_check_that_fails_after_a_collective_does_not_repeat_it(kind):
    """Only rank 1's programs fail: once at a branch, and once at an index out of range."""
    reduce = summed if kind == "function" else total

    def step(x, index):
        y = reduce(x.exp())
        return (y + 1 if x[0, 0] < 50 else y.log())[index]

    def train(jit):
        compiled, results = jit(step), []
        for number, x in enumerate(own_batches(7)):
            odd = number if dist.get_rank() else None
            x[0, 0] += 60 * (odd == 3)
            try:
                results.append(compiled(x, torch.tensor([99 if odd == 5 else 1])))
            except IndexError as error:
                results.append(str(error))
        assert isinstance(results[5], str) == (dist.get_rank() == 1)
        return results

    compare(train, graphs=2, breaks=1)


@scenario("aten", "fuse")
def a_write_to_one_bucket_leaves_another_in_flight_alone(backend):
    """A program that wrote the whole buffer back would undo the reduction if that finished while it ran."""

    def step(flat, x):
        work = dist.all_reduce(flat[:4], async_op=True)
        flat[4:] += x[0].sin()
        work.wait()
        return flat * 2

    def train(jit):
        compiled, flat = jit(step), torch.ones(8)
        return [compiled(flat, x) for x in own_batches(5)]

    jit = compare(train, backend=backend, graphs=None)
    assert jit.last.compiled and any("writes part of a tensor" in each.reason for each in jit.last.breaks)
