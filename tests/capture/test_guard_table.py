"""The native table gives what the same steps give as Python."""

import sys

import pytest

from lockstep.capture.guard_table import GuardTable
from lockstep.capture.script import Script
from lockstep.capture.steps import DISTINCT, EACH, Step


def evaluate(template, *operands):
    script = Script()
    result = script.bind(Step(template, operands), script.guards)
    table = GuardTable(script.roots, script.guards)
    found = table.run(None, None, None)
    return "failed" if found is None else found[table.places[result.name]]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 255, 256, 5000])
def test_counting_distinct_objects(count):
    objects = [object() for _ in range(count)]
    assert evaluate(DISTINCT, *objects) == evaluate(DISTINCT, *objects, *objects[::3]) == count


@pytest.mark.parametrize(
    ("template", "operands", "expected"),
    [
        (f"[{EACH}]", (), []),
        (f"({EACH})", (1, "a"), (1, "a")),
        ("[*{0}]", ({"b": 1, "a": 2},), ["b", "a"]),
        ("[*{0}]", (3,), "failed"),
        ("len({0})", ("abc",), 3),
        ("len({0})", (3,), "failed"),
        ("{0}[{1}]", ({}, "a"), "failed"),
        ("{0}({1})", (abs, -2), 2),
    ],
)
def test_operations(template, operands, expected):
    assert evaluate(template, *operands) == expected


@pytest.mark.parametrize("template", ["{0}", f"[{EACH}]", f"({EACH})", "not {0}", "repr({0})"])
def test_no_reference_is_leaked_or_lost(template):
    operand = object()
    before = sys.getrefcount(operand)
    evaluate(template, operand)
    assert sys.getrefcount(operand) == before
