"""What a program needs of the machine that runs it. Only `Cuda` and `driver.py` can't run without a GPU."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from lockstep import torch_private
from lockstep.errors import Rerun, Unsupported
from lockstep.graph.ir import CPU
from lockstep.kernels.triton.code import Source
from lockstep.kernels.triton.philox import ATEN_BLOCK
from lockstep.program.gpu import driver

Launcher = Callable[[int, Sequence[int]], None]
"""Starts a number of blocks of a function, on the current stream, with the given words."""

_TIMED_LAUNCHES = 10


class Captured(Protocol):
    def replay(self) -> None: ...

    def pool(self) -> Any: ...


class Device:
    """The CPU, under Triton's interpreter. It has no graphs, and no Philox generator."""

    is_gpu = False
    resident_threads = 0
    name = "interpreter"

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._loaded: dict[Source, Launcher] = {}

    def load(self, sources: Sequence[Source]) -> list[Launcher]:
        missing = [source for source in dict.fromkeys(sources) if source not in self._loaded]
        self._loaded.update(zip(missing, self._build(missing), strict=True))
        return [self._loaded[source] for source in sources]

    def _build(self, sources: Sequence[Source]) -> list[Launcher]:
        from lockstep.kernels.triton import interpret

        return list(map(interpret.launcher, sources))

    def active(self) -> AbstractContextManager[Any]:
        """Makes it the current device."""
        return nullcontext()

    def stream(self) -> Hashable:
        return 0

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """The host may change `source` as soon as this returns."""
        target.copy_(source)

    def settings(self) -> Hashable:
        """The switches that choose a library call's kernels, and so are fixed in a captured graph."""
        backends: Any = torch.backends
        matmul, cudnn = backends.cuda.matmul, backends.cudnn
        return (
            (matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
            (matmul.allow_fp16_accumulation, torch.are_deterministic_algorithms_enabled()),
        )

    def generator(self) -> torch.Generator:
        raise NotImplementedError

    def has_room(self, size: int) -> bool:
        """Whether a capture can have `size` more bytes."""
        raise NotImplementedError

    def capture(self, work: Callable[[], None], beside: Captured | None) -> Captured:
        """A graph of what `work` would run. It takes its memory from the pool of `beside`, or else from a new one."""
        raise NotImplementedError

    def seconds(self, work: Callable[[], None]) -> float:
        raise NotImplementedError


class Cuda(Device):
    is_gpu = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        properties = torch.cuda.get_device_properties(where)
        self.name = properties.name
        self.capability = 10 * properties.major + properties.minor
        blocks = properties.multi_processor_count * (properties.max_threads_per_multi_processor // ATEN_BLOCK)
        self.resident_threads = blocks * ATEN_BLOCK
        self._side = torch.cuda.Stream(where)  # the default stream can't be captured
        self._side_lock = threading.Lock()

    def _build(self, sources: Sequence[Source]) -> list[Launcher]:
        from lockstep.kernels.triton import build

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            binaries = list(threads.map(partial(build.binary, capability=self.capability), sources))
        with self.active():
            return list(map(driver.Function, binaries))

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.where)

    def stream(self) -> Hashable:
        if torch.cuda.is_current_stream_capturing():
            raise Rerun("the caller is capturing a CUDA graph of its own")
        return torch.cuda.current_stream(self.where).cuda_stream

    def upload(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source.pin_memory(), non_blocking=True)  # PyTorch keeps the pinned copy until it has been read

    def generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.where.index]

    def has_room(self, size: int) -> bool:
        if torch.cuda.mem_get_info(self.where)[0] < 2 * size:
            torch.cuda.empty_cache()  # during a capture, the allocator can't give back what it has cached
        return torch.cuda.mem_get_info(self.where)[0] >= size

    def capture(self, work: Callable[[], None], beside: Captured | None) -> Captured:
        pool = torch.cuda.graph_pool_handle() if beside is None else beside.pool()
        try:
            return self._capture(work, pool)
        except BaseException:
            # After a capture that CUDA gave up on, PyTorch's allocator and generator may believe that it goes on.
            with suppress(RuntimeError):
                torch_private.stop_allocating_to_pool(self.where, pool)
            with suppress(RuntimeError):
                self._capture(partial(torch.zeros, 1, device=self.where), torch.cuda.graph_pool_handle())
            raise

    def _capture(self, work: Callable[[], object], pool: Any) -> Captured:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.where)
        self._side.wait_stream(current)
        try:
            with self._side_lock, _no_collection(), torch.cuda.stream(self._side):
                with torch.inference_mode(False):  # the generator makes tensors here that every replay writes
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._side)
        return graph

    def seconds(self, work: Callable[[], None]) -> float:
        def repeated() -> None:
            for _ in range(_TIMED_LAUNCHES):
                work()

        graph = self.capture(repeated, None)  # Python takes longer to launch a kernel than most take to run
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / _TIMED_LAUNCHES


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying some other graph would end a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def what_is_missing(to_launch: bool = True) -> str | None:
    """Why kernels can't be generated here, or also launched on a GPU. Neither needs a C compiler or `Python.h`."""
    if find_spec("triton") is None:
        return "generating GPU kernels needs the triton package, which is not installed"
    if not to_launch:
        return None
    from lockstep.kernels.triton import build

    if not build.has_assembler():
        return "Triton can't run its assembler, ptxas. Reinstall triton, or set TRITON_PTXAS_PATH"
    return None if driver.is_installed() else "the NVIDIA driver's library, libcuda.so.1, can't be loaded"


def find(where: torch.device) -> Device:
    if where == CPU and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unsupported("the triton backend takes CPU tensors only under TRITON_INTERPRET=1")
    if where != CPU and (where.type != "cuda" or torch.version.hip):
        raise Unsupported(f"there is no code generator for {'ROCm' if where.type == 'cuda' else where.type} tensors")
    if missing := what_is_missing(to_launch=where != CPU):
        raise Unsupported(missing)
    return _open(where)


@cache
def _open(where: torch.device) -> Device:
    return Device(where) if where == CPU else Cuda(where)
