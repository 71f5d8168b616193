"""Times a large kernel with three tiles, once for each model of GPU, and keeps the choice on disk."""

from __future__ import annotations

from functools import partial
from itertools import accumulate

import torch

from lockstep import store
from lockstep.fuse.ir import Launch
from lockstep.kernels.triton import code, tiling
from lockstep.kernels.triton.code import NAMED_WORDS
from lockstep.kernels.triton.generate import KernelForm
from lockstep.plan.allocator import padded
from lockstep.program.gpu import link
from lockstep.program.gpu.device import Device

WORTH_TUNING = 16 << 20
"""Bytes in a launch's buffers. With fewer, it takes a few microseconds whatever its tile."""

_WORTH_CHANGING = 0.95  # a smaller gain may be noise

_chosen: dict[tuple[Device, KernelForm], KernelForm] = {}


def tuned(device: Device, launch: Launch, form: KernelForm) -> KernelForm:
    """A tile decides the order of a sum, so with deterministic algorithms it is never left to a timing."""
    small = sum(value.nbytes for value, _ in launch.buffers) < WORTH_TUNING
    if small or launch.takes or not device.is_gpu or torch.are_deterministic_algorithms_enabled():
        return form
    if (device, form) not in _chosen:
        forms = [form._replace(tile=tile) for tile in tiling.alternatives(form.kernel, form.tile)]
        key = store.key_of("tile", device.name, torch.__version__, *(repr(code.single(each)) for each in forms))
        if (choice := store.read(store.CODE, key)) is None:
            try:
                choice = bytes([_fastest(device, launch, forms)])
            except RuntimeError:  # too little memory, or no capture
                return form
            store.write(store.CODE, key, choice)
        _chosen[device, form] = forms[choice[0]]
    return _chosen[device, form]


def _fastest(device: Device, launch: Launch, forms: list[KernelForm]) -> int:
    """On buffers of zeros, which are valid indices, so that nothing of the program's is touched."""
    *starts, size = accumulate((padded(value.nbytes) for value, _ in launch.buffers), initial=0)
    starts = [
        start + offset * value.dtype.itemsize for start, (value, offset) in zip(starts, launch.buffers, strict=True)
    ]
    buffers = [
        word
        for access, start in zip(forms[0].buffers, starts, strict=True)
        for word in ([start] if access.in_arena else [NAMED_WORDS, start])
    ]
    sources = list(map(code.single, forms))
    times = []
    with device.active():
        scratch = torch.zeros(size, dtype=torch.uint8, device=device.where)
        frame = torch.full((NAMED_WORDS + 1,), scratch.data_ptr(), dtype=torch.int64, device=device.where)
        for form, launcher in zip(forms, device.load(sources), strict=True):
            _, blocks, words = link.item_of(launch, form, 0, buffers)
            bound = link.Bound(launcher, blocks, tuple(words))
            times.append(device.seconds(partial(bound.start, frame.data_ptr(), scratch.data_ptr())))
    times[0] *= _WORTH_CHANGING
    return times.index(min(times))
