"""Lowering takes no memory for the parts of an input that the step never reads."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lockstep
from lockstep.graph.layout import new_dense
from lockstep.lower.probe import Probe

LOOKUPS = {
    "index": lambda table, rows: table[rows].sum(0),
    "index_select": lambda table, rows: table.index_select(0, rows).sum(0),
    "gather": lambda table, rows: table.view(-1).gather(0, rows * 1024),
}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports and resets the peak")
@pytest.mark.parametrize("name", LOOKUPS)
def test_reading_a_few_rows_of_a_file_larger_than_memory(name, tmp_path):
    table = torch.from_numpy(np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(1 << 26, 1024)))
    table[:8] = torch.randn(8, 1024)
    compiled = lockstep.compile(LOOKUPS[name], fullgraph=True)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_megabytes()
    for count in (4, 4, 5, 6):
        torch.testing.assert_close(compiled(table, torch.arange(count)), LOOKUPS[name](table, torch.arange(count)))
    assert lockstep.stats(compiled).compiled and peak_megabytes() - before < 700


def test_pivots_are_probed_with_valid_ones():
    """On a GPU, a pivot of zero is an index out of bounds, which ends the process's use of the device."""
    matrix, pivots = new_dense(torch.float32, (3, 3)), new_dense(torch.int32, (3,))
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.linalg_lu_solve.default:
                seen.append(args[1].tolist())
            return op(*args, **kwargs or {})

    with Watch():
        Probe().outcome(torch.ops.aten.linalg_lu_solve.default, (matrix, pivots, matrix), {})
    assert seen == [[1, 1, 1]]
