"""Slicing and reshaping that several families of rules share."""

from __future__ import annotations

from collections.abc import Sequence

from lockstep.graph import layout
from lockstep.graph.ir import Value, View
from lockstep.passes.emitter import Emitter
from lockstep.passes.terms import Decline, Term, computing_dtype, gather, position


def narrow(view: View, dim: int, start: int, size: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = size, strides[dim] * step
    return View(view.value, tuple(shape), tuple(strides), view.offset + start * view.strides[dim])


def split(view: View, shape: Sequence[int]) -> View:
    """`view` with some dimensions each cut into several."""
    result = layout.reshape(view, shape)
    if result is None:  # with sizes that vary, that they divide can't always be shown
        raise Decline
    return result


def merged(out: Emitter, term: Term) -> Term:
    """The call's result, from a term whose shape is a `split` of the result's."""
    return out.filled(out.store(term, split(out.fresh(), term.shape)).value)


def running_total(out: Emitter, start: Term) -> View:
    """As `Emitter.fresh`, for scatters that combine. A 16-bit float is held as float32 and rounded once, at the end."""
    return out.store(start, View(Value(computing_dtype(out.dtype), out.out.value.size), *out.out[1:]))


def add_at(out: Emitter, target: View, values: Term, shift: Term) -> Term:
    """The call's result after a scatter into a `running_total`, which runs in the order of the result's memory.

    `shift` must move only along the dimensions that `target` doesn't step along.
    """
    order = layout.memory_order(out.out.strides)
    values, shift = (term.expand(target.shape).permute(order) for term in (values, shift))
    return out.filled(out.scatter(layout.permute(target, order), values, shift, "add", apart=True))


def stretched(out: Emitter, x: Term, dim: int, factor: int) -> Term:
    """Each element `factor` times along `dim`, stored. A broadcast would leave vectors only `factor` lanes to fill."""
    view, dim = x.view if type(x.expr) is View else out.store(x), dim % x.ndim
    source = narrow(view, dim, 0, view.shape[dim] * factor, step=0)
    return Term.of(out.store(gather(source, position(source.shape, dim) / factor * view.strides[dim])))
