"""What Lockstep needs to work beside torch.compile, and as its backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from lockstep.torch_private._check import check_names


def source_of_script(scripted: Any) -> Any:
    """The Python function that `torch.jit.script` or `torch.jit.trace` was given, or None."""
    return getattr(scripted, "_torchdynamo_inline", None)


def unwrap_compiler_marker(function: Any) -> str | None:
    """For a wrapper that only hides a function from torch.compile, the closure variable that holds the function."""
    place = function.__globals__.get("__name__"), function.__code__.co_qualname
    hides = ("torch._compile", "_disable_dynamo.<locals>.inner")
    return "fn" if place in (hides, ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn")) else None


OPAQUE_MODULES = ("torch._dynamo.eval_frame", "torch._inductor", "torch._functorch", "torch._tensor_str")


def hide_from_dynamo(function: Any) -> Any:
    """What `torch.compiler.disable` does, without importing Dynamo or adding a frame."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
    return function


HigherOrderOperator = torch._ops.HigherOrderOperator
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # the key for the user's `context_fn` in a checkpointed graph's `meta`


def skip_dynamo_frame(reason: str) -> NoReturn:
    """From within a backend, make Dynamo drop its graph and run the function as plain Python."""
    raise torch._dynamo.exc.SkipFrame(reason)


def dynamo_backend(name: str) -> Any:
    return torch._dynamo.lookup_backend(name)


@contextlib.contextmanager
def dynamo_context(module: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Iterator[None]:
    """Backends count on Dynamo to have made a fake mode, and to have left a fake tensor on each input."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        node.meta["example_value"] = mode.from_tensor(example)
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield


check_names()
