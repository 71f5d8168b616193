"""Each check of a graph or a plan, proved by a fault that is put into a real compilation."""

from dataclasses import replace

import pytest
import torch

import lockstep
from lockstep.fuse import commit, grouping
from lockstep.graph import loops
from lockstep.graph.check import Malformed
from lockstep.graph.ir import Measure
from lockstep.graph.loops import Loop, Matmul
from lockstep.graph.signature import Template
from lockstep.native.ir import VOID, Module
from lockstep.plan import allocator
from lockstep.plan.memory import Place, Region
from lockstep.program import native, pipeline


def step(x, weight, buffer):
    hidden = (x @ weight).tanh()
    old = buffer[0].exp()
    buffer[0] = hidden.sum(0)
    return ((hidden @ weight + buffer[0]).sin() @ weight).cumsum(0) + old * buffer[0]


def arguments(rows):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(shape, generator=generator) for shape in ((rows, 16), (16, 16), (4, 16))]


def run(*rows, function=step):
    """With several numbers of rows, the size is symbolic."""
    compiled = lockstep.compile(function, dynamic=len(rows) > 1)
    results = [compiled(*arguments(each)) for each in (rows[0], *rows)]
    assert lockstep.stats(compiled).compiled
    return results[-1]


@pytest.fixture(params=[(5,), (5, 7)], ids=["fixed", "symbolic"])
def rows(request):
    return request.param


@pytest.fixture
def add_pass(monkeypatch):
    def add(change, after=pipeline.inline):
        def faulty(graph):
            return change(graph, list(graph.nodes))

        passes = pipeline.cpu_passes()
        passes.insert(passes.index(after) + 1, faulty)
        monkeypatch.setattr(pipeline, "cpu_passes", lambda: passes)

    return add


@pytest.fixture(autouse=True)
def no_waves(monkeypatch):
    """With many threads, the check of waves would be the first to catch some of these faults."""
    monkeypatch.setattr("lockstep.fuse.waves._FEWEST_THREADS", float("inf"))


@pytest.fixture
def change_plan(monkeypatch):
    def install(change):
        def faulty(graph, **options):
            plan = real(graph, **options)
            change(graph, plan)
            return plan

        real = native.plan_memory
        monkeypatch.setattr(native, "plan_memory", faulty)

    return install


def first(nodes, wanted):
    return next(node for node in nodes if wanted(node))


def products(graph):
    return [node for node in graph.nodes if isinstance(node, Matmul)]


def with_nodes(graph, nodes):
    return replace(graph, nodes=tuple(nodes))


def read_after_the_write(graph, nodes):
    reader = first(nodes, lambda node: graph.tensors[-1] in node.reads and not loops.takes(node))
    nodes.insert(nodes.index(first(nodes, loops.takes)) + 1, replace(reader, result=None))
    return with_nodes(graph, nodes)


def shifted_load(graph, nodes):
    def shifted(view):
        return view._replace(offset=view.offset + 1)

    node = first(nodes, lambda node: isinstance(node, Loop))
    nodes[nodes.index(node)] = replace(node, body=(loops.rewrite(node.body[0], shifted, shifted),))
    return with_nodes(graph, nodes)


def test_the_step_is_sound_as_it_is(rows):
    torch.testing.assert_close(run(*rows), step(*arguments(rows[-1])), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda graph, nodes: with_nodes(graph, nodes[1:]), "before it is defined"),
        (lambda graph, nodes: with_nodes(graph, [*nodes[1:], nodes[0]]), "before it is defined"),
        (lambda graph, nodes: with_nodes(graph, [nodes[0], *nodes]), "defined again"),
        (lambda graph, nodes: with_nodes(graph, nodes[:-1]), "a result is never defined"),
        (lambda graph, nodes: replace(graph, updates={}), "only reads is changed in place"),
        (read_after_the_write, "after it has been changed in place"),
        (shifted_load, "elements 1 to 80 of 80"),
    ],
)
def test_a_faulty_pass_is_named(fault, message, add_pass, rows):
    add_pass(fault)
    with pytest.raises(Malformed, match=f"after faulty, .*{message}"):
        run(*rows)


def measured_last(graph, nodes):
    return with_nodes(graph, sorted(nodes, key=lambda node: isinstance(node, Measure)))


def measured_in_reverse(graph, nodes):
    """What finds the counts comes first, so that nothing else is wrong."""
    measures = [node for node in nodes if isinstance(node, Measure)]
    others = [node for node in nodes if node not in measures]
    late = [node for node in others if Template(node).measured]
    return with_nodes(graph, [*(node for node in others if node not in late), *reversed(measures), *late])


@pytest.mark.parametrize(
    ("fault", "message"), [(measured_last, "before it is measured"), (measured_in_reverse, "have changed places")]
)
def test_a_misplaced_measurement_is_caught(fault, message, add_pass):
    add_pass(fault)
    with pytest.raises(Malformed, match=f"after faulty, .*{message}"):
        run(5, 7, function=lambda x, *_: x[x > 0] * x.exp()[x >= 0])


def test_nodes_that_depend_on_each_other_cannot_be_in_one_wave(monkeypatch, rows):
    monkeypatch.setattr(native, "in_waves", lambda graph, *_: (graph, set(filter(native.can_join_wave, graph.nodes))))
    with pytest.raises(Malformed, match="runs at the same time"):
        run(*rows)


def test_a_launch_that_overruns_only_for_a_later_shape_is_caught(add_pass):
    def frozen(graph, nodes):
        node = first(nodes, lambda node: products(graph)[0].out.value in node.reads)
        nodes[nodes.index(node)] = replace(node, length=node.length.hint)
        return with_nodes(graph, nodes)

    add_pass(frozen, after=pipeline.fuse)
    run(9, 9)
    with pytest.raises(Malformed, match="are used at"):
        run(9, 4)


def test_a_value_whose_block_is_reused_too_early_is_caught(change_plan, rows):
    def reuse(graph, plan):
        _, second, _ = products(graph)
        plan.places[second.out.value] = plan.places[second.left.value]

    change_plan(reuse)
    with pytest.raises(Malformed, match="overlaps another"):
        run(*rows)


def test_blocks_that_overlap_only_for_a_later_shape_are_caught(monkeypatch):
    monkeypatch.setattr(allocator, "padded", lambda size: min(size, 2048))
    run(5, 4)
    with pytest.raises(Malformed, match=r"overlaps|overwritten|in an arena of"):
        run(5, 40)


def test_a_block_outside_the_arena_is_caught(change_plan, rows):
    change_plan(lambda graph, plan: plan.places.update({products(graph)[0].out.value: Place(Region.ARENA, 1 << 20)}))
    with pytest.raises(Malformed, match="in an arena of"):
        run(*rows)


def test_saved_elements_must_last_until_the_commit_point(change_plan, rows):
    def reuse(graph, plan):
        (undo,) = graph.undo.values()
        plan.places[undo.reads[0]] = plan.places[products(graph)[-1].out.value]

    change_plan(reuse)
    with pytest.raises(Malformed, match="overwritten"):
        run(*rows)


def test_a_write_before_the_commit_point_is_caught(monkeypatch, rows):
    def early(x, weight, buffer):
        buffer[0] = x.sum(0)
        return buffer.cumsum(0)

    monkeypatch.setattr(commit, "save_replaced", lambda nodes, inside: (nodes, {}))
    with pytest.raises(Malformed, match="before the commit point"):
        run(*rows, function=early)


def test_a_reader_that_fusion_moves_past_a_write_is_caught(monkeypatch, rows):
    def late(x, weight, buffer):
        old = buffer[0].exp()
        buffer[0] = x.sum(0)
        return old * buffer[0]

    monkeypatch.setattr(grouping, "_fix", lambda groups: None)
    with pytest.raises(Malformed, match=r"after fuse, .*changed in place"):
        run(*rows, function=late)


@pytest.mark.parametrize("strict", ["1", "0"])
def test_dead_memory_is_nan_when_strict(strict, monkeypatch, rows):
    """The linker gives the last kernel a block that has been freed, which no check of the plan can see."""

    def link(graph, plan, nodes):
        (dead, read), last = (node.out.value for node in products(graph)), graph.nodes[-1]
        stale = replace(last, buffers=tuple((dead if value is read else value, at) for value, at in last.buffers))
        linked = real(graph, plan, nodes)
        linked.entries[last] = real(graph, plan, [stale]).entries[stale]
        return linked

    def chain(x, weight, buffer):
        return (x @ weight @ weight).sin()

    real = native.Linked
    monkeypatch.setenv("LOCKSTEP_STRICT", strict)
    monkeypatch.setattr(native, "Linked", link)
    assert run(*rows, function=chain).isnan().all() == (strict == "1")


def test_without_strict_a_fault_falls_back_to_eager(add_pass, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_STRICT", "0")
    add_pass(lambda graph, nodes: with_nodes(graph, nodes[1:]))
    compiled = lockstep.compile(step)
    with pytest.warns(lockstep.EagerWarning, match="after faulty"):
        results = [compiled(*arguments(5)) for _ in range(3)]
    torch.testing.assert_close(results[-1], step(*arguments(5)))


def test_two_functions_cannot_share_a_name():
    (module := Module()).function("kernel", VOID)
    with pytest.raises(AssertionError, match="two functions"):
        module.function("kernel", VOID)
