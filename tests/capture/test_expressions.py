"""An expression means the same when it is walked, printed as Python and printed as a native table."""

import gc
import operator
import sys

import pytest

from lockstep.capture import script as scripts
from lockstep.capture.expressions import (
    Apply,
    Attribute,
    Distinct,
    Guard,
    Item,
    Label,
    List,
    Ref,
    Tuple,
    TypeOf,
    describe,
    evaluate,
)
from lockstep.capture.script import MISS, Script


@pytest.fixture(params=["walked", "python", "table"])
def value_of(request, monkeypatch):
    monkeypatch.setattr(scripts, "_TABLE_FROM", 0 if request.param == "table" else 10**6)

    def run(source):
        script = Script()
        script.result = script.variable(source)
        script.guards.append(script.result)
        if request.param == "walked":
            return MISS if script.first_failure(None, None, None) else evaluate(source, {})
        return script.link()(None, None, None)

    return run


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 255, 256, 5000])
def test_counting_distinct_objects(count, value_of):
    objects = [object() for _ in range(count)]
    assert value_of(Distinct(*objects)) == value_of(Distinct(*objects, *objects[::3])) == count


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (List(), []),
        (Tuple(), ()),
        (Tuple(1), (1,)),
        (Tuple(1, "a"), (1, "a")),
        (Apply(list, {"b": 1, "a": 2}), ["b", "a"]),
        (Apply(list, 3), MISS),
        (Apply(len, "abc"), 3),
        (Apply(len, 3), MISS),
        (Item({}, "a"), MISS),
        (Item(Item(List(Tuple(4, 5)), 0), -1), 5),
        (Attribute(-3, "real"), -3),
        (Attribute(3, "absent"), MISS),
        (TypeOf(Apply(abs, -2)), int),
        (Apply(operator.pow, -2, 2), 4),
        (Apply(operator.mul, Apply(operator.add, 1, 2), 3), 9),
        (Apply(operator.contains, "abc", "b"), True),
        (Apply(operator.is_, Apply(operator.not_, []), True), True),
        (Apply(int, "11", base=Apply(len, "ab")), 3),
        (Apply(max, *range(8)), 7),
        (Apply(max, *range(9)), 8),
        (5, 5),
    ],
)
def test_operations(source, expected, value_of):
    assert value_of(source) == expected


@pytest.mark.parametrize(
    "wrap", [lambda x: x, List, Tuple, TypeOf, lambda x: Apply(operator.not_, x), lambda x: Apply(repr, List(x))]
)
def test_no_reference_is_leaked_or_lost(wrap, value_of):
    operand = object()
    before = sys.getrefcount(operand)
    value_of(wrap(operand))
    gc.collect()
    assert sys.getrefcount(operand) == before


def test_messages_use_the_names_in_the_users_code():
    model = Ref("v3", Item(Ref("v1", alias="args"), 0), alias="model")
    namespace = Ref("v4", Attribute(model, "__dict__"), label=model)
    rate = Ref("v5", Item(namespace, "rate"), Label("{}.{!s}", namespace, "rate"))
    assert (
        describe(Guard(Apply(operator.gt, Apply(round, rate, ndigits=2), 0.5), True))
        == "(round(model.rate, ndigits=2) > 0.5)"
    )
    assert describe(Apply(max, *range(20))) == "a call"
