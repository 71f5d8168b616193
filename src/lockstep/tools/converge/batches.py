"""Cuts examples into batches of one shape, for training and for evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch

from lockstep.tools.converge.models import CAUSAL, CLASSIFY, Model
from lockstep.tools.data.examples import Examples
from lockstep.tools.usage import UsageError

Batch = dict[str, torch.Tensor]
IGNORED = -100
_HELD_OUT_SHARE = 0.1
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Batches:
    """Each function starts the same endless series again. They draw from their own generators, not the global one."""

    training: Callable[[], Iterator[Batch]]
    held_out: Callable[[], Iterator[Batch]]


def make_batches(examples: Examples, model: Model, rows: int, length: int, seed: int) -> Batches:
    if model.objective == CLASSIFY:
        ids, mask = _padded(model.words.encode(examples.texts, length), length, model.words.pad)
        columns = {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor(examples.labels)}
        order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed))
        training, held_out = _split(order)
        return Batches(lambda: _epochs(columns, training, rows, seed), lambda: _epochs(columns, held_out, rows, seed))

    tokens = torch.tensor(list(chain.from_iterable(model.words.encode(examples.texts, None))))
    if len(tokens) < 2:
        raise UsageError(f"{examples.source} has too little text to train on")
    training, held_out = _split(tokens)
    return Batches(
        lambda: _windows(training, model, rows, length, seed), lambda: _windows(held_out, model, rows, length, seed)
    )


def _split(items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    held_out = max(1, int(len(items) * _HELD_OUT_SHARE))
    return items[:-held_out], items[-held_out:]


def _padded(encoded: list[list[int]], length: int, pad: int) -> tuple[torch.Tensor, torch.Tensor]:
    ids = torch.tensor([row + [pad] * (length - len(row)) for row in encoded])
    lengths = torch.tensor([len(row) for row in encoded])
    return ids, (torch.arange(length) < lengths[:, None]).long()


def _epochs(columns: Batch, chosen: torch.Tensor, rows: int, seed: int) -> Iterator[Batch]:
    """A batch at the end of one epoch is filled from the next, so that its shape is the same."""
    generator = torch.Generator().manual_seed(seed)
    waiting = chosen[:0]
    while True:
        while len(waiting) < rows:
            waiting = torch.cat([waiting, chosen[torch.randperm(len(chosen), generator=generator)]])
        picked, waiting = waiting[:rows], waiting[rows:]
        yield {name: column[picked] for name, column in columns.items()}


def _windows(tokens: torch.Tensor, model: Model, rows: int, length: int, seed: int) -> Iterator[Batch]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        starts = torch.randint(len(tokens), (rows, 1), generator=generator)
        ids = tokens[(starts + torch.arange(length)) % len(tokens)]
        yield {"input_ids": ids, "labels": ids.clone()} if model.objective == CAUSAL else _hide(ids, model, generator)


def _hide(ids: torch.Tensor, model: Model, generator: torch.Generator) -> Batch:
    """BERT's recipe: predict 15% of the tokens, of which 80% are masked, 10% swapped and 10% left as they are."""
    assert model.words.mask is not None
    draw = torch.rand(ids.shape, generator=generator) / _MASKED_SHARE
    draw.view(-1)[draw.argmin()] = 0  # with nothing to predict, the mean loss would be NaN
    swapped = torch.randint(model.words.size, ids.shape, generator=generator)
    inputs = torch.where(draw < 0.8, model.words.mask, torch.where(draw < 0.9, swapped, ids))
    return {"input_ids": inputs, "labels": ids.masked_fill(draw >= 1, IGNORED)}
