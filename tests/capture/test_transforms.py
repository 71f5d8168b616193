"""torch.func."""

import time

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places, training
from capture.harness import compare
from capture.test_functions import Exp
from torch import func


def loss_at(model):
    return lambda parameters, x: func.functional_call(model, parameters, (x,)).square().mean()


def per_sample(model, x):
    grads = func.vmap(func.grad(loss_at(model)), in_dims=(None, 0))(dict(model.named_parameters()), x)
    return sum(each.flatten(1).norm(dim=1).mean() for each in grads.values())


def inner_loop(model, x):
    parameters = dict(model.named_parameters())
    for _ in range(2):
        grads, _ = func.grad_and_value(loss_at(model))(parameters, x)
        parameters = {name: each - 0.1 * grads[name] for name, each in parameters.items()}
    return loss_at(model)(parameters, x + 1)


def pulled_back(model, x):
    y, pull = func.vjp(model, x)
    return pull(y)[0]


def hooked(model, x):
    def inner(row):
        h = model(row)
        h.register_hook(lambda grad: grad * 2)
        return h.sin().sum()

    return func.vmap(func.grad(inner))(x)


def dual(model, x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x.cos()))).tangent


class OwnRule(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * 3)
    jvp = staticmethod(lambda ctx, tangent: tangent * 5)
    vmap = staticmethod(lambda info, in_dims, x: (OwnRule.apply(x) + info.batch_size, in_dims[0]))


USES = {
    "per-sample gradients": per_sample,
    "inner loop": inner_loop,
    "vjp": pulled_back,
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),))[1],
    "jacrev": lambda model, x: func.vmap(func.jacrev(model))(x),
    "jacfwd": lambda model, x: func.vmap(func.jacfwd(model))(x),
    "hessian": lambda model, x: func.vmap(func.hessian(lambda row: model(row).sum()))(x),
    "chunks": lambda model, x: func.vmap(model, chunk_size=2)(x[:4]),
    "randomness": lambda model, x: func.vmap(lambda row: model(row + torch.randn(8)), randomness="different")(x),
    "a hook": hooked,
    "dual tensors": dual,
    "batched gradients": lambda model, x: torch.autograd.functional.jacobian(model, x[0], True, vectorize=True),
}
WITH_FUNCTIONS = {
    "under jvp": lambda model, x: sum(func.jvp(lambda x: OwnRule.apply(model(x)), (x,), (x.cos(),))),
    "under grad": lambda model, x: func.grad(lambda x: Exp.apply(model(x)).sum())(x),
    "under vmap": lambda model, x: func.vmap(func.grad(lambda row: Exp.apply(model(row)).sum()))(x),
    "its own rule": lambda model, x: func.vmap(OwnRule.apply)(model(x)),
}


def using(use):
    def build():
        model = mlp()
        return model, lambda x: use(model, x).square().mean()

    return build


@pytest.mark.parametrize("place", ("in the step", "outside"))
@pytest.mark.parametrize("use", USES)
def test_with_an_outer_backward(use, place, backend):
    compare_training(using(USES[use]), backend, place)


@pytest.mark.parametrize("use", WITH_FUNCTIONS)
def test_custom_functions(use, backend):
    compare_training(using(WITH_FUNCTIONS[use]), backend)


@places
@pytest.mark.parametrize("use", ("per-sample gradients", "inner loop", "jacfwd"))
def test_varying_sizes(use, place):
    compare_training(using(USES[use]), "fuse", place, varying=True)


def test_autocast():
    compare_training(using(per_sample), "aten", autocast=True)


def test_an_ensemble(backend):
    def scenario(jit):
        models = [mlp() for _ in range(3)]

        @jit
        def step(x):
            parameters, buffers = func.stack_module_state(models)
            outputs = func.vmap(lambda *state: func.functional_call(models[0], state, (x,)))(parameters, buffers)
            outputs.square().mean().backward()
            return [each.grad for each in parameters.values()]

        return [step(torch.randn(5, 8)) for _ in range(3)]

    compare(scenario, backend=backend)


def test_a_break_inside_leaves_the_transform_to_eager(backend):
    def noisy(model, x):
        return func.grad(lambda x: (model(x) * (time.time() > 0)).sum())(x)

    jit = compare(training(using(noisy)), backend=backend, graphs=None)
    assert jit.last.compiled
    assert any("torch.func" in str(each) for each in jit.last.breaks)
