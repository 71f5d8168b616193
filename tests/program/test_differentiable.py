"""Backward called outside the compiled function."""

import gc
import weakref

import pytest
import torch
from fuse.random_programs import Program
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.passes import partition
from lockstep.program.repeat import RepeatableCall


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


@pytest.fixture(params=["aten", "fuse"])
def agree(request, monkeypatch):
    """Runs `use(function, *arguments)` on the plain and on the warm compiled function, and compares what it returns."""
    repeats, real = [], RepeatableCall.repeat
    monkeypatch.setattr(RepeatableCall, "repeat", lambda *args: repeats.append(1) or real(*args))

    def check(function, make_arguments, use, eager_backward=False, **tolerance):
        compiled = lockstep.compile(function, backend=request.param, fullgraph=True)
        compiled(*make_arguments())
        seen = []
        for each in (compiled, function):
            torch.manual_seed(0)
            arguments = make_arguments()
            seen.append((use(each, *arguments), [argument.grad for argument in arguments]))
        torch.testing.assert_close(*seen, **tolerance)
        assert lockstep.stats(compiled).compiled and bool(repeats) == eager_backward

    return check


def two_layers(x, w):
    features = F.dropout((x @ w).tanh(), 0.25)
    return features, (features @ w).sigmoid().sum()


def square_pair():
    return leaves((5, 4), (4, 4))


def test_two_forwards_before_one_backward(agree):
    def use(f, x, w):
        (f(x, w)[0] * f(x.detach().cos().requires_grad_(), w)[0]).mean().backward()

    agree(two_layers, lambda: leaves((5000, 4), (4, 4)), use)


def test_retain_graph_allows_a_second_backward_and_nothing_else_does(agree):
    def use(f, x, w):
        loss = f(x, w)[1]
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    agree(two_layers, square_pair, use)


def test_an_unused_output_leaves_its_inputs_without_a_gradient(agree):
    def heads(x, left, right):
        trunk = x.tanh()
        return (trunk * left).sum(), (trunk * right).log().sum()

    agree(heads, lambda: leaves(4, 4, 4), lambda f, *args: f(*args)[0].backward())


def test_separate_branches_can_run_backward_one_after_the_other(agree):
    def use(f, a, b):
        for loss in f(a, b):
            loss.backward()

    agree(lambda a, b: (a.sin().sum(), b.cos().sum()), lambda: leaves(3, 3), use)


def test_one_output_can_be_differentiated_with_respect_to_another(agree):
    def use(f, x, w):
        features, score = f(x, w)
        return torch.autograd.grad(score, [features, x])

    agree(two_layers, square_pair, use)


def test_a_hook_on_an_output_sees_and_changes_the_gradient_from_inside(agree):
    def residual(x, w):
        skip = x.sin()
        features = (skip @ w).tanh()
        return features, ((features + skip) @ w).square().sum()

    def use(f, x, w):
        features, loss = f(x, w)
        features.retain_grad()
        features.register_hook(lambda grad: grad * -3)
        loss.backward()
        return features.grad

    agree(residual, square_pair, use)


def test_double_backward_uses_the_same_masks(agree):
    def use(f, x, w):
        (slope,) = torch.autograd.grad(f(x, w)[1], x, create_graph=True)
        slope.square().sum().backward()
        return slope, torch.rand(2)

    agree(two_layers, square_pair, use)


def test_a_repeated_forward_sees_buffers_as_they_were(agree):
    def scaled(x, scale):
        scale.add_(1)
        return (x * scale.clone()).sin().sum()

    def use(f, x, scale):
        first, _ = f(x, scale), f(x, scale)
        torch.autograd.grad(first, x, torch.ones(2), create_graph=True, is_grads_batched=True)[
            0
        ].square().sum().backward()
        return scale

    agree(scaled, lambda: [*leaves(4), torch.ones(4)], use, eager_backward=True)


def test_writing_to_what_eager_saved_raises(agree):
    def use(f, x, w):
        loss = f(x, w)[1]
        with torch.no_grad():
            x.zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        w.grad = None

    agree(two_layers, square_pair, use)


def test_writing_to_what_eager_did_not_save_is_harmless(agree):
    def use(f, w, batch):
        result = f(w, batch)
        batch.zero_()
        result.mul_(2).sum().backward()

    agree(lambda w, batch: (w + batch).sin() * (w - batch).cos(), lambda: [*leaves(6), torch.ones(6)], use)


def test_outputs_that_share_memory_share_their_history(agree):
    def with_view(x):
        y = x * 2
        row = y[0]
        return y, row, x[1], (row * y).sum()

    def use(f, x):
        whole, row, of_input, product = f(x)
        through_row = torch.autograd.grad(product, row)
        whole.mul_(5)
        (row.sum() + of_input.sum()).backward()
        return row, through_row, of_input.data_ptr() == x[1].data_ptr()

    agree(with_view, lambda: leaves((2, 3)), use)


def test_gradients_may_arrive_in_any_layout(agree):
    def use(f, x):
        return [
            torch.autograd.grad(f(x), x, grad) for grad in (x.detach(), x.detach().t(), torch.ones(()).expand(4, 4))
        ]

    agree(lambda x: x.exp(), lambda: leaves((4, 4)), use)


@pytest.mark.parametrize("seed", range(2000, 2030))
def test_random_program(agree, seed):
    program = Program(seed, exact=False)

    def use(f, *args):
        results = f(*args)
        sum(result.sin().sum() for result in results).backward()
        return results

    agree(
        program.function(),
        lambda: [a.clone().requires_grad_() for a in program.arguments.values()],
        use,
        rtol=1e-4,
        atol=1e-4,
    )


def saved_by(result):
    return sum(tensor.untyped_storage().nbytes() for tensor in result.grad_fn.saved_tensors)


def warm_result(function, *args):
    compiled = lockstep.compile(function, fullgraph=True)
    compiled(*args)
    return compiled(*args)


def test_gelu_written_out_saves_one_tensor():
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    (x,) = leaves(1000)
    result = warm_result(gelu, x)
    assert [tensor.data_ptr() for tensor in result.grad_fn.saved_tensors] == [x.data_ptr()]


def test_twenty_relus_save_the_first_result_and_the_last():
    (x,) = leaves(1000)
    assert saved_by(warm_result(nn.Sequential(*[nn.ReLU() for _ in range(20)]), x)) == 2 * x.nbytes


def test_dropout_saves_a_byte_for_each_element():
    (x,) = leaves(1000)
    assert saved_by(warm_result(lambda x: F.dropout(x, 0.5), x)) == x.numel()


def test_backward_from_one_head_leaves_the_other_alone(agree):
    def heads(x, left, right):
        trunk = x + 1
        return (trunk * left).sin().sum(), (trunk * right).cos().sum()

    def use(f, x, left, right):
        hooked = []
        right.register_post_accumulate_grad_hook(lambda _: hooked.append(1))
        first, second = f(x, left, right)
        first.backward()
        calls_so_far = len(hooked)
        with torch.no_grad():
            left.mul_(2)
        second.backward()
        return calls_so_far, len(hooked)

    agree(heads, lambda: leaves(4, 4, 4), use)


def test_backward_under_autocast_is_cast_as_eagers_is(agree):
    def use(f, x, w):
        loss = f(x, w)[1]
        with torch.autocast("cpu", torch.bfloat16):
            loss.backward()

    agree(two_layers, square_pair, use)


SCALE = [1.0]


@torch.library.custom_op("lockstep_tests::scale_gradient", mutates_args=())
def scale_gradient(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


scale_gradient.register_fake(torch.empty_like)
scale_gradient.register_autograd(lambda ctx, grad: grad * SCALE[0])


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")
def test_a_backward_written_in_python_runs_every_time():
    def forward(x):
        doubled = x * 2
        y = scale_gradient(doubled)
        return (y * 3).sum()

    compiled, (x,) = lockstep.compile(forward), leaves(2)
    for SCALE[0] in (1.0, 2.0, 3.0, 4.0, 5.0):
        assert torch.autograd.grad(compiled(x), x)[0].tolist() == [6 * SCALE[0]] * 2
    assert lockstep.stats(compiled).graphs == 1


def test_backward_lets_go_of_the_inputs():
    (weight,), batch = leaves(3), torch.ones(3)
    loss, gone = warm_result(lambda weight, batch: (weight + batch).sum(), weight, batch), weakref.ref(batch)
    loss.backward()
    del batch
    gc.collect()
    assert gone() is None and "Compiled" in loss.grad_fn.name()


def test_a_fault_in_compiling_a_backward_falls_back_and_says_so(monkeypatch):
    compiled, (x,) = lockstep.compile(torch.sin), leaves(3)
    compiled(x)
    y = compiled(x)
    monkeypatch.delenv("LOCKSTEP_STRICT")
    monkeypatch.setattr(partition, "recompute", lambda *args: 1 / 0)
    with pytest.warns(lockstep.EagerWarning, match="runs its backward eagerly: an internal fault"):
        y.sum().backward()
    assert torch.equal(x.grad, x.cos())
