"""Finds the live tokens as the program runs, and makes the nodes that `proof.py` chose run on those alone.

In each sequence, all tokens from the first live one to the last are kept, so attention still works on plain matrices.
A packed value has those tokens one after another. It is also written out whole, with zeros, and `prune` drops that
where nothing reads it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from lockstep.graph import layout, loops, uses
from lockstep.graph.ir import Graph, Measure, Node, Value, View
from lockstep.graph.loops import POSITION, Apply, Attention, Expr, Gather, Loop, Matmul, Partition, Scatter, Store
from lockstep.graph.signature import Template
from lockstep.graph.sizes import LEAST, hint, variable
from lockstep.passes.emitter import Emitter
from lockstep.passes.padding.proof import Pick, Proof
from lockstep.passes.padding.tokens import KEY_SIDE, QUERY_SIDE, LoopForm, ProductForm
from lockstep.passes.terms import Term, apply, constant, gather, position, where

_HIDING = 1e8  # a key whose bias is this far below its query's highest gets a weight of exactly zero


def pack(proof: Proof) -> Graph:
    graph = proof.graph
    out = Emitter(graph.nodes[0].where if not proof.sides else next(iter(proof.sides)).where)
    live = _live_tokens(out, proof)
    reads = [*(value for node in out.nodes for value in node.reads), live.view.value]
    first = proof.sources(reads, Template(out.nodes).measured)
    out.nodes[:0] = [node for node in graph.nodes if node in first]
    packing = _Packing(out, proof, live)
    for node in graph.nodes:
        if node not in first:
            packing.add(node)
    return replace(graph, nodes=tuple(out.nodes))


def _live_tokens(out: Emitter, proof: Proof) -> Term:
    sizes, makers = proof.tokens.sizes, uses.definers(proof.graph.nodes)
    # Each layer may have turned the same mask into a bias of its own.
    stored = {
        bias: maker.body
        for bias in proof.biases
        if isinstance(maker := makers.get(bias.value), Loop) and maker.action is loops.STORE
    }
    biases = {(stored.get(bias, bias.value), bias[1:]): bias for bias in reversed(proof.biases)}
    flags = [_visible(out, bias) for bias in biases.values()]
    for expr, shape in proof.gates:
        gate = _without_repeats(Term(expr, shape))
        gate = gate if gate.dtype is torch.bool else gate.widened().ne(0)
        flags.append(out.reduce("or", gate, range(2, gate.ndim)).drop(range(2, gate.ndim)))
    value = out.store(reduce(Term.__or__, flags).expand(sizes)).value
    for pick in proof.picks:
        target = View(value, pick.shape, (0,) * len(pick.shape))
        value = out.scatter(target, constant(True, torch.bool), _token_at(pick, sizes))
    return Term.of(View(value, sizes, layout.dense_strides(sizes)))


def _without_repeats(term: Term) -> Term:
    """With a size of 1 for each dimension along which nothing changes."""
    parts = (part.source if type(part) is Gather else part for part in loops.subexpressions(term.expr))
    views = [part for part in parts if type(part) is View and part.shape]
    shape = tuple(size if any(view.strides[dim] for view in views) else 1 for dim, size in enumerate(term.shape))
    return term.restride(shape, lambda view: view._replace(shape=shape))


def _visible(out: Emitter, view: View) -> Term:
    """A query that has every key hidden by a finite bias attends to them all."""
    bias = _without_repeats(Term.of(view))
    hidden = (out.reduce("max", bias, [3]) - bias >= _HIDING) | bias.eq(-math.inf)
    return out.reduce("or", ~hidden, [1, 2]).drop([1, 2])


def _token_at(pick: Pick, sizes: tuple[int, int]) -> Term:
    address, token = Term(pick.addresses, pick.shape), constant(0, torch.int64)
    for step, size in zip(pick.steps, sizes, strict=True):
        token = token * size + apply("rem", address / step, size) if step else token
    return token


class _Packing:
    def __init__(self, out: Emitter, proof: Proof, live: Term) -> None:
        self.out, self.proof, self.tokens = out, proof, proof.tokens
        self.packed: dict[Value, Value] = {}
        self.defined = proof.graph.given.union(uses.definers(proof.graph.nodes))
        batch, length = sizes = self.tokens.sizes
        rows, place = batch * length, position(sizes, 1)
        first = Term.of(
            out.store(out.reduce("min", where(live, apply("min", place, length - LEAST), length - LEAST), [1]))
        )
        end = Term.of(out.store(apply("max", out.reduce("max", where(live, place + 1, 0), [1]), first + LEAST)))
        self.dead = Term.of(out.store((place < first) | (place >= end)))
        order, rank, found = (layout.new_dense(torch.int64, shape) for shape in ((rows,), sizes, (1,)))
        out.nodes.append(Partition(self.dead.view.value, order.value, rank.value, found.value, out.where))
        self.places = Term.of(out.store(where(self.dead, 0, Term.of(rank))))
        start, column = gather(rank._replace(shape=(batch, 1), strides=(length, 0)), first), position((batch, 3), 1)
        self.runs = out.store(where(column.eq(0), first, where(column.eq(1), end - first, start)))
        self.indices = [out.store(term) for term in (Term.of(order) / length, apply("rem", Term.of(order), length))]
        name = f"tokens{sum(isinstance(node, Measure) for node in proof.graph.nodes)}"
        out.nodes.append(Measure(found.value, (name,), out.where, is_padding=True))
        self.count = variable(name, hint(rows), rows)

    def add(self, node: Node) -> None:
        self.out.where, form = node.where, self.tokens.forms.get(node)
        made: dict[Value, Value] = {}
        if isinstance(node, Attention) and node in self.proof.sides:
            made = self._attention(node)
        elif isinstance(node, Matmul) and isinstance(form, ProductForm) and node in self.proof.packed:
            made = self._product(node, form)
        elif isinstance(node, Loop) and isinstance(form, LoopForm) and node in self.proof.packed:
            made = self._loop(node, form)
        elif isinstance(node, Loop) and isinstance(form, LoopForm) and node in self.proof.zeroed:
            body = (Term(self._zeroed(expr, form, self.proof.zeroed[node]), form.shape) for expr in form.body)
            self.out.nodes.append(replace(node, body=tuple(term.walk(form.order) for term in body)))
        else:
            self.out.nodes.append(node)
        self.packed |= made
        for value, packed in made.items():
            whole = self.tokens.whole(value)
            rows = self._view(whole, packed)
            dead, places = (term.place([0, 1], len(whole.shape)) for term in (self.dead, self.places))
            source = View(packed, whole.shape, (0, 0, *rows.strides[1:]))
            self.out.store(where(dead, 0, gather(source, places * rows.strides[0])), whole)

    def _zeroed(self, expr: Expr, form: LoopForm, parts: set[Expr]) -> Expr:
        """What was skipped reads as zero, and a logarithm of that would spoil the zero that it is multiplied by."""
        if expr in parts:
            return where(self.dead.place([0, 1], len(form.shape)), 0, Term(expr, form.shape)).expr
        if type(expr) is Gather:
            return expr._replace(shift=self._zeroed(expr.shift, form, parts))
        return (
            expr._replace(args=tuple(self._zeroed(a, form, parts) for a in expr.args)) if type(expr) is Apply else expr
        )

    def _new(self, value: Value) -> Value:
        return Value(value.dtype, self.count * math.prod(self.tokens.whole(value).shape[2:]))

    def _view(self, view: View, packed: Value) -> View:
        found = self.tokens.packed_view(view, packed, self.count)
        assert found is not None, "the proof has found it aligned"
        return found

    def _stored(self, value: Value) -> Value:
        """The live tokens of a value, which are copied if it was computed whole."""
        if value not in self.packed and value in self.defined:
            whole = self.tokens.whole(value)
            self.packed[value] = self.out.store(Term(self._live(whole), (self.count, *whole.shape[2:]))).value
        return self.packed.get(value) or self._new(value)

    def _live(self, expr: Expr) -> Expr:
        """An expression by token, at the live tokens."""
        if type(expr) is Apply:
            return expr._replace(args=tuple(map(self._live, expr.args)))
        if type(expr) is View and expr.value in self.packed and self.tokens.is_aligned(expr):
            return self._view(expr, self.packed[expr.value])
        if not isinstance(expr, View | Gather):
            return expr
        view, shifts = (expr, []) if isinstance(expr, View) else (expr.source, [self._live(expr.shift)])
        if view.shape:
            shape, steps = (self.count, *view.shape[2:]), self.tokens.steps_of(view)
            indices = (Term.of(View(each.value, shape, (1, *[0] * (len(shape) - 1)))) for each in self.indices)
            shifts += [(index * step).expr for index, step in zip(indices, steps, strict=True) if step]
            view = View(view.value, shape, (0, *view.strides[2:]), view.offset)
        if view.value is POSITION or not shifts:
            return reduce(_added, [view, *shifts])
        return Gather(view, reduce(_added, shifts))

    def _loop(self, node: Loop, form: LoopForm) -> dict[Value, Value]:
        out, (value,), shape = self.out, node.defines, (self.count, *form.shape[2:])
        term, order = Term(self._live(form.body[0]), shape), range(len(shape))
        if form.result is None or not self.tokens.is_aligned(form.result):  # a sum over the tokens
            out.nodes.append(Loop(node.action, term.numel, (term.walk(order),), value, node.where))
            return {}
        if isinstance(node.action, Scatter):
            target = self._view(form.result, self._stored(node.action.target.value))
            return {value: out.scatter(target, term, combine=node.action.combine)}
        if not isinstance(node.action, Store):
            reduced = [dim for dim in order[1:] if not form.result.strides[dim + 1]]
            term = out.reduce(node.action.combine, term, reduced, order)  # type: ignore[union-attr]
            if type(term.expr) is View and layout.is_sequential(layout.walk(term.view)):
                return {value: term.view.value}
        return {value: out.store(term).value}

    def _product(self, node: Matmul, form: ProductForm) -> dict[Value, Value]:
        first = self._view(form.first, self._stored(form.first.value))
        if form.sums:
            second = self._view(form.second, self._stored(form.second.value))
            self.out.nodes.append(replace(node, left=layout.permute(first, (1, 0)), right=second))
            return {}
        result, onto = self._view(form.second, self._new(node.out.value)), node.onto and self._stored(node.onto)
        self.out.nodes.append(replace(node, left=first, out=result, onto=onto))
        return {node.out.value: result.value}

    def _attention(self, node: Attention) -> dict[Value, Value]:
        changes: dict[str, Any] = {"padded_sizes": node.sizes}
        made: dict[Value, Value] = {}
        for runs, names, packs in zip(
            ("query_runs", "key_runs"), (QUERY_SIDE, KEY_SIDE), self.proof.sides[node], strict=True
        ):
            for name, view in self.tokens.side(node, names).items() if packs else ():
                if view.value in node.defines:
                    made[view.value] = self._new(view.value)
                if any(view.strides):
                    rows = self._view(view, made.get(view.value) or self._stored(view.value))
                    (count, heads, width), (pitch, by_head, step) = rows.shape, rows.strides
                    changes[name] = View(rows.value, (1, heads, count, width), (0, by_head, pitch, step), rows.offset)
                changes[runs] = self.runs
        self.out.nodes.append(replace(node, **changes))
        return made


def _added(first: Expr, second: Expr) -> Expr:
    return Apply("add", torch.int64, (first, second))
