"""Whatever a symbolic size answers must hold for every value of its variables."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.graph import layout, sizes
from lockstep.graph.ir import Value, View
from lockstep.graph.signature import Binding, Template
from lockstep.graph.sizes import Undecided

A, B = sizes.variable("a", 6), sizes.variable("b", 6)
BINDINGS = [Binding({"a": a, "b": b}) for a, b in itertools.product((2, 3, 6, 7), repeat=2)]

polynomials = st.recursive(
    st.sampled_from([A, B, 1, 2, 3, -1]),
    lambda parts: st.builds(lambda op, x, y: op(x, y), st.sampled_from([operator.add, operator.mul]), parts, parts),
    max_leaves=5,
)
OPERATIONS = [operator.sub, operator.floordiv, operator.mod, operator.lt, operator.le, operator.gt, operator.ge]


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(st.sampled_from(OPERATIONS), polynomials, polynomials)
def test_an_answer_holds_for_all_values(operation, x, y):
    if any(binding.size(y) == 0 for binding in BINDINGS):
        return
    try:
        answer = operation(x, y)
    except Undecided:
        return
    assert all(binding.size(answer) == operation(binding.size(x), binding.size(y)) for binding in BINDINGS)


def test_what_can_be_proved_is_answered():
    assert (A * B + A) // (B + 1) == A and A * B > A and (4 * A) % 2 == 0 and A != B


@pytest.mark.parametrize("question", [lambda: A < B, lambda: A % 2, lambda: range(A), lambda: 1 / A, lambda: A * 0.5])
def test_what_depends_on_the_values_is_refused(question):
    with pytest.raises(Undecided):
        question()


def addresses(view):
    indices = itertools.product(*map(range, view.shape))
    return [view.offset + sum(map(operator.mul, index, view.strides)) for index in indices]


def test_composition_holds_for_all_values():
    shapes, composed_count = [(A, B, 4), (B, 4, A), (A * B, 4), (2, B, 2 * A)], 0
    for stored, seen in itertools.product(shapes, repeat=2):
        whole = View(Value(None, 1 << 30), stored, layout.dense_strides(stored))
        reading = View(whole.value, seen, layout.dense_strides(seen))
        without_first = View(whole.value, (seen[0] - 1, *seen[1:]), reading.strides, reading.strides[0])
        for order, other in itertools.product(*(itertools.permutations(range(len(s))) for s in (stored, seen))):
            for outer in (layout.walk(reading, other), layout.walk(without_first, other)):
                inner = layout.walk(whole, order)
                if composed := layout.compose(inner, outer):
                    composed_count += 1
                    for binding in BINDINGS[1::5]:
                        first, second, both = map(addresses, Template((inner, outer, composed)).at(binding))
                        assert both == [first[position] for position in second]
    assert composed_count > 100
