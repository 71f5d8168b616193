"""The policy for recording again, driven by counts alone."""

import pytest

from lockstep.capture import policy as limits
from lockstep.capture.policy import Budget, Hint, Kind, Policy
from lockstep.errors import Location

LINE, OTHER_LINE = Location("train.py", 1), Location("train.py", 2)
PINNED = Hint(Kind.PINNED_VALUE, LINE, "p")
UNSTABLE = Hint(Kind.UNSTABLE_VALUE, LINE)


def record_while_allowed(budget, calls):
    """The numbers of the calls that were recorded."""
    recorded = []
    for call in calls:
        if budget.may_record(call):
            budget.count_recording(call)
            recorded.append(call)
    return recorded


def eager_calls_until_deoptimised(policy, budget):
    return next((count for count in range(1, 200) if policy.count_eager_call(budget)), None)


def test_a_position_backs_off_and_later_tries_again():
    *first, retry = record_while_allowed(Budget(), range(1, 900))
    assert first == list(range(1, limits.RECORDINGS + 1))
    assert retry - first[-1] - 1 == pytest.approx(limits.EAGER_CALLS_PER_RECORDING, abs=1)


@pytest.mark.parametrize(("hits", "earned"), [(15, 0), (16, 1), (32, 2), (10_000, limits.RECORDINGS)])
def test_replays_earn_recordings_up_to_a_limit(hits, earned):
    budget = Budget()
    record_while_allowed(budget, range(1, limits.RECORDINGS + 1))
    for _ in range(hits):
        budget.count_hit()
    assert len(record_while_allowed(budget, range(100, 120))) == earned


def test_one_call_pays_once_for_many_variants():
    budget = Budget()
    assert len(record_while_allowed(budget, [1] * 100)) == limits.MOST_VARIANTS
    assert len(record_while_allowed(budget, range(2, 20))) == limits.RECORDINGS - 1
    budget.refill()
    assert len(record_while_allowed(budget, range(20, 40))) == limits.RECORDINGS


def test_repeated_misses_adopt_a_hint_once():
    policy, budget = Policy(), Budget()
    adopted = [call for call in range(1, 10) if policy.count_miss(budget, call, PINNED, f"miss {call}")]
    assert adopted == [limits.CHANGES_BEFORE_BREAK]
    assert policy.hints == {PINNED: "miss 5"}


def test_misses_within_one_call_count_for_less():
    policy, budget = Policy(), Budget()
    budget.count_recording(1)
    misses = next(count for count in range(1, 100) if policy.count_miss(budget, 1, PINNED, "why"))
    assert misses == pytest.approx(limits.CHANGES_BEFORE_BREAK * limits.CHANGES_IN_ONE_CALL, abs=1)


def test_misses_are_counted_apart_by_kind_line_and_subject():
    policy, budget = Policy(), Budget()
    others = PINNED._replace(where=OTHER_LINE), PINNED._replace(subject="q"), PINNED._replace(kind=Kind.TENSOR_BRANCH)
    for hint in (PINNED, *others):
        for call in range(1, limits.CHANGES_BEFORE_BREAK):
            policy.count_miss(budget, call, hint, "why")
    assert not policy.hints


def test_mostly_eager_calls_break_at_the_lines_that_missed_repeatedly():
    policy, budget = Policy(), Budget()
    budget.suspects += [(UNSTABLE, "old"), (UNSTABLE._replace(where=OTHER_LINE), "once"), (UNSTABLE, "new")]
    policy.count_miss(budget, 1, PINNED, "pinned")
    assert eager_calls_until_deoptimised(policy, budget) == limits.EAGER_CALLS_BEFORE_DEOPTIMISING
    assert policy.hints == {UNSTABLE: "new", PINNED: "pinned"}
    assert policy.lines(Kind.UNSTABLE_VALUE) == {LINE: "new"}
    assert eager_calls_until_deoptimised(policy, budget) is None


def test_a_position_that_replays_half_the_time_is_left_alone():
    policy, budget = Policy(), Budget()
    policy.count_miss(budget, 1, PINNED, "why")
    for _ in range(200):
        assert not policy.count_eager_call(budget)
        budget.count_hit()


def test_a_position_deoptimises_only_a_few_times():
    policy, budget = Policy(), Budget()
    for number in range(limits.MOST_DEOPTIMISATIONS + 2):
        policy.count_miss(budget, 1, PINNED._replace(subject=number), "why")
        eager_calls_until_deoptimised(policy, budget)
    assert len(policy.hints) == limits.MOST_DEOPTIMISATIONS


def test_fullgraph_never_turns_misses_into_breaks():
    policy, budget = Policy(fullgraph=True), Budget()
    budget.suspects += [(UNSTABLE, "why")] * 2
    assert not any(policy.count_miss(budget, call, PINNED, "why") for call in range(1, 20))
    assert eager_calls_until_deoptimised(policy, budget) is None
    assert not policy.hints


def test_learning_says_whether_anything_was_new():
    policy = Policy()
    batches = [], [PINNED], [PINNED], [PINNED, UNSTABLE]
    assert [policy.learn(batch) for batch in batches] == [False, True, False, True]


def test_several_breaks_in_a_function_without_tensors_become_one():
    policy, function = Policy(), Hint(Kind.NATIVE_FUNCTION, LINE, "update()")
    assert policy.merge_breaks(function, ["a clock", "a lock"]) is None and not policy.hints
    reason = policy.merge_breaks(function, ["a clock", "a lock", "a file"])
    assert reason == "update() does nothing with tensors, and breaks often (a clock)"
    assert policy.hints == {function: reason}
