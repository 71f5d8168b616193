"""Follows the random stream while lowering, so that a trace can go back in it, as checkpointing does.

A program never moves the generator back. A draw that is made again takes the earlier one's result, which for a dropout
mask is kept as bits.
"""

from __future__ import annotations

from lockstep import properties
from lockstep.errors import Location, Unsupported
from lockstep.graph.ir import CPU, Op
from lockstep.lower.probe import signature_of


class Draws:
    def __init__(self) -> None:
        self._made: list[Op] = []
        self.position = 0  # stands for the generator's state: the number of draws that lead to it
        self._moved_at: Location | None = None

    def seek(self, position: int, where: Location) -> None:
        self.position, self._moved_at = position, where

    def earlier(self, draw: Op) -> Op | None:
        """Move past a draw, and return the one that was made at this point of the stream before, if any."""
        self.position += 1
        if self.position > len(self._made):
            self._made.append(draw)
            return None
        earlier = self._made[self.position - 1]
        # `torch.set_rng_state` leaves a GPU's generator where it is.
        on_cpu = all(view.value.device == CPU for view in (*draw.results, *draw.updates) if view)
        if not on_cpu or draw.op not in properties.DRAWS_WITHOUT_READING or _signature(earlier) != _signature(draw):
            raise Unsupported("it sets the random state back, and then draws something that it can't have kept")
        return earlier

    def require_at_end(self) -> None:
        if self.position != len(self._made):
            raise Unsupported("it leaves the random state set back", self._moved_at)


def _signature(draw: Op) -> object:
    return draw.op, signature_of(draw.args), signature_of(tuple(draw.kwargs.items()))
