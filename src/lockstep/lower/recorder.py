"""The dispatch mode that turns each ATen call on stand-ins into a graph node, skipping the arithmetic."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.errors import Unsupported
from lockstep.graph import schema
from lockstep.graph.ir import Op, View, mapped
from lockstep.lower import foreach, pairs
from lockstep.lower.builder import GraphBuilder
from lockstep.lower.draws import Draws
from lockstep.lower.numbers import NumberNode, scalar_of
from lockstep.lower.probe import TensorMeta, Written, require_plain
from lockstep.torch_private import Operator
from lockstep.trace import generators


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
    has_no_dropout = "dropout_p" in schema.positions(op) and not schema.argument(op, args, kwargs, "dropout_p")
    return schema.draws_random_numbers(op) and not has_no_dropout


class GraphRecorder(torch_private.DispatchMode):
    def __init__(self, builder: GraphBuilder) -> None:
        super().__init__()
        self.builder = builder
        self.stand_ins = builder.stand_ins
        self.draws = Draws()

    def __torch_dispatch__(self, op: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        match _classify(op):
            case _Kind.COMPUTE if pairs.involved(op, args):
                with self:
                    return pairs.compute(op, args, kwargs, self.stand_ins)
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
                return self.stand_ins.run_view(op, args, kwargs)
            case _Kind.COMPOSITE:
                with self:
                    return torch_private.run_composite(op, args, kwargs)
            case _Kind.OPENED:
                with self:
                    return torch_private.run_shared_kernel(op, args, kwargs)
            case _Kind.CONSTANT:
                require_plain(args[0].dtype, args[0].layout)
                return args[0] if self.stand_ins.knows(args[0]) else self.builder.constant(args[0])
            case _Kind.REFUSED:
                raise Unsupported(f"{op} is not compiled")

    def _operand(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            return self.stand_ins.view(part)
        kind = type(part)
        if kind is list or kind is tuple:
            return [self._operand(item) for item in part]
        if kind is torch.SymFloat or kind is torch.SymInt:
            return scalar_of(part) if isinstance(part.node, NumberNode) else self.stand_ins.size(part)
        if kind is torch.Generator:
            return generators.OWN  # a trace has no other
        return part

    def _record(self, op: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        operands = tuple(self._operand(args))
        named = {name: self._operand(part) for name, part in kwargs.items()}
        outcome = self.stand_ins.outcome(op, operands, named)
        written = schema.written_arguments(op, args, kwargs)
        for tensor, after in zip(written, outcome.written, strict=True):
            if self.stand_ins.shape(tensor.shape) != after.shape:
                if tensor.numel():  # eager keeps the storage if it can, and other tensors may share it
                    raise Unsupported(f"{op} resizes a tensor that is not empty")
                tensor.data = self.stand_ins.create(after.new_view())
                return self._record(op, args, kwargs)
        targets = [self.stand_ins.view(tensor) for tensor in written]
        updates = tuple(map(self.builder.updated, targets))
        results: list[View | None] = []

        def make(item: Any) -> Any:
            kind = type(item)
            if kind is TensorMeta:
                results.append(view := item.new_view())
                return self.stand_ins.create(view)
            results.append(None)
            return written[item.position] if kind is Written else item

        returned = mapped(outcome.returned, make)
        node = Op(op, operands, named, tuple(results), updates, self.builder.where)
        if _draws(op, args, kwargs) and (earlier := self.draws.earlier(node)):
            for old, new in zip((*earlier.results, *earlier.updates), (*results, *updates), strict=True):
                if new is not None:
                    self.builder.add(Op(torch.ops.aten.clone.default, (old,), {}, (new,), (), node.where))
        else:
            self.builder.add(node)
        for tensor, target, update in zip(written, targets, updates, strict=True):
            self.builder.write(self.stand_ins.memory(tensor), target, update)
        return returned
