"""`lockstep doctor`: describes this machine, runs the start-up checks, and compiles a tiny step.

Each line is printed as soon as it is known, and nothing is imported before its check has passed.
"""

from __future__ import annotations

import os
import platform
import warnings
from collections.abc import Callable
from importlib import metadata

from lockstep import api, startup
from lockstep.errors import EagerWarning, Unsupported, in_one_line
from lockstep.tools import cache

_PACKAGES = ("torch-lockstep", "torch", "llvmlite", "numpy", "triton", "transformers", "accelerate")
_FEATURES = ("avx2", "fma", "avx512f", "avx512bf16", "neon", "bf16")  # those that change the generated code


def doctor() -> str:
    _show("Python", f"{platform.python_version()} ({platform.python_implementation()})")
    _show("platform", platform.platform())
    for package in _PACKAGES:
        _show(package, _version(package))
    _attempt("cache", lambda: "{folder}: {in all}. The limit is {limit}".format_map(cache.facts()))
    if (reason := _first_failure()) is not None:
        print(f"\nLockstep can't compile here: {reason}")
        return "failed"
    print("\nLockstep compiles here.")
    return "passed"


def _first_failure() -> str | None:
    for check, obstacle in startup.run_checks():
        _show(f"check: {check.title}", "FAILED" if obstacle else "ok")
        if obstacle:
            return str(obstacle)
    import torch

    _attempt("CPU", _cpu)
    _show("threads", f"{torch.get_num_threads()} in PyTorch, on {os.cpu_count()} logical CPUs")
    if failure := _attempt("step on the CPU", lambda: _tiny_step("cpu")):
        return failure
    if not torch.cuda.is_available():
        _show("GPU", "none that PyTorch can use")
        return None
    return _attempt("GPU", _gpu) or _attempt("step on the GPU", lambda: _tiny_step("cuda"))


def _show(title: str, fact: str) -> None:
    print(f"{title:22}{fact}", flush=True)


def _attempt(title: str, find: Callable[[], str]) -> str | None:
    """Shows what is found, or returns why nothing was."""
    try:
        _show(title, find())
    except Exception as error:
        reason = error.reason if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"
        _show(title, f"FAILED ({in_one_line(error)})")
        return reason
    return None


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cpu() -> str:
    from lockstep.native import jit

    host = jit.host()
    return " ".join([f"{host.cpu}, {host.vector_bits}-bit vectors,", *filter(host.has, _FEATURES)]).rstrip(",")


def _gpu() -> str:
    import torch

    from lockstep.program.gpu import device

    device.find(torch.device("cuda", torch.cuda.current_device()))  # raises if something that it needs is missing
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, and all that its kernels need"


def _tiny_step(device: str) -> str:
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), labels)).backward()
        optimizer.step()
        return loss.detach()

    batch = torch.randn(8, 16, device=device), torch.arange(8, device=device) % 4
    with warnings.catch_warnings(action="error", category=EagerWarning):
        verified = api.verify(api.compile(step, fullgraph=True), *batch)
    if not verified.kernels:
        raise Unsupported("the step ran no generated kernel")
    return f"{verified.kernels} kernels ran, and {verified.tensors} tensors agree with eager's"
