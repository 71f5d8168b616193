"""The Trainer and Lightning integrations, when those libraries wrap the model in DDP themselves."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from capture.harness import small_model, weights
from ranks.pair import assert_same_on_both_ranks, scenario

import lockstep


@contextmanager
def as_under_torchrun():
    rank = str(dist.get_rank())
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}  # the group exists
    with mock.patch.dict(os.environ, place | rendezvous), tempfile.TemporaryDirectory() as folder:
        yield folder


def assert_agree(compiled, eager):
    assert_same_on_both_ranks(compiled.parameters())
    torch.testing.assert_close(weights(compiled), weights(eager))


@scenario()
def transformers_trainer_with_accumulation():
    import transformers

    from lockstep.integrations.transformers import Trainer

    def train(kind, folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=20, **sizes))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (40, 6))]
        batching = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        options = transformers.TrainingArguments(folder, optim="sgd", learning_rate=0.1, **batching, **quiet)
        trainer = kind(model, options, train_dataset=rows)
        trainer.train()
        assert type(trainer.model_wrapped) is torch.nn.parallel.DistributedDataParallel
        return trainer

    with as_under_torchrun() as folder:
        compiled, eager = (train(kind, folder) for kind in (Trainer, transformers.Trainer))
    assert_agree(compiled.model, eager.model)
    for each in (compiled.training_step, compiled.optimizer.step):
        assert lockstep.stats(each).compiled and lockstep.stats(each).kernels, lockstep.explain(each)


@scenario()
def lightning_with_its_ddp_strategy():
    import lightning

    history = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small_model()

        def training_step(self, x):
            return self.model(x).square().mean()

        def on_train_batch_end(self, output, batch, number):
            if number == 4 and not history:  # the last batch takes a branch of its own
                history.append(lockstep.stats(self))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    def train(jit, folder):
        torch.manual_seed(0)
        module = jit(Module())
        quiet = {"barebones": True, "default_root_dir": folder}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(14, 6, 4), batch_size=None))
        return module

    with as_under_torchrun() as folder:
        compiled, eager = (train(jit, folder) for jit in (lockstep.compile, lambda module: module))
    assert_agree(compiled, eager)
    assert history[0].compiled and history[0].graphs >= 2, lockstep.explain(compiled)
