"""The table of operators' properties."""

import pytest
import torch

from lockstep import properties
from lockstep.passes.rules.pointwise import _FORMULAS
from lockstep.properties import Functions, Operators

aten = torch.ops.aten
SETS = {name: each for name, each in vars(properties).items() if type(each) is Operators}
FUNCTIONS = {name: each for name, each in vars(properties).items() if type(each) is Functions}


def test_an_entry_is_a_name_an_overload_or_a_family():
    found = Operators("mul add.Scalar", "linalg_*")
    assert all(op in found for op in (aten.mul.Tensor, aten.mul.Scalar, aten.add.Scalar, aten.linalg_qr.default))
    assert not any(op in found for op in (aten.mul_.Tensor, aten.add.Tensor, torch.ops.prims.mul.default))
    assert aten.mul_.Tensor in Operators("mul", in_place=True)


@pytest.mark.parametrize("name", SETS)
def test_no_name_is_misspelt(name):
    for entry in SETS[name].names:
        packet, _, overload = entry.partition(".")
        if not (packet.endswith("_") and packet[:-1] in SETS[name].names):  # not every operator works in place too
            assert overload in ("", *getattr(aten, packet).overloads()), entry


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_function_is_misspelt(name):
    homes = torch, torch.Tensor, torch.nn.functional, torch._VF
    for entry in FUNCTIONS[name].names - {"names", "has_names", "const_data_ptr"}:  # only in some versions of torch
        stem = entry.removeprefix("_foreach_")
        assert any(hasattr(home, each) for home in homes for each in (stem, stem.removesuffix("_"))), entry


def test_the_derivative_of_each_activation_is_listed_as_linear():
    """Otherwise rows without a label would be computed in its backward."""
    assert {name for name in _FORMULAS if name.endswith("_backward")} <= properties.LINEAR_IN_FIRST.names
