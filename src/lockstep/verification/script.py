"""Writes a case as a script that needs neither the user's code nor their model."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from lockstep.trace import tensor_state
from lockstep.trace.ir import Arithmetic, Call, Check, Item, Mode, Node, NumberVar, Query, TensorVar, Trace
from lockstep.trace.numbers import OPERATORS
from lockstep.verification.cases import Case

_SCRIPT = '''\
"""Lockstep's {backend} backend differs from eager on this step. inputs.pt holds values from the run that showed it."""

{imports}

import torch

import lockstep


def step({parameters}):
{body}


[{parameters}] = torch.load(pathlib.Path(__file__).with_name("inputs.pt"))
{grads}lockstep.verify(lockstep.compile(step, backend={backend!r}{options}), {parameters})
'''


def write(case: Case, backend: str) -> Path:
    trace, printer = case.trace, _Printer()
    body = "\n".join(f"    {line}" for line in printer.body(trace))
    text = _SCRIPT.format(
        backend=backend,
        imports="\n".join(f"import {module}" for module in sorted(printer.modules) if not module.startswith("torch")),
        parameters=", ".join(map(printer.expression, (*trace.tensors, *trace.numbers))) or "_",
        body=body,
        options=", dynamic=True" if trace.varying else "",
        grads="".join(f"t{var.id}.grad = t{grad.id}\n" for var, grad in trace.grads.items() if grad is not None),
    )
    folder = Path(tempfile.mkdtemp(prefix="lockstep-mismatch-"))
    torch.save([*case.tensors, *case.numbers] or [None], folder / "inputs.pt")
    (folder / "reproduce.py").write_text(text, encoding="utf-8")
    return folder / "reproduce.py"


class _Printer:
    def __init__(self) -> None:
        self.modules = {"pathlib"}

    def body(self, trace: Trace) -> Iterator[str]:
        for mode, nodes in groupby(trace.nodes, lambda node: node.mode if isinstance(node, Call) else None):
            contexts = [] if mode is None else _contexts(mode)
            if contexts:
                yield f"with {', '.join(contexts)}:"
            for node in nodes:
                place = f"{Path(node.where.file).name}:{node.where.line}"
                yield f"{'    ' * bool(contexts)}{self._statement(node)}  # {place}"
        yield f"return {self.expression(list(trace.outputs))}"

    def expression(self, template: Any) -> str:
        match template:
            case TensorVar():
                return f"t{template.id}"
            case NumberVar():
                return f"n{template.id}"
            case list():
                return f"[{', '.join(map(self.expression, template))}]"
            case tuple():
                return f"({', '.join(map(self.expression, template))}{',' * (len(template) == 1)})"
            case slice():
                return f"slice{self.expression((template.start, template.stop, template.step))}"
            case torch.device():
                return f"torch.device({str(template)!r})"
            case float() if not math.isfinite(template):
                return f"float({str(template)!r})"
        return repr(template)

    def _statement(self, node: Node) -> str:
        match node:
            case Item():
                return f"n{node.result.id} = t{node.tensor.id}.item()"
            case Query():
                keyword = "memory_format=" if node.method == "is_contiguous" else ""
                args = [keyword + self.expression(arg) for arg in node.args]
                return f"n{node.result.id} = t{node.tensor.id}.{node.method}({', '.join(args)})"
            case Arithmetic():
                return f"n{node.result.id} = {self._name(OPERATORS[node.op])}{self.expression(node.args)}"
            case Check():
                return f"pass  # the step went on because n{node.number.id} was {node.number.example!r}"
        args = [self.expression(arg) for arg in node.args]
        if node.target is tensor_state.set_grad:
            return f"{args[0]}.grad = {args[1]}"
        if node.target is tensor_state.get_attribute:
            call = f"{args[0]}.{node.args[1]}"
        else:
            args += [f"{name}={self.expression(arg)}" for name, arg in node.kwargs.items()]
            call = f"{self._name(node.target)}({', '.join(args)})"
        return call if node.result is None else f"{_pattern(node.result)} = {call}"

    def _name(self, target: Callable[..., Any]) -> str:
        if name := torch.overrides.resolve_name(target):
            return name
        for prefix, home in (("torch", torch), ("torch.Tensor", torch.Tensor)):
            if getattr(home, target.__name__, None) is target:
                return f"{prefix}.{target.__name__}"
        module = target.__module__.replace("_operator", "operator")
        self.modules.add(module)
        return f"{module}.{target.__name__}"


def _pattern(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"[{', '.join(map(_pattern, result))}]"
    return f"t{result.id}" if isinstance(result, TensorVar) else "_"


def _contexts(mode: Mode) -> list[str]:
    grad = ["torch.inference_mode()"] if mode.inference else [] if mode.grad else ["torch.no_grad()"]
    return grad + [f"torch.autocast({kind!r}, {dtype})" for kind, dtype in mode.autocast]
