"""The sparse tensors that a trace can hold, and targets of `Call` nodes for sums over ragged sets of rows."""

from __future__ import annotations

from typing import Any

import torch


def has_sparse_rows(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a list of rows with their numbers, as an embedding's gradient is."""
    return tensor.is_sparse and tensor.is_cpu and tensor.sparse_dim() == 1 and not tensor.requires_grad


def sum_bags(*args: Any) -> torch.Tensor:
    """`torch.embedding_bag`, without the results that only its own backward reads."""
    return torch.embedding_bag(*args)[0]


def sparse_product(
    outline: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    values: torch.Tensor,
    dense: torch.Tensor,
    compressed: bool,
) -> torch.Tensor:
    """A sparse matrix of `outline`'s shape times a dense one. If `compressed`, `rows` has the start of each row."""
    shape = outline.shape
    if compressed:
        return torch.sparse.mm(torch.sparse_csr_tensor(rows, columns, values, shape, check_invariants=False), dense)
    matrix = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, check_invariants=False)
    return torch.sparse.mm(matrix, dense)
