import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.graph import layout
from lockstep.graph.ir import Value, View

ANYTHING = Value(None, 1 << 40)
seeded = settings(derandomize=True, max_examples=400, deadline=None, database=None)


@st.composite
def views(draw, strides=(0, 1, 2, 3, 4, 6, 8, 12, 24)):
    dims = draw(st.lists(st.tuples(st.sampled_from((1, 2, 3, 4, 6)), st.sampled_from(strides)), max_size=4))
    return View(ANYTHING, tuple(size for size, _ in dims), tuple(step for _, step in dims), draw(st.integers(0, 5)))


def addresses(view):
    indices = itertools.product(*map(range, view.shape))
    return [view.offset + sum(i * step for i, step in zip(index, view.strides, strict=True)) for index in indices]


@seeded
@given(views())
def test_merging_keeps_the_walk(view):
    assert addresses(layout.walk(view)) == addresses(view)


@seeded
@given(views(), views(strides=(0, 1, 2, 3, 4, 6)))
def test_composition_reads_what_the_two_steps_read(inner, outer):
    inner, outer = layout.walk(inner), layout.walk(outer)
    if max(addresses(outer)) < inner.numel and (composed := layout.compose(inner, outer)):
        assert addresses(composed) == [addresses(inner)[position] for position in addresses(outer)]


def test_a_transpose_composes_with_a_reshape():
    heads_first = View(ANYTHING, (2, 4, 8, 16), (512, 16, 64, 1))
    transposed = View(ANYTHING, (8, 16, 8), (128, 1, 16))
    assert layout.compose(heads_first, transposed) == View(ANYTHING, (2, 64, 8), (512, 1, 64))


@seeded
@given(views())
def test_a_walk_called_disjoint_repeats_no_address(view):
    view = layout.walk(view)
    if layout.is_disjoint(view, view.numel):
        assert len(set(addresses(view))) == view.numel
