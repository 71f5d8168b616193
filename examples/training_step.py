"""Compiles a whole training step, checks it against eager, and says what was compiled."""

import torch
from torch import nn

import lockstep

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


@lockstep.compile
def step(x, y):
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


for number in range(100):
    x = torch.randn(32, 16)
    y = x[:, :4].argmax(1)
    loss = step(x, y)
    if number % 20 == 0:
        print(f"step {number}: loss {loss:.3f}")

print(lockstep.verify(step, x, y))
print(lockstep.stats(step))
