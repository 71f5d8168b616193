"""What a tensor has beside its values: the memory behind `.data`, and whether inference mode made it."""

import sys

import pytest
import torch
from capture.harness import compare, small_model, weights

import lockstep
from lockstep.capture.tensors import leaves


def subtract_in_place(p):
    p.data -= 0.1 * p.grad


def replace(p):
    p.data = p.data - 0.1 * p.grad


def replace_and_go_on(p):
    p.data = p.data - 0.1 * p.grad
    p.data.clamp_(-0.3, 0.3)
    p.data *= 0.9
    p.grad.zero_()


@pytest.mark.parametrize("update", [subtract_in_place, replace, replace_and_go_on])
def test_an_update_through_data_keeps_the_step_whole(update, backend):
    def scenario(jit):
        model = small_model()

        def step(x):
            model(x).square().mean().backward()
            for p in model.parameters():
                update(p)
            model.zero_grad()

        g, earlier = jit(step), []
        for _ in range(4):
            earlier.append(model[0].weight.data)  # which only an update in place may change
            g(torch.randn(3, 4))
        return weights(model), earlier

    assert not compare(scenario, backend=backend).warnings


@pytest.mark.parametrize("use", [lambda w, loss: w * 2, lambda w, loss: torch.autograd.grad(loss, w)])
def test_what_follows_sees_the_new_data(use, backend):
    def scenario(jit):
        w, spare = torch.ones(2, requires_grad=True), torch.zeros(2)

        def f(x):
            loss = (w * 2).sum()
            w.data = spare
            spare.data = x + 1
            return use(w, loss)

        g = jit(f)
        return [(g(torch.randn(2)), w.detach().clone(), spare.clone()) for _ in range(4)]

    assert compare(scenario, graphs=None, backend=backend).last.graphs


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x, w: x.add_(1), "Inplace update"), (lambda x, w: (x * w).sum().backward(), "cannot be saved")],
)
def test_an_inference_tensor_is_refused_where_eager_refuses_it(function, message, dynamic):
    compiled, w = lockstep.compile(function, dynamic=dynamic), torch.ones(3, requires_grad=True)
    for _ in range(3):
        w.grad = None
        compiled(torch.ones(3), w)
    assert lockstep.stats(compiled).compiled
    with torch.inference_mode():
        x = torch.ones(3)
    w.grad = None
    with pytest.raises(RuntimeError, match=message):
        compiled(x, w)


@pytest.mark.parametrize("backend", ["eager", "aten", "fuse"])
def test_an_inference_tensor_is_written_in_inference_mode(backend):
    def scenario(jit):
        with torch.inference_mode():
            total = torch.zeros(3)
        g = jit(torch.inference_mode()(lambda x: total.add_(x).sum()))
        return [g(torch.ones(3)) for _ in range(3)], total

    compare(scenario, backend=backend)


def test_leaving_inference_mode_gives_results_fit_for_autograd(backend):
    def scenario(jit):
        w = torch.ones(3, requires_grad=True)
        g = jit(torch.inference_mode(False)(lambda x: (x.clone() * w).sin()))
        for _ in range(3):
            with torch.inference_mode():
                result = g(torch.randn(3))
            result.square().sum().backward()
        return w.grad

    compare(scenario, backend=backend)


@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
@pytest.mark.parametrize("known_layout", [True, False])
def test_a_hook_put_on_an_accumulator_after_compiling(register, known_layout, monkeypatch):
    if not known_layout:
        monkeypatch.setattr(leaves, "_RECORD_WORDS", 1)
        monkeypatch.setattr(leaves, "_finder", leaves._finder.__wrapped__)

    def scenario(jit):
        model, seen = small_model(), []
        f = jit(lambda: (model.zero_grad(), model(torch.ones(4)).sum().backward()))
        f(), f(), f()
        node = torch.autograd.graph.get_gradient_edge(model[3].weight).node
        with getattr(node, register)(lambda *grads: seen.append(grads[-1][0].clone())):
            f(), f()
        f()
        return seen

    assert [len(stats.breaks) for stats in compare(scenario).history] == [0, 0, 0, 1, 1, 0]


def test_accumulators_that_an_old_loss_keeps_alive_are_checked_natively(monkeypatch):
    model = small_model()
    f = lockstep.compile(lambda: (model.zero_grad(), model(torch.ones(4)).sum().backward()), backend="eager")
    loss = model(torch.ones(4)).sum()
    monkeypatch.setattr(leaves, "_has_python_hooks", lambda node: pytest.fail("this takes microseconds for each"))
    f(), f()
    assert lockstep.stats(f).compiled and loss.grad_fn is not None


@pytest.mark.parametrize("known_layout", [True, False])
def test_only_leaves_whose_grad_dtype_was_set_are_asked_for_it(known_layout, monkeypatch):
    if not known_layout:
        monkeypatch.setattr(leaves.fields, "RECORD_BYTES", 8)
    tensors = [torch.ones(1), *(torch.ones(1, requires_grad=True) for _ in range(3))]
    tensors[1].grad_dtype, tensors[3].grad_dtype = torch.float64, None
    suspects = []
    assert not leaves._any_suspect(leaves._grad_dtype_finder.__wrapped__(), tensors, suspects.append)
    assert list(map(id, suspects)) == list(map(id, tensors[1::2] if known_layout else tensors))


@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
@pytest.mark.parametrize("whole", [True, False])
def test_grad_dtype_is_followed_and_guarded(grad_dtype, whole, backend):
    def scenario(jit):
        w, x, seen = torch.ones(4, dtype=torch.bfloat16, requires_grad=True), torch.rand(4), []
        f = jit(lambda: (w * x).sum().backward() if whole else (w * x).sum())
        for dtype in (torch.bfloat16, grad_dtype):
            w.grad, w.grad_dtype = None, dtype
            for _ in range(3):
                f() if whole else f().backward()
                seen.append(w.grad.clone())
        return seen

    compare(scenario, backend=backend)


@pytest.mark.parametrize("natively", [False, True])
def test_a_helper_finds_a_tensor_in_its_callers_frame(natively, backend):
    def local(name):
        return sys._getframe(7).f_locals[name]

    def nested(depth):
        return nested(depth - 1) if depth else local("doubled")

    local = lockstep.disable(local) if natively else local

    def f(x):
        doubled = x * 2  # noqa: F841
        return nested(5) + 1

    jit = compare(lambda jit: [*map(jit(f), torch.randn(5, 2))], graphs=None, backend=backend)
    assert (jit.last.compiled, jit.last.graphs) == (True, 2)


@pytest.mark.skipif(not hasattr(torch.autograd, "enforce_grad_layout_policy"), reason="this PyTorch always enforces it")
def test_the_layout_of_gradients_is_released_after_compiling():
    def scenario(jit):
        w, seen = torch.ones(2, 3, requires_grad=True), []
        f = jit(lambda x: (w.t() * x).sum().backward())
        for enforced in (True, True, True, False, False):
            with torch.autograd.enforce_grad_layout_policy(enforced):
                w.grad = None
                f(torch.randn(3, 2))
            seen.append(w.grad)
        assert seen[0].stride() != seen[-1].stride()
        return seen

    compare(scenario, breaks=1, backend="fuse")


def test_a_leaf_made_in_the_step_keeps_its_gradient(backend):
    def scenario(jit):
        @jit
        def saliency(x):
            x = x.detach().requires_grad_()
            x.sin().sum().backward()
            return x

        return [saliency(torch.randn(rows, 3)).grad for rows in (2, 2, 4, 5, 6)]

    compare(scenario, backend=backend)
