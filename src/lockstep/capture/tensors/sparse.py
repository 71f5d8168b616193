"""Rules for bags of embeddings, for products with a sparse matrix, and for the parts of a sparse gradient."""

from __future__ import annotations

import operator
from typing import Any

import torch

from lockstep import properties, torch_private
from lockstep.capture.expressions import Apply, Attribute, Item
from lockstep.capture.pure import derive
from lockstep.capture.registry import Break, rule
from lockstep.capture.tensors.inputs import TENSORS
from lockstep.capture.tensors.operations import operation, record
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import shape_of
from lockstep.trace.sparse import sparse_product, sum_bags

with torch.inference_mode(False):
    _NOTHING = torch.zeros((), dtype=torch.bool, device="cpu")


@rule(torch.embedding_bag)
def _embedding_bag(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The public function drops all results but the first."""
    if kwargs or not rec.frames or rec.frames[-1].code.code is not torch.nn.functional.embedding_bag.__code__:
        return operation(rec, function, *args, **kwargs)
    return record(rec, sum_bags, *args), None, None, None


@rule(*(getattr(torch.Tensor, name) for name in properties.GIVES_SPARSE_PART.names))
def _part(rec: TensorRecording, method: Any, tensor: torch.Tensor) -> torch.Tensor:
    """The number of entries depends on the data, so only the program can answer a question about the sizes."""
    part = operation(rec, method, tensor)
    if rec.trace.knows(part):
        rec.trace.varying_tensors.add(rec.trace.variable(part))
    return part


@rule(torch.sparse_coo_tensor)
def _from_parts(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    if kwargs or len(args) != 3 or any(type(part) not in TENSORS for part in args[:2]):
        raise Break("sparse_coo_tensor() is given something other than two tensors and a size")
    return record(rec, function, *args)


@rule(
    torch.sparse.mm, torch.spmm, torch.mm, torch.matmul, torch.Tensor.mm, torch.Tensor.matmul, torch.Tensor.__matmul__
)
def _product(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The guards take a sparse matrix from outside apart, which makes each part one more input."""
    if kwargs or len(args) != 2 or not _is_fixed_product(rec, *args):
        return operation(rec, function, *args, **kwargs)
    matrix, dense = args
    ref, guards = rec.outside[id(matrix)], rec.guards
    for name in ("layout", "requires_grad"):
        guards.expect(Attribute(ref, name), getattr(matrix, name))
    guards.expect_equal(Apply(torch.Tensor.dense_dim, ref), 0)
    parts = guards.bind(Apply(_parts, ref))
    given = [guards.read(Item(parts, place), part) for place, part in enumerate(_parts(matrix))]
    derive(rec, operator.eq, shape_of(rec, given[0])[1], shape_of(rec, dense)[0])
    return record(rec, sparse_product, *given, dense, not matrix.is_sparse)


def _is_fixed_product(rec: TensorRecording, matrix: Any, dense: Any) -> bool:
    if type(matrix) not in TENSORS or matrix.layout not in (torch.sparse_coo, torch.sparse_csr):
        return False
    if id(matrix) not in rec.outside or matrix.requires_grad or not matrix.is_cpu or rec.thread.mode().autocast:
        return False
    if type(dense) not in TENSORS or not torch_private.is_ordinary(dense) or dense.dtype is not matrix.dtype:
        return False
    fits = dense.ndim == 2 and not matrix.dense_dim() and matrix.shape[1:] == dense.shape[:1]
    return fits and dense.dtype in (torch.float32, torch.float64)


def _parts(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The first has nothing but the matrix's shape, which can then vary as any input's does."""
    outline = _NOTHING.expand(matrix.shape)
    if not matrix.is_sparse:
        return outline, matrix.crow_indices(), matrix.col_indices(), matrix.values()
    indices, values = torch_private.sparse_parts(matrix)
    return outline, *indices, values
