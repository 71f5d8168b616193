"""The plan for replay as data, from graphs whose values name a CUDA device. Nothing is run."""

import pytest
import torch

from lockstep.errors import Location, Unsupported
from lockstep.fuse.ir import Launch
from lockstep.graph import layout, randomness
from lockstep.graph.gpu import HostOp, Philox
from lockstep.graph.ir import CPU, Failure, Graph, Op, Require, Scalar
from lockstep.lower.interface import Interface
from lockstep.lower.lowering import Lowered
from lockstep.passes import gpu as passes
from lockstep.plan.memory import Region
from lockstep.plan.replay import End, plan_replay
from lockstep.program.gpu import pipeline
from lockstep.program.gpu.device import Device

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
HERE = Location("plan.py", 1)


def new(*shape, dtype=torch.float32, device=CUDA):
    return layout.new_dense(dtype, shape, device=device)


class Builder:
    def __init__(self):
        self.inputs, self.nodes = [], []

    def input(self, *shape, **kind):
        self.inputs.append(new(*shape, **kind))
        return self.inputs[-1]

    def call(self, op, *args, gives, **kwargs):
        self.nodes.append(Op(op, args, kwargs, gives if type(gives) is tuple else (gives,), (), HERE))
        return gives

    def require_positive(self, x):
        holds = self.call(aten.gt.Scalar, x, 0, gives=new(*x.shape, dtype=torch.bool))
        self.nodes.append(Require(holds, Failure("negative"), HERE))

    def graph(self, *outputs, updates=()):
        written = {target.value: final.value for target, final in updates}
        return Graph(tuple(view.value for view in self.inputs), (), {}, tuple(self.nodes), written, outputs)

    def plan(self, *outputs, updates=()):
        return plan_replay(pipeline.optimise(self.graph(*outputs, updates=updates), Device(CUDA)), CUDA)


@pytest.fixture
def b(monkeypatch):
    monkeypatch.setattr(pipeline, "draws_eagers_masks", lambda device, dtype: True)
    return Builder()


def shape(plan):
    """For each stage, a letter for each launch or library call, whether it is captured and waits, and why it ends."""
    return [
        ("".join("c" if isinstance(step, Op) else "k" for step in stage.steps), *stage[1:]) for stage in plan.stages
    ]


def test_only_what_library_calls_touch_is_static(b):
    x, weight, bias = b.input(4, 8), b.input(8, 8), b.input(8)
    hidden = b.call(aten.sin.default, x, gives=new(4, 8))
    product = b.call(aten.mm.default, hidden, weight, gives=new(4, 8))
    plan = b.plan(b.call(aten.add.Tensor, product, bias, gives=new(4, 8)))
    assert shape(plan) == [("kck", True, False, End.LAST)]
    assert (plan.static, plan.written, plan.carried, plan.uploaded, plan.pool_bytes) == ({1}, {3}, set(), set(), 0)


def test_the_pool_holds_the_results_that_live_at_once(b):
    x = b.input(100)
    for _ in range(5):
        x = b.call(aten.cumprod.default, x, 0, gives=new(100))
    plan = b.plan(b.call(aten.sin.default, x, gives=new(100)))
    assert plan.pool_bytes == 2 * 400 and plan.memory.arena_bytes == 0


def test_the_graph_is_split_at_the_commit_point_only_if_something_can_fail(b):
    weight = b.input(8, 8)
    final = b.call(aten.sin.default, b.call(aten.mm.default, weight, weight, gives=new(8, 8)), gives=new(8, 8))
    assert shape(b.plan(updates=[(weight, final)])) == [("ck", True, False, End.LAST)]
    b.require_positive(b.input(3))
    assert shape(b.plan(updates=[(weight, final)])) == [("ck", True, True, End.COMMIT), ("k", True, False, End.LAST)]


def test_a_call_that_takes_indices_waits_for_the_checks_before_it(b):
    x, index = b.input(8), b.input(3, dtype=torch.int64)
    b.require_positive(b.call(aten.cumprod.default, x, 0, gives=new(8)))
    plan = b.plan(b.call(aten.searchsorted.Tensor, index, index, gives=new(3, dtype=torch.int64)))
    assert shape(plan) == [("ck", True, True, End.ASSERT), ("c", True, False, End.LAST)]


def test_the_hosts_tensors_travel_outside_the_graph(b):
    count, batch, weight = b.input(device=CPU), b.input(64, 64, device=CPU), b.input(64, 64)
    counted = b.call(aten.add.Tensor, count, 1, gives=new(device=CPU))
    moved = b.call(aten._to_copy.default, batch, device=CUDA, gives=new(64, 64))
    product = b.call(aten.mm.default, moved, weight, gives=new(64, 64))
    scaled = b.call(aten.mul.Tensor, product, counted, gives=new(64, 64))
    plan = b.plan(
        b.call(aten._to_copy.default, scaled, device=CPU, gives=new(64, 64, device=CPU)), updates=[(count, counted)]
    )
    assert [stage[1:] for stage in plan.stages] == [(True, True, End.LAST)]
    assert (plan.homes, plan.carried, plan.uploaded, plan.static) == ((0, 1, 2, 3, 0), {0, 4}, {1, 3}, {2})
    assert [value.device for value in plan.values[:4]] == [CPU, CPU, CUDA, CPU]


@pytest.mark.parametrize("cause", ["host", "number", "synchronises"])
def test_a_call_that_cannot_be_captured_stands_alone(b, cause):
    x = b.call(aten.sin.default, b.input(4, 4), gives=new(4, 4))
    if cause == "host":
        drawn = b.call(aten.rand.default, [4, 4], gives=new(4, 4, device=CPU))
        noise = b.call(aten._to_copy.default, drawn, device=CUDA, gives=new(4, 4))
    elif cause == "number":
        noise = b.call(aten.renorm.default, x, 2, 0, Scalar(b.input(dtype=torch.float64).value), gives=new(4, 4))
    else:
        noise = b.call(aten.linalg_matrix_exp.default, x, gives=new(4, 4))
    plan = b.plan(b.call(aten.cos.default, b.call(aten.mm.default, noise, x, gives=new(4, 4)), gives=new(4, 4)))
    (alone,) = [stage for stage in plan.stages if not stage.captured]
    assert len(alone.steps) == 1 and isinstance(alone.steps[0], HostOp) == (cause == "host")
    assert plan.stages[-1].captured and plan.memory.places[alone.steps[0].defines[0]].region is Region.RETURNED


def test_attention_with_dropout_ends_a_graph_before_the_next_mask(b):
    x, shape4 = b.input(2, 2, 8, 8), (2, 2, 8, 8)
    for _ in range(2):
        seeds = [new(dtype=torch.int64) for _ in range(2)]
        attention = aten._scaled_dot_product_efficient_attention.default
        x, *_ = b.call(attention, x, x, x, None, True, 0.1, gives=(new(*shape4), new(2, 2, 32), *seeds))
        x, _ = b.call(aten.native_dropout.default, x, 0.1, True, gives=(new(*shape4), new(*shape4, dtype=torch.bool)))
    plan = b.plan(x)
    assert shape(plan) == [("c", True, False, End.DRAW), ("kkc", True, False, End.DRAW), ("kk", True, False, End.LAST)]
    assert isinstance(plan.stages[1].steps[0][0], Philox)


@pytest.mark.parametrize(("workspace", "calls"), [(0, 0), (64, 2)])
def test_cudnns_batch_norm_is_generated_unless_it_saves_a_workspace(b, workspace, calls):
    x, weight, bias, grad = b.input(4, 3, 5, 5), b.input(3), b.input(3), b.input(4, 3, 5, 5)
    saved = new(3), new(3), new(workspace, dtype=torch.uint8)
    y, *_ = b.call(
        aten.cudnn_batch_norm.default, x, weight, bias, None, None, True, 0.1, 1e-5, gives=(new(4, 3, 5, 5), *saved)
    )
    args = x, grad, weight, None, None, *saved[:2], 1e-5, saved[2]
    grads = b.call(aten.cudnn_batch_norm_backward.default, *args, gives=(new(4, 3, 5, 5), new(3), new(3)))
    assert shape(b.plan(y, *grads))[0][0].count("c") == calls
    opened = passes.open_operators(b.graph(y, *grads), bool).nodes[1]
    assert calls or (opened.args[:2], opened.args[-3:]) == ((grad, x), (True, 1e-5, [True] * 3))


def test_a_stack_of_norms_is_one_launch(b):
    norms = [b.call(aten.sum.default, b.input(size), gives=new()) for size in (5, 9, 9, 300)]
    plan = b.plan(b.call(aten.stack.default, norms, gives=new(4)))
    sums, stacked = plan.stages[0].steps
    assert (len(sums), len(stacked)) == (4, 4) and all(isinstance(each, Launch) and each.takes for each in stacked)


def test_what_one_gpu_cannot_hold_is_refused(b):
    state = b.input(1 << 25, device=CPU)
    final = b.call(aten.add.Tensor, state, b.input(), gives=new(1 << 25, device=CPU))
    with pytest.raises(Unsupported, match="large tensors on the host"):
        b.plan(updates=[(state, final)])
    b.input(3, device=torch.device("cuda", 1))
    with pytest.raises(Unsupported, match="cuda:0 and cuda:1"):
        pipeline.compile_for_triton(Lowered(b.graph(), Interface((), ())))


def test_attentions_seeds_come_back_on_the_device(monkeypatch):
    op, x = aten._scaled_dot_product_efficient_attention.default, torch.empty(1, 1, 8, 8, device="meta")
    monkeypatch.setattr(type(op), "__call__", lambda *args: (x, x, torch.tensor(5), torch.tensor(8)))
    monkeypatch.setattr(randomness, "_seeds_came_on_host", False)
    assert all(each.is_meta for each in randomness.call_with_seeds(op, [x, x, x, None, True, 0.1], {}))
    assert randomness._seeds_came_on_host
