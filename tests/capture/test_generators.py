"""Generators other than the default one, and seeding or rewinding inside the step."""

import threading

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places
from capture.harness import compare, weights
from torch.nn import functional as F

import lockstep


def forked(h, generator, step):
    with torch.random.fork_rng():
        torch.manual_seed(step + 100)
        noise = torch.randn_like(h)
    return F.dropout(noise, 0.3)


def rewound(h, generator, step):
    state, own = torch.get_rng_state(), generator.get_state()
    first = torch.rand(h.shape) + torch.rand(h.shape, generator=generator)
    torch.set_rng_state(state)
    generator.set_state(own)
    return first * torch.randn(h.shape) * torch.randn(h.shape, generator=generator)


def fresh(h, generator, step):
    other = torch.Generator(device=h.device)
    first = torch.rand(h.shape, generator=other)
    return first + torch.randn(h.shape, generator=other.manual_seed(step * 7), device=other.device)


NOISES = {
    "factories": lambda h, g, _: torch.randn(h.shape, generator=g) * torch.randint(1, 9, (len(h), 1), generator=g),
    "in place": lambda h, g, _: torch.empty_like(h).bernoulli_(0.5, generator=g).uniform_(generator=g),
    "with gaps": lambda h, g, _: torch.ones_like(h)[:, :5].normal_(generator=g)[:, :1],
    "exponential": lambda h, g, _: torch.empty_like(h).exponential_(generator=g),
    "a mask": lambda h, g, _: torch.empty_like(h).bernoulli_(0.5, generator=g),
    "by values": lambda h, g, _: torch.multinomial(h.detach().softmax(1), 1, generator=g),
    "an order": lambda h, g, _: h[torch.randperm(len(h), generator=g)],
    "the default": lambda h, g, _: torch.rand(h.shape, generator=torch.default_generator),
    "seeded": lambda h, g, step: torch.rand(h.shape, generator=g.manual_seed(step)),
    "forked": forked,
    "rewound": rewound,
    "fresh": fresh,
}


@pytest.mark.parametrize("rows", ((5,) * 5, (5, 6, 7, 9, 4, 300)))
@pytest.mark.parametrize("name", NOISES)
def test_both_streams_are_eagers(name, rows, backend):
    def scenario(jit):
        model, generator = mlp(0.25), torch.Generator().manual_seed(5)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        @jit
        def step(x, number):
            optimizer.zero_grad()
            h = model(x)
            (loss := model(h * NOISES[name](h, generator, number)).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        losses = [step(torch.randn(each, 8), number + 1000) for number, each in enumerate(rows)]
        return losses, weights(model), generator.get_state()

    jit = compare(scenario, backend=backend)
    assert (jit.last.compilations, jit.warnings) == (1, [])


@places
def test_across_a_break(place):
    def build():
        model, generator = mlp(0.25), torch.Generator().manual_seed(1)
        return model, lambda x: model(model(x) * torch.randn(8, generator=generator)).square().sum()

    compare_training(build, "fuse", place)


def test_which_generator_is_passed_may_change():
    def scenario(jit):
        a, b = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
        f = jit(lambda g, h: torch.rand(3, generator=g) - torch.rand(3, generator=h))
        pairs = [(a, b), (b, a), (a, a), (a, torch.default_generator), (b, b), (a, b)]
        return [f(*pair) for pair in pairs for _ in range(2)], a.get_state(), b.get_state()

    compare(scenario, backend="fuse")


def test_a_failed_branch_leaves_the_state_alone():
    def scenario(jit):
        generator = torch.Generator().manual_seed(3)

        @jit
        def f(x):
            noise = torch.rand(2, generator=generator)
            return noise if x.sum() > 0 else noise + torch.rand(2, generator=generator)

        return [f(torch.full((2,), sign)) for sign in (1.0, 1.0, 1.0, -1.0, 1.0, -1.0, -1.0)], generator.get_state()

    compare(scenario, backend="fuse")


def test_a_generator_made_in_the_step_can_be_returned():
    def scenario(jit):
        f = jit(lambda seed: (g := torch.Generator().manual_seed(seed), torch.rand(2, generator=g)))
        return [(noise, torch.rand(2, generator=g), g.initial_seed()) for g, noise in map(f, (1, 2, 2**63 + 5, -4))]

    compare(scenario, backend="fuse")


def test_other_threads_do_not_disturb_it():
    def draws(f, seed):
        generator = torch.Generator().manual_seed(seed)
        return torch.stack([f(generator) for _ in range(200)])

    def noise(generator):
        return torch.rand(3, generator=generator) + torch.rand(3, generator=generator)

    f, found = lockstep.compile(noise), {}
    draws(f, 0)
    threads = [threading.Thread(target=lambda seed=seed: found.update({seed: draws(f, seed)})) for seed in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert all(torch.equal(found[seed], draws(noise, seed)) for seed in range(3))
    assert lockstep.stats(f).compiled
