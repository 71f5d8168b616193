"""Runs a compiled forward again in eager, for a backward that compiled code can't do, such as `create_graph=True`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from lockstep import torch_private
from lockstep.graph import randomness
from lockstep.lower import history
from lockstep.lower.history import Edge, Piece
from lockstep.lower.pending import PendingBackward
from lockstep.trace.ir import Number, Trace


class RepeatableCall:
    """`before` has, as flat tensors, what the inputs that the forward wrote held until then."""

    def __init__(
        self,
        trace: Trace,
        pending: PendingBackward,
        tensors: Sequence[torch.Tensor],
        before: Mapping[int, torch.Tensor],
        numbers: Sequence[Number],
        random_state: randomness.State | None,
    ) -> None:
        self.trace = trace
        self.pending = pending
        self.tensors = list(tensors)
        self.before = before
        self.numbers = list(numbers)
        self.random_state = random_state
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        kept = [tensor for position, tensor in enumerate(self.tensors) if position not in self.before]
        return [torch_private.version_of(tensor) for tensor in kept if not tensor.is_inference()]

    def backward(self, piece: Piece, tangents: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        if self.trace.grads or self._versions() != self.versions:
            cause = "it also uses `.grad`" if self.trace.grads else "one of its inputs has since been modified in place"
            raise RuntimeError(
                f"This backward has to repeat a compiled forward in eager, and can't, because {cause}. "
                "Run that forward under lockstep.disable."
            )
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), randomness.preserved():
            randomness.restore(self.random_state)
            tensors = [self._as_it_was(position) for position in range(len(self.tensors))]
            leaves = {edge: history.edge_of(tensors[position]) for edge, position in self.pending.leaves.items()}
            replay = history.LoggingReplay(self.trace, tensors, self.numbers)
            replay.run()

        def real(edge: Edge) -> Edge:
            return leaves.get(edge) or replay.edges[self.pending.names[edge]]

        repeated = Piece(tuple(map(real, piece.inputs)), tuple(map(real, piece.outputs)))
        return history.backward_through(repeated, tangents, create_graph)

    def _as_it_was(self, position: int) -> torch.Tensor:
        """An input with an edge of its own, so that gradients can stop at it, and its own memory if it is written."""
        tensor = self.tensors[position]
        if position not in self.before:
            return tensor.view_as(tensor)
        copy = tensor.clone()
        copy.data.copy_(self.before[position].as_strided(tensor.shape, tensor.stride()))
        return copy
