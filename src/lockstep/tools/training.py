"""The ordinary PyTorch training step that `converge` and `bench` hand to each compiler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

AMP_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(eq=False)
class Training:
    """`loss(model, batch)` returns the loss, or a tuple of the loss and the model's outputs."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[nn.Module, Any], Any]
    device: torch.device
    amp: torch.dtype | None = None
    clip: float | None = None
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    clip_with: Callable[..., torch.Tensor] = nn.utils.clip_grad_norm_
    scaler: torch.amp.GradScaler | None = field(init=False)

    def __post_init__(self) -> None:
        self.scaler = torch.amp.GradScaler(self.device.type) if self.amp == torch.float16 else None

    def step(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Train on one batch. Returns the loss and, where gradients are clipped, their norm before clipping."""
        loss = self._forward(batch)[0]
        norm = self._update(loss)
        self.optimizer.zero_grad()
        return loss.detach(), norm

    def open_step(self, batch: Any) -> tuple[torch.Tensor, ...]:
        """The same step, but it returns the outputs too and leaves the gradients in `.grad` to be looked at."""
        self.optimizer.zero_grad()
        outputs = self._forward(batch)
        norm = self._update(outputs[0])
        detached = tuple([output.detach() for output in outputs])
        return detached if norm is None else (*detached, norm)

    def infer(self, batch: Any) -> tuple[torch.Tensor, ...]:
        with torch.no_grad():
            return self._forward(batch)

    def _forward(self, batch: Any) -> tuple[torch.Tensor, ...]:
        if self.amp is None:
            result = self.loss(self.model, batch)
        else:
            with torch.autocast(self.device.type, self.amp):
                result = self.loss(self.model, batch)
        outputs = result if isinstance(result, tuple) else (result,)
        return outputs if outputs[0].dim() == 0 else (outputs[0].mean(), *outputs[1:])

    def _update(self, loss: torch.Tensor) -> torch.Tensor | None:
        if self.scaler is None:
            loss.backward()
        else:
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
        norm = None if self.clip is None else self.clip_with(self.model.parameters(), self.clip)
        if self.scaler is None:
            self.optimizer.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.scheduler is not None:
            self.scheduler.step()
        return norm
