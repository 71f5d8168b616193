"""Lowering with sizes that depend on data. Each is a symbol, as a varying input's size is, with an upper bound."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from lockstep import properties
from lockstep.errors import Unsupported
from lockstep.graph import layout, schema, sizes
from lockstep.graph.ir import Node, Value, View, operands
from lockstep.graph.signature import Binding, Signature, names_in
from lockstep.lower.numbers import hint_of
from lockstep.lower.probe import Outcome
from lockstep.lower.symbolic import SymbolicStandIns
from lockstep.torch_private import Operator, schema_of
from lockstep.trace.ir import NumberVar, Trace

_COMPARISONS = {"bool": "{} != 0", "eq": "{} == {}", "ne": "{} != {}"}
_COMPARISONS |= {"lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}"}
_WHOLE = 1 << 62  # a slice that ends beyond this has no end


class MeasuredStandIns(SymbolicStandIns):
    """The sizes in `fixed` keep their recorded values. PyTorch works out the others as if they were at least 2."""

    def __init__(self, trace: Trace, fixed: Collection[NumberVar]) -> None:
        super().__init__(trace)
        self._fixed = fixed
        typical: Any = {node.result: node.typical or node.result.example for node in trace.measurements()}
        self._measured = {
            var: self.shapes.new_symbol(max(n, sizes.LEAST), is_measured=True) for var, n in typical.items()
        }
        self.names = {var: self.shapes.source(self.shapes.formula(each)) for var, each in self._measured.items()}
        self._bounds: dict[str, int] = {}
        self._known: set[str] = set()
        self._copies_only_if_needed = False  # of the call that is being made
        self._extents: set[Any] = set()  # the formulas of dimensions that depend on data

    def restart(self) -> None:
        super().restart()
        self._known.clear()

    def settle(self, nodes: list[Node], inputs: Sequence[Value]) -> None:
        """Each `Measure` has to know all the names that its size will have, so only a restart will do."""

    def measure(self, number: NumberVar, bound: int) -> tuple[Any, tuple[str, ...]]:
        name, bound = self.names[number], sizes.upper_bound(bound)
        self.assume(f"0 <= {name} <= {self._bounds.setdefault(name, bound)}")
        is_fixed = number in self._fixed or sizes.hint(bound) < sizes.LEAST
        symbol = number.example if is_fixed else self._measured[number]
        size = self.size(symbol)
        self.assume(f"{name} == {size}")  # PyTorch may have found it to be a constant, or another size
        names = {name} | (sizes.measured(size) - self._known)
        if len(names) > 1 and str(size) not in names:
            raise Unsupported("a size that depends on the data has to agree with ones that are found later")
        self._known |= names
        return symbol, tuple(sorted(names))

    def vouches_for(self, op: str, args: list[Any], recorded: Any) -> bool:
        """PyTorch would decide a comparison as if each measured size were at least 2."""
        sources = [self.shapes.source(self.shapes.formula(a)) if type(a) is torch.SymInt else repr(a) for a in args]
        about_data = [source for arg, source in zip(args, sources, strict=True) if self._is_measured(arg)]
        if about_data and type(recorded) is bool and op in _COMPARISONS:
            self.assume(f"({_COMPARISONS[op].format(*(f'({each})' for each in sources))}) is {recorded}")
            return True
        for source in about_data if op not in ("add", "sub", "mul", "neg", "int") else ():
            self.assume(f"{source} >= {sizes.LEAST}")
        return False

    def _is_measured(self, number: Any) -> bool:
        return type(number) is torch.SymInt and self._is_about_data(self.shapes.source(self.shapes.formula(number)))

    def _variable(self, formula: Any) -> int:
        name = self.shapes.source(formula)
        if name in self._bounds:
            variable = sizes.Variable(name, hint_of(symbol := self.shapes.number(formula)), self._bounds[name])
            self._formulas[variable] = symbol
            return sizes.variable(*variable)
        return self._derived(formula, f"({name})") if self._is_about_data(name) else super()._variable(formula)

    def _derived(self, formula: Any, name: str) -> int:
        """A formula such as `n // 2` is measured along with `n`. Its values below 2 get programs of their own."""
        if not (formula.is_integer and all(self.shapes.source(each) in self._bounds for each in formula.free_symbols)):
            raise Unsupported(f"the formula {formula} for a size is not compiled")
        symbol, total = self.shapes.number(formula), sum(map(self._polynomial, formula.free_symbols))
        if (value := symbol.node.hint) < sizes.LEAST:
            self.assume(f"{name} == {value}")
            return value
        bound = sizes.upper_bound(total) * -(-value // sizes.hint(total))  # a guess, which the guard makes safe
        self.assume(f"{sizes.LEAST} <= {name} <= {bound}")
        self._formulas[sizes.Variable(name, value, bound)] = symbol
        return sizes.variable(name, value, bound)

    def _is_about_data(self, source: str) -> bool:
        return not names_in(source).isdisjoint(self.names.values())

    def shape(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        for number in numbers:
            if sizes.measured(size := self.size(number)) and str(size) not in self._bounds:
                self._extents.add(self.shapes.formula(number))
                self.assume(f"{size} >= 0")
        return super().shape(numbers)

    def is_needed(self, guard: Any) -> bool:
        """PyTorch asks whether sizes differ, or a tensor has two elements, only to find shortcuts."""
        if not self._is_about_data(source := self.shapes.source(guard)):
            return True
        if getattr(guard, "rel_op", None) == ">=" and guard.rhs == sizes.LEAST:
            multiples = ((guard.lhs / extent).cancel() for extent in self._extents)
            return not any(each.is_integer and each.is_positive for each in multiples)
        return not _only_differs(source)

    def signature(self) -> Signature:
        return replace(super().signature(), measured=tuple(self.names.values()))

    def contradicted(self) -> set[NumberVar]:
        """The sizes about which something was assumed that did not hold in the recording."""
        signature = self.signature()
        recorded: Any = {name: var.example for var, name in self.names.items()}
        binding: Binding = signature.bind(signature.example).with_symbols(recorded)
        broken = {name for guard in signature.guards if not binding.holds(guard) for name in names_in(guard)}
        return {var for var, name in self.names.items() if name in broken}

    def calling(self, target: Any, args: Callable[[], Any]) -> AbstractContextManager[Any]:
        """`x.contiguous()` may be `x` itself where a size is 1, and `x.view(n, -1)` raises where `n` is 0."""
        self._copies_only_if_needed = getattr(target, "__name__", "") in properties.MAY_RETURN_ITS_INPUT
        given = schema.flatten(args()) if self._copies_only_if_needed else []
        if any(type(each) is int and each == -1 for each in given):
            for size in filter(sizes.measured, map(self.size, given)):
                self.assume(f"{size} != 0")
        if target is torch.Tensor.__getitem__ or target is torch.Tensor.__setitem__:
            self._keep_whole_slices(*args()[:2])
        return super().calling(target, args)

    def _keep_whole_slices(self, tensor: torch.Tensor, index: Any) -> None:
        """Indexing calls no operator for a slice that reaches the end, so `_keep_bounds` would not see it."""
        parts = index if type(index) is tuple else ()
        widths, dim = list(map(_dims_taken, parts)), 0
        for part, width in zip(parts, widths, strict=True):
            if type(part) is slice and isinstance(part.stop, int | torch.SymInt):
                length, stop = self.size(tensor.shape[dim]), self.size(part.stop)
                if sizes.measured(length, stop) and sizes.hint(length) <= sizes.hint(stop):
                    self.assume(f"{length} <= {stop}")
            dim += tensor.ndim - sum(widths) if part is ... else width

    def run_view(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            return super().run_view(op, args, kwargs)
        self._exclude_special_cases(op, args, kwargs, [shape := self.shape(args[0].shape)])
        result = super().run_view(op, args, kwargs)
        if op is torch.ops.aten.slice.Tensor or op is torch.ops.aten.select.int:
            self._keep_bounds(op, args, kwargs, shape, result)
        return result

    def _keep_bounds(self, op: Operator, args: Any, kwargs: Any, shape: Sequence[int], result: torch.Tensor) -> None:
        """PyTorch clamps and wraps a bound with no guard if a measured size of 2 or more would decide how."""
        dim, *bounds = (
            self.size(schema.argument(op, args, kwargs, each.name, each.default_value))
            for each in schema_of(op).arguments[1:]
        )
        if not sizes.measured(length := shape[dim], *bounds):
            return
        for bound in filter(sizes.measured, bounds):
            self.assume(f"({bound} < 0) is {sizes.hint(bound) < 0}")
        if op is torch.ops.aten.select.int:
            self.assume(f"-{length} <= {bounds[0]} < {length}")
        else:
            self.assume(f"len(range({length})[slice{tuple(bounds)}]) == {self.size(result.shape[dim])}")

    def outcome(self, op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
        views = [each for each in operands((args, tuple(kwargs.values()))) if type(each) is View]
        self._exclude_special_cases(op, args, kwargs, [view.shape for view in views])
        if self._copies_only_if_needed and schema.name_of(op) in ("clone", "sum"):
            self._keep_gaps(views[0].shape, views[0].strides)
        return super().outcome(op, args, kwargs)

    def stays_strided(self, tensor: torch.Tensor) -> None:
        shape, strides, _ = self.geometry(tensor)
        self._keep_gaps(shape, strides)
        for size in filter(sizes.measured, shape):
            self.assume(f"{size} != 0")

    def _keep_gaps(self, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Exclude the sizes that would make a layout denser: a size of 1, or `x[:, :n]` with `n` the whole width."""
        for size in filter(sizes.measured, shape):
            self.assume(f"{size} != 1")
        extent = 1
        for dim in (dim for dim in reversed(layout.memory_order(strides)) if shape[dim] != 1 and strides[dim] != 0):
            if sizes.measured(gap := strides[dim] - extent) and sizes.hint(gap):
                self.assume(f"{gap} != 0")
            extent = strides[dim] * shape[dim]

    def _exclude_special_cases(self, op: Operator, args: Any, kwargs: Any, shapes: list[tuple[int, ...]]) -> None:
        """`x.squeeze()`, `x[1:]` and `x.max()` do something else where `x` has one element or none."""
        if torch.Tag.pointwise in op.tags or op in properties.HOLDS_WHEN_EMPTY:
            return
        dim = schema.argument(op, args, kwargs, "dim", 0 if op.is_view else None)
        if op in properties.ACTS_ALONG_DIM and dim is not None and shapes[0]:
            shapes = [(shapes[0][dim],)]
        if schema.name_of(op) == "slice":
            start, end = (self.size(schema.argument(op, args, kwargs, name)) for name in ("start", "end"))
            is_whole = start in (None, 0) and (end is None or sizes.hint(end) >= _WHOLE)
            if (is_whole or sizes.measured(start, end)) and schema.argument(op, args, kwargs, "step", 1) == 1:
                if sizes.measured(start, end):
                    last = shapes[0][0] if end is None or sizes.hint(end) >= _WHOLE else end
                    self.assume(f"0 <= {start or 0} <= {last} <= {shapes[0][0]}")
                return
        compares = schema.name_of(op) in ("unfold", "diagonal", "split", "unsafe_split")  # a size with some other
        for size in (size for shape in shapes for size in shape if sizes.measured(size)):
            self.assume(f"{size} >= {max(_at_least(size), sizes.LEAST) if compares else sizes.LEAST}")


def _dims_taken(part: Any) -> int:
    if isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or type(part) is bool else 1


def _at_least(size: Any) -> int:
    """What PyTorch takes for granted of a size such as `n + 3`."""
    return sizes.evaluate(size.terms, lambda _: sizes.LEAST) if all(scale > 0 for _, scale in size.terms) else 0


def _only_differs(guard: str) -> bool:
    return "!=" in guard and not any(sign in guard for sign in ("<", ">", "==", " and ", "not "))
