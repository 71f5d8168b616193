"""Shapes that depend on data."""

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places
from capture.harness import compare, weights
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep import properties

COUNTS = (5, 3, 0, 1, 12, 2, 7)


def with_trues(count, rows=12):
    return torch.randperm(rows) < count


def assigned(model, h, mask):
    h = h.clone()
    h[mask] += model(h[mask])
    return h.square().mean()


def experts(model, h, mask):
    choice = mask.long() + (h[:, 0] > 0)
    order = choice.argsort(stable=True)
    parts = h[order].split(choice.bincount(minlength=3).tolist())
    return (torch.cat([model(part) * n for n, part in enumerate(parts)])[order.argsort()] * h).mean()


def routed(model, h, mask):
    rows, columns = torch.where(mask[:, None] & (torch.arange(2) == 1))
    return torch.zeros_like(h).index_add_(0, rows, model(h[rows]) * h[rows, columns, None]).square().mean()


def aligned(model, h, mask):
    labels = torch.arange(12).remainder(7).add(1).view(4, 3)
    scores, mask = model(h[:, None].expand(-1, 4, -1)).log_softmax(-1), mask.view(4, 3)
    return F.ctc_loss(scores, labels.masked_select(mask), torch.tensor([12, 9, 7, 2]), mask.sum(1), zero_infinity=True)


LOSSES = {
    "rows": lambda model, h, mask: model(h[mask]).square().sum(),
    "labels": lambda model, h, mask: F.cross_entropy(h[mask], h.argmin(1)[mask], reduction="sum"),
    "two masks": lambda model, h, mask: (h[mask] * model(h)[mask.clone()]).sum(),
    "a length": lambda model, h, mask: h[mask].sum() / (len(h[mask]) + 1),
    "inner dims": lambda model, h, mask: h.view(3, 4, 8)[:, mask[:4], 1:].exp().sum() + h[..., mask[:8]].sum(),
    "elements": lambda model, h, mask: h.masked_select(mask[:, None] & (h > 0)).square().sum(),
    "a mask of a selection": lambda model, h, mask: h[mask][h[mask][:, 0] > 0].sum(),
    "dropout": lambda model, h, mask: (F.dropout(h[mask], 0.5) * torch.randn_like(h[mask])).sum(),
    "layer norm": lambda model, h, mask: (F.layer_norm(h[mask], (8,), model[3].bias) * h[mask]).sum(),
    "index_put": lambda model, h, mask: h.index_put((mask,), model[3].bias).square().sum(),
    "accumulating": lambda model, h, mask: (h * 2).index_put_([mask], h[mask].sin(), accumulate=True).square().sum(),
    "repeats": lambda model, h, mask: model(h.repeat_interleave(mask * 2, dim=0)).sum(),
    "a deviation": lambda model, h, mask: torch.cat([h[mask], h[:2]]).std(0).sum(),
    "assignment": assigned,
    "routing": routed,
    "ctc": aligned,
}


def trained(loss_of, outside=False, rows=(12,) * 7, counts=COUNTS):
    def scenario(jit):
        model, losses = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def forward(x, mask):
            return loss_of(model, model(x), mask)

        def step(x, mask):
            optimizer.zero_grad()
            (loss := forward(x, mask)).backward()
            optimizer.step()
            return loss.detach()

        forward, step = (jit(forward), step) if outside else (forward, jit(step))
        for count, size in zip(counts, rows, strict=True):
            losses.append(step(torch.randn(size, 8), with_trues(count, size)))
        return losses, weights(model)

    return scenario


@pytest.mark.parametrize("outside", (False, True))
@pytest.mark.parametrize("name", LOSSES)
def test_one_program_serves_every_count(name, outside, backend):
    jit = compare(trained(LOSSES[name], outside), backend=backend)
    later = outside and name == "ctc" and backend == "fuse"  # its Function's backward is a graph
    assert (jit.last.compilations, jit.warnings) == (1 + later, [])


@pytest.mark.parametrize("outside", (False, True))
def test_splitting_by_counts(outside, backend):
    assert not compare(trained(experts, outside), backend=backend, graphs=None).warnings


@pytest.mark.parametrize("name", ("rows", "assignment", "routing"))
def test_varying_inputs(name):
    jit = compare(trained(LOSSES[name], rows=(12, 14, 13, 20, 12, 9, 30)), backend="fuse")
    assert (jit.last.compilations, jit.warnings) == (1, [])


@places
def test_across_a_break(place):
    def build():
        model = mlp(0.25)
        return model, lambda x: model(model(x)[x[:, 0] > -0.5]).square().sum()

    compare_training(build, "fuse", place)


RESULTS = {
    "rows": lambda x, mask: (x[mask], x.t()[:, mask] * 2),
    "nonzero": lambda x, mask: (mask.nonzero(), (x * mask[:, None]).long().nonzero(as_tuple=True)[1].clone()),
    "unique": lambda x, mask: (x * mask[:, None]).round().unique(return_inverse=True, return_counts=True),
    "consecutive": lambda x, mask: mask.unique_consecutive(return_counts=True),
    "bincount": lambda x, mask: (mask.cumsum(0).bincount(), mask.cumsum(0).bincount(x[:, 0], 2)),
    "dropout beside its input": lambda x, mask: (rows := x[mask]) + F.dropout(rows) + F.alpha_dropout(rows, 0.3, True),
    "is_contiguous": lambda x, mask: x * x[mask][:, 0].is_contiguous(),
    "a contiguous slice": lambda x, mask: x * x.t().contiguous()[:, : mask.sum()].is_contiguous(),
    "a slice of two": lambda x, mask: x[:, :2][:, : mask[:2].sum()].sum(1),
    "the tail of one": lambda x, mask: x[:1][mask[:1].sum() :].sum(0),
    "a fixed slice of a longer size": lambda x, mask: torch.cat([x[:3], x[mask]])[:4].sum(0),
    "a diagonal": lambda x, mask: torch.cat([x[:3], x[mask]]).repeat(1, 2)[:, :4].diagonal().sum(),
    "one element": lambda x, mask: x[:1][mask[:1]] + 1,
    "a mean": lambda x, mask: x[mask].mean(),
    "a sliced length": lambda x, mask: x[: mask.sum()].sum(0),
    "squeeze": lambda x, mask: mask.nonzero().squeeze(),
    "a branch": lambda x, mask: x[mask].max() if len(x[mask]) else x.sum(),
    "a size for other positions": lambda x, mask: torch.nonzero_static(x[:, 0] > 1, size=len(x[mask])),
    "no columns": lambda x, mask: x[mask][:, :0].exp(),
    "the larger half": lambda x, mask: x[mask][:, 0].topk(len(x[mask]) // 2)[0],
    "every other": lambda x, mask: x[mask][::2].exp(),
    "a share": lambda x, mask: x[mask][: int(0.7 * len(x[mask]))].sum(0),
    "all but the first": lambda x, mask: x[mask][1:].sum(0),
    "variance": lambda x, mask: x[mask].var(0) if len(x[mask]) > 1 else x[mask].sum(0),
}


@pytest.mark.parametrize("first", (0, 1, 5))
@pytest.mark.parametrize("name", RESULTS)
def test_results_whichever_count_is_recorded(name, first):
    def scenario(jit):
        f = jit(RESULTS[name])
        results = [f(torch.randn(12, 3), with_trues(count)) for count in (first, *COUNTS, *COUNTS)]
        return torch.utils._pytree.tree_map(lambda each: each.flatten().clone().view(each.shape), results)

    assert not compare(scenario, backend="fuse").warnings


@pytest.mark.parametrize("outside", (False, True))
def test_one_program_serves_a_divided_count_once_that_is_two_or_more(outside):
    def hardest(model, h, mask):
        losses = model(h[mask]).square().sum(1)
        return losses.topk(len(losses) // 2)[0].mean() + losses[1::2].var()

    jit = compare(trained(hardest, outside, (40,) * 6, counts=(9, 4, 5, 40, 31, 8)), backend="fuse")
    assert (jit.last.compilations, jit.warnings) == (1, [])


def test_a_wide_convolution_over_selected_lines():
    def scenario(jit):
        f, weight = jit(lambda x, w, mask: F.conv2d(x[:, :, mask], w, padding=1).mean(2)), torch.randn(32, 32, 3, 3)
        return [f(torch.randn(8, 32, 12, 12), weight / 300, with_trues(count)) for count in (8, 9, 12, 5)]

    assert not compare(scenario, backend="fuse").warnings


def test_a_broadcast_gradient_for_no_rows():
    def scenario(jit):
        f, x = jit(lambda x, mask: x[mask]), torch.randn(12, requires_grad=True)
        for count in COUNTS:
            f(x, with_trues(count)).sum().backward()
        return x.grad

    assert not compare(scenario, backend="fuse").warnings


def test_dropout_of_no_rows_leaves_a_fresh_random_state_as_it_is():
    def scenario(jit):
        f, x = jit(lambda x, mask: F.dropout(x[mask], 0.5)), torch.randn(12, 3)
        for count in (3, 4, 0):
            torch.manual_seed(1)
            f(x, torch.arange(12) < count)

    compare(scenario, backend="fuse")


def test_errors_are_eagers():
    f = lockstep.compile(lambda x, mask: x[mask].max() + x[mask][1, 0])
    for count in (3, 4, 5):
        f(torch.randn(12, 3), with_trues(count))
    assert lockstep.stats(f).compiled
    with pytest.raises(RuntimeError, match="Expected reduction dim"):
        f(torch.randn(12, 3), with_trues(0))
    with pytest.raises(IndexError, match="out of bounds"):
        f(torch.randn(12, 3), with_trues(1))
    with pytest.raises(IndexError, match="shape of the mask"):
        f(torch.randn(12, 3), with_trues(4, 11))


def test_a_wide_layer_on_many_rows():
    def scenario(jit):
        model, losses = mlp(0.1, 128), []

        @jit
        def step(x):
            (loss := model(x[x[:, 0] > x[0, 0]]).square().sum() / 1e4).backward()
            return loss.detach()

        for first in (0.0, 1.0, 9.0, -9.0, 2.0):
            losses.append(step(torch.randn(3000, 128).index_fill_(0, torch.tensor(0), first)))
        return losses, [each.grad for each in model.parameters()]

    assert compare(scenario, backend="fuse").last.compilations == 1


@pytest.mark.parametrize("options", ({"backend": "aten"}, {"backend": "fuse", "check": 1}, {"dynamic": False}))
def test_where_it_stays_a_break(options):
    jit = compare(trained(lambda model, h, mask: h[mask].sum() + h.sum()), graphs=None, **options)
    assert any("depends on the data" in each for each in jit.warnings)


def test_a_profile_has_the_true_sizes():
    f, x, weight = lockstep.compile(lambda x, w, mask: x[mask] @ w), torch.randn(12, 8), torch.randn(8, 4)
    for count in (3, 4, 5):
        f(x, weight, with_trues(count))
    with torch.profiler.profile() as profile:
        got = f(x, weight, mask := with_trues(7))
    torch.testing.assert_close(got, x[mask] @ weight)
    assert "lockstep::partition" in {event.name for event in profile.events()}


def put(x, mask, other):
    z = x.clone()
    z[mask] = x[other]
    return z


def written_through(alias):
    def function(x, mask, other):
        alias(selected := x[mask]).mul_(2)
        return selected.sum(0)

    return function


EDGES = {
    "counts that agreed": put,
    "a negative size": lambda x, mask, _: torch.zeros(len(x[mask]) - 1).sum() + x.sum(),
    "a backward range": lambda x, mask, _: torch.arange(2, len(x[mask])).sum(),
    "contiguous": written_through(lambda s: s.t().contiguous()),
    "reshape": written_through(lambda s: s[:, :2].reshape(-1)),
    "sum_to_size": lambda x, mask, _: ((s := x[mask]).sum_to_size(1, 3).sum(), s * 2),
    "an inferred size": lambda x, mask, _: x[mask].view(len(x[mask]), -1).sum(0),
    "a deviation": lambda x, mask, _: torch.autograd.grad(x.requires_grad_()[mask].std(0).sum(), x),
    "weights": lambda x, mask, _: mask.long()[mask].bincount(x[mask, 0], 3),
    "iteration": lambda x, mask, _: sum(x[mask].unbind(), x[0]),
    "one label": lambda x, mask, _: F.cross_entropy(x[mask], torch.tensor([1])),
}


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("first", (1, 4))
@pytest.mark.parametrize("name", EDGES)
def test_counts_at_which_eager_does_something_else(name, first):
    def scenario(jit):
        f, results = jit(EDGES[name]), []
        for count, other in (*[(first, first)] * 3, (5, 5), (4, 1), (1, 1), (0, 0), (2, 3), (first, first)):
            try:
                results.append(f(torch.randn(12, 3), with_trues(count), with_trues(other)))
            except (RuntimeError, ValueError) as error:
                results.append(str(error))
        return results

    jit = compare(scenario, backend="fuse", graphs=None)
    mostly_raises = (name, first) in (("a backward range", 1), ("one label", 4))
    assert mostly_raises or any(each.compiled for each in jit.history)


@pytest.mark.parametrize("select", (lambda h: h[h > 0], lambda h: h.masked_select(h > 0)))
@pytest.mark.parametrize("outside", (False, True))
def test_inside_a_checkpoint(select, outside):
    def loss(model, h, mask):
        return checkpoint(lambda h: select(model(h)).exp().sum() / 100, h, use_reentrant=False)

    assert any(each.compiled for each in compare(trained(loss, outside), backend="fuse", graphs=None).history)


@pytest.mark.parametrize("copy", (torch.Tensor.contiguous, torch.flatten, lambda x: x.reshape(-1, 2)))
@pytest.mark.parametrize("first", (3, 8))
def test_a_slice_of_the_whole_width_is_not_copied(copy, first):
    def step(x, n):
        copy(x[:, : int(n)]).mul_(2)
        return x.sum(0)

    def scenario(jit):
        compiled = jit(step)
        return [compiled(torch.randn(3, 8, 2), torch.tensor(n)) for n in (first, 5, 4, 8, 6, 8, 2, 8)]

    assert not compare(scenario, backend="fuse").warnings


def test_a_call_that_returned_an_empty_argument_serves_only_that_count(monkeypatch):
    """As dropout does, when capture is not told of it."""
    monkeypatch.setattr(properties, "RETURNS_AN_EMPTY_INPUT", ())

    def scenario(jit):
        compiled = jit(RESULTS["dropout beside its input"])
        return [compiled(torch.randn(12, 8), with_trues(count)) for count in (0, 0, 5, 3, 0, 7)]

    assert compare(scenario, backend="fuse").last.compilations == 2


def test_a_slice_of_the_whole_of_a_width_that_varies():
    def scenario(jit):
        compiled, grads = jit(lambda x, n: x[:, : int(n)].contiguous()), []
        for rows, width, n in [(3, 5, 2), (4, 6, 3), (5, 7, 4), (3, 5, 5), (4, 9, 9), (3, 5, 2), (2, 6, 6)]:
            x = torch.randn(rows, width, requires_grad=True)
            grads += torch.autograd.grad(compiled(x * 1, torch.tensor(n)).sin().sum(), x)
        return grads

    assert not compare(scenario, backend="fuse").warnings


@pytest.mark.parametrize("from_data", (False, True))
def test_padding_by_nothing_keeps_the_layout_and_so_the_dropout_mask(from_data):
    def step(x, y):
        return F.dropout(F.pad(x.transpose(1, 2), (0, int(y.sum()) if from_data else len(y) - x.size(1))))

    def scenario(jit):
        compiled, lengths = jit(step), [(4, 3), (5, 4), (6, 2), (6, 0), (5, 3), (7, 0), (4, 5), (8, 0)]
        return [compiled(torch.randn(2, n, 3), torch.arange(n + more) < more).clone() for n, more in lengths]

    assert not compare(scenario, backend="fuse").warnings
