"""The passes that only graphs for a GPU take, and the code for rows with a ragged end."""

import pytest
import torch
from operators.against_eager import agree, with_backward
from passes import test_live_rows as live_rows
from torch import nn
from torch.nn import functional as F

import lockstep
from lockstep.graph.ir import Op
from lockstep.passes import pad_products


def products(program):
    return [node for node in program.graph.nodes if isinstance(node, Op) and "mm" in str(node.op)]


def aligned(node):
    return all(max(view.strides) % 8 == 0 for view in (*node.args[-2:], *node.results))


@pytest.fixture
def any_size_is_padded(monkeypatch):
    monkeypatch.setattr(pad_products, "FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(pad_products, "SHORTEST_SIDE", 0)


def whole_numbers(*shape, device, dtype=torch.bfloat16):
    """Small enough that every sum of products is exact, so that any misplaced element shows."""
    return torch.randint(-2, 3, shape).to(device, dtype).requires_grad_()


PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "no bias": lambda x, w, b: x @ w.t(),
    "computed operands": lambda x, w, b: F.linear(x + 1, w - 1, b) - 1,
    "a bias by rows": lambda x, w, b: torch.addmm(b[:, None], w, x.t(), alpha=2),
    "an operand that is returned": lambda x, w, b: (y := x + 1, y @ w.t()),
    "slices": lambda x, w, b: (x + 1)[1:, 2:] @ w[:, 2:].t(),
}


@pytest.mark.parametrize(("depth", "columns"), [(16, 13), (11, 24), (11, 13)])
@pytest.mark.parametrize("name", PRODUCTS)
def test_padded_products_are_exact(device, calls, any_size_is_padded, name, depth, columns):
    args = [whole_numbers(*shape, device=device) for shape in ((9, depth), (columns, depth), (columns,))]
    agree(with_backward(PRODUCTS[name]), *args, library_calls=None, exactly=True)
    assert len(found := products(calls[0][0])) == 3 and all(map(aligned, found))


def test_padding_leaves_rows_that_vary_and_works_across_a_break(device, calls, any_size_is_padded):
    weight, pause = whole_numbers(13, 16, device=device), lockstep.disable(lambda: None)

    def step(x):
        scores = F.linear(x, weight)
        pause()
        return scores.detach(), *torch.autograd.grad(scores.float().abs().sum(), weight)

    compiled = lockstep.compile(step, dynamic=True)
    with pytest.warns(lockstep.EagerWarning):
        for rows in (5, 5, 5, 7, 12):
            x = whole_numbers(rows, 16, device=device).detach()
            torch.testing.assert_close(compiled(x), step(x), rtol=0, atol=0)
    found = [node for program, _ in calls for node in products(program)]
    assert {node.args[0].shape for node in found} >= {(7, 16), (16, 12)} and all(map(aligned, found))


def test_small_and_float32_products_are_not_padded(device, calls, request):
    agree(torch.mm, *(whole_numbers(9, 9, device=device).detach() for _ in range(2)), library_calls=1)
    request.getfixturevalue("any_size_is_padded")
    agree(torch.mm, *(torch.randn(9, 9, device=device) for _ in range(2)), library_calls=1)
    assert not any(aligned(node) for program, _ in calls for node in products(program))


@pytest.mark.gpu
def test_a_real_vocabulary_is_padded_and_its_log_softmax_is_never_stored(calls):
    def loss(head, x, labels):
        with torch.autocast("cuda", torch.bfloat16):
            return F.cross_entropy(head(x), labels)

    x, labels = torch.randn(512, 256, device="cuda", requires_grad=True), torch.randint(9001, (512,), device="cuda")
    agree(with_backward(loss), nn.Linear(256, 9001).cuda(), x, labels, library_calls=3)
    nodes = calls[0][0].graph.nodes
    assert all(map(aligned, products(calls[0][0])))
    assert not any(value.size == 512 * 9001 for node in nodes for value in node.defines)


@pytest.mark.parametrize("head", ["first token", "labels"])
def test_rows_are_skipped_where_their_number_needs_no_measuring(device, calls, head):
    def step(net, x, labels):
        live_rows.HEADS[head](net, x, labels).backward()

    net, labels = live_rows.Encoder(live_rows.NORMS["layer"], 16), torch.tensor([3, -100] * 12)
    agree(step, net.to(device), torch.randn(2, 12, 16).to(device), labels.to(device), library_calls=None)
    few = [node for node in products(calls[0][0]) if any(2 in view.shape for view in node.views)]
    assert len(few) == (9 if head == "first token" else 0)
    assert all(stage.captured for stage in calls[0][0].replay.stages)


def stored(program, size):
    return [value for node in program.graph.nodes for value in node.defines if value.size == size]


def test_a_scaled_loss_stores_no_gradient_of_its_log_softmax(device, calls):
    x, labels = torch.randn(3, 200, device=device, requires_grad=True), torch.tensor([5, 0, 199], device=device)
    agree(with_backward(lambda x, labels: F.cross_entropy(x, labels) / 4), x, labels)
    assert stored(calls[0][0], 3 * 200) == [view.value for view in calls[0][0].graph.outputs if view.shape]


def test_an_activation_is_cast_once_for_all_the_layers_that_save_it(device, calls):
    def three(x, *weights):
        hidden = x.sin()
        return [hidden.bfloat16() @ weight for weight in weights]

    weights = [whole_numbers(8, 16, device=device) for _ in range(3)]
    agree(with_backward(three), torch.randn(7, 8, device=device), *weights, library_calls=6)
    assert len(stored(calls[0][0], 7 * 8)) == 1


def test_a_result_is_not_kept_for_the_sake_of_a_later_repeat(device, calls):
    x, y = torch.randn(7, 8, device=device), torch.randn(8, 3, device=device)
    agree(lambda x, y: (x.sin() @ y).cumprod(0) * (x.sin() @ y), x, y, library_calls=3)
    assert len(stored(calls[0][0], 7 * 8)) == 2


def test_calls_that_only_look_alike_are_all_made(device):
    def alike(x, whole):
        kept = [x * 0.0, x * -0.0, whole + 1, whole + 1.0, F.dropout(x * 2), F.dropout(x * 2), x.abs(), x.abs()]
        changed = x.abs().add_(1)
        return *kept[2:], 1 / kept[0], 1 / kept[1], changed, kept[-2] + 1

    agree(alike, torch.rand(40, device=device) + 1, torch.arange(40, device=device), exactly=True)


@pytest.mark.parametrize("width", [8195, 10_242])
def test_long_rows_with_a_ragged_end(device, calls, width):
    def each_kind(x, y):
        return (x * y).softmax(-1), (x + 1)[:, 1:] * y[1:], (x * 2).sum(0), F.layer_norm(x, (width,), y)

    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, width), (width,)))
    agree(with_backward(each_kind), x, y)
    texts = "".join(source.text for source in calls[0][0].linked.sources.values())
    assert "else:" in texts and f", {width}, " in texts
