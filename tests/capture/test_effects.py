"""A rule can't change an outside object without logging it."""

import pytest
from capture.language import compare

import lockstep
from lockstep.capture.registry import RULES


def appending(n, state):
    state.log.append(n)


def test_an_unlogged_change_is_a_fault_and_the_call_runs_eagerly(monkeypatch):
    monkeypatch.setitem(RULES, id(list.append), lambda rec, method, *args: rec.native(method, *args))
    with pytest.raises(AssertionError, match="no effect was logged"):
        lockstep.compile(appending)(0, compare.new_state())
    monkeypatch.setenv("LOCKSTEP_STRICT", "0")
    compiled, state = lockstep.compile(appending), compare.new_state()
    with pytest.warns(lockstep.EagerWarning, match="no effect was logged"):
        for n in range(4):
            compiled(n, state)
    assert state.log == [0, 1, 2, 3] and not lockstep.stats(compiled).compiled


def test_the_language_tests_notice_a_rule_that_goes_around_the_recording(monkeypatch):
    monkeypatch.setitem(RULES, id(list.append), lambda rec, method, *args: method(*args))
    dispatcher = compare.dispatcher_that_breaks(0)
    with pytest.raises(AssertionError, match="with no effect logged"):
        dispatcher.run(appending, (0, compare.new_state()), {})
