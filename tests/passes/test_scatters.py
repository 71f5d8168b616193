import torch
from operators.against_eager import agree, with_backward
from torch.nn import functional as F


def test_a_tied_embedding_adds_its_rows_to_the_dense_gradient():
    def tied(table, ids):
        return F.linear(F.embedding(ids, table), table)

    def untied(table, other, ids):
        return F.linear(F.embedding(ids, table), other)

    table, ids = torch.randn(50, 8, requires_grad=True), torch.tensor([3, 7, 3, 49, 0])
    with_zeros = agree(with_backward(untied), table, table.detach().clone().requires_grad_(), ids, library_calls=3)
    agree(with_backward(tied), table, ids, kernels=with_zeros.kernels - 1, library_calls=3)


def test_writes_to_parts_of_a_tensor_do_not_copy_it():
    def fill(x, rows):
        y = x.exp()
        for row in range(4):
            y[2 * row] = rows[row]
        return y

    agree(fill, torch.randn(8, 20), torch.randn(4, 20), kernels=5)


def test_a_base_that_is_still_needed_is_copied():
    def shift(x):
        y = x.exp()
        before = y.sum(0)
        y[1:] = y[:-1].clone()
        return y, before

    agree(shift, torch.randn(8, 20))


def test_small_terms_are_summed_before_they_meet_a_large_one():
    def count(totals, hits):
        return totals * 0.999 + torch.zeros_like(totals).index_add(0, hits, torch.ones(hits.shape))

    agree(count, torch.full((4,), 2e7), torch.zeros(100_000, dtype=torch.int64))
