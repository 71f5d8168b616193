"""Makes a compiled `LightningModule` compile its whole step, under whichever Lightning trainer runs it.

Lightning calls `training_step` and never the module itself, and it runs backward and the optimizer from its own loop.
So that loop's methods are what get compiled. Nothing here imports Lightning, which has two package names.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from lockstep import wrappers
from lockstep.capture.dispatch import Dispatcher

_HOOK = "configure_callbacks"  # a trainer calls it at the start of each run


def adopt(module: Any) -> None:
    if any(cls.__name__ == "LightningModule" for cls in type(module).__mro__) and _HOOK not in vars(module):
        setattr(module, _HOOK, _RunStart(module))


class _RunStart:
    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> Any:
        module: Any = self._module()
        if trainer := module._trainer:
            loop = trainer.fit_loop.epoch_loop
            for optimization in (loop.automatic_optimization, loop.manual_optimization):
                _Step.install(optimization, "run", trainer, trains=True)
            for name in ("validation_step", "test_step", "predict_step"):
                _Step.install(trainer.strategy, name, trainer, trains=False)
        return getattr(type(module), _HOOK)(module)

    def __reduce__(self) -> Any:
        return getattr, (self._module(), _HOOK)  # the class's own method, since a copy is not compiled


class _Step:
    """Runs compiled while the trainer's module is a compiled one. Training counts in that module's `stats`."""

    def __init__(self, method: Callable[..., Any], trainer: Any, trains: bool) -> None:
        self._method = method
        self._trainer = trainer
        self._trains = trains
        self._of_module: Dispatcher | None = None
        self.__wrapped__ = method

    @classmethod
    def install(cls, owner: Any, name: str, trainer: Any, trains: bool) -> None:
        if not isinstance(method := getattr(owner, name), cls):
            setattr(owner, name, cls(method, trainer, trains))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        if not wrappers.is_compiled(module):
            return self._method(*args, **kwargs)
        if (dispatcher := wrappers.dispatcher_of(module)) is not self._of_module:
            self._of_module = dispatcher
            self.__wrapped__ = wrappers.Compiled(
                self._method, dispatcher if self._trains else wrappers.like(dispatcher)
            )
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._method.__reduce__()
