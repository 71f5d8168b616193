"""Prints a trace as Python-like text."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep.trace.ir import (
    Arithmetic,
    Call,
    Callback,
    Check,
    Handle,
    Item,
    Mode,
    Node,
    NumberVar,
    Query,
    TensorVar,
    Trace,
)


def format_trace(trace: Trace) -> str:
    lines = [f"input {_typed(var)}" for var in (*trace.tensors, *trace.numbers)]
    lines += [f"given {_show(leaf)}.grad is {_show(grad)}" for leaf, grad in trace.grads.items()]
    lines += [f"dims {list(dims)} of {_show(var)} vary" for var, dims in trace.varying.items()]
    lines += _format_nodes(trace.nodes, Mode(grad=True))
    return "\n".join([*lines, f"return {', '.join(map(_show, trace.outputs))}".rstrip()])


def _format_nodes(nodes: Sequence[Node], mode: Mode) -> Iterator[str]:
    where = None
    for node in nodes:
        if isinstance(node, Call) and node.mode != mode:
            mode = node.mode
            yield f"mode {_format_mode(mode)}"
        comment = "" if node.where == where else f"  # {os.path.basename(node.where.file)}:{node.where.line}"
        where = node.where
        yield _format_node(node) + comment
        for region in node.regions if isinstance(node, Call) else ():
            yield f"  {_show(region.callback)}({', '.join(map(_typed, region.parameters))}):"
            yield from (f"    {line}" for line in _format_nodes(region.nodes, mode))
            yield "    stop" if region.stopped else f"    return {_show(region.result)}"


def _format_node(node: Node) -> str:
    match node:
        case Call():
            args = [*map(_show, node.args), *(f"{name}={_show(value)}" for name, value in node.kwargs.items())]
            call = f"{node.target.__name__}({', '.join(args)})"
            return call if node.result is None else f"{_typed(node.result)} = {call}"
        case Item():
            return f"{_typed(node.result)} = {_show(node.tensor)}.item()" + (
                f" <= {_show(node.bound)}" if node.bound else ""
            )
        case Query():
            return f"{_typed(node.result)} = {_show(node.tensor)}.{node.method}({', '.join(map(_show, node.args))})"
        case Arithmetic():
            return f"{_typed(node.result)} = {node.op}({', '.join(map(_show, node.args))})"
        case Check():
            return f"check {_show(node.number)} == {node.number.example!r}"


def _format_mode(mode: Mode) -> str:
    parts = ["inference" if mode.inference else "grad" if mode.grad else "no_grad"]
    return ", ".join(parts + [f"autocast({device}, {dtype})" for device, dtype in mode.autocast])


def _typed(var: Any) -> str:
    if isinstance(var, NumberVar):
        return f"{_show(var)}: {type(var.example).__name__}"
    if not isinstance(var, TensorVar):
        return _show(var)
    dtype = str(var.type.dtype).removeprefix("torch.")
    return f"{_show(var)}: {dtype}{list(var.type.shape)}{' grad' if var.type.requires_grad else ''}"


def _show(template: Any) -> str:
    match template:
        case TensorVar():
            return f"t{template.id}"
        case NumberVar():
            return f"n{template.id}"
        case Handle():
            return f"h{template.id}"
        case Callback():
            return f"callback{template.id}"
        case list():
            return f"[{', '.join(map(_show, template))}]"
        case tuple():
            return f"({', '.join(map(_show, template))}{',' if len(template) == 1 else ''})"
        case slice():
            return ":".join(
                "" if part is None else _show(part) for part in (template.start, template.stop, template.step)
            )
    return repr(template)
