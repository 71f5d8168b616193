"""Trains each model of the zoo for a few steps, and checks every step against eager from the same state."""

import copy
import time
import warnings
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import torch
from sweeps import runner, zoo
from torch.utils import _pytree

import lockstep

STEPS = 4  # the optimizer makes its state in the first, the second is recorded, and the others run compiled
PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16}
OUTCOMES = ("one graph", "several graphs", "partly eager")

_CLOSE = 1e-4  # a relative distance from eager that needs no appeal to float64
_NEGLIGIBLE = 1e-6  # of the whole model's norm: a gradient that is zero in theory is nothing but rounding


def train_step(model, optimizer, loss_of, autocast, batch):
    optimizer.zero_grad()
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = loss_of(model, batch)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def _observe(step, model, optimizer, loss_of, autocast, batch, seed):
    """What a step leaves behind, as groups of named tensors."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    loss = step(model, optimizer, loss_of, autocast, batch)
    trained = {name: each for name, each in model.named_parameters() if each.grad is not None}
    return {
        "loss": {"": loss},
        "gradients": {name: each.grad for name, each in trained.items()},
        "momenta": {name: optimizer.state[each]["momentum_buffer"] for name, each in trained.items()},
        "parameters": {name: each.detach() for name, each in trained.items()},
        "buffers": dict(model.named_buffers()),
    }, torch.get_rng_state()


def _in_float64(model, optimizer, loss_of, batch, seed):
    """The step in the widest precision that the model's operators take."""
    for dtype in (torch.float64, torch.float32):
        wide_model, wide_optimizer = copy.deepcopy((model, optimizer))
        wide_model.to(dtype)
        wide_optimizer.load_state_dict(wide_optimizer.state_dict())  # which casts the state
        wide = _pytree.tree_map_only(torch.Tensor, lambda x, to=dtype: x.to(to) if x.is_floating_point() else x, batch)
        try:
            return _observe(train_step, wide_model, wide_optimizer, loss_of, None, wide, seed)[0]
        except RuntimeError:
            if dtype is torch.float32:
                raise


def _norm(tensors, others=None):
    parts = (each.double() - (others[name].double() if others else 0) for name, each in tensors.items())
    return float(sum(part[part.isfinite()].square().sum() for part in parts)) ** 0.5


def _require_match(group, actual, expected, exact):
    """Returns the error against float64 as a multiple of eager's, which may be 2 overall and 4 for any one tensor."""
    assert actual.keys() == expected.keys(), f"the {group} are for different tensors"
    whole, eager_error, error = _norm(expected), _norm(expected, exact), _norm(actual, exact)
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{group} {name} has another type"
        assert torch.equal(got.isfinite(), wanted.isfinite()), f"{group} {name} is not finite where eager's is"
        ours, theirs = {name: got}, {name: wanted}
        if _norm(ours, theirs) > _CLOSE * _norm(theirs) + _NEGLIGIBLE * whole:
            usual = max(_norm(theirs, exact), _norm(theirs) * eager_error / whole)
            assert _norm(ours, exact) <= 4 * usual, (
                f"{group} {name} is off by {_norm(ours, exact):.3g}, not {usual:.3g}"
            )
    if _norm(actual, expected) > _CLOSE * whole:
        assert error <= 2 * eager_error, f"the {group} are off by {error:.3g} where eager's are by {eager_error:.3g}"
    return error / eager_error if eager_error else 0.0


def train(name, precision):
    torch.manual_seed(0)
    model, new_batch, loss_of = zoo.WORKLOADS[name]()
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    compiled, autocast, ratios, start = lockstep.compile(train_step), PRECISIONS[precision], [], time.monotonic()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lockstep.EagerWarning)
        for seed in range(STEPS):
            batch = new_batch()
            exact = _in_float64(model, optimizer, loss_of, batch, seed)
            twin = copy.deepcopy((model, optimizer))
            try:
                expected, stream = _observe(train_step, *twin, loss_of, autocast, batch, seed)
            except RuntimeError as error:  # not every CPU has kernels for every 16-bit operator
                return {"outcome": "eager raises", "detail": str(error)}
            actual, our_stream = _observe(compiled, model, optimizer, loss_of, autocast, batch, seed)
            assert torch.equal(our_stream, stream), f"the random stream differs after step {seed}"
            # One number's error is too much a matter of luck to compare with another's, so the loss joins a group.
            for seen in (actual, expected, exact):
                seen["gradients"]["and loss"] = seen.pop("loss")[""]
            found = {group: _require_match(group, actual[group], expected[group], exact[group]) for group in expected}
            ratios.append(found["gradients"])
    stats = lockstep.stats(compiled)
    lockstep.reset()
    reasons = [str(each.message) for each in caught if each.category is lockstep.EagerWarning]
    return {
        "outcome": OUTCOMES[2 if not stats.compiled else bool(stats.breaks) or stats.graphs > 1],
        "detail": "; ".join(dict.fromkeys(map(str, stats.breaks or reasons)))[:600],
        "graphs": stats.graphs,
        "kernels": stats.kernels,
        "library_calls": stats.library_calls,
        "error_ratio": round(max(ratios[2:]), 2),
        "seconds": round(time.monotonic() - start, 1),
    }


def report(records):
    totals = defaultdict(Counter)
    for name, record in records.items():
        library, _, precision = name.split("/")
        totals[library, precision][record["outcome"]] += 1
        counts = ", ".join(
            f"{key} {value}" for key, value in record.items() if key not in ("case", "outcome", "detail")
        )
        print(f"{name:60} {record['outcome']:15} {counts}")
    for (library, precision), counts in sorted(totals.items()):
        print(f"{library} in {precision}: {', '.join(f'{count} {outcome}' for outcome, count in counts.most_common())}")


def main():
    options = runner.parser(__doc__, "models.jsonl").parse_args()
    torch.set_num_threads(1)  # the thread pool doesn't survive a fork
    cases = {f"{name}/{each}": partial(train, name, each) for each in PRECISIONS for name in zoo.WORKLOADS}
    records = runner.sweep(cases, options)
    report(records)
    runner.finish([f"{name}: {each['detail']}" for name, each in records.items() if each["outcome"] in runner.FAILURES])


if __name__ == "__main__":
    main()
