"""Trains a LightningModule. Compiling the module compiles the trainer's whole step."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


torch.manual_seed(0)
features = torch.randn(640, 16)
loader = DataLoader(TensorDataset(features, features[:, :4].argmax(1)), batch_size=32, shuffle=True)

model = lockstep.compile(Classifier())
trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(model, loader)

print(lockstep.stats(model))
