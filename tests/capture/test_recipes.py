"""Training recipes as people write them, in generated kernels: whole steps, and compiled models in eager loops."""

import copy
import random

import pytest
import torch
from capture.harness import compare, small_model, weights
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint


def classify(model):
    return lambda x, y: F.cross_entropy(model(x), y)


def averaged_weights(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

    def loss(x, y):
        average.update_parameters(model)
        return F.mse_loss(model(x), average(x).detach() + 1)

    return loss


def target_network(model):
    target, steps = copy.deepcopy(model), [0]

    def loss(x, actions):
        steps[0] += 1
        if steps[0] % 2:
            target.load_state_dict(model.state_dict())
        with torch.no_grad():
            future = target(x).max(1).values
        return F.smooth_l1_loss(model(x).gather(1, actions[:, None])[:, 0], 1 + 0.9 * future)

    return loss


def variational(model):
    def loss(x, y):
        mean, spread = model(x).chunk(2, -1)
        posterior = distributions.Normal(mean, F.softplus(spread))
        fit = distributions.Bernoulli(logits=posterior.rsample()).log_prob(y[:, None].float())
        return (distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0)) - fit).mean()

    return loss


def policy_gradient(model):
    def loss(x, y):
        policy = distributions.Categorical(logits=model(x))
        ratio, advantage = policy.log_prob(policy.sample()).exp(), (x[:, 0] - x[:, 0].mean()) / x[:, 0].std()
        return -(torch.min(ratio * advantage, ratio.clamp(0.4, 0.6) * advantage) + policy.entropy()).mean()

    return loss


def second_derivative(model):
    def loss(x, y):
        points = torch.rand(3, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return torch.autograd.grad(slope.sum(), points, create_graph=True)[0].square().mean()

    return loss


def queue_of_negatives(model):
    queue, cursor = torch.randn(2, 12), torch.zeros(1, dtype=torch.long)

    def loss(x, y):
        keys = F.normalize(model(x))
        scores, start = keys @ queue.clone(), int(cursor)
        queue[:, start : start + 6] = keys.detach().T
        cursor[0] = (start + 6) % 12
        return F.cross_entropy(scores, y)

    return loss


def constrained_weights(model):
    prune.l1_unstructured(model[0], "weight", 0.5)
    parametrizations.spectral_norm(model[3])
    return classify(model)


def mixup(model):
    source = random.Random(0)

    def loss(x, y):
        share, order = source.random(), torch.randperm(len(x))
        scores = model(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(scores, y) + (1 - share) * F.cross_entropy(scores, y[order])

    return loss


WHOLE_STEPS = (
    *(averaged_weights, target_network, variational, policy_gradient),
    *(second_derivative, queue_of_negatives, constrained_weights, mixup),
)


@pytest.mark.parametrize("recipe", WHOLE_STEPS)
def test_a_recipe_is_one_graph(recipe):
    def scenario(jit):
        model = small_model()
        loss_of = recipe(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        g = jit(step)
        return [g(torch.randn(6, 4), torch.randint(2, (6,))) for _ in range(7)], weights(model)

    compare(scenario, backend="fuse")


def test_momentum_starts_when_each_gradient_first_arrives(backend):
    def scenario(jit):
        parameters = [nn.Parameter(torch.randn(3)) for _ in range(2)]
        g = jit(torch.optim.SGD(parameters, lr=0.1, momentum=0.8, weight_decay=0.05).step)
        for number in range(7):
            for first, parameter in zip((1, 4), parameters, strict=True):
                parameter.grad = torch.randn(3) if number >= first else None
            g()
        return parameters

    compare(scenario, backend=backend)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.floor().add_(0.5))
    backward = staticmethod(lambda ctx, grad: grad * -0.75)


def add_hooks(model):
    model[1].register_forward_hook(lambda module, args, output: output + 1)
    model[3].register_full_backward_pre_hook(lambda module, grads: (grads[0] * -4,))
    model[0].register_full_backward_hook(lambda module, inward, outward: (inward[0] * 2,))
    model[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))


def add_a_custom_function(model):
    model[1].forward = Reverse.apply


def checkpoint_the_dropout(model, reentrant=False):
    model[2].forward = lambda x: checkpoint(F.dropout, x, use_reentrant=reentrant)


@pytest.mark.parametrize(
    "change", [add_hooks, add_a_custom_function, checkpoint_the_dropout, lambda m: checkpoint_the_dropout(m, True)]
)
def test_a_compiled_model_changed_late_gives_eagers_gradients(change):
    def scenario(jit):
        model, seen = jit(small_model()), []
        for number in range(7):
            if number == 3:
                change(model)
            x = torch.randn(3, 4, requires_grad=True)
            model(x).square().sum().backward()
            seen.append(x.grad)
        return seen, [parameter.grad for parameter in model.parameters()]

    last = compare(scenario, graphs=None, backend="fuse").last
    assert last.compiled and last.graphs
