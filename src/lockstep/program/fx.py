"""Writes a lowered graph as the `fx.GraphModule` that torch.compile backends take.

It holds ATen calls only, writes to none of its inputs, and takes run-time numbers as 0-dim tensors. Views become
reshapes, slices and permutations wherever they can, since few backends have `as_strided`.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import fx

from lockstep import properties, torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout, schema
from lockstep.graph.ir import CPU, Graph, Op, Require, Scalar, Value, View, operands
from lockstep.kernels.cpu import routines
from lockstep.trace import generators

aten = torch.ops.aten

_SCALED = {"add": "other", "sub": "other", "rsub": "self", "addcmul": "tensor1", "addcdiv": "tensor1"}
"""The argument that an operator multiplies by its `alpha` or `value`, which no overload takes as a tensor."""


def input_shapes(graph: Graph, known: Sequence[tuple[int, ...]]) -> dict[Value, tuple[int, ...]]:
    """The contiguous shape in which to pass each input: the caller's own if that fits, or else how it is first read."""
    shapes: dict[Value, tuple[int, ...]] = {value: (value.size,) for value in (*graph.tensors, *graph.constants)}
    for node in reversed(graph.nodes):
        for view in operands(node.args) if isinstance(node, Op) else ():
            if type(view) is View and view.value in shapes and layout.covers(view):
                shapes[view.value] = _in_memory_order(view).shape
    if len(known) == len(graph.tensors):
        shapes |= {value: shape for value, shape in zip(graph.tensors, known, strict=True) if prod(shape) == value.size}
    return shapes | dict.fromkeys(graph.numbers, ())


def to_fx(graph: Graph, inputs: Mapping[Value, tuple[int, ...]], outputs: Sequence[Value]) -> fx.GraphModule:
    """The module returns the elements of each of `outputs` in order, and then whether each `Require` holds."""
    writer, checks, draws = _Writer(), [], list[Value]()
    for position, (value, shape) in enumerate(inputs.items()):
        placeholder = writer.graph.placeholder(f"input_{position}", torch.Tensor)
        writer.held[value] = placeholder, View(value, shape, layout.dense_strides(shape))
    for node in graph.nodes:
        if isinstance(node, Require):
            checks.append(writer.call(aten.all.default, writer.tensor(node.condition)))
        elif isinstance(node, Op):
            if node.op in (generators.get_state, generators.set_state):  # a backend may move it or drop it
                raise Unsupported("it reads or sets the state of a random number generator", node.where)
            writer.operate(node)
            draws += node.defines[:1] if schema.draws_random_numbers(node.op) else ()
    # A draw that nothing reads still moves the random stream, so it must not look like dead code.
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if isinstance(node, Require) or not needed.isdisjoint(node.defines):
            needed.update(node.reads)
    unread = [value for value in draws if value not in needed]
    writer.graph.output((*map(writer.elements, outputs), *checks, *map(writer.elements, unread)))
    return fx.GraphModule(torch.nn.Module(), writer.graph)


def _in_memory_order(view: View) -> View:
    return layout.permute(view, layout.memory_order(view.strides))


class _Writer:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.held: dict[Value, tuple[fx.Node, View]] = {}  # a tensor, and the view that says where its elements lie
        self._views: dict[View, fx.Node] = {}

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self.graph.call_function(target, args, kwargs)

    def _permute(self, tensor: fx.Node, order: Sequence[int]) -> fx.Node:
        return tensor if list(order) == sorted(order) else self.call(aten.permute.default, tensor, list(order))

    def _reshape(self, tensor: fx.Node, before: Sequence[int], after: Sequence[int]) -> fx.Node:
        return tensor if tuple(before) == tuple(after) else self.call(aten.reshape.default, tensor, list(after))

    def _zeros(self, value: Value, shape: Sequence[int]) -> fx.Node:
        return self.call(aten.full.default, list(shape), 0, dtype=value.dtype, device=value.device)

    def _contiguous_copy(self, tensor: fx.Node) -> fx.Node:
        return self.call(aten.clone.default, tensor, memory_format=torch.contiguous_format)

    def elements(self, value: Value, shape: Sequence[int] | None = None) -> fx.Node:
        """A value's elements in order, in `shape` or else in any."""
        if value not in self.held:
            self.held[value] = self._zeros(value, [value.size]), value.flat()
        tensor, view = self.held[value]
        tensor = self._permute(tensor, layout.memory_order(view.strides))
        return tensor if shape is None else self._reshape(tensor, _in_memory_order(view).shape, shape)

    def hold(self, view: View, tensor: fx.Node) -> None:
        self._views[view] = tensor
        if not layout.covers(view):
            blank = self._zeros(view.value, [view.value.size])
            tensor, view = self.call(aten.as_strided_scatter.default, blank, tensor, *view[1:]), view.value.flat()
        self.held[view.value] = tensor, view

    def tensor(self, view: View) -> fx.Node:
        if view not in self._views:
            self._views[view] = self._cut_out(view) or self.call(aten.as_strided.default, self._own(view), *view[1:])
        return self._views[view]

    def _own(self, view: View) -> fx.Node:
        """All of a view's value in a storage of its own, from which offsets count."""
        return self._contiguous_copy(self.elements(view.value, [view.value.size]))

    def _cut_out(self, view: View) -> fx.Node | None:
        """Lay the value out as a grid with the view's strides, and take a box from that."""
        if not view.numel:
            return self._zeros(view.value, view.shape)
        dims = [dim for dim in layout.memory_order(view.strides) if view.shape[dim] > 1 and view.strides[dim]]
        sizes, places = [view.shape[dim] for dim in dims], [view.strides[dim] for dim in dims]
        if places[-1:] != [1] and view.value.size > 1:
            sizes, places = [*sizes, 1], [*places, 1]
        grid, starts, outer, rest = [], [], view.value.size, view.offset
        for size, place in zip(sizes, places, strict=True):
            start, rest = divmod(rest, place)
            if outer % place or start + size > outer // place:
                return None
            grid.append(outer // place)
            starts.append(start)
            outer = place
        tensor = self.elements(view.value, grid)
        for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            if size != grid[dim]:
                tensor = self.call(aten.slice.Tensor, tensor, dim, start, start + size)
        order = [*map(dims.index, sorted(dims)), *range(len(dims), len(sizes))]
        unexpanded = tuple(size if dim in dims else 1 for dim, size in enumerate(view.shape))
        tensor = self._reshape(self._permute(tensor, order), [sizes[dim] for dim in order], unexpanded)
        return tensor if unexpanded == view.shape else self.call(aten.expand.default, tensor, list(view.shape))

    def _copy(self, view: View, like: View) -> fx.Node:
        """A copy that is laid out as `like` is, since that decides the order of random draws."""
        order = layout.memory_order(like.strides)
        copy = self._contiguous_copy(self._permute(self.tensor(view), order))
        return self._permute(copy, [order.index(dim) for dim in range(len(order))])

    def operate(self, node: Op) -> None:
        name = schema.name_of(node.op)
        if node.op in properties.READS_GRAD_MODE and node.results[-1] is not None:
            raise Unsupported(f"{node.op} can't be handed to another backend for training", node.where)
        if node.op is aten.bernoulli_.float and (node.updates[0].value.device != CPU or routines.bernoulli()):
            return self._draw_mask(node)
        has_numbers = any(type(each) is Scalar for each in node.operands)
        elementwise = torch.Tag.pointwise in node.op.tags and not schema.draws_random_numbers(node.op)
        in_place = node.op.namespace == "aten" and name.endswith("_") and hasattr(aten, name[:-1])
        if has_numbers or (in_place and (elementwise or name in ("copy_", "fill_"))):
            self._operate_purely(node, name.removesuffix("_"))
        else:
            self._operate_on_copies(node)

    def _draw_mask(self, node: Op) -> None:
        """Eager fills a mask in the order of its memory, and a backend may only keep to the order of its dims.

        On a CPU it compares one float64 draw an element with the probability. That is spelt out, because Inductor in
        PyTorch 2.13 can read a mask before `bernoulli_` has written it.
        """
        order, mask = layout.memory_order(node.updates[0].strides), _in_memory_order(node.updates[0])
        if mask.value.device != CPU:
            blank = layout.permute(node.args[0], order)
            return self._operate_on_copies(replace(node, args=(blank, *node.args[1:]), updates=(mask,)))
        draws = self.call(aten.rand.default, list(mask.shape), dtype=torch.float64, device=CPU)
        kept = self.call(aten.lt.Scalar, draws, node.args[1] if len(node.args) > 1 else 0.5)
        self.hold(mask, self.call(aten._to_copy.default, kept, dtype=mask.dtype))

    def _operate_on_copies(self, node: Op) -> None:
        updates = iter(node.updates)

        def argument(part: Any, written: bool) -> Any:
            if type(part) is list:
                return [argument(item, written) for item in part]
            if type(part) is not View:
                return part
            if not written:
                return self.tensor(part)
            update = next(updates)
            copies.append((update, self._copy(part, update)))
            return copies[-1][1]

        copies: list[tuple[View, fx.Node]] = []
        written, names = schema.written_names(node.op, node.args, node.kwargs), list(schema.positions(node.op))
        args = [argument(part, name in written) for name, part in zip(names, node.args, strict=False)]
        kwargs = {name: argument(node.kwargs[name], name in written) for name in names if name in node.kwargs}
        if node.op in properties.SEES_STORAGE and schema.name_of(node.op).startswith("as_strided"):
            args[0] = self.call(aten.as_strided.default, self._own(node.args[0]), *node.args[0][1:])
        returned = self.call(node.op, *args, **kwargs)
        returns = torch_private.schema_of(node.op).returns
        lists = [isinstance(each.type, torch.ListType) for each in returns]
        if any(lists) and len(returns) > 1:
            raise Unsupported(f"{node.op} returns nested lists, and can't be handed to another backend", node.where)
        for position, view in enumerate(node.results):
            if view is not None:
                self.hold(view, returned if lists == [False] else self.call(operator.getitem, returned, position))
        for update, copy in copies:
            self.hold(update, returned if node.results == (None,) and len(returns) == len(copies) == 1 else copy)

    def _operate_purely(self, node: Op, name: str) -> None:
        """An elementwise operator, through an overload that returns its result and takes tensors for numbers."""
        given = dict(zip(schema.positions(node.op), node.args, strict=False)) | dict(node.kwargs)
        given.pop("out", None)
        (result,) = node.updates or node.results
        assert result is not None
        views = [each for each in operands(given.values()) if type(each) is View]
        numbers = [key for key, part in given.items() if type(part) is Scalar]
        if numbers:  # overloads take all of their numbers as tensors, or none
            numbers += [key for key, part in given.items() if type(part) in (int, float)]
        arguments = {key: self.tensor(part) if type(part) is View else part for key, part in given.items()}
        arguments |= {key: self._number(given[key], (*views, result)[0]) for key in numbers}
        for key in {"alpha", "value"}.intersection(numbers) if name in _SCALED else ():
            arguments[_SCALED[name]] = self.call(aten.mul.Tensor, arguments.pop(key), arguments[_SCALED[name]])
        positional = [each.name for each in torch_private.schema_of(node.op).arguments if not each.kwarg_only]
        args = [arguments.pop(key) for key in positional[: len(node.args)] if key in arguments]
        try:
            op = torch_private.resolve_overload(name, *fx.map_arg((args, arguments), lambda _: torch.empty(1)))
        except RuntimeError as error:
            raise Unsupported(f"{node.op} has no form that another backend could take", node.where) from error
        tensor = self.call(op, *args, **arguments)
        keeps_dtype = not numbers and all(view.dtype is result.dtype for view in views)
        if not (keeps_dtype and result.dtype.is_floating_point):
            tensor = self.call(aten._to_copy.default, tensor, dtype=result.dtype)
        self.hold(result, tensor)

    def _number(self, number: Scalar | float, partner: View) -> fx.Node:
        """A 0-dim tensor of the precision in which eager would combine a Python number with `partner`."""
        floating = number.value.dtype.is_floating_point if isinstance(number, Scalar) else type(number) is float
        dtype = torch.promote_types(partner.dtype, torch.float32) if floating else torch.int64
        options = {"dtype": dtype, "device": partner.value.device}
        if not isinstance(number, Scalar):
            return self.call(aten.scalar_tensor.default, number, **options)
        return self.call(aten._to_copy.default, self.elements(number.value, ()), **options)
