"""The dispatch mode that turns each ATen call on stand-ins into a graph node, skipping the arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.errors import Unsupported
from lockstep.graph import layout, paired, schema
from lockstep.graph.ir import CPU, Op, Value, View, mapped
from lockstep.lower import complex_formulas, foreach, pairs, sparse
from lockstep.lower.builder import GraphBuilder
from lockstep.lower.draws import Draws
from lockstep.lower.numbers import NumberNode, Numbers, scalar_of
from lockstep.lower.probe import Outcome, TensorMeta, Written, require_plain
from lockstep.lower.stand_ins import Memory
from lockstep.torch_private import Operator
from lockstep.trace import generators

aten = torch.ops.aten


class _Kind(Enum):
    METADATA = auto()  # needs no data, so it runs as it is
    COMPOSITE = auto()  # arrives whole only under inference mode
    OPENED = auto()  # has a derivative of its own, but its kernel only calls other operators
    CONSTANT = auto()
    REFUSED = auto()
    COMPUTE = auto()


@cache
def _classify(op: Operator) -> _Kind:
    if op in properties.MAKES_CONSTANT:
        return _Kind.CONSTANT
    if op in properties.CHANGES_STORAGE or op in properties.COLLECTIVE:
        return _Kind.REFUSED
    if torch_private.is_composite(op):
        return _Kind.COMPOSITE
    if op in properties.CALLS_OTHER_OPERATORS and not any(arg.is_out for arg in torch_private.schema_of(op).arguments):
        return _Kind.OPENED
    if op.is_view or torch.Tag.inplace_view in op.tags or op in properties.NEEDS_NO_DATA:
        return _Kind.METADATA
    return _Kind.COMPUTE


def _draws(op: Operator, args: Any, kwargs: Mapping[str, Any]) -> bool:
    if not schema.draws_random_numbers(op):
        return False
    return "dropout_p" not in schema.positions(op) or bool(schema.argument(op, args, kwargs, "dropout_p"))


class GraphRecorder(torch_private.DispatchMode):
    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder = builder
        self.stand_ins = builder.stand_ins
        self.draws = Draws()
        self.sparse = sparse.SparseOperators()

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match _classify(op):
            case kind if kind is not _Kind.COMPOSITE and self.sparse.takes(op, args, kwargs):
                with self:
                    return self.sparse.compute(op, args, kwargs, self.builder.where)
            case _Kind.COMPUTE:
                calls = foreach.split(op, args, kwargs)
                if calls is None:
                    return self._record(op, args, kwargs)
                results = [self._record(*call) for call in calls]
                if torch_private.schema_of(op).returns:
                    return results
                torch_private.bump_versions(list(args[0]))  # eager leaves this to the calls that it splits into
                return None
            case _Kind.METADATA:
                if args and type(args[0]) is complex:  # backward conjugates a factor that was a Python number
                    args = self._constant(torch.tensor(args[0], dtype=torch.complex128, device=CPU)), *args[1:]
                return self.stand_ins.run_view(op, args, kwargs)
            case _Kind.COMPOSITE:
                with self:
                    return self.stand_ins.run_composite(op, args, kwargs)
            case _Kind.OPENED:
                with self:
                    return torch_private.run_shared_kernel(op, args, kwargs)
            case _Kind.CONSTANT:
                require_plain(args[0].dtype, args[0].layout)
                return args[0] if self.stand_ins.knows(args[0]) else self._constant(args[0])
            case _Kind.REFUSED:
                raise Unsupported(f"{op} is not compiled")

    def _constant(self, tensor: torch.Tensor) -> torch.Tensor:
        reals = self.builder.constant(pairs.as_real(tensor))
        return self.stand_ins.run_view(aten.view_as_complex.default, (reals,), {}) if tensor.is_complex() else reals

    def _view(self, tensor: torch.Tensor) -> View:
        """What an operator reads for a tensor. If `view(dtype)` or a lazy negation is in the way, that is a copy."""
        if tensor.is_neg():
            with self:
                tensor = -torch_private.negated_lazily(tensor)
        view = self.stand_ins.place(tensor)
        if view.dtype is tensor.dtype.to_real():
            return view
        return view._replace(value=self._reinterpreted(view.value, tensor.dtype.to_real()))

    def _reinterpreted(self, value: Value, dtype: torch.dtype) -> Value:
        """The same bytes as elements of another dtype, less any at the end that don't fill one."""
        result = Value(dtype, value.nbytes // dtype.itemsize, value.device)
        source = View(value, (result.nbytes // value.dtype.itemsize,), (1,))
        self.builder.add(Op(aten.view_copy.dtype, (source, dtype), {}, (result.flat(),), (), self.builder.where))
        return result

    def _operand(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return self._view(part)
        kind = type(part)
        if kind is list or kind is tuple:
            return [self._operand(item) for item in part]
        if kind is torch.SymFloat or kind is torch.SymInt:
            return scalar_of(part) if isinstance(part.node, NumberNode) else self.stand_ins.size(part)
        if kind is torch.Generator:
            return generators.OWN  # a trace has no other
        return part

    def _described(self, part: Any) -> Any:
        """An argument as the probe needs it: a tensor has its own dtype and sizes, and no contents."""
        if isinstance(part, torch.Tensor):
            return View(Value(part.dtype, 0, part.device), *self.stand_ins.geometry(part))
        return [self._described(item) for item in part] if type(part) in (list, tuple) else self._operand(part)

    def _record(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if torch.SymFloat in map(type, args) and op in properties.SCALES:
            args = tuple(map(Numbers(self.builder).of_sizes, args))
        tensors = [part for part in schema.flatten((*args, *kwargs.values())) if isinstance(part, torch.Tensor)]
        plain = not any(tensor.is_complex() for tensor in tensors)
        convert = self._operand if plain else self._described
        operands, named = tuple(convert(args)), {name: convert(part) for name, part in kwargs.items()}
        outcome = self.stand_ins.outcome(op, operands, named)
        written = schema.written_arguments(op, args, kwargs)
        for tensor, after in zip(written, outcome.written, strict=True):
            if self.stand_ins.shape(tensor.shape) != after.shape:
                if tensor.numel():  # eager keeps the storage if it can, and other tensors may share it
                    raise Unsupported(f"{op} resizes a tensor that is not empty")
                self.stand_ins.set_data(tensor, self.stand_ins.blank(after.type()))
                return self._record(op, args, kwargs)
        metas = [item for item in schema.flatten(outcome.returned) if type(item) is TensorMeta]
        if plain and not any(meta.dtype.is_complex for meta in metas):
            return self._add(op, operands, named, outcome, written, _draws(op, args, kwargs))
        if op.namespace != "aten":
            raise Unsupported(f"{op} is not compiled for complex tensors")
        if len(metas) + len(written) == 1 and "out" not in kwargs and all(tensor.numel() for tensor in tensors):
            result = written[0] if written else self.stand_ins.blank(metas[0].type())
            if self._by_formula(op, args, kwargs, result, bool(written)):
                return result
        if {tensor.device for tensor in tensors} | {meta.device for meta in metas} != {CPU}:
            raise Unsupported(f"{op} is compiled for complex tensors only on a CPU")
        call = paired.operator(f"{str(op).removeprefix('aten.')}_{''.join(map(paired.form_of, tensors))}")
        operands, named = tuple(self._operand(args)), {name: self._operand(part) for name, part in kwargs.items()}
        return self._add(call, operands, named, outcome, written, _draws(op, args, kwargs))

    def _by_formula(self, op: Operator, args: Any, kwargs: Any, result: torch.Tensor, in_place: bool) -> bool:
        """Give `result` its contents by real arithmetic, if the complex operator has a formula."""
        view = self.stand_ins.place(result)
        if op in properties.UNINITIALISED:
            sizes, options = (list(view.shape), list(view.strides)), {"dtype": view.dtype, "device": result.device}
            self.builder.add(Op(aten.empty_strided.default, sizes, options, (view,), (), self.builder.where))
            return True
        if not (in_place or layout.covers(view)):
            return False
        order = layout.memory_order(self.stand_ins.geometry(result)[1])
        with self:
            contents = complex_formulas.compute(op, args, kwargs, result, order)
            if contents is None or contents is result:
                return contents is result
            if in_place:
                pairs.as_real(result).copy_(-contents if result.is_neg() else contents)
                return True
        self.builder.add(Op(aten.clone.default, (self._view(contents),), {}, (view,), (), self.builder.where))
        return True

    def _add(self, op: Operator, operands: Any, named: Any, outcome: Outcome, written: Any, draws: bool) -> Any:
        if any(tensor.is_neg() for tensor in written):
            raise Unsupported("it writes to a lazily negated tensor")
        targets = schema.written_arguments(op, operands, named) if written else ()
        updates = tuple(map(self.builder.updated, targets))
        results: list[View | None] = []

        def make(item: Any) -> Any:
            kind = type(item)
            if kind is TensorMeta and not item.dtype.is_complex:
                results.append(view := item.new_view())
                return self.stand_ins.create(view)
            if kind is TensorMeta:
                results.append(self.stand_ins.place(tensor := self.stand_ins.blank(item.type())))
                return tensor
            results.append(None)
            return written[item.position] if kind is Written else item

        returned = mapped(outcome.returned, make)
        node = Op(op, operands, named, tuple(results), updates, self.builder.where)
        if draws and (earlier := self.draws.earlier(node)):
            for old, new in zip((*earlier.results, *earlier.updates), (*results, *updates), strict=True):
                if new is not None:
                    self.builder.add(Op(aten.clone.default, (old,), {}, (new,), (), node.where))
        else:
            self.builder.add(node)
        for tensor, target, update in zip(written, targets, updates, strict=True):
            self._write(self.stand_ins.memory(tensor), target, update)
        return returned

    def _write(self, memory: Memory, target: View, update: View) -> None:
        own = memory.value
        if target.dtype is not own.dtype and not (layout.covers(target) and target.value.nbytes == own.nbytes):
            raise Unsupported(f"it writes part of a {own.dtype} tensor as {target.dtype}")
        self.builder.write(memory, target, update)
        if memory.value.dtype is not own.dtype:
            memory.value = self._reinterpreted(memory.value, own.dtype)
