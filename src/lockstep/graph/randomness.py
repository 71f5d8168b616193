"""Saves and restores the default generators, the GPUs' included, and carries attention's seeds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lockstep.graph import schema
from lockstep.torch_private import Operator

State = list[tuple[torch.Generator, torch.Tensor]]

_seeds_came_on_host = False


def generators() -> list[torch.Generator]:
    """There are none for GPUs until CUDA has been started."""
    return [torch.default_generator, *torch.cuda.default_generators]


def save() -> State:
    return [(generator, generator.get_state()) for generator in generators()]


def restore(state: State | None) -> None:
    for generator, saved in state or ():
        generator.set_state(saved)


@contextmanager
def preserved() -> Iterator[None]:
    state = save()
    try:
        yield
    finally:
        restore(state)


def call_with_seeds(op: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Keeps attention's dropout seeds on the GPU, since a forward may be captured when its backward isn't."""
    global _seeds_came_on_host
    capturing = args[0].is_cuda and torch.cuda.is_current_stream_capturing()
    if "philox_seed" in schema.positions(op):
        if _seeds_came_on_host and not capturing and schema.argument(op, args, kwargs, "dropout_p"):
            for name in ("philox_seed", "philox_offset"):
                args[schema.positions(op)[name]] = args[schema.positions(op)[name]].cpu()
        return op(*args, **kwargs)
    returned = list(op(*args, **kwargs))
    for position in (2, 3):
        if (seed := returned[position]).device != args[0].device:
            _seeds_came_on_host |= bool(schema.argument(op, args, kwargs, "dropout_p"))
            returned[position] = seed.new_full((), seed.item(), device=args[0].device)
    return tuple(returned)
