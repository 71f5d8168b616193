"""A drop-in for `accelerate.Accelerator` that compiles its clipping, and the models and optimizers it prepares."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lockstep import startup
from lockstep.integrations import require

if not startup.obstacle():
    from lockstep import compiler, wrappers
    from lockstep.integrations import _lightning
    from lockstep.integrations._hooks import compile_updates

accelerate = require("accelerate", "transformers")

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[name-defined]
    """`compile_options` are keyword arguments for `lockstep.compile`."""

    def __init__(self, *args: Any, compile_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compile_options = dict(compile_options or {})
        if startup.can_compile(self._compile_options):
            compile_updates(self, self._compile_options)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (startup.obstacle() or wrappers.is_compiled(model) or model in self._models):
            _lightning.adopt(compiler.compile(model, **self._compile_options))
        return super().prepare_model(model, *args, **kwargs)
