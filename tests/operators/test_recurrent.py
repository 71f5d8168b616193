"""Recurrent layers are one node for each layer and direction, whatever the length."""

from functools import partial

import pytest
import torch
from capture import harness
from operators import against_eager
from operators.against_eager import nodes_of, programs, tensors_in, with_backward
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.graph.loops import Recurrence

agree = partial(against_eager.agree, library_calls=None)
compare = partial(harness.compare, backend="fuse")

LAYERS = {
    "lstm": partial(nn.LSTM, 3, 5, 2, dropout=0.3, bidirectional=True, batch_first=True),
    "projected": partial(nn.LSTM, 3, 37, 2, proj_size=18),
    "gru": partial(nn.GRU, 3, 21, 2, dropout=0.5, bidirectional=True, dtype=torch.float64),
    "tanh": partial(nn.RNN, 3, 32, bias=False),
    "relu": partial(nn.RNN, 3, 5, nonlinearity="relu", bidirectional=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")


def every_result(layer, *args):
    return tensors_in(layer(*args))


def arguments(layer, *shape):
    x = torch.randn(*shape, layer.input_size, dtype=layer.weight_ih_l0.dtype, requires_grad=True)
    states = [torch.randn_like(each, requires_grad=True) for each in tensors_in(layer(x)[1])]
    return layer, x, states if len(states) == 2 else states[0]


def gradients(layer, loss):
    layer.zero_grad()
    loss.backward()
    return [loss.detach(), *(each.grad for each in layer.parameters())]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_direction_is_one_node_each_way(name):
    layer = LAYERS[name]()
    count = layer.num_layers * (1 + layer.bidirectional)
    products = (5 if layer.proj_size else 4) * count
    products -= 1 + layer.bidirectional  # the first layer has so few inputs that loops multiply them
    with programs() as graphs:
        agree(with_backward(every_result), *arguments(layer, 7, 15), library_calls=products)
    assert len(nodes_of(graphs, Recurrence)) == 2 * count


@pytest.mark.parametrize("name", ["projected", "gru"])
def test_the_operators_own_kernel(name):
    agree(with_backward(every_result), *arguments(LAYERS[name](), 4, 3), backend="aten")


@pytest.mark.parametrize("shape", [(6,), (1, 4)], ids=["unbatched", "one step"])
def test_the_smallest_inputs(shape):
    agree(with_backward(every_result), *arguments(nn.GRU(3, 5), *shape))


def test_inference_saves_nothing():
    with programs() as graphs:
        agree(torch.no_grad()(every_result), LAYERS["lstm"]().eval(), torch.randn(2, 6, 3))
    assert [len(node.made) for node in nodes_of(graphs, Recurrence)] == [4] * 4


def test_a_small_layer_is_worth_compiling_for_its_steps():
    layer, x = lockstep.compile(nn.GRU(3, 5).requires_grad_(False)), torch.randn(50, 2, 3)
    for _ in range(700):
        layer(x)
    assert lockstep.stats(layer).compiled


@pytest.mark.parametrize(("width", "batch"), [(128, 150), (300, 5)], ids=["by sequences", "by columns"])
def test_real_widths_give_the_same_bits_on_any_number_of_threads(width, batch):
    layer, x = nn.LSTM(8, width), torch.randn(3, batch, 8)
    agree(with_backward(every_result), layer, x)
    nn.init.eye_(layer.weight_ih_l0)  # so that BLAS, which makes no such promise, has nothing to round
    h = torch.randn(1, batch, width, requires_grad=True)

    @lockstep.compile
    def step():
        out = layer(x, (h, h))[0]
        return out.detach(), *torch.autograd.grad(out.square().sum(), h)

    before, seen = torch.get_num_threads(), []
    try:
        for threads in (1, 1, 3):
            torch.set_num_threads(threads)
            seen.append(step())
    finally:
        torch.set_num_threads(before)
    assert lockstep.stats(step).compiled and all(map(torch.equal, *seen[1:]))


@pytest.mark.parametrize("inside", [True, False], ids=["backward inside", "backward outside"])
def test_length_and_batch_vary(inside):
    def scenario(jit):
        layer = nn.GRU(3, 5, 2, dropout=0.2, batch_first=True)

        def loss(x):
            return layer(x)[0].relu_()[:, -1].square().mean()  # eager has not saved the output

        compiled = jit((lambda x: gradients(layer, loss(x))) if inside else loss)
        batches = [torch.randn(*shape, 3) for shape in [(4, 6), (5, 7), (2, 30), (19, 2), (3, 3)]]
        return [compiled(x) if inside else gradients(layer, compiled(x)) for x in batches]

    jit = compare(scenario)
    assert jit.last.compilations == 1 and not jit.warnings


def test_state_is_carried_between_calls_and_across_a_break():
    def scenario(jit):
        layer, state = nn.LSTM(3, 5), [torch.zeros(1, 2, 5), torch.ones(1, 2, 5)]
        pause = lockstep.disable(lambda: None)

        @jit
        def step(x):
            _, middle = layer(x, [each.detach() for each in state])
            pause()
            out, state[:] = layer(x, middle)
            return gradients(layer, out.sum())

        return [step(torch.randn(4, 2, 3)) for _ in range(4)]

    compare(scenario, graphs=3, breaks=2)


def test_a_state_whose_history_the_step_has_freed_raises_as_in_eager():
    layer = nn.GRU(3, 5)

    @lockstep.compile
    def step(x):
        out, state = layer(x)
        gradients(layer, out.sum())
        return state

    for _ in range(2):
        with pytest.raises(RuntimeError, match="a second time"):
            step(torch.randn(4, 2, 3)).sum().backward()
    assert lockstep.stats(step).compiled


def packed_loss(layer, packed, **options):
    out, state = layer(packed)
    out, lengths = rnn.pad_packed_sequence(out, **options)
    return (out.sum((0 if not options.get("batch_first") else 1, 2)) / lengths).square().sum() + state[0].sum()


@pytest.mark.parametrize("is_sorted", [True, False])
def test_packed_lengths_change_without_recompiling(is_sorted):
    def scenario(jit):
        layer = LAYERS["lstm"]() if is_sorted else nn.GRU(3, 4)
        options = {"batch_first": True, "total_length": 7, "padding_value": 0.5} if is_sorted else {}

        @jit
        def step(x, lengths):
            packed = rnn.pack_padded_sequence(x, lengths, is_sorted, is_sorted)
            return gradients(layer, packed_loss(layer, packed, **options)), x.grad

        batches = [[5, 3, 2, 2], [6, 6, 6, 6], [2, 1, 1, 1], [4, 4, 3, 1]]
        shape = (4, 6, 3) if is_sorted else (6, 4, 3)
        lengths = [torch.tensor(each if is_sorted else each[::-1]) for each in batches]
        return [step(torch.randn(shape, requires_grad=True), each) for each in lengths]

    assert compare(scenario).last.compilations == 1


@pytest.mark.parametrize("inside", [True, False], ids=["packed inside", "packed outside"])
def test_a_list_of_sequences(inside):
    def scenario(jit):
        layer, pack = nn.RNN(3, 4, bidirectional=True), partial(rnn.pack_sequence, enforce_sorted=False)
        loss = jit(lambda given: packed_loss(layer, pack(given) if inside else given))
        batches = [[torch.randn(n, 3) for n in each] for each in ([5, 3, 2], [2, 4, 7], [3, 9, 3], [4, 4, 4])]
        return [gradients(layer, loss(each if inside else pack(each))) for each in batches]

    jit = compare(scenario)
    assert jit.last.compilations == 1 and not jit.warnings


@pytest.mark.parametrize("options", [{"batch_first": True}, {"padding_side": "left", "padding_value": 2}])
def test_padding_sequences_whose_lengths_vary(options):
    def scenario(jit):
        pad = jit(with_backward(lambda given: rnn.pad_sequence(given, **options)))
        batches = [[torch.randn(n, 2, requires_grad=True) for n in each] for each in ([5, 3], [2, 4], [7, 3], [4, 4])]
        return [(pad(each), [x.grad for x in each]) for each in batches]

    assert compare(scenario).last.compilations == 1


@pytest.mark.parametrize(("lengths", "message"), [([3, 0], "greater than 0"), ([2, 3], "must be sorted")])
def test_bad_lengths_raise_eagers_errors(lengths, message):
    pack = lockstep.compile(lambda x, lengths: rnn.pack_padded_sequence(x, lengths).data)
    for _ in range(2):
        pack(torch.randn(4, 2, 3), torch.tensor([3, 2]))
    assert lockstep.stats(pack).compiled
    with pytest.raises(RuntimeError, match=message):
        pack(torch.randn(4, 2, 3), torch.tensor(lengths))


def test_a_batch_that_is_selected_may_be_empty():
    def scenario(jit):
        layer = nn.RNN(3, 4, 2, dropout=0.5)
        step = jit(lambda x, count: gradients(layer, layer(x[:, torch.arange(4) < count])[0].sum()))
        x = torch.randn(5, 4, 3)
        return [(torch.manual_seed(0), step(x, torch.tensor(n)), torch.get_rng_state())[1:] for n in (3, 2, 0, 1)]

    assert compare(scenario).last.compilations == 1


def penalty(layer, x):
    return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].square()


def per_sample(layer, x):
    return torch.func.grad(lambda x: layer(x)[0].sum())(x)


def in_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x)[0]


@pytest.mark.parametrize("function", [penalty, per_sample, in_autocast])
def test_what_a_recurrence_does_not_cover_is_unrolled(function):
    with programs() as graphs:
        agree(with_backward(function), *arguments(nn.RNN(3, 4), 2, 2)[:2])
    assert not nodes_of(graphs, Recurrence)


def test_a_second_derivative_outside_the_call_repeats_the_forward():
    def scenario(jit):
        layer = nn.GRU(3, 4)
        compiled = jit(lambda x: layer(x))
        return [gradients(layer, penalty(compiled, torch.randn(3, 2, 3, requires_grad=True)).sum()) for _ in range(2)]

    (warning,) = compare(scenario).warnings
    assert "repeats the forward" in warning


def test_checkpointing():
    step = with_backward(lambda layer, x: checkpoint(layer, x, use_reentrant=False)[0])
    with programs() as graphs:
        agree(step, nn.GRU(3, 4, 2, dropout=0.5), torch.randn(5, 2, 3))
    assert len(nodes_of(graphs, Recurrence)) == 6


def test_a_layer_that_would_be_unrolled_for_each_length_is_a_break():
    def scenario(jit):
        layer = torch.nn.GRU(3, 4)

        def forward(x):
            x = x + 1
            with torch.autocast("cpu", torch.bfloat16):
                out, _ = layer(x)
            return out + 1

        forward = jit(forward)
        return [forward(torch.randn(length, 2, 3)).detach() for length in range(4, 10)]

    jit = compare(scenario, backend="fuse", graphs=None)
    assert "recurrent layer varies" in jit.warnings[0]
    assert jit.last.compiled and jit.last.graphs == jit.last.compilations == 2


def test_a_layer_whose_weights_are_computed_in_each_step():
    def scenario(jit):
        layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            layer(x)[0].square().mean().backward()
            optimizer.step()

        step = jit(step)
        for _ in range(5):
            step(torch.randn(5, 2, 3))
        return [each.detach() for each in layer.parameters()]

    compare(scenario, backend="fuse")
