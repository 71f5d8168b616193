"""Makes the real autograd node of a custom Function whose forward is compiled, and whose backward comes later."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lockstep import torch_private
from lockstep.lower.history import Edge, Piece, edge_of
from lockstep.lower.pending import PendingBackward
from lockstep.trace import callbacks
from lockstep.trace.ir import TensorType

with torch.inference_mode(False):
    _CONSTANT = torch.empty(0, device="cpu")  # in the place of an argument that is a tensor and needs no gradient


class PythonPiece:
    """The node takes one more argument than the Function does, which carries what its forward needs."""

    def __init__(self, pending: PendingBackward, piece: Piece) -> None:
        self.piece, self._node = piece, piece.outputs[0][0]
        application = self._application = pending.functions[self._node]
        positions = {id(output): position for position, output in enumerate(pending.outputs)}
        self._results = pending.results
        self._contexts = [position for position, output in enumerate(pending.outputs) if output is self._node]
        self._saved = [
            None if tensor is None else edge_of(tensor) if tensor.grad_fn else positions[id(tensor)]
            for tensor in application.saved
        ]
        self._function = _function_named(application.name)

    def apply(
        self, carrier: Callable[[Edge], torch.Tensor], results: list[Any], placeholder: Callable[[TensorType], Any]
    ) -> list[torch.Tensor]:
        """Returns a carrier for each of the piece's outputs, and puts the `ctx` in its places among `results`."""
        application, node = self._application, self._node
        outputs = [
            results[self._results[node, n]].detach() if (node, n) in self._results else kind and placeholder(kind)
            for n, kind in enumerate(application.outputs)
        ]
        saved = []
        for source in self._saved:
            if type(source) is tuple:
                saved.append(outputs[source[1]] if source[0] is node else carrier(source))
            else:
                saved.append(None if source is None else results[source])  # type: ignore[index]
        constant = [
            each for each, kind in zip(outputs, application.outputs, strict=True) if kind and not kind.requires_grad
        ]
        args = [
            carrier(edge) if edge in self.piece.inputs else _CONSTANT if edge else None
            for edge in application.arguments
        ]
        made = self._function.apply(*args, (outputs, saved, constant, application.materializes))
        carriers = [made[number] for _, number in self.piece.outputs]
        for position in self._contexts:
            results[position] = carriers[0].grad_fn
        return carriers


@cache
def _function_named(name: str) -> Any:
    """Guards test the class of a `ctx`, so with one for each name, a Function's uses share a compiled backward."""
    function = callbacks.function_class(name, [("forward", _forward)])
    function.backward = staticmethod(_backward)
    torch_private.offer_no_grad_buffers(function)  # they would be for the extra argument too
    return function


def _forward(ctx: Any, *args: Any) -> tuple[Any, ...]:
    outputs, saved, constant, materializes = args[-1]
    ctx.needs_input_grad = ctx.needs_input_grad[:-1]
    ctx.save_for_backward(*saved)
    ctx.mark_non_differentiable(*constant)
    ctx.set_materialize_grads(materializes)
    return tuple(outputs)


def _backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    result = getattr(ctx, callbacks.LATER_BACKWARD)(ctx, *grads)
    return *(result if isinstance(result, tuple) else (result,)), None
