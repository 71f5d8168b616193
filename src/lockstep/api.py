"""The public functions. Each imports the compiler when it is first used, so that `import lockstep` stays light."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from lockstep import startup
from lockstep.errors import CannotVerify

if TYPE_CHECKING:
    from lockstep.explanation import Explanation

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Stats:
    """`calls` and `compilations` are totals. The other fields describe the latest call."""

    calls: int
    compilations: int
    graphs: int
    breaks: list[Any]
    kernels: int
    library_calls: int
    compiled: bool


@overload
def compile(
    function: F,
    /,
    *,
    backend: Any = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: int | None = ...,
    memory_budget: int | str | None = ...,
) -> F: ...
@overload
def compile(
    *,
    backend: Any = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    check: int | None = ...,
    memory_budget: int | str | None = ...,
) -> Callable[[F], F]: ...
def compile(
    function: Any = None,
    /,
    *,
    backend: Any = "fuse",
    fullgraph: bool = False,
    dynamic: bool | None = None,
    check: int | None = None,
    memory_budget: int | str | None = None,
) -> Any:
    """Compile a callable. An `nn.Module` is compiled in place and returned. Also works as a decorator.

    With `fullgraph=True`, a call raises `GraphBreak` where part of it would otherwise run eagerly.
    With `dynamic=None` a size becomes symbolic once it has been seen to change. With True the sizes of the arguments
    start that way, and with False every new size compiles again.
    With `check=N`, each program's first call, and then every Nth, is compared with the `aten` backend. After a mismatch
    it warns, keeps the right results and stays on that backend. The default is the variable `LOCKSTEP_CHECK`.
    `memory_budget`, in bytes or as "2GB", bounds the intermediate values by recomputing some. A call that can't keep
    to it raises `OverBudget`, and changes nothing.
    Where Lockstep can't compile at all, this warns once and returns the callable as it is.
    """
    options = {
        "backend": backend,
        "fullgraph": fullgraph,
        "dynamic": dynamic,
        "check": check,
        "memory_budget": memory_budget,
    }
    if function is None:
        return functools.partial(compile, **options)
    if not callable(function):
        raise TypeError(f"lockstep.compile needs a callable, not a {type(function).__name__}")
    if not startup.can_compile(options):
        return function
    from lockstep import compiler
    from lockstep.integrations import _generation, _lightning

    compiled = compiler.compile(function, **options)
    _lightning.adopt(compiled)
    _generation.adopt(compiled)
    return compiled


def disable(function: F) -> F:
    """Make `function` always run natively, as a break in any compiled code that calls it."""
    if not callable(function):
        raise TypeError(f"lockstep.disable needs a callable, not a {type(function).__name__}")
    if startup.obstacle():
        return function
    from lockstep import wrappers

    return wrappers.disable(function)


def stats(compiled: Any) -> Stats:
    """The counters of something that `compile` returned."""
    if startup.obstacle():
        return Stats(0, 0, 0, [], 0, 0, compiled=False)
    from lockstep import wrappers

    dispatcher = wrappers.dispatcher_of(compiled)
    call = dispatcher.latest
    totals = dispatcher.calls, dispatcher.compilations
    return Stats(*totals, call.graphs, list(call.breaks), call.kernels, call.library_calls, call.compiled)


def explain(compiled: Any, *, details: bool = False) -> Explanation:
    """A summary of something that `compile` returned: its breaks, recompilations, memory and slowest kernels.

    With `details=True` it lists all of those, and then each graph with its guards, launches and kernels.
    The result is a `str`. A notebook shows it as a page with your source, which its `save(path)` writes as HTML.
    """
    if obstacle := startup.obstacle():
        return cast("Explanation", startup.NothingCompiled(f"Nothing is compiled: {obstacle}"))
    from lockstep import explanation

    return explanation.explain(compiled, details)


def verify(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Check that a compiled call of `step` does what an eager one does, and leave everything as it was.

    Returns counts of what was compared. Raises `Mismatch`, which says where the difference arises, or `CannotVerify`.
    """
    if obstacle := startup.obstacle():
        raise CannotVerify(f"Lockstep can't compile here: {obstacle}") from obstacle.error
    from lockstep.verification import check

    return check.verify(step, args, kwargs)


def reset() -> None:
    """Free all compiled code and the memory that it keeps. Compiled functions start again from their next call."""
    if startup.obstacle():
        return
    from lockstep import backends, wrappers

    wrappers.forget_segments()
    backends.release_memory()
