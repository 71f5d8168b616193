"""Makes a compiled `LightningModule` compile its whole step, under whichever Lightning trainer runs it.

Lightning calls `training_step` and never the module itself, and it runs backward and the optimizer from its own loop.
So that loop's methods are what get compiled. Nothing here imports Lightning, which has two package names.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

from lockstep import wrappers
from lockstep.capture.dispatch import Dispatcher

_HOOK = "configure_callbacks"  # a trainer calls it at the start of each run


def adopt(module: Any) -> None:
    if any(cls.__name__ == "LightningModule" for cls in type(module).__mro__):
        own = vars(module).get(_HOOK)
        setattr(module, _HOOK, _RunStart(module, own.own if type(own) is _RunStart else own))


class _RunStart:
    """`own` is the hook that the instance had before, if it had one."""

    def __init__(self, module: Any, own: Callable[[], Any] | None) -> None:
        self._module = weakref.ref(module)
        self.own = own

    def __call__(self) -> Any:
        # A shallow copy of the module holds this same object, and only the caller knows which of them it is running.
        callers = list(sys._getframe(1).f_locals.values())
        module: Any = wrappers.holder_of(self, _HOOK, [*callers, self._module()])
        if module is not None and (trainer := module._trainer):
            _check_versions()
            loop = trainer.fit_loop.epoch_loop
            for optimization in (loop.automatic_optimization, loop.manual_optimization):
                _Step.install(optimization, "run", trainer, trains=True)
            for name in ("validation_step", "test_step", "predict_step"):
                _Step.install(trainer.strategy, name, trainer, trains=False)
        return self.own() if self.own else getattr(type(module), _HOOK)(module)

    def __reduce__(self) -> Any:
        """The hook as it was, since a copy is not compiled."""
        return (operator.getitem, ([self.own], 0)) if self.own else (getattr, (self._module(), _HOOK))


def _check_versions() -> None:
    """The first `self.log` would make these lazy checks, where older releases of `packaging` break the graph."""
    for each in vars(sys.modules["torchmetrics.metric"]).values():
        if type(each).__name__ == "RequirementCache":
            bool(each)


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
