"""Replaces each operator that has a rule by loops, matrix products and random masks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from lockstep.errors import Unsupported
from lockstep.graph import layout, schema
from lockstep.graph.ir import Graph, Live, Node, Op, Require, Scalar, Value, View
from lockstep.graph.loops import POSITION, Attention, Check, Loop, Matmul, with_views
from lockstep.graph.sizes import Undecided
from lockstep.passes.emitter import BASIC, Abilities, Emitter
from lockstep.passes.rules import rule_for
from lockstep.passes.terms import Decline, Term
from lockstep.torch_private import schema_of


def decompose(graph: Graph, keep: Collection[str] = (), abilities: Abilities = BASIC) -> Graph:
    """`keep` names operators that must stay library calls."""
    state = _Decomposition(graph, abilities)
    for node in graph.nodes:
        if isinstance(node, Require):
            view = state.rename(node.condition)
            state.nodes.append(Loop(Check(node.failure), view.numel, (layout.walk(view),), None, node.where))
            continue
        if not isinstance(node, Op):
            state.nodes.append(with_views(node, state.rename) if isinstance(node, Attention) else node)
            continue
        if not state.same.keys().isdisjoint(node.reads):
            kwargs = {name: state.rename(part) for name, part in node.kwargs.items()}
            node = replace(node, args=state.rename(node.args), kwargs=kwargs)
        if schema.name_of(node.op) in keep or not state.expand(node):
            if node.live:
                raise Unsupported(f"{node.op} would run on rows that were skipped", node.where)
            state.nodes.append(node)
    updates = {target: state.same.get(value, value) for target, value in graph.updates.items()}
    return replace(graph, nodes=tuple(state.nodes), updates=updates, outputs=state.rename(graph.outputs))


class _Decomposition:
    def __init__(self, graph: Graph, abilities: Abilities) -> None:
        self.abilities = abilities
        self.nodes: list[Node] = []
        self.same: dict[Value, Value] = {}  # a result that would be a plain copy, and what it would be a copy of
        self.escaping = graph.escaping
        self.own_memory = graph.given | self.escaping | {POSITION}

    def rename(self, part: Any) -> Any:
        kind = type(part)
        if kind is View or kind is Scalar:
            return part._replace(value=self.same[part.value]) if part.value in self.same else part
        return kind([self.rename(item) for item in part]) if kind is list or kind is tuple else part

    def expand(self, node: Op) -> bool:
        rule = rule_for(node)
        if rule is None:
            return False
        out = Emitter(node, self.abilities)
        outs = {argument.name for argument in schema_of(node.op).arguments if argument.is_out} if node.kwargs else ()
        try:
            terms = rule(out, *_terms(node.args), **{k: _terms(v) for k, v in node.kwargs.items() if k not in outs})
        except (Decline, Undecided):
            return False
        if not all(map(self.abilities.accepts, out.nodes)):
            return False
        for term, view in zip(terms if isinstance(terms, tuple) else (terms,), out.results, strict=True):
            if term is not None and view is not None and view.numel and not self._is_copy(term, view):
                out.store(term, view)
        self.nodes += out.nodes if node.live is None else [_limited(each, node.live) for each in out.nodes]
        return True

    def _is_copy(self, term: Term, view: View) -> bool:
        source = term.expr
        if type(source) is not View or term.shape != view.shape or source.dtype is not view.dtype:
            return False
        if source.value is POSITION or not layout.is_sequential(
            layout.walk(term.view, layout.memory_order(view.strides))
        ):
            return False
        if view.value in self.escaping:
            if source.value in self.own_memory:
                return False
            self.own_memory.add(source.value)
        self.same[view.value] = source.value
        return True


def _limited(node: Node, live: Live) -> Node:
    if isinstance(node, Matmul) or (isinstance(node, Loop) and not live.summed and node.size == live.rows * live.width):
        return replace(node, live=live)
    return node


def _terms(part: Any) -> Any:
    kind = type(part)
    if kind is View:
        return Term.of(part)
    if kind is Scalar:
        return Term(View(part.value, (), ()), (), weak=True)
    return [_terms(item) for item in part] if kind is list or kind is tuple else part
