"""Activation checkpointing."""

import functools

import pytest
import torch
from capture.backward_harness import compare_training, mlp, places, training
from capture.harness import compare
from capture.test_functions import Exp
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

keep_products = functools.partial(checkpointing.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


def recomputed(function, *args, **options):
    return checkpoint(function, *args, use_reentrant=False, **options)


FORMS = {
    "plain": lambda block, h: recomputed(block, h),
    "reentrant": lambda block, h: checkpoint(block, h, use_reentrant=True),
    "sequential": lambda block, h: checkpoint_sequential(block, 2, h, use_reentrant=False),
    "sequential, reentrant": lambda block, h: checkpoint_sequential(block, 2, h, use_reentrant=True),
    "nested": lambda block, h: recomputed(lambda h: recomputed(block, block(h)).sin(), h),
    "selective": lambda block, h: recomputed(block, h, context_fn=keep_products),
    "keywords": lambda block, h: recomputed(lambda x, scale: {"y": block(x) * scale + h}, h, scale=2)["y"],
    "twice": lambda block, h: recomputed(block, recomputed(block, h)),
    "around a Function": lambda block, h: recomputed(lambda h: block(Exp.apply(block(h))), h),
}


def using(form, make_block=lambda: mlp(0.25)):
    def build():
        model = torch.nn.ModuleList([mlp(0.25), make_block()])
        return model, lambda x: model[0](form(model[1], model[0](x))).square().mean()

    return build


@places
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, place, backend):
    compare_training(using(FORMS[form]), backend, place)


@places
@pytest.mark.parametrize("form", ("reentrant", "nested"))
def test_varying_sizes(form, place):
    compare_training(using(FORMS[form]), "fuse", place, varying=True)


@places
@pytest.mark.parametrize("form", ("plain", "reentrant"))
def test_autocast(form, place):
    compare_training(using(FORMS[form]), "aten", place, autocast=True)


def test_new_masks_without_the_saved_random_state(backend):
    compare_training(using(lambda block, h: recomputed(block, h, preserve_rng_state=False)), backend)


@places
def test_the_reentrant_form_runs_without_gradients_and_accumulates_each_time(place, backend):
    def build():
        model = mlp()
        model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))

        def block(h):
            return model(h) + torch.is_grad_enabled()

        return model, lambda x: FORMS["reentrant"](block, FORMS["reentrant"](block, model(x))).square().mean()

    compare_training(build, backend, place)


@places
@pytest.mark.parametrize("form", ("plain", "reentrant"))
def test_recomputation_repeats_side_effects(form, place, backend):
    def build():
        model, calls = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(8), mlp()), []
        model[1].register_forward_hook(lambda *_: calls.append(1))
        return model, lambda x: FORMS[form](model, model[0](x)).square().mean(), calls

    jit = compare(training(build, place), backend=backend, graphs=1 if place == "in the step" else None)
    assert jit.last.compiled


@places
@pytest.mark.parametrize("dropout", (0.0, 0.25))
def test_attention_is_fused_in_the_recomputation_too(dropout, place, caplog):
    caplog.set_level("INFO", "lockstep.graphs")

    def build():
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        return layer, lambda x: (recomputed(layer, x[None]) * x).mean()

    compare_training(build, "fuse", place)
    if place == "in the step":
        assert caplog.text.count("= Attention(") == 3
