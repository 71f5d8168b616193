import re
import sys
from pathlib import Path

import pytest
import torch

import lockstep
from lockstep.native import jit


def resident_llvm_kb():
    sizes = re.findall(r"libllvmlite\.so\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    assert sizes
    return sum(map(int, sizes))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked to drop pages")
@pytest.mark.parametrize("backward_outside", [False, True])
def test_llvm_leaves_the_process_after_compiling_and_still_works(backward_outside, monkeypatch):
    def resident_after(factor):
        x = torch.randn(7, 33, requires_grad=backward_outside)
        compiled = lockstep.compile(lambda x: (x * factor).exp().sum(1))
        for _ in range(2):
            torch.testing.assert_close(result := compiled(x), (x * factor).exp().sum(1))
            if backward_outside:
                result.sum().backward()
        assert lockstep.stats(compiled).kernels
        return resident_llvm_kb()

    with monkeypatch.context() as patch:
        patch.setattr(jit, "release_pages", lambda: None)
        kept = resident_after(0.731 + backward_outside)
    assert resident_after(0.732 + backward_outside) < kept / 2
