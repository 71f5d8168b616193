"""Runs a trace's nodes in order. The `eager` backend does so on real tensors, and lowering on stand-ins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any

import torch

from lockstep.errors import Rerun
from lockstep.trace.ir import Arithmetic, Call, Check, Item, Mode, Node, NumberVar, Query, TensorVar, Trace, Var
from lockstep.trace.numbers import OPERATORS

AUTOCAST_DEVICES = ("cpu", "cuda")


def current_mode() -> Mode:
    autocast = tuple(
        (kind, torch.get_autocast_dtype(kind)) for kind in AUTOCAST_DEVICES if torch.is_autocast_enabled(kind)
    )
    return Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, torch.is_autocast_cache_enabled())


@contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    """Unlike `torch.autocast`, this leaves the weight cache alone: clearing it is a node of the trace."""
    with ExitStack() as undo:
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if mode.inference != torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(mode.inference))
        torch.set_grad_enabled(mode.grad)
        dtypes = dict(mode.autocast)
        for kind in AUTOCAST_DEVICES:
            undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, kind in dtypes)
        for kind, dtype in mode.autocast:
            undo.callback(torch.set_autocast_dtype, kind, torch.get_autocast_dtype(kind))
            torch.set_autocast_dtype(kind, dtype)
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(mode.autocast_cache)
        yield


class Replay:
    """One run of a trace. Subclasses change how a kind of node is carried out."""

    def __init__(self, trace: Trace, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        self.trace = trace
        self.values: dict[Var, Any] = dict(zip((*trace.tensors, *trace.numbers), (*tensors, *numbers), strict=True))
        self.checks_passed = 0
        for var, dtype in trace.grad_dtypes.items():  # a stand-in has to be told what a real input already has
            if self.values[var].is_leaf:
                self.values[var].grad_dtype = dtype

    def run(self) -> list[Any]:
        for mode, nodes in groupby(self.trace.nodes, lambda node: node.mode if isinstance(node, Call) else None):
            with ExitStack() if mode is None else in_mode(mode):
                for node in nodes:
                    self.step(node)
        return [self.values[var] for var in self.trace.outputs]

    def step(self, node: Node) -> None:
        match node:
            case Call():
                self.bind(node.result, self.call(node))
            case Item():
                self.values[node.result] = self.item(node)
            case Query():
                self.values[node.result] = self.query(node)
            case Arithmetic():
                self.values[node.result] = self.arithmetic(node)
            case Check():
                self.check(node)
                self.checks_passed += 1

    def call(self, node: Call) -> Any:
        return node.target(*self.resolve(node.args), **{k: self.resolve(v) for k, v in node.kwargs.items()})

    def item(self, node: Item) -> Any:
        return self.values[node.tensor].item()

    def query(self, node: Query) -> Any:
        tensor = self.values[node.tensor]
        if node.method == "is_contiguous" and node.args:
            return tensor.is_contiguous(memory_format=node.args[0])
        return getattr(tensor, node.method)(*node.args)

    def arithmetic(self, node: Arithmetic) -> Any:
        result = OPERATORS[node.op](*self.resolve(node.args))
        if type(result) is not type(node.result.example):
            raise Rerun(f"the arithmetic at {node.where} gave a {type(result).__name__} this time")
        return result

    def check(self, node: Check) -> None:
        if self.values[node.number] != node.number.example:
            raise Rerun(f"the branch at {node.where} went the other way", self.checks_passed)

    def resolve(self, template: Any) -> Any:
        """Replace the variables in `template` by their values."""
        kind = type(template)
        if kind is TensorVar or kind is NumberVar:
            return self.values[template]
        if kind is tuple or kind is list:
            return kind([self.resolve(part) for part in template])
        if kind is slice:
            return slice(*self.resolve((template.start, template.stop, template.step)))
        return template

    def bind(self, template: Any, value: Any) -> None:
        if isinstance(template, TensorVar):
            self.values[template] = value
        elif isinstance(template, tuple | list):
            for part, item in zip(template, value, strict=True):
                self.bind(part, item)
