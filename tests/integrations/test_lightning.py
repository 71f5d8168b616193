"""A compiled LightningModule against a plain one, under the real trainer."""

import copy
import pickle

import lightning
import pytest
import torch
import torchmetrics
from capture.harness import assert_same, small_model, weights
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lockstep


class Counter(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.updates += 1


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.updates = small_model(), 0

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        self.log_dict({"rate": self.optimizers().param_groups[0]["lr"]})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("held_out", F.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]

    def configure_callbacks(self):
        return [Counter()]


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.optimizers().zero_grad()


class WithMetric(Automatic):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch, batch_idx):
        logits = self.layers(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        return F.cross_entropy(logits, batch[1])


def new_trainer(**settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    return lightning.Trainer(accelerator="cpu", **quiet | {"max_epochs": 3} | settings)


def loader():
    return DataLoader(TensorDataset(torch.randn(24, 4), torch.randint(0, 2, (24,))), batch_size=4)


def fit_both(kind, backend, **settings):
    outcomes = []
    for jit in (lambda module: module, lockstep.compile(backend=backend)):
        torch.manual_seed(0)
        module, trainer = jit(kind()), new_trainer(**settings)
        trainer.fit(module, loader(), loader())
        outcomes.append((trainer.callback_metrics, weights(module), module.updates, torch.get_rng_state()))
    assert_same(*reversed(outcomes))
    assert module.updates == trainer.global_step
    for step in (module, trainer.strategy.validation_step):
        stats = lockstep.stats(step)
        assert (stats.compiled, stats.graphs, stats.breaks) == (True, 1, []), lockstep.explain(step)
    return module, trainer


@pytest.mark.filterwarnings("error::lockstep.EagerWarning")
@pytest.mark.parametrize(
    ("kind", "backend", "settings"),
    [
        (Automatic, "fuse", {"gradient_clip_val": 0.1}),
        (Automatic, "eager", {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
        (Manual, "eager", {}),
    ],
)
def test_the_whole_step_is_one_graph(kind, backend, settings):
    fit_both(kind, backend, **settings)


@pytest.mark.filterwarnings("ignore::lockstep.EagerWarning")  # the first step looks for the metric among the modules
def test_a_logged_metric_stays_in_the_graph():
    fit_both(WithMetric, "eager")


def test_copies_checkpoints_and_other_modules_are_plain(tmp_path):
    module, trainer = lockstep.compile(Automatic(), backend="eager"), new_trainer(max_epochs=1)
    trainer.fit(module, loader())
    trainer.save_checkpoint(tmp_path / "saved.ckpt")
    assert b"lockstep." not in pickle.dumps(module) + (tmp_path / "saved.ckpt").read_bytes()
    calls = lockstep.stats(module).calls
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        trainer.fit_loop.max_epochs += 1
        trainer.fit(twin, loader())
        assert twin.updates == module.updates + 6
    assert lockstep.stats(module).calls == calls == 6


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_can_be_compiled(clone):
    original = lockstep.compile(Automatic(), backend="eager")
    twin = lockstep.compile(clone(original), backend="eager")
    new_trainer(max_epochs=1).fit(twin, loader())
    assert (lockstep.stats(twin).calls, lockstep.stats(original).calls, twin.updates) == (6, 0, 6)
    assert lockstep.stats(twin).compilations


def test_a_shallow_copy_configures_its_own_callbacks():
    class Configured(Automatic):
        def configure_callbacks(self):
            return self.extra

    original = lockstep.compile(Configured())
    twin = copy.copy(original)
    original.extra, twin.extra = [], [Counter()]
    new_trainer(max_epochs=1).fit(twin, loader())
    assert (twin.updates, lockstep.stats(original).calls) == (6, 0)


def test_a_hook_on_the_instance_is_kept():
    module = Automatic()
    module.configure_callbacks = list
    new_trainer(max_epochs=1).fit(lockstep.compile(module, backend="eager"), loader())
    assert (lockstep.stats(module).calls, module.updates) == (6, 0)
    assert copy.deepcopy(module).configure_callbacks is list
