"""The plugin and the whole models of `make sweep-arm`, which runs on an ARM processor or under `on_arm.py`."""

import platform
from collections import defaultdict
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch
from sweeps import models

from lockstep.native import jit, symbols

IN_FULL = ("sweeps/arm.py", "kernels/*", "native/*", "test_special_values.py")  # whatever `--cases` says


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run so many cases of each test, evenly spaced, and not all of them")
    parser.addoption("--mach-o", action="store_true", help="generate, link and run code in macOS's format")


def pytest_configure(config):
    if platform.machine() not in ("aarch64", "arm64"):
        raise pytest.UsageError(f"this sweep is for ARM, and this Python is for {platform.machine()}")
    if config.getoption("mach_o") and platform.system() != "Darwin":
        use_mach_o()


class MachOBuilder(llvm.JITLibraryBuilder):
    """Adds the underscore that starts a symbol's name in Mach-O, which LLVM does itself on macOS."""

    def import_symbol(self, name, address):
        return super().import_symbol(f"_{name}", address)

    def export_symbol(self, name):
        return super().export_symbol(f"_{name}")

    def add_current_process(self):
        """Only what LLVM calls in the C library, so that a call to one of the compiler's own helpers fails to link."""
        for name in ("bzero", "memcpy", "memmove", "memset", "exp2", "exp2f", "ldexp", "ldexpf", "sched_yield"):
            self.import_symbol(name, symbols.required(name))
        return self


def use_mach_o():
    """JITLink links Mach-O in any process, and Apple's way to pass words and vectors is also Linux's."""
    jit._engine()  # which has to be one for this system
    target, find = replace(jit.host(), triple="arm64-apple-darwin23.0.0"), llvm.ResourceTracker.__getitem__
    jit.host, llvm.JITLibraryBuilder = lambda: target, MachOBuilder
    llvm.ResourceTracker.__getitem__ = lambda library, name: find(library, f"_{name}")
    torch.backends.mkldnn.enabled = False  # PyTorch for macOS has no oneDNN, so eager takes other routines


def pytest_report_header():
    return f"generating code for {jit.host()}"


def pytest_collection_modifyitems(config, items):
    if most := config.getoption("cases"):
        by_test = defaultdict(list)
        for item in items:
            by_test[item.function].append(item)
        kept = {cases[(2 * part + 1) * len(cases) // (2 * most)] for cases in by_test.values() for part in range(most)}
        kept |= {item for item in items if any(map(item.path.match, IN_FULL))}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("BertForMaskedLM", "float32"),
        ("LlamaForCausalLM", "float32"),
        ("LlamaForCausalLM", "bfloat16"),
        ("ResNetForImageClassification", "float32"),
    ],
)
def test_training_follows_eager(name, precision):
    assert models.train(f"transformers/{name}", precision)["outcome"] == "one graph"
