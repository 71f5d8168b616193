"""Finds the backends that were written for torch.compile, and calls them as Dynamo would."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from lockstep import torch_private
from lockstep.program.foreign import ForeignBackend


class _Known(NamedTuple):
    module: str | None = None  # importing it registers the backend
    package: str | None = None
    trains: bool = True
    settings: Mapping[str, Any] = {}  # those that keep eager's results, and the order of its random draws


_TENSORRT = _Known("torch_tensorrt", "torch-tensorrt", trains=False)
_KNOWN = {
    "inductor": _Known(settings={"config_patches": {"fallback_random": True, "reorder_for_locality": False}}),
    "openvino": _Known("openvino", "openvino", False, {"options": {"config": {"INFERENCE_PRECISION_HINT": "f32"}}}),
    "tensorrt": _TENSORRT,
    "torch_tensorrt": _TENSORRT,
    "tvm": _Known("tvm", "apache-tvm", trains=False),
}


def installed_backend(name: str) -> ForeignBackend | None:
    known = _KNOWN.get(name, _Known())
    if known.module:
        try:
            importlib.import_module(known.module)
        except ModuleNotFoundError as error:
            raise ImportError(f"the backend {name!r} needs a package: pip install {known.package}") from error
    if name not in torch.compiler.list_backends(exclude_tags=()):
        return None
    compile_graph = functools.partial(torch_private.dynamo_backend(name), **known.settings)
    return ForeignBackend(name, functools.partial(_as_dynamo_would, compile_graph), known.trains)


def callable_backend(compile_graph: Callable[..., Any]) -> ForeignBackend:
    name = getattr(compile_graph, "__name__", type(compile_graph).__name__)
    return ForeignBackend(name, functools.partial(_as_dynamo_would, compile_graph))


def _as_dynamo_would(
    compile_graph: Callable[..., Any], module: torch.fx.GraphModule, examples: list[torch.Tensor]
) -> Callable[..., Any]:
    with torch_private.dynamo_context(module, examples):
        return compile_graph(module, examples)
