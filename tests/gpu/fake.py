"""A GPU made of the CPU, for the code that deals with graphs, the generator and the host.

Its memory is `cpu:0`. Tensors of one element, and of int16, count as being on the host. Like CUDA's, its graphs run
nothing while they are captured, keep the addresses that they saw, and refuse a capture that reads a value.
"""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from gpu import aten_dropout
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.graph import randomness, schema
from lockstep.program import pipeline
from lockstep.program.gpu import device as devices

WHERE = torch.device("cpu", 0)


class Generator:
    def __init__(self, gpu):
        self.gpu = gpu
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.seed, self.offset = seed, 0
        return self

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        assert self.gpu.recording is None
        return self.offset

    def set_offset(self, offset):
        assert self.gpu.recording is None and offset % 4 == 0
        self.offset = offset

    def get_state(self):
        return torch.from_numpy(np.array([self.seed, self.offset], dtype=np.uint64).view(np.uint8))

    def set_state(self, state):
        self.seed, self.offset = state.numpy().view(np.uint64).tolist()


class Graph(TorchDispatchMode):
    def __init__(self, pool, refused):
        super().__init__()
        self.work, self._pool, self.refused = [], pool, refused

    def pool(self):
        return self._pool

    def replay(self):
        for work in self.work:
            work()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, schema.name_of(op)
        if op.is_view or name.startswith("empty"):
            return op(*args, **kwargs)
        if name in self.refused:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

        def blank(tensor):
            return tensor.new_zeros(tensor.untyped_storage().nbytes() // tensor.itemsize).as_strided(
                tensor.shape, tensor.stride()
            )

        blank_args, blank_kwargs = _pytree.tree_map_only(torch.Tensor, blank, (args, kwargs))
        with randomness.preserved():
            results = op(*blank_args, **blank_kwargs)

        def again():
            for kept, new in zip(schema.flatten(results), schema.flatten(op(*args, **kwargs)), strict=True):
                if kept is not None:
                    kept.copy_(new)

        self.work.append(again)
        return results


class Gpu(devices.Device):
    is_gpu = True
    resident_threads = 512
    name = "fake"

    def __init__(self, where=WHERE):
        super().__init__(where)
        self._generator = Generator(self)
        self.reset()

    def reset(self):
        self.recording, self.graphs, self.current_stream = None, [], 0
        self.room, self.refused = 1 << 40, {"_local_scalar_dense"}

    def _build(self, sources):
        def recordable(launcher):
            def launch(*args):
                if self.recording is None:
                    launcher(*args)
                else:
                    self.recording.work.append(lambda: launcher(*args))

            return launch

        return list(map(recordable, super()._build(sources)))

    def stream(self):
        return self.current_stream

    def generator(self):
        return self._generator

    def has_room(self, size):
        return size <= self.room

    def capture(self, work, beside):
        self.recording = graph = Graph(object() if beside is None else beside.pool(), self.refused)
        try:
            with graph:
                work()
        finally:
            self.recording = None
        self.graphs.append(graph)
        return graph

    def native_dropout(self, x, p, train):
        mask, generator = torch.empty_like(x, dtype=torch.bool), self._generator
        dense = x.stride() == mask.stride()
        vector = 16 // x.itemsize if dense else 1
        while x.numel() % vector or x.data_ptr() % (vector * x.itemsize):
            vector //= 2
        keep = np.float64(1 - p) if x.dtype is torch.float64 else np.float32(1 - p)
        flat, generator.offset = aten_dropout.draw(
            x.numel(), vector, keep, self.resident_threads, generator.seed, generator.offset
        )
        flat = torch.from_numpy(flat)
        mask.copy_(flat.as_strided(x.shape, x.stride()) if vector > 1 else flat.view(x.shape))
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.empty_like(x).copy_(wide * mask * (1 / float(keep))), mask


GPU = Gpu()


def _dropout(x, p, train):
    return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 else x


@contextmanager
def installed(monkeypatch):
    """Makes `backend="fuse"` use the fake, and eager's dropout its generator."""
    manual_seed = torch.manual_seed

    def moved_to_gpu(compiler, lowered):
        graph = lowered.graph
        values = {*graph.given, *graph.escaping, *(v for node in graph.nodes for v in (*node.reads, *node.defines))}
        with pytest.MonkeyPatch.context() as moved:  # and back, since a later backward is lowered from the same values
            for value in values:
                if value.size != 1 and value.dtype is not torch.int16:
                    moved.setattr(value, "device", WHERE)
            return compiler(lowered)

    def backend(trace, every=None, budget=0):
        compiler = pipeline.checking(pipeline.compile_for_gpu, trace, every)
        return pipeline.compile_trace(trace, partial(moved_to_gpu, compiler), budget=budget)

    GPU.reset()
    monkeypatch.setattr(pipeline, "compile_through_cache", backend)
    monkeypatch.setattr(devices, "find", lambda where: GPU)
    monkeypatch.setattr(randomness, "generators", lambda: [torch.default_generator, GPU.generator()])
    monkeypatch.setattr(torch, "manual_seed", lambda seed: GPU.generator().manual_seed(seed) and manual_seed(seed))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("native_dropout", GPU.native_dropout, "CPU")
        library.impl("dropout", _dropout, "AutogradCPU")
        yield GPU
