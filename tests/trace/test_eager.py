"""The `eager` backend and the trace printer."""

import pytest
import torch
from torch.nn import functional as F

import lockstep
from lockstep import backends
from lockstep.errors import Rerun
from lockstep.trace.eager import EagerProgram
from lockstep.trace.text import format_trace


@pytest.fixture
def trace_of(monkeypatch):
    def capture(function, make_args):
        traces = []
        monkeypatch.setattr(backends, "resolve", lambda *_: lambda trace: traces.append(trace) or EagerProgram(trace))
        compiled = lockstep.compile(function, fullgraph=True)
        compiled(*make_args()), compiled(*make_args())
        return traces[0]

    return capture


def test_a_failed_check_undoes_everything(trace_of):
    def f(x, w, mean, variance):
        y = F.dropout(F.batch_norm(x * w, mean, variance, training=True))
        y.sum().backward()
        x.data[0].zero_()
        x.mul_(2)
        return bool(x.sum() > 0)

    def make_args(sign=1):
        return torch.arange(4.0).view(2, 2) * sign, torch.ones(2, requires_grad=True), torch.zeros(2), torch.ones(2)

    program = EagerProgram(trace_of(f, make_args))
    args, state = make_args(-1), torch.get_rng_state()
    versions = [each._version for each in args]
    with pytest.raises(Rerun) as caught:
        program(args, [])
    assert caught.value.check == 0
    torch.testing.assert_close(args, make_args(-1))
    assert args[1].grad is None and [each._version for each in args] == versions
    assert torch.equal(torch.get_rng_state(), state)


def test_an_error_becomes_a_rerun(trace_of):
    program = EagerProgram(trace_of(lambda x, i: x.add_(1)[i], lambda: (torch.zeros(2), torch.tensor([0]))))
    x = torch.zeros(2)
    with pytest.raises(Rerun, match="IndexError"):
        program([x, torch.tensor([5])], [])
    assert x.tolist() == [0, 0]


def test_text(trace_of):
    def f(x, rate):
        with torch.no_grad():
            y = x * rate
        return y if y.sum().item() > 0 else None

    line = f.__code__.co_firstlineno
    assert format_trace(trace_of(f, lambda: (torch.ones(2), 0.5))).splitlines() == [
        "input t0: float32[2]",
        "input n1: float",
        "mode no_grad",
        f"t2: float32[2] = __mul__(t0, n1)  # test_eager.py:{line + 2}",
        "mode grad",
        f"t3: float32[] = sum(t2)  # test_eager.py:{line + 3}",
        "n4: float = t3.item()",
        "n5: bool = gt(n4, 0)",
        "check n5 == True",
        "return t2",
    ]
