"""Dropout draws eager's masks, and leaves eager's offset."""

import numpy as np
import pytest
import torch
from gpu import aten_dropout
from operators.against_eager import agree, with_backward
from torch.nn import functional as F

from lockstep.kernels.triton import philox
from lockstep.program.gpu import device as devices
from lockstep.program.gpu.pipeline import draws_eagers_masks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_model_gives_philoxs_published_answers(counter, key, expected):
    assert list(aten_dropout.philox(np.uint64(counter), np.uint64(key))) == expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_comparison_at_start_up_passes(device, dtype):
    assert draws_eagers_masks.__wrapped__(devices.find(torch.empty(0, device=device).device), dtype)


@pytest.mark.parametrize("keep", [0.9, 0.5, 1e-12, 1 - 1e-12])
def test_the_threshold_is_the_first_word_that_is_dropped(keep):
    for compared_in, limit in ((torch.float32, np.float32(keep)), (torch.float64, np.float64(keep))):
        first = philox.threshold(keep, compared_in)
        below, at = (np.float32(word) * np.float32(2**-32) + np.float32(2**-33) for word in (first - 1, first))
        assert below < limit <= at


VIEWS = {
    "whole": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "misaligned": lambda x: x.flatten()[2:-2],
    "odd": lambda x: x.flatten()[:-1],
    "with gaps": lambda x: x[:, ::2],
}


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_masks_of_every_layout_are_drawn_in_a_kernel(device, dtype):
    def dropped(x):
        return [F.dropout(view(x * 2), 0.3) for view in VIEWS.values()]

    x = torch.randn(6, 8, 50, dtype=dtype, device=device)
    agree(dropped, x, exactly=dtype is torch.bfloat16)


def test_backward_reads_the_forwards_mask(device):
    agree(with_backward(lambda x: F.dropout(x.sin(), 0.4)), torch.randn(70, 33, device=device, requires_grad=True))


def test_masks_and_library_draws_share_one_stream(device):
    def mixed(x):
        return F.dropout(x * 2, 0.5), F.dropout(x, 0.5), F.dropout(x * 3, 0.5), F.dropout(x * 4, 0.5)

    agree(mixed, torch.ones(3000, device=device), library_calls=1, exactly=True)


def test_a_build_with_other_masks_calls_aten(device, monkeypatch):
    monkeypatch.setattr(philox, "threshold", lambda *args: 0)
    monkeypatch.setattr("lockstep.program.gpu.pipeline.draws_eagers_masks", draws_eagers_masks.__wrapped__)
    agree(lambda x: F.dropout(x * 2, 0.5), torch.ones(100, device=device), library_calls=1)
