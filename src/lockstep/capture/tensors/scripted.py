"""Functions under `torch.jit.script`. The Python that they were compiled from is interpreted in their place."""

from __future__ import annotations

import warnings
from types import FunctionType
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.contents import items_of
from lockstep.capture.pure import derive
from lockstep.capture.registry import Break, rule, type_rule
from lockstep.capture.tensors import prelude
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.recording import TensorRecording

_LIST_OPERATORS = "eq ne add add_ append extend insert pop remove reverse sort copy _set_item Delete"
_FLOATS_FROM_INTEGERS = ("aten::pow", "aten::round", "prim::max", "prim::min")  # where Python can give an integer
_EXACT_TYPES = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str, "NoneType": type(None)}


@type_rule(*filter(None, [getattr(torch.jit, "ScriptFunction", None)]))  # PyTorch is removing TorchScript
def _call_scripted(rec: TensorRecording, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
    if rec.frames and rec.frames[-1].code.code is prelude.as_script.__code__:
        raise Break(f"the TorchScript function {scripted.name}() raises an exception when it runs as Python")
    rec.guards.fix(scripted)
    source, schema = torch_private.source_of_script(scripted), scripted.schema
    graph = scripted.inlined_graph
    if (
        source is None
        or _differs_from_python(graph)
        or _is_out_of_date(graph, source)
        or rec.thread.mode().autocast
        or rec.modes.stack
    ):
        raise Break(f"the TorchScript function {scripted.name}() could act otherwise than its Python source here")
    kinds = {each.name: each.type for each in schema.arguments}
    if len(args) > len(kinds) or not kinds.keys() >= kwargs.keys() or not _is_returned_alike(schema.returns[0].type):
        raise Break(f"the arguments or the result of the TorchScript function {scripted.name}() can't be followed")
    args = tuple([_converted(rec, arg, kind) for arg, kind in zip(args, kinds.values(), strict=False)])
    kwargs = {name: _converted(rec, arg, kinds[name]) for name, arg in kwargs.items()}
    return rec.call(prelude.as_script, (scripted, rec.guards.fixed(source), args, kwargs))


def _differs_from_python(graph: Any) -> bool:
    """A traced graph has no branches left. In a scripted one a shape is a list, which shows in some operators."""
    nodes = [node for name in _LIST_OPERATORS.split() for node in graph.findAllNodes(f"aten::{name}")]
    on_shapes = any(str(node.inputsAt(0).type()) == "List[int]" for node in nodes)
    on_numbers = any(
        str(node.output().type()) in ("float", "number")
        and (name == "aten::round" or any(str(each.type()) == "int" for each in node.inputs()))
        and (name != "aten::pow" or str(node.inputsAt(0).type()) == "int")
        for name in _FLOATS_FROM_INTEGERS
        for node in graph.findAllNodes(name)
    )
    return on_shapes or on_numbers or "strides=" in str(graph) or graph.findNode("prim::PythonOp") is not None


def _is_out_of_date(graph: Any, source: Any) -> bool:
    """TorchScript fixed the globals that the function reads, so compile a copy with their present values."""
    copy = FunctionType(source.__code__, source.__globals__, None, source.__defaults__, source.__closure__)
    copy.__annotations__, copy.__kwdefaults__ = source.__annotations__, source.__kwdefaults__
    with warnings.catch_warnings(action="ignore"):
        try:
            return _contents(torch.jit.script(copy).inlined_graph) != _contents(graph)
        except Exception:  # a name that it needs is gone
            return True


def _contents(block: Any) -> list[Any]:
    return [
        (node.kind(), node.kind() == "prim::Constant" and _constant(node), *map(_contents, node.blocks()))
        for node in block.nodes()
    ]


def _constant(node: Any) -> str | None:
    return repr(node.output().toIValue()) if node.hasAttribute("value") else None


def _converted(rec: TensorRecording, value: Any, kind: Any) -> Any:
    """An argument as TorchScript receives it. A list, for one, is a copy."""
    name, inner = kind.kind(), kind.containedTypes()
    if type(value) is _EXACT_TYPES.get(name) or (name == "TensorType" and type(value) in TENSORS):
        return value
    if name == "OptionalType":
        return None if value is None else _converted(rec, value, inner[0])
    if name == "FloatType" and type(value) is int:
        return derive(rec, float, value)
    if name == "ListType" and type(value) in (list, tuple, torch.Size):
        return [_converted(rec, item, inner[0]) for item in items_of(rec, value)]
    if name == "TupleType" and type(value) is tuple and len(value) == len(inner) and str(kind).startswith("Tuple"):
        return tuple([_converted(rec, *pair) for pair in zip(items_of(rec, value), inner, strict=True)])
    raise Break(f"a TorchScript function is passed a {type(value).__name__} as its {kind}")


def _is_returned_alike(kind: Any) -> bool:
    """Python's own result could be a `torch.Size` where TorchScript gives a list, or an `int` for a `float`."""
    if kind.kind() in ("OptionalType", "TupleType", "ListType"):
        return all(map(_is_returned_alike, kind.containedTypes())) and "NamedTuple" not in str(kind)
    return kind.kind() in ("TensorType", "NoneType")


@rule(torch.jit.is_scripting)
def _is_scripting(rec: TensorRecording, _: Any) -> bool:
    """Torch's own functions compute the same either way, but only TorchScript can run their other branch."""
    inside = any(frame.code.code is prelude.as_script.__code__ for frame in rec.frames)
    return inside and not rec.frames[-1].code.module.startswith("torch.")
