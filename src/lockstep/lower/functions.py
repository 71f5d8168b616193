"""What lowering keeps of a custom Function whose backward comes after the trace, to make a real node for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from lockstep import torch_private
from lockstep.errors import Location, Unsupported
from lockstep.lower.history import Edge, edge_of
from lockstep.trace.ir import TensorType


@dataclass
class Application:
    """One call of `apply`, on stand-ins."""

    name: str
    where: Location
    arguments: list[Edge | bool]  # an edge for a tensor that requires grad, and otherwise whether it is a tensor
    outputs: list[TensorType | None] = field(default_factory=list)
    saved: list[torch.Tensor | None] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    materializes: bool = True

    @staticmethod
    def of(name: str, where: Location, args: tuple[Any, ...]) -> Application:
        tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
        edges = [tensor is not None and (not tensor.requires_grad or edge_of(tensor)) for tensor in tensors]
        return Application(name, where, edges)

    def note(self, attribute: str, value: Any) -> None:
        if self.outputs:  # this is a recomputation
            return
        if attribute == torch_private.SAVED:
            self.saved = list(value)
        elif attribute == torch_private.MATERIALIZES:
            self.materializes = value

    def current_versions(self) -> list[int]:
        return [torch_private.version_of(tensor) for tensor in self.saved if tensor is not None]

    def saved_tensors(self) -> list[torch.Tensor]:
        if self.current_versions() != self.versions:  # eager's backward raises
            raise Unsupported(f"a tensor that {self.name} saved is written in place afterwards", self.where)
        return [tensor for tensor in self.saved if tensor is not None]
