"""Proves which nodes can run on the live tokens alone, and collects what makes a token live.

A value *vanishes* if it is zero at every dead token, as gradients are. It is *wanted* if anything depends on its dead
tokens. A node can skip them if its result vanishes or is not wanted.

Each step of the proof may ask for some tokens to be live: those that attention can see, those at which a mask or a
label lets a value through, and those that are picked out by index. All of that has to follow from the inputs cheaply,
since it is worked out first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from lockstep.graph import layout, loops, uses
from lockstep.graph.ir import Graph, Measure, Node, Value, View
from lockstep.graph.loops import (
    POSITION,
    Apply,
    Attention,
    Const,
    Expr,
    Gather,
    Loop,
    Matmul,
    Partition,
    ReduceColumns,
    Scatter,
)
from lockstep.graph.signature import Template
from lockstep.graph.sizes import Undecided, always_below, hint, measured, quotient
from lockstep.passes.padding.tokens import KEY_SIDE, QUERY_SIDE, LoopForm, ProductForm, Steps, Tokens
from lockstep.passes.terms import Term


class Pick(NamedTuple):
    """Addresses in a value with these `steps`, whose tokens are live."""

    addresses: Expr
    shape: tuple[int, ...]
    steps: Steps


class Proof:
    def __init__(self, graph: Graph, batch: int, length: int) -> None:
        self.graph, self._rows = graph, batch * length
        self._makers, self._readers = uses.definers(graph.nodes), uses.readers(graph.nodes)
        self._measures = [node for node in graph.nodes if isinstance(node, Measure)]
        self._inside = graph.given | _written_in_place(graph)
        self._hoistable = self._derived(graph.given)
        inputs = (v for v in graph.given if not v.dtype.is_floating_point or v.size in (1, self._rows))
        self._masks = self._derived(inputs)  # what weights have no part in
        nodes = [node for node in graph.nodes if isinstance(node, Attention) and node.sizes[::2] == (batch, length)]
        hiding = {bias: self._hides(bias) for bias in {node.bias for node in nodes if node.bias}}
        self._hiding = [
            node for node in nodes if node.bias and hiding[node.bias] and not (node.causal or node.key_runs)
        ]
        keys = [layout.permute(node.key, (0, 2, 1, 3)) for node in self._hiding]
        self.tokens = Tokens(graph, batch, length, keys, self._masks)

        self.biases: dict[View, None] = {}  # a key that one of these leaves visible is live
        self.gates: dict[tuple[Expr, tuple[int, ...]], None] = {}  # by token, with their shapes. Live where not zero
        self.picks: dict[Pick, None] = {}
        self.packed: set[Node] = set()
        self.sides: dict[Node, tuple[bool, bool]] = {}  # whether an attention packs its queries, and its keys
        self.zeroed: dict[Node, set[Expr]] = {}  # in a loop that isn't packed, the parts to take as 0 at dead tokens
        self._vanishing: set[Value] = set()
        self._escaping, self._wanted = graph.escaping, graph.escaping
        for node in graph.nodes if keys else ():
            self._follow_zeros(node)
        for node in reversed(graph.nodes) if keys else ():
            self._follow_demand(node)

    def _derived(self, inputs: Iterable[Value]) -> set[Value]:
        """What loops make of some inputs, with no write to an input on the way."""
        found, given = set(inputs), self.graph.given
        for node in self.graph.nodes:
            known = all(v in found or not (v in given or v in self._makers) for v in node.reads)
            if isinstance(node, Loop | Partition) and known and given.isdisjoint(loops.takes(node).values()):
                found.update(node.defines)
        return found

    def sources(self, values: Iterable[Value], sizes: Iterable[str] = ()) -> set[Node]:
        """The nodes that must run before `values` can be read, and before the sizes with these names are known."""
        pending = [*map(self._makers.get, values), *self._measures_of(set(sizes))]
        found: set[Node] = set()
        while pending:
            if (node := pending.pop()) is not None and node not in found:
                if not self._hoistable.issuperset(node.defines):
                    raise Undecided("a size is measured too late to tell which tokens are live")
                found.add(node)
                names = set(node.names) if isinstance(node, Measure) else Template(node).measured
                names |= measured(*(value.size for value in (*node.reads, *node.defines)))
                pending += [*map(self._makers.get, node.reads), *self._measures_of(names)]
        return found

    def _measures_of(self, names: set[str]) -> list[Node]:
        """A size may be measured more than once, and those nodes have to keep their order."""
        return [node for node in self._measures if not names.isdisjoint(node.names)]

    def _hides(self, bias: View) -> bool:
        """Whether it may be a padding mask: it comes from an input with an element or more for each token."""
        if bias.value not in self._hoistable or not (bias.strides[0] or bias.shape[0] == 1):
            return False
        read = {bias.value, *(value for node in self.sources([bias.value]) for value in node.reads)}
        sizes = (hint(value.size) for value in read.intersection(self.graph.tensors))  # its own may have other names
        return any(quotient(size, hint(self._rows)) for size in sizes)

    def _is_zero(self, view: View) -> bool:
        return view.value in self._vanishing and self.tokens.is_aligned(view)

    def _gates_for(self, expr: Expr) -> list[Expr] | None:
        """The fewest gates that make `expr` zero at dead tokens, or None if none do."""
        if type(expr) is not Apply:
            zero = expr.number == 0 if type(expr) is Const else type(expr) is View and self._is_zero(expr)
            return [] if zero else None
        if expr.op in ("cast", "neg", "div"):
            return self._gates_for(expr.args[0])
        if expr.op not in ("add", "sub", "mul", "where"):
            return None
        first, second = map(self._gates_for, expr.args[-2:])
        if expr.op == "mul":
            ways = [first, second, *([factor] for factor in expr.args if self._is_gate(factor))]
        else:
            ways = [None if first is None or second is None else first + second]
        if expr.op == "where" and self._is_gate(condition := expr.args[0]):
            branches = (second, condition), (first, Apply("not", condition.dtype, (condition,)))
            ways += [[*zero, gate] for zero, gate in branches if zero is not None]
        return min((way for way in ways if way is not None), key=len, default=None)

    def _is_gate(self, expr: Expr) -> bool:
        views = list(_views(expr))
        known = all(view.value in self._masks or view.value is POSITION for view in views)
        return known and any(self.tokens.steps_of(view)[1] for view in views)

    def _vanishes(self, expr: Expr, form: LoopForm) -> bool:
        if (gates := self._gates_for(expr)) is not None:
            self.gates |= {(gate, form.shape): None for gate in gates}
        return gates is not None

    def _keeps_layout(self, node: Node) -> bool:
        """Whether what it changes in place holds the tokens as its result does, and is not an input's memory."""
        steps = self.tokens.steps
        return all(
            v in steps and steps[v] == steps.get(base) and base not in self._inside
            for v, base in loops.takes(node).items()
        )

    def _keeps_tokens(self, node: Node) -> bool:
        """Whether each token of its result is made from that token of its aligned operands."""
        match self.tokens.forms.get(node):
            case ProductForm(first, second, False):
                return self.tokens.is_aligned(first) and self.tokens.is_aligned(second) and self._keeps_layout(node)
            case LoopForm(_, body, View() as result):
                return self.tokens.is_aligned(result) and self._keeps_layout(node) and len(body) < 3
        return False

    def _side(self, node: Attention, names: tuple[str, ...]) -> dict[str, View]:
        views = self.tokens.side(node, names)
        fits = all(self.tokens.is_aligned(view) or not any(view.strides) for view in views.values())
        return views if fits and (node in self._hiding if names is KEY_SIDE else not node.causal) else {}

    def _vanishes_at_dead_tokens(self, node: Node) -> bool:
        form, bases = self.tokens.forms.get(node), loops.takes(node).values()
        if not self._keeps_layout(node) or any(base not in self._vanishing and base in self._makers for base in bases):
            return False
        match node, form:
            case Matmul(), ProductForm(first):
                return self._keeps_tokens(node) and self._is_zero(first)
            case Loop(action), LoopForm() as loop if self._keeps_tokens(node):
                return getattr(action, "combine", None) in (None, "add") and self._vanishes(loop.body[0], loop)
            case Loop(Scatter(_, target), _, body) as scatter, _ if target.value in self._vanishing:
                return self._pick(node, target, body[1] if scatter.is_shifted() else None)
        return False

    def _follow_zeros(self, node: Node) -> None:
        """A hidden key gets no gradient, and neither does a query whose result got none."""
        if isinstance(node, Attention) and node.grad:
            queries, keys = self._side(node, QUERY_SIDE), self._side(node, KEY_SIDE)
            self._vanishing.update(keys[name].value for name in ("to_key", "to_value") if keys)
            if queries and self._is_zero(queries["grad"]):
                self._vanishing.add(queries["to_query"].value)
        elif self._vanishes_at_dead_tokens(node):
            self._vanishing.update(node.defines)

    def _follow_demand(self, node: Node) -> None:
        form = self.tokens.forms.get(node)
        is_spare = all(value in self._vanishing or value not in self._wanted for value in node.defines)
        keeps = is_spare and self._keeps_tokens(node)
        if packs := keeps or self._sums_zeros(node):
            self.packed.add(node)
        self._wanted.update(() if keeps else loops.takes(node).values())
        match node:
            case Loop(body=body):
                for pair in zip(body, form.body if isinstance(form, LoopForm) else body, strict=True):
                    self._follow_reads(node, *pair, only_live=packs)
            case Matmul(left, right):
                for view in [right] if keeps else [] if packs else [left, right]:
                    self._want(node, view, None)
            case Attention(to_query=to_query):
                self._follow_attention(node, to_query.value in self._vanishing if to_query else is_spare)
            case _:
                self._wanted.update(node.reads)

    def _follow_attention(self, node: Attention, spares_queries: bool) -> None:
        queries, keys = spares_queries and bool(self._side(node, QUERY_SIDE)), bool(self._side(node, KEY_SIDE))
        if queries or keys:
            self.sides[node] = queries, keys
        if keys and node.bias:
            self.biases[node.bias] = None
        whole = [*(() if queries else QUERY_SIDE), *(() if keys else KEY_SIDE), "bias", "keep"]
        self._wanted.update(view.value for name in whole if (view := getattr(node, name)))

    def _sums_zeros(self, node: Node) -> bool:
        """Whether it adds up all the tokens, and the dead ones are zero."""
        match node, self.tokens.forms.get(node):
            case Matmul(), ProductForm(first, second, True):
                return all(map(self.tokens.is_aligned, (first, second))) and any(map(self._is_zero, (first, second)))
            case Loop(ReduceColumns(_, width)), LoopForm(shape, body, _, order) as form if self._is_total(node, width):
                steps = zip(layout.dense_strides(shape, order), shape[:2], strict=False)
                return all(size == 1 or hint(step) >= hint(width) for step, size in steps) and self._vanishes(
                    body[0], form
                )
        return False

    def _is_total(self, node: Node, width: int) -> bool:
        """Whether it sums columns, and its bands matter only as a sum."""
        match node:
            case Loop(ReduceColumns("add", columns, bands), result=Value() as result) if columns == width:
                readers, whole = self._readers[result], layout.walk(result.flat())
                adds_them = all(isinstance(each, Loop) and _uncast(each.body[0]) == whole for each in readers)
                is_summed = adds_them and result not in self._escaping
                return bands == 1 or (is_summed and all(self._is_total(each, width) for each in readers))
        return False

    def _follow_reads(self, node: Loop, original: Expr, by_token: Expr, *, only_live: bool) -> None:
        """`only_live` says that this part of the body is not computed at dead tokens."""
        match original, by_token, self.tokens.forms.get(node):
            case Apply(), Apply(), LoopForm() as form if (
                not only_live and self._reads_late(by_token) and self._vanishes(by_token, form)
            ):
                self.zeroed.setdefault(node, set()).add(by_token)
                self._follow_reads(node, original, by_token, only_live=True)
            case Apply(args=args), Apply(args=others), _:
                for pair in zip(args, others, strict=True):
                    self._follow_reads(node, *pair, only_live=only_live)
            case Gather(source, shift), Gather(_, other), _:
                self._follow_reads(node, shift, other, only_live=only_live)
                self._want(node, source, shift)
            case View() as view, View() as other, _ if not (only_live and self.tokens.is_aligned(other)):
                self._want(node, view, None)

    def _reads_late(self, expr: Expr) -> bool:
        return any(self._is_late(view.value) for view in _views(expr))

    def _is_late(self, value: Value) -> bool:
        """Whether its dead tokens are real work, and would be zeros if they were skipped."""
        return value in self.tokens.steps and value not in self._vanishing and value not in self._masks

    def _want(self, node: Node, view: View, shift: Expr | None) -> None:
        """Account for a read that is not confined to the reader's own live tokens."""
        is_picked = self._is_late(view.value) and view.value not in self._hoistable and self._pick(node, view, shift)
        if not is_picked:
            self._wanted.add(view.value)

    def _pick(self, node: Node, view: View, shift: Expr | None) -> bool:
        """Make the tokens that a read or a write touches live, if they are few and known early."""
        if not all(each.value in self._masks or each.value is POSITION for each in (_views(shift) if shift else ())):
            return False
        address, steps = Term.of(view._replace(value=POSITION)), self.tokens.steps[view.value]
        if isinstance(node, Loop) and shift:
            cuts = sorted({1, node.size, *node.cuts()}, key=hint, reverse=True)
            shape = [outer // inner for outer, inner in pairwise(cuts)]
            both = Term(Apply("add", shift.dtype, (address.expr, shift)), shape)
            address = both.restride(shape, lambda each: layout.reshape(each, shape) or each)
        first, *others = _views(address.expr)
        for dim, stride in enumerate(first.strides):
            size, smallest = first.shape[dim], min((step for step in steps if step), key=hint)
            if (
                stride == 1
                and always_below(size - 1, smallest)
                and not any(each.shape and each.strides[dim] for each in others)
            ):
                address = _ends_of(address, dim)  # a run this short has no token but those of its ends
                break
        if hint(address.numel) > hint(self._rows) * (2 if shift else 0.5):
            return False
        self.picks[Pick(address.expr, address.shape, steps)] = None
        return True


def _written_in_place(graph: Graph) -> set[Value]:
    """The versions that an input's memory goes through."""
    found = set(graph.updates)
    for node in graph.nodes:
        found.update(result for result, base in loops.takes(node).items() if base in found)
    return found


def _ends_of(term: Term, dim: int) -> Term:
    shape = (*term.shape[:dim], 2, *term.shape[dim + 1 :])

    def ends(view: View) -> View:
        stride = view.strides[dim] * (term.shape[dim] - 1)
        return View(view.value, shape, (*view.strides[:dim], stride, *view.strides[dim + 1 :]), view.offset)

    return term.restride(shape, ends)


def _uncast(expr: Expr) -> Expr:
    return expr.args[0] if type(expr) is Apply and expr.op == "cast" and expr.dtype.itemsize == 8 else expr


def _views(expr: Expr) -> Iterator[View]:
    """From left to right."""
    if type(expr) is View:
        yield expr
    elif type(expr) is Gather:
        yield from (expr.source, *_views(expr.shift))
    elif type(expr) is Apply:
        for arg in expr.args:
            yield from _views(arg)
