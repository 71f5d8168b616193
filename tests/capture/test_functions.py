"""Custom autograd Functions."""

import warnings

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places, sizes, training
from capture.harness import compare
from torch.autograd import Function

import lockstep
from lockstep import torch_private


class StraightThrough(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x.abs() <= 1)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad, None


class Exp(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=0.5):
        return (x * scale).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * ctx.scale, None


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        ctx.shape = a.shape
        return a * b

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        assert ctx.needs_input_grad == (True, False)
        return (grad * b).view(ctx.shape), grad * a


class DoubleInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


class Sorted(Function):
    @staticmethod
    def forward(ctx, x):
        values, order = x.sort()
        mean = x.mean()
        ctx.mark_non_differentiable(order, mean)
        ctx.set_materialize_grads(False)
        ctx.order = order
        return values, "label", order, mean, x * 2

    @staticmethod
    def backward(ctx, grad, *rest):
        assert rest == (None,) * 4
        return torch.zeros_like(grad).scatter_(1, ctx.order, grad)


class Cast(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x @ x.t() @ x / 9

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].t() @ grad


def sorted_values(h):
    values, label, _, mean, _ = Sorted.apply(h)
    return values.cumsum(1) * len(label) + mean


USES = {
    "straight through": StraightThrough.apply,
    "a view": lambda h: Reverse.apply(h, 0.5) + h * 3,
    "setup_context": Exp.apply,
    "a keyword": lambda h: Exp.apply(h, scale=0.25),
    "needs_input_grad": lambda h: Product.apply(h, h.detach().cos()),
    "mark_dirty": lambda h: DoubleInPlace.apply(h + 1),
    "several outputs": sorted_values,
    "custom_fwd": Cast.apply,
    "twice": lambda h: Exp.apply(StraightThrough.apply(h) * h),
}


def using(function):
    def build():
        model = mlp()
        return model, lambda x: model(function(model(x))).square().mean()

    return build


@places
@pytest.mark.parametrize("use", USES)
def test_forms(use, place, backend):
    if use == "a keyword" and not torch_private.apply_takes_keywords():
        for function in (USES[use], lockstep.compile(USES[use], backend=backend)):
            with pytest.raises(TypeError, match="takes no keyword arguments"), warnings.catch_warnings(action="ignore"):
                function(torch.ones(2))
        return
    compare_training(using(USES[use]), backend, place)


@places
@pytest.mark.parametrize("use", ("needs_input_grad", "several outputs", "twice"))
def test_varying_sizes(use, place):
    jit = compare_training(using(USES[use]), "fuse", place, varying=True)
    later = (place != "in the step") * (1 + (use == "twice"))  # a backward for each Function
    assert jit.last.compilations <= 2 + (place == "after a break") + later


class AddsToBuffer(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, grad):
        (buffer,) = ctx.input_grad_buffers
        if buffer is None:
            return grad * 3
        buffer.add_(grad, alpha=3)


@pytest.mark.skipif(not hasattr(Function, "input_grad_buffers"), reason="this PyTorch has no input_grad_buffers")
def test_a_later_backward_gets_a_buffer_for_each_argument():
    def scenario(jit):
        forward, weight = jit(lambda w: AddsToBuffer.apply(h := w.sin()) + h.square()), torch.ones(3).requires_grad_()
        for _ in range(4):
            forward(weight).sum().backward()
        return weight.grad

    compare(scenario, backend="fuse")


@places
def test_autocast(place):
    compare_training(using(Cast.apply), "aten", place, autocast=True)


@places
def test_backward_reads_and_writes_python_state_in_its_turn(place, backend):
    def build():
        model, log, settings = mlp(), [], {"factor": 1.0}

        class Logged(Function):
            @staticmethod
            def forward(ctx, x):
                log.append("forward")
                return x * 1

            @staticmethod
            def backward(ctx, grad):
                log.append(("backward", grad.sum()))
                return grad * settings["factor"]

        def loss_of(x):
            loss = Logged.apply(model(x)).square().mean()
            settings["factor"] += 0.5
            log.append("loss")
            return loss

        return model, loss_of, log

    compare_training(build, backend, place)


@places
@sizes
def test_double_backward(place, varying, backend):
    def build():
        model = mlp()

        def loss_of(x):
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(Exp.apply(model(x)).sum(), x, create_graph=True)
            return slope.square().mean()

        return model, loss_of

    compare_training(build, backend, place, varying)


class Reversible(Function):
    @staticmethod
    def forward(ctx, a, b, block):
        ctx.block, mixed = block, b + block(a)
        ctx.save_for_backward(a)
        return a.clone(), mixed

    @staticmethod
    def backward(ctx, to_a, to_b):
        with torch.enable_grad():
            a = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.block(a).backward(to_b)
        return to_a + a.grad, to_b, None


@places
@sizes
def test_backward_that_calls_autograd(place, varying, backend):
    def build():
        model = torch.nn.ModuleList([mlp(), mlp()])

        def loss_of(x):
            a, b = Reversible.apply(model[0](x), x, model[1])
            return (a * b).mean()

        return model, loss_of

    compare_training(build, backend, place, varying)


def test_a_returned_view_keeps_its_own_backward(backend):
    def scenario(jit):
        reverse, grads = jit(lambda x: (Reverse.apply(x, 2.0)[1:], x * x)), []
        for _ in range(3):
            x = torch.randn(4, requires_grad=True)
            grads += torch.autograd.grad(sum(part.sum() for part in reverse(x)), x)
        return grads

    compare(scenario, backend=backend)


def test_a_break_inside_backward_leaves_the_function_to_eager(backend):
    class ThroughNumpy(Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: torch.from_numpy(grad.numpy() * 3))

    jit = compare(training(using(ThroughNumpy.apply)), backend=backend, graphs=None)
    assert jit.last.compiled
    assert any("ThroughNumpy" in str(each) for each in jit.last.breaks)


@torch.library.custom_op("lockstep_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x**3 * scale


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


cube.register_fake(lambda x, scale: torch.empty_like(x))
cube.register_autograd(lambda ctx, grad: (grad * ctx.saved_tensors[0] ** 2 * ctx.scale, None), setup_context=_keep)


@places
@sizes
def test_custom_operator(place, varying, backend):
    compare_training(
        using(lambda h: cube(h, 0.5) + torch.ops.lockstep_tests.cube(h, scale=2.0)), backend, place, varying
    )
