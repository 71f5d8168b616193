"""A pytest plugin that gives a machine with no GPU tensors whose device is `cuda:0`: `pytest -p gpu.fake_cuda TESTS`.

Their memory is the host's, and the CPU's kernels stand in for CUDA's. What lies above the kernels is PyTorch's own code
for CUDA: autocast, the optimizers' defaults, backward on the device's thread, and the choice of every operator but
attention. PyTorch's `FakeTensor` would not do, since a step has to run before it is lowered. This needs a CUDA build of
PyTorch for Linux, and can't be undone, so it takes a process of its own.
"""

import ctypes
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
import torch
from gpu import fake
from torch.utils._pytree import tree_leaves, tree_map

from lockstep.graph import schema
from lockstep.program import reference
from lockstep.program.gpu import device as devices

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
GPU = fake.Gpu(CUDA)

raised = []
"""The operators whose kernels have raised. A real one may have asserted on the device instead."""

_kept = []  # whatever PyTorch has been given the address of, which it still uses after Python has shut down
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))
_CTC_CHOICES = aten._use_cudnn_ctc_loss, aten._use_miopen_ctc_loss
_TAKE_HOST_TENSORS = ("copy_", "index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward", "_use_miopen_ctc_loss")


def _on_host(part):
    if isinstance(part, torch.device):
        return torch.device("cpu")
    if not (isinstance(part, torch.Tensor) and part.is_cuda):
        return part
    if part._is_zerotensor():
        return torch.zeros(part.shape, dtype=part.dtype)
    part.data_ptr()  # which raises for a stand-in
    place = part.storage_offset(), part.shape, part.stride()
    alias = torch.empty(0, dtype=part.dtype).set_(part.untyped_storage().host, *place)
    torch._C._set_conj(alias, part.is_conj())
    torch._C._set_neg(alias, part.is_neg())
    return alias


def _on_device(tensor):
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), CUDA, host.nbytes())
    storage.host = host
    place = {"size": tensor.shape, "stride": tensor.stride(), "storage_offset": tensor.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(place | {"dtype": tensor.dtype}, storage)


def _as_declared(op, first, second):
    """A kernel in Python is given a plain number where ATen had wrapped one in a tensor."""
    is_wrapped = not torch.is_tensor(second) and str(op._schema.arguments[1].type) == "Tensor"
    return torch.tensor(second, dtype=torch.result_type(first, second)) if is_wrapped else second


def _kernel(op, /, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        if not torch._C._should_allow_numbers_as_tensors(schema.name_of(op)) and schema.positions(op).get("other") == 1:
            args = args[0], _as_declared(op, *args[:2]), *args[2:]
        given = [part for part in tree_leaves((args, kwargs)) if isinstance(part, torch.Tensor)]
        if schema.name_of(op) not in _TAKE_HOST_TENSORS and any(part.is_cpu and part.ndim for part in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found cuda:0 and cpu")
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        aliases = [part for part in tree_leaves((host_args, host_kwargs)) if isinstance(part, torch.Tensor)]
        try:
            returned = STAND_INS.get(op, op)(*host_args, **host_kwargs)
        except Exception:
            raised.append(op)
            raise
        for tensor, alias in zip(given, aliases, strict=True):
            if tensor.shape != alias.shape:  # an `out=` tensor has been resized
                tensor.data = _on_device(alias)
        originals = dict(zip(map(id, aliases), given, strict=True))

        def result(part):
            if not isinstance(part, torch.Tensor):
                return part
            return originals[id(part)] if id(part) in originals else _on_device(part)

        return tree_map(result, returned)


def _widening(op):
    return lambda x, dim, half_to_float: op(x.float() if half_to_float else x, dim, False)


def _narrowing(op):
    return lambda grad, out, dim, dtype: op(grad, out, dim, grad.dtype).to(dtype)


def _batch_norm(x, *args):
    return *aten.native_batch_norm(x, *args), torch.empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, grad, *args):
    return aten.native_batch_norm_backward(grad, x, *args[:5], True, args[5], [True] * 3)


def _bags(table, ids, offsets, by_frequency=False, mode=0, *options):
    """The CPU's kernel may leave out each item's bag, and returns maxima that it has not found."""
    sums, _, sizes, maxima = aten._embedding_bag(table, ids, offsets, by_frequency, mode, *options)
    bags = torch.searchsorted(offsets, torch.arange(len(ids)), right=True) - 1
    return sums, bags, sizes, maxima if mode == 2 else maxima.new_empty(0)


def _weights(query, key, bias, dropout, is_causal, scale, seed):
    """Attention's probabilities, the factors of its dropout, and the scale."""
    scale = scale or query.shape[-1] ** -0.5
    scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
    return scores.softmax(-1), kept / (1 - dropout), scale


def _heads_inside(tensor, dtype):
    return tensor.transpose(1, 2).contiguous().to(dtype).transpose(1, 2)


def _attention(query, key, value, bias, saves, dropout=0.0, is_causal=False, *, scale=None):
    generator = GPU.generator()
    seed = generator.seed + generator.offset
    generator.offset += 4 * bool(dropout)
    weights, factors, _ = _weights(query, key, bias, dropout, is_causal, scale, seed)
    sums = torch.zeros(*query.shape[:2], -(-query.shape[2] // 32) * 32 * saves)
    return _heads_inside(weights * factors @ value.float(), query.dtype), sums, torch.tensor(seed), torch.tensor(0)


def _attention_backward(grad, query, key, value, bias, out, sums, seed, offset, dropout, wanted, causal=False, **named):
    weights, factors, scale = _weights(query, key, bias, dropout, causal, named.get("scale"), seed)
    to_scores = aten._softmax_backward_data(grad.float() @ value.float().mT * factors, weights, -1, torch.float32)
    grads = to_scores @ key.float() * scale, to_scores.mT @ query.float() * scale, (weights * factors).mT @ grad.float()
    return *(_heads_inside(each, query.dtype) for each in grads), to_scores.to(query.dtype) if wanted[3] else None


def _choose_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options):
    """PyTorch's own choice asks the driver what the GPU can do."""
    if options.get("enable_gqa"):
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    arguments = query, key, value, attn_mask, saves, dropout_p, is_causal
    return aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


STAND_INS = {
    aten.native_dropout.default: GPU.native_dropout,
    **{op: lambda *args: False for name in _CTC_CHOICES for op in (name.default, name.Tensor)},
    aten._embedding_bag.default: _bags,
    aten.cudnn_batch_norm.default: _batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    aten._scaled_dot_product_efficient_attention.default: _attention,
    aten._scaled_dot_product_efficient_attention_backward.default: _attention_backward,
    **{op.default: _widening(op) for op in (aten._softmax, aten._log_softmax)},
    **{op.default: _narrowing(op) for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)},
}
"""For the kernels that the CPU lacks, or that take other arguments there."""


def _replace_kernels():
    operators = [aten.copy_.default, aten.convolution.default, aten.convolution_backward.default]
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and packet not in ("set_", "_efficientzerotensor"):  # which touch no memory
            operators.append(getattr(getattr(aten, packet), overload or "default"))
    _kept.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for op in operators:
            if not op.is_view:
                library.impl(op, partial(_kernel, op), "CUDA", allow_override=True)
        for key in ("AutogradCUDA", "CUDA"):
            library.impl("scaled_dot_product_attention", _choose_attention, key)


def _answer_one(instance, methods):
    """Makes these virtual methods return 1, which is also the `Device` cuda:0 and its default `Stream`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly("define {i64, i64} @one() { ret {i64, i64} {i64 1, i64 0} }")
    engine = llvm.create_mcjit_compiler(module, llvm.Target.from_default_triple().create_target_machine())
    pointer = ctypes.c_void_p.from_address(instance)
    table = (ctypes.c_void_p * 80).from_buffer_copy(ctypes.string_at(pointer.value - 16, 80 * 8))
    for method in methods:
        table[2 + method] = engine.get_function_address("one")
    pointer.value = ctypes.addressof(table) + 16
    _kept.extend([engine, table])


def _replace_device():
    """PyTorch has a guard that does nothing, but its device is -1, and autograd needs a stream on device 0."""
    torch._C._ensureCUDADeviceGuardSet()
    library = ctypes.CDLL(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    _answer_one(guards[1], (1, 2, 5, 6, 9))  # exchangeDevice, getDevice, getStream, getDefaultStream, exchangeStream
    hooks = ctypes.CFUNCTYPE(ctypes.c_void_p)(("_ZN2at6detail12getCUDAHooksEv", library))
    _answer_one(hooks(), (4, 5))  # hasPrimaryContext, init


def _replace_runtime():
    cuda = torch.cuda
    cuda._initialized, cuda.default_generators = True, (GPU.generator(),)
    cuda._exchange_device = cuda._maybe_exchange_device = lambda index: 0
    torch._C._cuda_getDeviceCount, torch._C._cuda_getDevice = (lambda: 1), (lambda: 0)
    cuda.is_bf16_supported = lambda including_emulation=True: True
    cuda.is_current_stream_capturing = lambda: GPU.recording is not None
    cuda.synchronize = lambda device=None: None
    cuda.get_device_capability = lambda device=None: (9, 0)
    torch.accelerator.current_stream = lambda: SimpleNamespace(is_capturing=cuda.is_current_stream_capturing)


def _with_the_hosts_generator(nudger):
    nudger._generators = {CUDA: torch.Generator().manual_seed(0)}


def install():
    assert not torch.cuda.is_available(), "this machine has a real GPU"
    _replace_device()
    _replace_kernels()
    _replace_runtime()
    devices.find = lambda where: GPU
    reference._Nudger.__init__ = _with_the_hosts_generator


def pytest_configure():
    install()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_runtime"):
        pytest.skip("needs CUDA's own runtime")
    GPU.reset()
    raised.clear()
