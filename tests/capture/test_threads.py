"""What other threads do while a call is recorded, compiled or replayed."""

import collections
import gc
import os
import signal
import threading
import types

import pytest
import torch

import lockstep
from lockstep.capture import threads
from lockstep.capture.tensors.builder import TraceBuilder
from lockstep.capture.tensors.graph import TraceGraph

pytestmark = pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")

PATIENCE = 30  # seconds after which a test that would hang fails


class Slotted:
    __slots__ = ("value",)


def places():
    """Each kind of place that holds a value, as a function that reads it and one that adds to it."""
    table, counter, items, slotted = {"value": 0}, collections.Counter(value=0), [0], Slotted()
    space, holder, world = types.SimpleNamespace(value=0), type("Holder", (), {"value": 0}), {"value": 0}
    slotted.value = cell = 0

    def add_to_entry(container, key):
        def add(amount):
            container[key] += amount

        return (lambda: container[key]), add

    def add_to_attribute(owner):
        def add(amount):
            owner.value = owner.value + amount

        return (lambda: owner.value), add

    def add_to_cell(amount):
        nonlocal cell
        cell += amount

    exec("def read(): return value\ndef add(amount):\n global value\n value += amount", world)
    return {
        "dict": add_to_entry(table, "value"),
        "Counter": add_to_entry(counter, "value"),
        "list": add_to_entry(items, 0),
        "attribute": add_to_attribute(space),
        "slot": add_to_attribute(slotted),
        "class": add_to_attribute(holder),
        "cell": (lambda: cell, add_to_cell),
        "global": (world["read"], world["add"]),
    }


def meanwhile(monkeypatch, job):
    """Start `job` on another thread after the guards of the next replay, and wait until it ends or has to wait."""
    run, thread = TraceGraph.run, threading.Thread(target=job)

    def paused(*args):
        if thread.ident is None and armed:
            thread.start()
            while thread.is_alive() and len(threads._queue) < 2:
                thread.join(0.001)
        return run(*args)

    armed = []
    monkeypatch.setattr(TraceGraph, "run", paused)
    return thread, lambda: armed.append(True)


@pytest.fixture
def several_threads():
    done = threading.Event()
    idle = threading.Thread(target=done.wait)
    idle.start()
    yield
    done.set()
    idle.join()


@pytest.mark.parametrize("name", places())
def test_an_eager_threads_update_survives_a_replay(name, monkeypatch):
    read, add = places()[name]
    thread, arm = meanwhile(monkeypatch, lambda: add(100))
    f = lockstep.compile(lambda x: add((x + 1).item()), backend="eager")
    f(torch.tensor(0)), f(torch.tensor(0)), arm(), f(torch.tensor(0))
    thread.join()
    assert read() == 103 and lockstep.stats(f).compiled


def test_two_replays_take_different_tickets(monkeypatch, several_threads):
    state, taken = types.SimpleNamespace(next=0), []

    def take(x):
        ticket = state.next
        state.next += 1
        return x * ticket + 0

    first, second = (lockstep.compile(take, backend="eager") for _ in range(2))
    thread, arm = meanwhile(monkeypatch, lambda: taken.append(second(torch.tensor(1)).item()))
    taken += [f(torch.tensor(1)).item() for f in (first, first, second, second)]
    arm()
    taken.append(first(torch.tensor(1)).item())
    thread.join(PATIENCE)
    assert sorted(taken) == [*range(6)] and lockstep.stats(first).compiled and lockstep.stats(second).compiled


def test_two_replays_both_add_their_gradients(backend, monkeypatch, several_threads):
    w = torch.ones(2, requires_grad=True)
    f = lockstep.compile(lambda: (w * 3).sum().backward(), backend=backend)
    thread, arm = meanwhile(monkeypatch, f)
    for fresh in (True, False, False, True):
        w.grad = None if fresh else w.grad
        f()
    w.grad = None
    arm(), f(), thread.join(PATIENCE)
    assert w.grad.tolist() == [6, 6] and lockstep.stats(f).compiled


def test_replays_on_different_objects_do_not_wait(monkeypatch, several_threads):
    def step(state):
        state.steps += 1
        return state.w.add_(1).sum()

    f = lockstep.compile(step, backend="eager")
    mine, theirs = (types.SimpleNamespace(steps=0, w=torch.zeros(2)) for _ in range(2))
    run, finished, other = TraceGraph.run, [], threading.Thread(target=f, args=(theirs,))

    def paused(*args):
        if mine.steps == 2 and other.ident is None:
            other.start(), other.join(PATIENCE), finished.append(theirs.steps)
        return run(*args)

    monkeypatch.setattr(TraceGraph, "run", paused)
    f(mine), f(mine), f(mine)
    assert finished == [1] and lockstep.stats(f).compiled


def test_a_replay_waits_for_a_recording_that_turns_the_same_queue(monkeypatch, several_threads):
    work, taken = collections.deque(), []

    def take(x):
        item = work[0]
        y = x * item + 0
        work.rotate()
        return y

    replayed, recorded = (lockstep.compile(take, backend="eager") for _ in range(2))
    work.extend([1, 2]), replayed(torch.tensor(1)), replayed(torch.tensor(1))
    add_call, other = TraceBuilder.add_call, threading.Thread(target=lambda: taken.append(replayed(torch.tensor(1))))

    def paused(*args):
        if other.ident is None:
            other.start()
            while other.is_alive() and len(threads._queue) < 2:
                other.join(0.001)
        add_call(*args)

    monkeypatch.setattr(threads, "_RECORDING_KEEPS_TURN", PATIENCE)
    monkeypatch.setattr(TraceBuilder, "add_call", paused)
    taken.append(recorded(torch.tensor(1)))
    other.join(PATIENCE)
    assert sorted(map(int, taken)) == [1, 2]


def test_a_recording_that_polls_does_not_keep_the_writer_waiting(monkeypatch):
    monkeypatch.setattr(threads, "_RECORDING_KEEPS_TURN", 0.01)
    state = types.SimpleNamespace(polling=False, stop=False)

    def poll():
        state.polling = True
        while not state.stop:
            pass

    thread = threading.Thread(target=lockstep.compile(poll), daemon=True)
    thread.start()
    while not state.polling:
        thread.join(0.001)
    lockstep.compile(lambda: setattr(state, "stop", True))()
    thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.mark.parametrize("name", places())
def test_a_loop_sees_a_flag_that_is_set_while_it_runs(name, monkeypatch):
    (read, add), w = places()[name], torch.zeros(1)

    def loop():
        for _ in range(50):
            if read():
                return
            w.add_(1)

    def raising_the_flag(method):
        def call(*args):
            result = method(*args)
            if w.item() == 10 and not read():
                add(1)
            return result

        return call

    monkeypatch.setattr(TraceBuilder, "add_call", raising_the_flag(TraceBuilder.add_call))
    monkeypatch.setattr(TraceGraph, "run", raising_the_flag(TraceGraph.run))
    f = lockstep.compile(loop, backend="eager")
    for rounds in (11, 10, 10):  # the first recording takes one more round to tell that the line is polling
        f()
        assert w.item() == rounds
        w.zero_(), add(-1)
    assert lockstep.stats(f).graphs == 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_compiles_though_it_was_forked_during_a_compilation(monkeypatch):
    monkeypatch.setattr(threads, "_FORK_WAITS", 0.01)
    compile_graph, begun, forked = TraceGraph.compile, threading.Event(), threading.Event()

    def slowly(*args):
        if not begun.is_set():
            begun.set(), forked.wait(PATIENCE)
        compile_graph(*args)

    monkeypatch.setattr(TraceGraph, "compile", slowly)
    slow, quick = (lockstep.compile(lambda x: x * 2, backend="eager") for _ in range(2))
    slow(torch.ones(1))
    thread = threading.Thread(target=slow, args=(torch.ones(1),))
    thread.start(), begun.wait(PATIENCE)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(PATIENCE)
            quick(torch.ones(1)), quick(torch.ones(1))
            os._exit(0 if lockstep.stats(quick).compiled and gc.get_threshold()[0] < 10_000 else 1)
        finally:
            os._exit(2)
    forked.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("make", [types.SimpleNamespace, Slotted])
def test_a_request_made_during_the_program_survives_the_clearing_of_its_flag(make, monkeypatch):
    state, served, run = make(), [], TraceGraph.run

    def run_and_request(*args):
        state.value |= requests.pop()
        return run(*args)

    def step(x):
        requested, state.value = state.value, False
        served.append(requested)
        return x + 1

    monkeypatch.setattr(TraceGraph, "run", run_and_request)
    compiled, state.value, requests = lockstep.compile(step), False, [False, True, False]
    for _ in range(5):
        compiled(torch.ones(2))
    assert served == [False, False, False, True, False] and lockstep.stats(compiled).compiled
