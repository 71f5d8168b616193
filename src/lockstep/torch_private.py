"""Every private PyTorch name that Lockstep uses, so that a new PyTorch release is one file's work.

Importing this fails if PyTorch lacks one of them, and `startup` then leaves everything to eager.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import attrgetter, floordiv
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils._python_dispatch

from lockstep.errors import Unsupported

# Lowering and programs

Operator = torch._ops.OpOverload


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise each call is wrapped to keep torch.compile out, and the first imports all of it."""
        return False


def schema_of(op: Operator) -> torch.FunctionSchema:
    return op._schema


def entry_of(op: Operator) -> Any:
    """The native function that calling an operator leads to."""
    return op._op


def is_composite(op: Operator) -> bool:
    """Whether an operator has no kernel of its own, only a definition in terms of other operators."""
    own = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has("CompositeImplicitAutograd") and not any(map(has, own))


def run_composite(op: Operator, args: Any, kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def run_shared_kernel(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run the kernel that an operator has for all devices, which is written in terms of other operators."""
    keys = torch._C.DispatchKey
    shared = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), keys.CompositeExplicitAutograd)
    return op._op_dk(
        keys.CompositeExplicitAutograd if shared else keys.CompositeExplicitAutogradNonFunctional, *args, **kwargs
    )


assert_later = torch._assert_async
"""An operator call that raises if its argument is false."""

native_stft: Any = torch._VF.stft  # type: ignore[attr-defined]
convolution_routine = torch._C._select_conv_backend
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence
pad_sequence: Any = torch._C._nn.pad_sequence
view_as_new = torch.ops.aten._unsafe_view.default
"""A view that autograd takes for a new tensor."""

real_fft = torch.ops.aten._fft_r2c.default
ctc_forward, ctc_backward = torch.ops.aten._ctc_loss.Tensor, torch.ops.aten._ctc_loss_backward.Tensor


def resolve_overload(name: str, args: Any, kwargs: Any) -> Operator:
    """The overload of an ATen operator that takes these arguments."""
    return getattr(getattr(torch.ops.aten, name), torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs))


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined]


def shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return storage_id(first) == storage_id(second)


users_of_storage = torch._C._storage_Use_Count


def storage_users(tensor: torch.Tensor) -> int:
    return users_of_storage(storage_id(tensor))


def drop_data(tensor: torch.Tensor, message: str) -> object:
    """Make reading a tensor's data raise `message`. The result keeps `storage_id` from being reused."""
    if tensor.untyped_storage().device.type == "cuda" and torch._C._has_Standard_Deleter(storage_id(tensor)):
        torch._C._free_And_Remove_DeleterFn(storage_id(tensor))  # on the host, pages that are never touched are free
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
        torch._C._set_storage_data_ptr_access_error_msg(storage_id(tensor), message)
    else:  # only CUDA builds have that function, so elsewhere this sets the flag that it would
        ctypes.c_bool.from_address(storage_id(tensor) + _unreadable_flag()).value = True
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # which also works out the flags that depend on that one
    return tensor.untyped_storage()


UNREADABLE = "Cannot access data pointer"  # how PyTorch's message starts where `drop_data` couldn't set its own


@cache
def _unreadable_flag() -> int:
    """Its offset in a `StorageImpl`. It lies between two flags that every build can set, which show where they are."""
    tensor, offsets = torch.empty(1, device="cpu"), []
    for set_flag in (torch._C._set_throw_on_mutable_data_ptr, torch._C._set_warn_deprecated_on_mutable_data_ptr):
        before = ctypes.string_at(storage_id(tensor), 80)
        set_flag(tensor)
        after = ctypes.string_at(storage_id(tensor), 80)
        offsets.append(max((place for place in range(80) if before[place] != after[place]), default=0))
    if offsets[1] != offsets[0] + 2:
        raise Unsupported("this build of PyTorch lays its storages out in an unknown way")
    return offsets[0] + 1


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def bump_versions(tensors: list[torch.Tensor]) -> None:
    torch._C._increment_version(tensors)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not. No dispatch mode sees this."""
    with torch._C._DisableTorchDispatch():
        return tensor._indices(), tensor._values()


def sparse_from_parts(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """A COO tensor on the same memory, with nothing checked."""
    return torch.sparse_coo_tensor(indices, values, shape, device=values.device, check_invariants=False)


without_dispatch_modes = torch._C._DisableTorchDispatch


def generator_address(generator: torch.Generator) -> int:
    return int(generator._cdata)  # type: ignore[attr-defined]


def implementation_address(tensor: torch.Tensor) -> int:
    return tensor._cdata


# Capture

OperatorPacket = torch._ops.OpOverloadPacket
TensorBase = torch._C.TensorBase
InferenceMode = torch._C._InferenceMode
DisableSubclasses = torch._C.DisableTorchFunctionSubclass
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"  # attributes of nn.Module
FORWARD_HOOKS = "_forward_hooks"
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
IS_REPLICA = "_is_replica"  # set on the copies that DataParallel makes of a module
TENSOR_HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}

set_grad_enabled = torch._C._set_grad_enabled
profiler_enabled = torch.autograd._profiler_enabled
group_by_device_and_dtype = torch._C._group_tensors_by_device_and_dtype
broadcast_sizes = torch._C._infer_size
parse_to = torch._C._nn._parse_to
log_api_usage = torch._C._log_api_usage_once
enter_range = torch.ops.profiler._record_function_enter_new
exit_range = (torch.ops.profiler._record_function_exit, torch.ops.profiler._record_function_exit._RecordFunction)
LAZY_ATTRIBUTES = (torch._ops._Ops.__getattr__, torch._ops._OpNamespace.__getattr__, OperatorPacket.__getattr__)
HAS_TORCH_FUNCTION = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
)
FUNCTION_HOLDERS = [vars(torch._C)[name] for name in ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")]
unique, unique_consecutive = torch._unique2, FUNCTION_HOLDERS[0].unique_consecutive

THREAD_HOOKS: dict[str, tuple[Any, ...]] = {
    "a torch dispatch mode": (torch._C._len_torch_dispatch_stack,),
    "a torch.func transform": (torch._C._are_functorch_transforms_active,),
    "torch.jit.trace": (torch._C._is_tracing,),
    "a hook on saved tensors": (torch._C._autograd._top_saved_tensors_default_hooks, True),
    "anomaly detection": (torch.is_anomaly_enabled,),
    "forward-mode differentiation": (lambda: torch.autograd.forward_ad._current_level >= 0,),
}
"""Calls that say whether something intercepts this thread's torch calls. Each gives a false value if nothing does."""

IMPLIED_BY_THREAD_HOOKS = (
    *(probe[0] for probe in THREAD_HOOKS.values() if len(probe) == 1),
    torch._C._get_tracing_state,
)
function_modes_are_active = torch._C._is_torch_function_mode_enabled
count_function_modes, function_mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
push_function_mode, pop_function_mode = torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack
overrides_are_disabled = torch._C._is_torch_function_all_disabled
DEVICE_MODE = "torch.utils._device", "DeviceContext"
deterministic_algorithms = torch._C._get_deterministic_algorithms
enforces_grad_layout = getattr(torch._C, "_is_grad_layout_enforcement_enabled", lambda: True)
ATTENTION_SETTINGS = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_sdp_priority_order,
)
CONVOLUTION_SETTINGS = (torch._C._get_mkldnn_enabled, torch._C._get_cudnn_enabled)
_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic", "allow_tf32", "depthwise_kernel")
CUDNN_SETTINGS = {
    getattr(torch._C, name.format("set")): getattr(torch._C, name.format("get"))
    for name in (*("_{}_cudnn_" + flag for flag in _CUDNN_FLAGS), "_cuda_{}_cudnn_benchmark_limit")
    if hasattr(torch._C, name.format("set"))
}
"""Each setter with its getter."""
set_precision, get_precision = torch._C._set_fp32_precision_setter, torch._C._get_fp32_precision_getter
ADDRESS_FIELD = "_cdata"
_QUERY_PREFIXES = ("_get_", "_is_", "_has_", "_cuda_is", "_xpu_is", "_accelerator_get", "_cuda_getDevice")


def reads_a_setting(function: Any) -> bool:
    """Whether a function of `torch._C` only reports process-wide state."""
    name = function.__name__
    return name.startswith(_QUERY_PREFIXES) and getattr(torch._C, name, None) is function


def only_finds_members(function: Any) -> bool:
    """Whether it is the stock `Module.__getattr__`, which looks in each of `MODULE_MEMBERS` and otherwise raises."""
    code = function.__code__ if type(function) is FunctionType else None
    if code is None or code.co_qualname != "Module.__getattr__" or code.co_consts[1:4] != MODULE_MEMBERS:
        return False
    return code.co_names == ("__dict__", "AttributeError", "type", "__name__")


def source_of_script(scripted: Any) -> Any:
    """The Python function that `torch.jit.script` or `torch.jit.trace` was given, or None."""
    return getattr(scripted, "_torchdynamo_inline", None)


def unwrap_compiler_marker(function: Any) -> str | None:
    """For a wrapper that only hides a function from torch.compile, the closure variable that holds the function."""
    place = function.__globals__.get("__name__"), function.__code__.co_qualname
    hides = ("torch._compile", "_disable_dynamo.<locals>.inner")
    return "fn" if place in (hides, ("torch._dynamo.eval_frame", "DisableContext.__call__.<locals>._fn")) else None


def keys_with_python_kernels(op: Operator) -> list[str]:
    """The dispatch keys for which `torch.library` was given a function, less those that `custom_op` fills itself."""
    if op.name() in torch._library.custom_ops.OPDEFS:
        return []
    stem = op.name().replace("::", "/")
    entries = (entry.rpartition("/") for entry in list(torch.library._impls))
    return [key or "CompositeImplicitAutograd" for name, _, key in entries if name.removesuffix(".default") == stem]


def is_declared_effectful(op: Operator) -> bool:
    entry = torch._library.simple_registry.singleton.find(op.name())
    return getattr(getattr(entry, "effect", None), "effect", None) is not None


OPAQUE_MODULES = ("torch._dynamo.eval_frame", "torch._inductor", "torch._functorch", "torch._tensor_str")


def set_versions(tensors: list[torch.Tensor], versions: list[int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(tensors), tuple(versions))


def is_python_node(node: Any) -> bool:
    return isinstance(node, torch._C._FunctionBase) and not hasattr(node, "counts_as_native")


def unhooked_saved_tensors(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """What a native node has saved, each with the slot that takes hooks. A stale or freed tensor is left out."""
    for name in () if isinstance(node, torch._C._FunctionBase) else _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):
            slots = getattr(node, f"_raw{name}")
            is_list = isinstance(slots, tuple)
            if all(slot.unpack_hook is None for slot in (slots if is_list else (slots,))):
                pairs = zip(slots, getattr(node, name), strict=True) if is_list else [(slots, getattr(node, name))]
                yield from (pair for pair in pairs if pair[1] is not None)


@cache
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def count_as_native(node: Any) -> None:
    """For the node of one of lowering's own Functions, whose backward only calls operators on what it saved."""
    node.counts_as_native = True


def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def negated_lazily(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def next_sequence_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def gradient_metadata(node: Any, number: int) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
    metadata = node._input_metadata[number]
    return tuple(metadata.shape), metadata.dtype, metadata.device


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saves_tensors(node: Any) -> bool:
    return any(name.startswith("_raw_saved_") for name in dir(node))


def run_node(node: Any, number: int, gradient: torch.Tensor) -> None:
    """Run one autograd node on the gradient for one of its call's results. This frees nothing."""
    if isinstance(node, torch._C._FunctionBase):  # it can't be called, but raises in the same way for this
        list(node.saved_tensors)
    else:
        node(*(gradient if each == number else None for each in range(len(node._input_metadata))))


def says_saved_tensor_is_lost(error: Exception) -> bool:
    """Autograd has no type of exception for a saved tensor that has been freed or overwritten."""
    return "a second time" in str(error) or "modified by an inplace operation" in str(error)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values lie in strided memory that kernels can read. A batch under vmap has no storage."""
    special = tensor.is_nested or tensor.is_quantized or dispatch_bits(tensor) & lazy_bits()
    in_memory = tensor.layout is torch.strided and torch._C._has_storage(tensor)
    return in_memory and not special and (tensor.is_cpu or tensor.is_cuda)


def is_ordinary_view(tensor: torch.Tensor) -> bool:
    """Whether it is ordinary but for a lazy conjugation or negation, which lowering follows inside a trace."""
    with torch.no_grad(), torch._C.DisableTorchFunction():
        tensor = tensor._conj() if tensor.is_conj() else tensor
        return is_ordinary(negated_lazily(tensor) if tensor.is_neg() else tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and is_ordinary(tensor)


def new_fake_mode() -> Any:
    """A mode whose tensors have SymPy formulas for sizes. Its `shape_env` collects what is assumed of those."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Environment(ShapeEnv):
        def _get_user_frame(self) -> None:
            """Finding the line to blame for a guard would import most of torch.export."""

    environment = Environment(duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    mode = FakeTensorMode(shape_env=environment, allow_fallback_kernels=False)
    mode.cache_enabled = False
    return mode


def new_size_symbol(mode: Any, name: str, value: int) -> Any:
    from torch._guards import Source
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = type("InputSize", (Source,), {"_name_template": name, "name": name})()
    return mode.shape_env.create_symbol(value, source, DimDynamic.DYNAMIC)


def formula_printer() -> Callable[[Any], str]:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint


def as_fake(mode: Any, meta: torch.Tensor, device: torch.device) -> torch.Tensor:
    from torch._subclasses.fake_tensor import FakeTensor

    return FakeTensor(mode, meta, device)


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    from unittest import mock

    from torch import _meta_registrations

    # PyTorch 2.11 branches on the remainder to round a pooled size down, which would guard every size's parity.
    with mode, _python_kernels(), mock.patch.object(_meta_registrations, "div_rtn", floordiv, create=True):
        yield


class _Storage(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *call: Any) -> Any:
        return NotImplemented


def without_memory(nbytes: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Something to pass to `unchecked_view`, whose storage has a size that may be symbolic."""
    return torch.Tensor._make_wrapper_subclass(_Storage, (0,), (1,), dtype=dtype, device=device, storage_size=nbytes)


def unchecked_view(tensor: torch.Tensor, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """A plain tensor on the same storage, whose sizes may be symbolic. Neither autograd nor a mode sees this."""
    return _as_strided(_META_KERNEL, tensor, shape, strides, offset)


_as_strided, _META_KERNEL = torch.ops.aten.as_strided.default._op_dk, torch._C.DispatchKey.Meta


def set_lazy_bits(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)


def _python_kernels() -> contextlib.AbstractContextManager[Any]:
    """Where an operator is also written in Python, use that on this thread."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


@contextlib.contextmanager
def python_matmul() -> Iterator[None]:
    """Attention also calls dropout, whose Python kernel does not make the calls that eager makes."""
    from unittest import mock

    dropout = torch.ops.aten.dropout.default
    kernels, found = (mock.patch.dict(each, clear=True) for each in (dropout.py_kernels, dropout._dispatch_cache))
    with kernels, found, _python_kernels():
        yield


def shares_version(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_inference() or second.is_inference():
        return True
    before = second._version
    with torch.autograd._unsafe_preserve_version_counter(first):
        torch._C._increment_version([first])
        return second._version != before


def dispatch_bits(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def tracking_bit() -> int:
    """The bit that every tensor has, unless it was made in inference mode."""
    return torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).raw_repr()


@cache
def lazy_bits() -> int:
    """The bits that say that a tensor's memory doesn't hold its values: it is negated, conjugated, zero or fake."""
    keys = map(torch._C._dispatch_key_parse, ("Negative", "Conjugate", "ZeroTensor", "Fake"))
    return sum(torch._C.DispatchKeySet(key).raw_repr() for key in keys)


STEP_COUNT = sys.modules["torch.optim.optimizer"]._get_value
OPTIMIZER_CAPTURE_CHECK = torch.optim.Optimizer._accelerator_graph_capture_health_check
INIT_GROUP = "_init_group"  # the method of each optimizer that lists a group's tensors, creating any missing state
SCALAR_STATE = ("state_steps", "mu_products", "etas")  # its lists of the tensors that are passed to `STEP_COUNT`
SCHEDULER_COUNT, SCHEDULER_UPDATE = "_step_count", "_update_lr"
SCHEDULER_FLAGS = ("_wrapped_by_lr_sched", "_opt_called")


@cache
def only_counts_and_updates(step: Any) -> bool:
    """Whether a scheduler's `step`, given calls in the right order, just adds to its count and calls its update."""
    names = "_step_count hasattr optimizer step warnings warn UserWarning getattr EPOCH_DEPRECATION_WARNING _update_lr"
    optimizer, seen = SimpleNamespace(step=SimpleNamespace(_wrapped_by_lr_sched=True), _opt_called=True), []
    stub = SimpleNamespace(_step_count=1, optimizer=optimizer)
    stub._update_lr = lambda epoch: seen.append((stub._step_count, epoch))
    with contextlib.suppress(Exception):
        same_names = " ".join(step.__code__.co_names) == names
        return same_names and step(stub) is None and step(stub) is None and seen == [(2, None), (3, None)]
    return False


# Python that autograd calls, and torch.func

FunctionContext = torch._C._FunctionBase
SAVED, DIRTY, MATERIALIZES = "to_save", "dirty_tensors", "materialize_grads"
CONTEXT_STATE = (SAVED, DIRTY, MATERIALIZES, "saved_for_forward", "non_differentiable", "output_grad_dtypes")
OPERATOR_AUTOGRAD = ("_setup_context_fn", "_backward_fn")
CONTEXT_WRAPPERS, INNER_CONTEXT = "torch._functorch.autograd_function", "_pt_inner_ctx"  # a module, and an attribute
CHECKPOINT_EARLY_STOP, CHECKPOINT_DEBUG = "_enable_checkpoint_early_stop", "_checkpoint_debug_enabled"
allows_reentrant_checkpoint = torch.autograd._is_checkpoint_valid
transforms_are_active = torch._C._are_functorch_transforms_active
push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
running_node = torch._C._current_autograd_node
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks

_functorch: Any = torch._C._functorch
_autograd: Any = torch._C._autograd
is_transformed = _functorch.is_functorch_wrapped_tensor
LEVELS = {
    **{
        getattr(_functorch, f"_{name}_increment_nesting"): getattr(_functorch, f"_{name}_decrement_nesting")
        for name in ("vmap", "grad", "jvp")
    },
    torch._C._enter_dual_level: torch._C._exit_dual_level,
}
"""The function that enters each kind of transform, and the one that leaves it."""

WRAPPING = (
    _functorch._add_batch_dim,
    _functorch._remove_batch_dim,
    _functorch._wrap_for_grad,
    _functorch._unwrap_for_grad,
    _functorch.unwrap_if_dead,
)
WRAPPER_QUERIES = (
    is_transformed,
    _functorch.is_batchedtensor,
    _functorch.maybe_get_level,
    _functorch._assert_wrapped_functional,
    *filter(None, [getattr(torch._C, "_is_fake_tensor", None)]),
)
AttentionKernel = torch._C._SDPBackend
SWITCHES = {
    _functorch.set_inplace_requires_grad_allowed: _functorch.get_inplace_requires_grad_allowed,
    torch._C._set_sdp_priority_order: torch._C._get_sdp_priority_order,
    torch._C._set_fwd_grad_enabled: torch._C._is_fwd_grad_enabled,
    _autograd._saved_tensors_hooks_disable: _autograd._saved_tensors_hooks_get_disabled_error_message,
    _autograd._saved_tensors_hooks_enable: _autograd._saved_tensors_hooks_get_disabled_error_message,
    **{
        getattr(torch._C, f"_set_sdp_use_{name}"): getattr(torch._C, f"_get_{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
}
"""Setters that a trace repeats in their turn, each with its getter."""

TRANSFORM_MODULES = tuple(
    f"torch._functorch.{name}"
    for name in ("apis", "autograd_function", "eager_transforms", "functional_call", "predispatch", "utils", "vmap")
)
ONLY_FOR_OTHER_TOOLS = {
    ("torch._export.utils", "_maybe_find_pre_dispatch_tf_mode_for_export"): None,
    ("torch._dynamo.mutation_guard", "GenerationTracker.tag"): None,
    ("torch._dynamo.mutation_guard", "_GenerationTracker.tag"): None,  # its name in PyTorch 2.16
    ("torch._dynamo.compiled_autograd", "_disable"): contextlib.nullcontext(),
    ("torch.utils._contextlib", "_set_stack_frame_name"): None,
}
"""By module and name, functions that only serve torch.compile, torch.export or tracebacks, and their results here."""

LOAD_ONCE = (
    ("torch._functorch.predispatch", "lazy_load_decompositions"),
    ("torch._functorch.vmap", "lazy_load_decompositions"),
    ("torch.autograd.forward_ad", "_maybe_load_decompositions"),
)


@contextlib.contextmanager
def thread_state_restored_on_error() -> Iterator[None]:
    """Leave the transforms and saved-tensor hooks that a failed replay had entered, and undo its switches."""
    depth, hooks = _functorch.get_dynamic_layer_stack_depth(), _autograd._top_saved_tensors_default_hooks(True)
    switches = {getter: getter() for getter in SWITCHES.values()}
    was_dual = torch.autograd.forward_ad._current_level >= 0
    try:
        yield
    except BaseException:
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        while _autograd._top_saved_tensors_default_hooks(True) != hooks:
            pop_saved_tensor_hooks()
        if not was_dual:
            with contextlib.suppress(RuntimeError):  # there is no way to ask whether a level was entered
                torch._C._exit_dual_level(level=0)
        for setter, getter in SWITCHES.items():
            wanted, enables = switches[getter], setter is _autograd._saved_tensors_hooks_enable
            if getter() != wanted and enables is (wanted is None):
                setter() if enables else setter(wanted)
        raise


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """For work on ordinary tensors during a batched backward, where drawing random numbers is otherwise an error."""
    batching = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
    with torch._C._DisableFuncTorch(), torch._C._ExcludeDispatchKeyGuard(batching):
        yield


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The ordinary tensor inside the wrappers of torch.func."""
    while is_transformed(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


class _Identity(torch.autograd.Function):
    forward = staticmethod(lambda value: value)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


@cache
def apply_takes_keywords() -> bool:
    """In PyTorch 2.11, a custom Function's `apply` raises if it is given any."""
    with contextlib.suppress(TypeError), torch._C._DisableFuncTorch():
        return _Identity.apply(value=True)
    return False


def function_of(node: Any) -> type | None:
    return getattr(node, "_forward_cls", None)


def offer_no_grad_buffers(function: Any) -> None:
    """Make a Function's `ctx.input_grad_buffers`, where PyTorch has that, say None for each of `needs_input_grad`."""
    if hasattr(context := function._backward_cls, "input_grad_buffers"):
        context.input_grad_buffers = property(lambda ctx: (None,) * len(ctx.needs_input_grad))


def is_wanted(node: Any) -> bool:
    """Whether the backward under way has any use for a gradient that is sent to this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` was asked for
        return True


def registered_autograd(op: Operator) -> Any:
    """The object that holds a custom operator's Python backward under `OPERATOR_AUTOGRAD`, or None."""
    return torch._library.custom_ops.OPDEFS.get(op.name())


def stop_recomputation() -> Exception:
    return sys.modules["torch.utils.checkpoint"]._StopRecomputationError()


def stops_recomputation(error: BaseException) -> bool:
    return type(error).__name__ == "_StopRecomputationError" and type(error) is type(stop_recomputation())


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Tell CUDA's allocator that a capture into `pool` is over. Raises if it knows of none."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


# Distributed

_DDP = torch.nn.parallel.DistributedDataParallel
BEFORE_DDP_FORWARD, AFTER_DDP_FORWARD = _DDP._pre_forward, _DDP._post_forward
# With none of these set, the second neither communicates nor looks at the module's output.
DDP_OPTIONS = (
    "find_unused_parameters",
    "static_graph",
    "buffer_hook",
    "_use_python_reducer",
    "_delay_all_reduce_params",
)
DDP_FORWARD = _DDP._run_ddp_forward
running_ddp = _DDP._get_active_ddp_module
LOCAL_SHARD = "_local_tensor"  # of a DTensor
SHARDING_MODULES = ("torch.distributed.fsdp._fully_shard", "torch.distributed.fsdp._runtime_utils")
COLLECTIVE_MODULES = tuple(
    f"torch.distributed.{name}"
    for name in ("c10d_logger", "distributed_c10d", "_functional_collectives", "nn.functional")
)


def default_group_field() -> tuple[Any, str]:
    return torch.distributed.distributed_c10d._world, "_default_pg"


def is_dtensor(value: Any) -> bool:
    """Importing the class is slow, and there can be no instance until someone has."""
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)


# torch.compile


def hide_from_dynamo(function: Any) -> Any:
    """What `torch.compiler.disable` does, without importing Dynamo or adding a frame."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
    return function


HigherOrderOperator = torch._ops.HigherOrderOperator
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"  # the key for the user's `context_fn` in a checkpointed graph's `meta`


def compiled_module_class() -> Any:
    """What torch.compile wraps a module in. It takes the module, and a function that compiles a callable."""
    import torch._dynamo

    return torch._dynamo.OptimizedModule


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


# Watching a script

MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


def before_module_call(get: Callable[..., None]) -> None:
    """Each call starts by looking for a compiled one. `get` becomes the `__get__` of the default, which is None."""
    setattr(torch.nn.Module, COMPILED_CALL, type("NoCompiledCall", (), {"__get__": get})())


def may_have_parameters(module: torch.nn.Module) -> bool:
    return bool(vars(module).get("_parameters") or vars(module).get("_modules"))


def before_backward(notify: Callable[[], None]) -> None:
    """`torch.autograd.backward` and `grad` both start with this helper."""
    helper = torch.autograd._tensor_or_tensors_to_tuple

    def notifying(*args: Any) -> Any:
        notify()
        return helper(*args)

    torch.autograd._tensor_or_tensors_to_tuple = notifying  # type: ignore[assignment]


# Names that are first used in the middle of a call, where it would be too late to find one missing

_ATTRIBUTES = (
    (torch.nn.Module(), (COMPILED_CALL, PLAIN_CALL, FORWARD_HOOKS, *MODULE_MEMBERS)),
    (torch.Tensor, (*TENSOR_HOOKS, ADDRESS_FIELD, "_version", "_base", "_conj", "_indices", "_values")),
    (torch.Generator, (ADDRESS_FIELD,)),
    (FunctionContext, (SAVED, DIRTY, MATERIALIZES, "_sequence_nr", "_input_metadata")),
    (view_as_new, ("_schema", "_op", "_op_dk")),
)
_LOADED_ON_DEMAND = ("_dynamo", "_guards")
_IN_SOME_BUILDS = ("distributed", "_cuda", "_CUDA", "_has_Standard_Deleter", "_free_And_Remove_DeleterFn")


def _look_up_names(code: CodeType) -> None:
    """Follows each dotted name that starts at a module. A name that the code also has as a string is optional."""
    owner = None
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(owner, ModuleType):
            is_optional = name in code.co_consts or name.startswith(_LOADED_ON_DEMAND + _IN_SOME_BUILDS)
            owner = None if is_optional else getattr(owner, name)
        else:
            owner = globals().get(name) if step.opname == "LOAD_GLOBAL" else None
        if isinstance(name, CodeType):
            _look_up_names(name)


_look_up_names(sys._getframe().f_code)
for _owner, _names in _ATTRIBUTES:
    attrgetter(*_names)(_owner)
