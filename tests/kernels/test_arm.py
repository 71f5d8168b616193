"""The code for ARM, read from its assembly, which needs no ARM processor. `make sweep-arm` runs it."""

import re

import llvmlite.binding as llvm
import pytest
import torch

from lockstep.kernels.cpu import panels, recurrence, routines
from lockstep.native import jit, scratch
from lockstep.native.ir import F32, Module

GRAVITON = jit.Target("aarch64-unknown-linux-gnu", "neoverse-v1", "-sve")
MAC = jit.Target("arm64-apple-darwin23.0.0", "apple-m1", "-sve")


@pytest.fixture(autouse=True)
def scratch_key():
    """Its destructor is compiled on first use, which must be for the real processor."""
    scratch._key()


def multiplying_blocks(module, target):
    """The stretches between labels that have a multiply-add of vectors, the one with most of them first."""
    blocks = re.split(r"^[\w.]+:", jit.assembly(module, target), flags=re.MULTILINE)
    return sorted((block for block in blocks if "fmla" in block), key=lambda block: -block.count("fmla"))


def spills(block):
    return re.findall(r"^\s*(?:ld|st)\w+\s+[qds]\d+.*\[(?:sp|x29, #-)", block, re.MULTILINE)


@pytest.mark.parametrize(("target", "dtype"), [(GRAVITON, torch.float32), (MAC, torch.float64)], ids=["linux", "mac"])
def test_a_products_sums_stay_in_registers(target, dtype, monkeypatch):
    module = Module()
    monkeypatch.setattr(jit, "host", lambda: target)
    monkeypatch.setattr(routines, "_product", routines._product.__wrapped__)
    monkeypatch.setattr(routines, "_fixed", lambda name, write: write(module))
    routines.product(dtype)
    blocks = multiplying_blocks(module, target)
    assert [found for block in blocks for found in spills(block)] == []
    by_lane = re.findall(r"fmla\S*\s+(v\d+).*\[\d\]", blocks[0])
    assert len(by_lane) == blocks[0].count("fmla") and len(set(by_lane)) == 24
    loads = re.findall(r"^\s*ld\S+\s+(\S)", blocks[0], re.MULTILINE)
    loads.remove("x")  # the address to fetch ahead
    assert set(loads) == {"q"} and len(loads) <= len(by_lane) / 3


def test_a_tile_that_is_too_large_is_seen_to_spill():
    panels.write_tile(module := Module(), "tile", panels.Tiling(F32, 4, 16, torch.float32, by_lane=True), 2)
    assert spills(multiplying_blocks(module, GRAVITON)[0])


def test_a_recurrences_sums_stay_in_registers():
    recurrence.write(module := Module(), "lstm", True, torch.float32, GRAVITON.vector_bits, GRAVITON.vector_registers)
    assert spills(multiplying_blocks(module, GRAVITON)[0]) == []


@pytest.fixture
def pretend(monkeypatch):
    def host(target, reported, has_bf16):
        monkeypatch.setattr(llvm, "get_process_triple", lambda: target.triple)
        monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: target.cpu)
        monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: llvm.FeatureMap(dict.fromkeys(reported, True)))
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": has_bf16})
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: target is not MAC)
        monkeypatch.setattr(jit, "host", jit.host.__wrapped__)

    return host


def test_sve_is_not_taken_from_the_processors_name(pretend):
    pretend(GRAVITON, ["neon"], True)
    recurrence.write(module := Module(), "lstm", True, torch.float32, 128, 32)
    by_name = jit.Target(GRAVITON.triple, GRAVITON.cpu, "+neon")
    assert [bool(re.search(r"\bz\d+\.", jit.assembly(module, each))) for each in (by_name, jit.host())] == [True, False]


@pytest.mark.parametrize(
    ("target", "has_bf16", "widened"), [(GRAVITON, True, False), (GRAVITON, False, True), (MAC, True, True)]
)
def test_bfloat16_products_are_left_to_onednn_where_it_has_instructions_for_them(pretend, target, has_bf16, widened):
    pretend(target, [], has_bf16)
    assert (torch.bfloat16 in routines.abilities().widened) == widened
    assert torch.float16 in routines.abilities().widened
