"""Sums over ragged sets of rows, written as a lookup and a scatter. Those fuse, and autograd gives their backward."""

from __future__ import annotations

import torch

from lockstep import torch_private
from lockstep.lower import sparse

_SUM, _MEAN, _MAX = range(3)


def sum_bags(
    table: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool,
    mode: int,
    sparse_grad: bool,
    weights: torch.Tensor | None,
    has_end: bool,
    padding: int | None,
) -> torch.Tensor:
    suits = table.is_cpu and table.dtype in (torch.float32, torch.float64) and ids.ndim == 1
    suits = suits and (mode == _MAX or _gains_by_fusing(table, ids, offsets, weights))
    count = offsets.shape[0] - int(has_end)
    if not suits or by_frequency or ids.shape[0] == 0 or count == 0:
        options = by_frequency, mode, sparse_grad, weights, has_end, padding
        return torch.embedding_bag(table, ids, offsets, *options)[0]
    ids, bags = ids.long(), _owners(offsets, ids.shape[0], has_end)
    padding = -1 if padding is None else padding % table.shape[0]
    counted = (ids != padding).unsqueeze(1)
    if mode == _MAX:
        return _largest(table, ids, bags, counted, count)

    def without_padding(rows: torch.Tensor) -> torch.Tensor:
        return rows if padding < 0 else torch.where(counted, rows, 0)

    rows = without_padding(sparse.embedding(table, ids, padding, False, sparse_grad))
    totals = _add_rows(rows if weights is None else rows * without_padding(weights.unsqueeze(1)), bags, count)
    return totals / _add_rows(counted.long(), bags, count).clamp_min(1) if mode == _MEAN else totals


def _largest(
    table: torch.Tensor, ids: torch.Tensor, bags: torch.Tensor, counted: torch.Tensor, count: int
) -> torch.Tensor:
    """The first of equal elements gets the whole gradient. What a NaN does depends on its place, so eager decides."""
    rows, length = torch.embedding(table.detach(), ids), ids.shape[0]
    torch_private.assert_later((rows == rows).all())
    shape, owners = (count, table.shape[1]), bags.unsqueeze(1).expand(rows.shape)
    tops = rows.new_full(shape, -torch.inf).scatter_reduce(0, owners, rows.where(counted, -torch.inf), "amax")
    places = torch.arange(length, device=ids.device).unsqueeze(1)
    candidates = torch.where(counted & (rows == tops.index_select(0, bags)), places - length, 0)
    firsts = ids.new_zeros(shape).scatter_reduce(0, owners, candidates, "amin")  # from the end, or 0 for none
    return torch.where(firsts < 0, table.gather(0, ids[firsts]), 0)


def sparse_product(
    outline: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    values: torch.Tensor,
    dense: torch.Tensor,
    compressed: bool,
) -> torch.Tensor:
    if compressed and not _gains_by_fusing(dense, rows, columns):
        return torch.embedding_bag(dense.contiguous(), columns, rows, False, _SUM, False, values, True)[0]
    rows = _owners(rows, columns.shape[0], has_end=True) if compressed else rows
    return _add_rows(dense.index_select(0, columns) * values.unsqueeze(1), rows, outline.shape[0])


def _gains_by_fusing(*operands: torch.Tensor | None) -> bool:
    """PyTorch's `embedding_bag` can use all threads. But its backward is slow, and lowering it needs exact sizes."""
    tensors = [each for each in operands if each is not None]
    varies = any(isinstance(size, torch.SymInt) for tensor in tensors for size in tensor.shape)
    return varies or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def _owners(starts: torch.Tensor, length: int, has_end: bool) -> torch.Tensor:
    """The set that each of `length` items is in. Eager decides what malformed starts mean."""
    starts = starts.long().contiguous()
    torch_private.assert_later((starts[0] == 0) & (starts[-1] == length if has_end else starts[-1] <= length))
    torch_private.assert_later((starts[:-1] <= starts[1:]).all())
    return torch.searchsorted(starts, torch.arange(length, device=starts.device), right=True) - 1


def _add_rows(rows: torch.Tensor, owners: torch.Tensor, count: int) -> torch.Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add(0, owners, rows)
