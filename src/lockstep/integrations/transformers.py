"""A drop-in for `transformers.Trainer` whose forward, backward, clipping and optimizer run compiled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lockstep import startup
from lockstep.integrations import require

transformers = require("transformers", "transformers")
require("accelerate", "transformers")

if not startup.obstacle():
    from lockstep.integrations import _cached_losses, _trl  # they import what has just been required
    from lockstep.integrations._hooks import compile_method, compile_updates
    from lockstep.wrappers import is_compiled

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Goes before any subclass of `transformers.Trainer` in a class's bases.

    `compile_options` are keyword arguments for `lockstep.compile`. They can also be set on the class.
    """

    compile_options: Mapping[str, Any] = {}
    args: Any
    accelerator: Any

    def __init__(self, *args: Any, compile_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if compile_options is not None:
            self.compile_options = dict(compile_options)
        super().__init__(*args, **kwargs)
        self._compile_steps()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A copy compiles steps of its own, because those in `state` may be bound to the original."""
        methods = {name for name in state if hasattr(type(self), name)}
        methods = set() if startup.obstacle() else {name for name in methods if is_compiled(state[name])}
        vars(self).update({name: value for name, value in state.items() if name not in methods})
        self._compile_steps()

    def _compile_steps(self) -> None:
        if not startup.can_compile(self.compile_options):
            return
        _trl.adapt(self, self.compile_options)
        if not self.compile_options.get("fullgraph"):
            _cached_losses.adapt(self)
        compile_method(self, "training_step", self.compile_options)
        self.training_step: Any = _InTrainingMode(self.training_step)
        # As one graph, generation would be a copy of the model for each token, and again for each length of output.
        if not (getattr(self.args, "predict_with_generate", False) and self.compile_options.get("fullgraph")):
            compile_method(self, "prediction_step", self.compile_options)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before the Trainer in the bases of {cls.__name__}")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        if startup.can_compile(self.compile_options):
            compile_updates(self.accelerator, self.compile_options)


class _InTrainingMode:
    """Switches the model to training before the compiled step, which would start by doing so itself.

    The switch may load kernels, which can't be recorded. It also spares a variant for the step after an evaluation.
    """

    def __init__(self, step: Any) -> None:
        self.__wrapped__, self.__self__ = step, getattr(step, "__self__", None)

    def __call__(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not all(module.training for module in model.modules()):
            model.train()
        return self.__wrapped__(model, *args, **kwargs)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[name-defined]
    """`transformers.Trainer`, with one more keyword argument: `compile_options`."""
