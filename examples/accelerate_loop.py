"""A plain Accelerate loop with gradient accumulation. The decorator is the one line that Lockstep adds."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
features = torch.randn(640, 16)
loader = DataLoader(TensorDataset(features, features[:, :4].argmax(1)), batch_size=32, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


@lockstep.compile
def step(x, y):
    with accelerator.accumulate(model):
        loss = nn.functional.cross_entropy(model(x), y)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


for epoch in range(3):
    losses = [step(x, y) for x, y in loader]
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

print(lockstep.stats(step))
