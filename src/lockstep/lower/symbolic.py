"""Lowering with sizes that vary, which the stand-ins then have as formulas.

PyTorch's fake tensors work out what an operator does to those, once for each signature.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any, NamedTuple

import torch

from lockstep import properties, torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout, schema, sizes
from lockstep.graph.ir import Node, Op, Require, Scalar, Value, View, mapped
from lockstep.graph.signature import Pattern, Signature
from lockstep.graph.sizes import Size
from lockstep.lower.numbers import hint_of
from lockstep.lower.probe import NUMBER_EXAMPLES, Outcome, TensorMeta, Written, signature_of
from lockstep.lower.stand_ins import StandIns
from lockstep.lower.symbols import Symbols, matmul_fixes_sizes
from lockstep.torch_private import Operator
from lockstep.trace import generators
from lockstep.trace.ir import TensorType, TensorVar, Trace

_CALLING_MATMUL = ("matmul", "__matmul__", "__rmatmul__", "linear", "scaled_dot_product_attention")
_PLACE_KEY = "lockstep_place"
_META = torch.device("meta")
_FEWEST_ALIKE = 4


class _Place(NamedTuple):
    """A shape, strides and an offset as PyTorch has them. A stand-in keeps the `key`, which is slow to read back."""

    numbers: tuple[Any, Any, Any]
    key: tuple[Any, ...]
    varies: bool

    @staticmethod
    def of(shape: Any, strides: Any, offset: Any) -> _Place:
        key = tuple([each if type(each) is int else each.node for each in (*shape, *strides, offset)])
        return _Place((shape, strides, offset), key, set(map(type, key)) != {int})

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        view = torch_private.unchecked_view(tensor, *self.numbers)
        if self.varies:  # native code can change plain sizes with no operator
            vars(view)[_PLACE_KEY] = self.key
        return view


class _Viewed(NamedTuple):
    """A view of an operator's first argument."""

    place: _Place
    form: tuple[torch.dtype, bool, bool] | None  # its dtype and lazy bits, if they are not the argument's
    in_place: bool


class SymbolicStandIns(StandIns):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace
        self.shapes = Symbols()
        self._matmul_fixes_sizes = matmul_fixes_sizes()
        leaders, new_symbol = _leaders(trace), cache(lambda value, *key: self.shapes.new_symbol(value))
        self._symbols = {
            (var, dim): new_symbol(var.type.shape[dim], leaders[var], dim)
            for var, dims in trace.varying.items()
            for dim in dims
        }
        self._gaps = {  # plus 1, since a symbol is at least 2
            (var, dim): new_symbol(abs(gap) + 1, leaders[var], dim, "gap")
            for var in trace.varying
            for dim, gap in layout.gaps(var.type.shape, var.type.strides).items()
            if gap
        }
        self._names, self._gap_names = (
            {key: self.shapes.source(self.shapes.formula(symbol)) for key, symbol in symbols.items()}
            for symbols in (self._symbols, self._gaps)
        )
        self._converted: dict[Any, int] = {}
        self._formulas: dict[sizes.Variable, torch.SymInt] = {}
        self._outcomes: dict[Any, Outcome] = {}
        self._conditions: dict[str, None] = {}
        self._named_with = 0  # how many equalities the names in the graph take account of

    def restart(self) -> None:
        """Called before each run of the trace."""
        self._named_with = self.shapes.equalities()

    def is_settled(self) -> bool:
        return self._named_with == self.shapes.equalities()

    def settle(self, nodes: list[Node], inputs: Sequence[Value]) -> None:
        self.shapes.equate_factors()
        if self.is_settled():
            return

        places: dict[Any, Any] = {}

        def renamed(part: Any) -> Any:
            if type(part) is not View:
                return self._current(part)
            if (place := places.get(part[1:])) is None:
                place = places[part[1:]] = mapped(part[1:], self._current)
            values.add(part.value)
            return part if place == part[1:] else View(part.value, *place)

        values, known = {*inputs, *(memory.value for memory in self._memories.values())}, self.shapes.equalities()
        for position, node in enumerate(nodes):
            if type(node) is Op:
                args, results, updates = mapped((node.args, node.results, node.updates), renamed)
                kwargs = {name: mapped(part, renamed) for name, part in node.kwargs.items()}
                nodes[position] = Op(node.op, args, kwargs, results, updates, node.where)
            elif type(node) is Require:
                nodes[position] = replace(node, condition=renamed(node.condition))
        for value in values:
            value.size = self._current(value.size)
        if not any(map(_writes_all_as_a_part, nodes)):
            self._named_with = known

    def _current(self, size: Any) -> Any:
        """With the equalities found so far substituted."""
        if type(size) is not Size:
            return size
        key = "current", size
        return self.shapes.answers.get(key) or self.shapes.remember(key, self.size(self._symbolic(size)))

    def set_data(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        super().set_data(tensor, source)
        vars(tensor).pop(_PLACE_KEY, None)

    def input_type(self, var: TensorVar) -> TensorType:
        """A stride is the extent of the dimensions inside it or their last offset, plus a gap that may vary."""
        kind = var.type
        if var not in self.trace.varying:
            return kind
        shape = tuple(self.size(self._symbols.get((var, dim), size)) for dim, size in enumerate(kind.shape))
        strides, extent, last = list(kind.strides), 1, 0
        for dim in reversed(layout.memory_order(kind.strides)):
            if strides[dim] == sizes.hint(extent):
                strides[dim] = extent
            elif (var, dim) in self._gaps:
                start = extent if strides[dim] > sizes.hint(extent) else last
                strides[dim] = start + self.size(self._gaps[var, dim]) - 1
            if strides[dim] and shape[dim] != 1:
                extent, last = strides[dim] * shape[dim], last + strides[dim] * (shape[dim] - 1)
        return TensorType(shape, tuple(strides), kind.dtype, kind.device, kind.requires_grad)

    def signature(self) -> Signature:
        patterns, example = [], []
        for position, var in enumerate(self.trace.tensors):
            if var in self.trace.varying:
                kind = self.input_type(var)
                symbols = tuple((dim, self._names[var, dim]) for dim in self.trace.varying[var])
                gaps = tuple((dim, name) for (owner, dim), name in self._gap_names.items() if owner is var)
                patterns.append(Pattern(position, kind.shape, kind.strides, symbols, gaps))
                example.append((var.type.shape, var.type.strides))
        return Signature(tuple(patterns), self.assumptions(), tuple(example))

    def assumptions(self) -> tuple[str, ...]:
        """In an order in which each is safe to evaluate once those before it hold."""
        symbols = [f"{name} >= {sizes.LEAST}" for name in (*self._names.values(), *self._gap_names.values())]
        formulas = [f"{each.source} >= {sizes.LEAST}" for each in self._formulas if each.bound is None]
        return tuple(dict.fromkeys((*symbols, *self.shapes.guards(self.is_needed), *formulas, *self._conditions)))

    def assume(self, condition: str) -> None:
        self._conditions[condition] = None

    def is_needed(self, guard: Any) -> bool:
        return True

    def geometry(self, tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        if (found := self.shapes.answers.get(key := _place_key(tensor))) is None:
            shape, strides = self.shape(tensor.shape), tuple(map(self.size, tensor.stride()))
            found = self.shapes.remember(key, (shape, strides, self.size(tensor.storage_offset())))
        return found

    def shape(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        """A dimension that varies is never 0 or 1. Asking makes PyTorch guard the answer."""
        shape = list(map(self.size, numbers))
        for dim, number in enumerate(numbers):
            may_be_small = not (sizes.always_below(1, shape[dim]) or sizes.measured(shape[dim]))
            if type(shape[dim]) is Size and may_be_small and number < sizes.LEAST:
                shape[dim] = int(number)
        return tuple(shape)

    def size(self, number: Any) -> Any:
        if type(number) is not torch.SymInt:
            return float(number) if type(number) is torch.SymFloat else number
        return self._polynomial(self.shapes.formula(number))

    def _polynomial(self, formula: Any) -> int:
        if formula not in self._converted:
            self._converted[formula] = self._convert(formula)
        return self._converted[formula]

    def _convert(self, formula: Any) -> int:
        if formula.is_Integer:
            return int(formula)
        shift, rest = formula.as_coeff_Add()
        if rest.is_Function and rest not in self._converted:
            # A convolution's `(n - 1) // 2 + 1` becomes one variable, which keeps products of sizes to one term.
            self._converted[rest] = self._variable(formula) - int(shift)
            return self._converted[rest] + int(shift)
        if formula.is_Add or formula.is_Mul:
            return (sum if formula.is_Add else prod)(map(self._polynomial, formula.args))
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            return prod([self._polynomial(formula.base)] * int(formula.exp))
        return self._variable(formula)

    def _variable(self, formula: Any) -> int:
        if not formula.is_integer:
            raise Unsupported(f"the size {formula} is not made of whole numbers")
        symbol = self.shapes.number(formula)
        value = hint_of(symbol)
        if value < sizes.LEAST:
            return int(symbol)  # guards the value
        name = self.shapes.source(formula) if formula.is_Symbol else f"({self.shapes.source(formula)})"
        self._formulas[sizes.Variable(name, value)] = symbol
        return sizes.variable(name, value)

    def _symbolic(self, size: int) -> Any:
        if type(size) is not Size:
            return size
        if (number := self.shapes.answers.get(size)) is None:
            number = self.shapes.remember(size, sizes.evaluate(size.terms, self._formulas.__getitem__))
        return number

    def _empty(self, view: View, dtype: torch.dtype) -> torch.Tensor:
        if Size not in map(type, (*view.shape, *view.strides)):
            return super()._empty(view, dtype)
        if (place := self.shapes.answers.get(key := ("place", view[1:]))) is None:
            place = self.shapes.remember(key, _Place.of(*mapped(view[1:], self._symbolic)))
        return self._on_new_storage(view.value, dtype, view.value.device, place)

    def _on_new_storage(self, value: Value, dtype: torch.dtype, device: torch.device, place: _Place) -> torch.Tensor:
        return place.view_of(torch_private.without_memory(self._symbolic(value.nbytes), dtype, device))

    def _fake(self, part: Any) -> Any:
        """What to give a fake kernel for a stand-in, or for an operand in the graph."""
        if type(part) is View:
            whole = Value(part.dtype, layout.span(part.shape, part.strides))
            meta = self._on_new_storage(whole, part.dtype, _META, _Place.of(*mapped((*part[1:3], 0), self._symbolic)))
            return torch_private.as_fake(self.shapes.mode, meta, part.value.device)
        if isinstance(part, torch.Tensor):
            place = _Place.of(part.shape, part.stride(), part.storage_offset())
            meta = self._on_new_storage(self.memory(part).value, part.dtype, _META, place)
            torch_private.set_lazy_bits(meta, part.is_conj(), part.is_neg())
            return torch_private.as_fake(self.shapes.mode, meta, part.device)
        return NUMBER_EXAMPLES[part.value.dtype] if type(part) is Scalar else generators.left_out(self._symbolic(part))

    def calling(self, target: Any, args: Callable[[], Any]) -> AbstractContextManager[Any]:
        is_batched_backward = target is torch.autograd.grad and torch_private.transforms_are_active()
        uses_matmul = is_batched_backward or getattr(target, "__name__", "") in _CALLING_MATMUL
        return torch_private.python_matmul() if uses_matmul and self._matmul_fixes_sizes else nullcontext()

    def run_composite(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """In inference mode `matmul` arrives whole, past the place where `calling` has its Python form stand in."""
        if op is torch.ops.aten.matmul.default and self._matmul_fixes_sizes:
            return op.decompose(*args, **kwargs)
        return super().run_composite(op, args, kwargs)

    def run_view(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if not (args and isinstance(args[0], torch.Tensor)):
            return op(*args, **kwargs)
        key = op, self._key(args), self._key(tuple(kwargs.items())) if kwargs else ()
        found = self.shapes.answers.get(key) or self.shapes.remember(key, self._find_views(op, args, kwargs))
        return mapped(found, lambda each: self._view_of(args[0], each) if type(each) is _Viewed else each)

    def _view_of(self, base: torch.Tensor, viewed: _Viewed) -> torch.Tensor:
        source = base
        if viewed.form:
            source = torch_private.unchecked_view(base, (0,), (1,), 0)
            torch_private.set_lazy_bits(source, False, False)
            source = source.view(viewed.form[0])
            torch_private.set_lazy_bits(source, *viewed.form[1:])
        if not viewed.in_place:
            return viewed.place.view_of(source)
        self.set_data(base, viewed.place.view_of(source))
        return base

    def _key(self, part: Any) -> Any:
        """Made of PyTorch's own formulas, since turning one into a polynomial may add a guard."""
        kind = type(part)
        if kind is tuple or kind is list:
            return tuple([each if type(each) is int else self._key(each) for each in part])
        if isinstance(part, torch.Tensor):
            value = self.memory(part).value
            return _place_key(part), value.size, value.dtype, value.device, _form(part)
        return part.node if kind in (torch.SymInt, torch.SymFloat, torch.SymBool) else (kind, part)

    def _find_views(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        def described(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            if not torch_private.shares_storage(item, fakes[0]):
                raise Unsupported(f"PyTorch's formula for {op} does not give a view")
            geometry = mapped((tuple(item.shape), item.stride(), item.storage_offset()), self.shapes.shared)
            form = None if _form(item) == _form(args[0]) else _form(item)
            return _Viewed(_Place.of(*geometry), form, torch.Tag.inplace_view in op.tags)

        fakes = mapped(args, self._fake)
        return mapped(self._run_fake(op, fakes, {k: mapped(v, self._fake) for k, v in kwargs.items()}), described)

    def _run_fake(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        with self.shapes.faking():
            try:
                return op(*args, **kwargs)
            except Exception as error:  # the fake kernels are Python, and raise whatever they meet
                raise Unsupported(f"PyTorch has no formula for the size of what {op} returns") from error

    def outcome(self, op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
        key = op, signature_of(args), signature_of(tuple(kwargs.items())), torch.is_grad_enabled()
        if key not in self._outcomes:
            self._outcomes[key] = self._find(op, args, kwargs)
        return self._outcomes[key]

    def _find(self, op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Outcome:
        """Eager's kernel says what happens at the recorded sizes, and the fake one must give formulas that agree."""
        recorded = mapped(args, _at_hints), {name: mapped(part, _at_hints) for name, part in kwargs.items()}
        outcome = super().outcome(op, *recorded)
        if signature_of(recorded[0]) == signature_of(args) and signature_of(list(recorded[1].values())) == signature_of(
            list(kwargs.values())
        ):
            return outcome

        def formulas(expected: Any, found: Any) -> Any:
            if type(expected) in (list, tuple):
                return type(expected)(map(formulas, expected, found))
            if type(expected) is not TensorMeta:
                return expected if expected is None or type(expected) is Written else found
            is_tiny = op in properties.ATTENTION and prod(expected.shape) <= 2
            if is_tiny and (found is None or Size not in map(type, self.geometry(found)[0])):
                return expected  # a seed or a placeholder, on which the kernels need not agree
            shape, strides, _ = self.geometry(found)
            if tuple(map(sizes.hint, shape)) != expected.shape:
                raise Unsupported(f"PyTorch's formula for the size of what {op} returns is wrong")
            return TensorMeta(shape, _strides_like(shape, strides, expected), expected.dtype, expected.device)

        if op is torch.ops.aten.constant_pad_nd.default:
            self._keep_layout_of_padding(*args[:2])
        args, kwargs = mapped(args, self._fake), {name: mapped(part, self._fake) for name, part in kwargs.items()}
        if op in properties.PUTS_AT_INDICES and all(each is None or each.dtype is not torch.bool for each in args[1]):
            selected, values = self._run_fake(torch.ops.aten.index.Tensor, args[:2], {}), args[2]
            for ours, theirs in zip(values.shape[::-1], selected.shape[::-1], strict=False):
                bool(ours == 1 or ours == theirs)  # asking guards it, which the fake kernel leaves out
        returned = self._run_fake(*_without_generator(op, args, kwargs))
        written = tuple(map(formulas, outcome.written, schema.written_arguments(op, args, kwargs)))
        return Outcome(formulas(outcome.returned, returned), written)

    def _keep_layout_of_padding(self, x: View, pads: Sequence[int]) -> None:
        """Eager keeps the order of dimensions only if it adds nothing, and the fake kernel has no guard for that."""
        order = [dim for dim in layout.memory_order(x.strides) if x.shape[dim] != 1]
        if order != sorted(order) and Size in map(type, pads):
            self.assume(f"(max({list(pads)}) > 0) is {max(map(sizes.hint, pads)) > 0}")


def _leaders(trace: Trace) -> dict[TensorVar, TensorVar]:
    """The input whose symbols each one uses. Many of one type, such as the layers' caches, are taken to vary together.

    Each layer would otherwise have formulas of its own to work out. A call in which they differ doesn't fit.
    """
    groups: dict[Any, list[TensorVar]] = {}
    for var, dims in trace.varying.items():
        groups.setdefault((var.type, dims) if len(var.type.shape) > 2 else var, []).append(var)
    return {var: group[0] if len(group) >= _FEWEST_ALIKE else var for group in groups.values() for var in group}


def _writes_all_as_a_part(node: Node) -> bool:
    """As a write in place does while its target and its value have different names for one size."""
    if type(node) is not Op or node.op is not torch.ops.aten.as_strided_scatter.default:
        return False
    return layout.covers(View(node.args[0].value, *node.args[2:]))


def _place_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    return vars(tensor).get(_PLACE_KEY) or _Place.of(tensor.shape, tensor.stride(), tensor.storage_offset()).key


def _form(tensor: torch.Tensor) -> tuple[torch.dtype, bool, bool]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _without_generator(op: Operator, args: Any, kwargs: dict[str, Any]) -> tuple[Operator, Any, dict[str, Any]]:
    """The overloads of `randn` and the like that take a generator have no formulas."""
    if "generator" not in op.__name__:
        return op, args, kwargs
    kwargs = {name: part for name, part in kwargs.items() if name != "generator"}
    return torch_private.resolve_overload(schema.name_of(op), args, kwargs), args, kwargs


def _at_hints(part: Any) -> Any:
    if type(part) is not View:
        return sizes.hint(part)
    return View(part.value, tuple(map(sizes.hint, part.shape)), tuple(map(sizes.hint, part.strides)))


def _strides_like(shape: tuple[int, ...], strides: tuple[int, ...], eager: TensorMeta) -> tuple[int, ...]:
    """Where a fake kernel lays out its result differently from eager's, eager's order of dimensions wins."""
    dense = layout.dense_strides(shape, layout.memory_order(eager.strides))
    # No rule takes PyTorch's `max(n - 1, 1)` as a stride, and `shape` has guarded each size to be at least 2.
    is_plain = all(sizes.hint(size) > 1 for size in shape) and not sizes.measured(*shape)
    for each in (dense, strides) if is_plain else (strides, dense):
        if all(
            size == 1 or sizes.hint(ours) == theirs
            for size, ours, theirs in zip(shape, each, eager.strides, strict=True)
        ):
            return each
    raise Unsupported("there is no formula for the strides that eager gives")
