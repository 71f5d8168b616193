"""Runs a function eagerly and compiled, each on its own copy of the arguments, and compares all that can be seen."""

import copy
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.utils import _pytree

import lockstep
from lockstep.graph import randomness
from lockstep.program.native import NativeShapes

# Relative and absolute: `torch.testing.assert_close`'s defaults.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


class EagerRaises(Exception):
    """The case is not valid input, so there is nothing to compare."""


class OverLimit(AssertionError):
    """Some values are further from eager's than rounding is allowed to take them."""


def tensors_in(nested):
    found = []
    for leaf in _pytree.tree_leaves(nested):
        if isinstance(leaf, torch.nn.Module):
            found += [*leaf.parameters(), *leaf.buffers()]
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def is_plain(tensor):
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def copied(nested, widen=False):
    """Leaf tensors with the same strides, offsets and sharing of memory. `widen` makes floats float64."""
    storages, copies = {}, {}

    def one(leaf):
        if isinstance(leaf, torch.nn.Module):
            return copy.deepcopy(leaf).double() if widen else copy.deepcopy(leaf)
        if widen and isinstance(leaf, torch.dtype) and (leaf.is_floating_point or leaf.is_complex):
            return torch.complex128 if leaf.is_complex else torch.float64
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in copies:
            tensor = leaf.detach().clone() if not is_plain(leaf) or leaf.is_conj() else on_new_storage(leaf)
            copies[id(leaf)] = tensor.requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    def on_new_storage(tensor):
        key = tensor.untyped_storage()._cdata, tensor.dtype
        if key not in storages:
            whole = tensor.detach().new_empty(0).set_(tensor.untyped_storage()).clone()
            whole = whole.cdouble() if widen and whole.is_complex() else whole
            storages[key] = whole.double() if widen and whole.is_floating_point() else whole
        whole = storages[key]
        return whole.new_empty(0).set_(whole.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

    return _pytree.tree_map(one, nested)


def observe(function, args):
    """A call's results, arguments and gradients by name, with the state of the random stream."""
    torch.manual_seed(0)
    results = _pytree.tree_leaves(function(*args))
    seen = {f"result {number}": result for number, result in enumerate(results)}
    for number, tensor in enumerate(tensors_in(args)):
        seen |= {f"argument {number}": tensor, f"gradient {number}": tensor.grad}
    return seen | {"random state": torch.cat([state for _, state in randomness.save()])}


def sharing(seen):
    """For each tensor, the first one on the same storage and the distance from it."""
    first, found = {}, {}
    for name, tensor in seen.items():
        if isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.numel():
            other = first.setdefault(tensor.untyped_storage()._cdata, name)
            found[name] = other, tensor.data_ptr() - seen[other].data_ptr()
    return found


def layout_of(tensor):
    stepping = is_plain(tensor) and tensor.numel()
    strides = (
        [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1] if stepping else []
    )
    return tensor.dtype, tuple(tensor.shape), strides, tensor.layout, tensor.requires_grad


def dense(tensor):
    tensor = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def require_same_values(name, actual, expected, exact):
    """Beyond the usual tolerance, `exact()` gives float64's answer, and twice eager's own error is the limit."""
    actual, expected = dense(actual), dense(expected)
    if actual.dtype not in TOLERANCES:
        actual, expected = (each.view(torch.uint8) if each.is_floating_point() else each for each in (actual, expected))
        wrong = actual != expected
    else:
        rtol, atol = TOLERANCES[actual.dtype]
        epsilon, actual, expected = torch.finfo(actual.dtype).eps, actual.double(), expected.double()
        wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
        if wrong.any() and (truth := exact()) is not None:
            truth = dense(truth).double()
            finite = truth.isfinite() & expected.isfinite()
            if finite.any():
                limit = (2 * (expected - truth).abs()[finite].max()).clamp_min(epsilon * truth.abs()[finite].max())
                wrong &= ~(finite & ((actual - truth).abs() <= limit))
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise OverLimit(
            f"{name} differs in {int(wrong.sum())} of {wrong.numel()} elements: "
            f"{actual[at].item()} at {at} where eager has {expected[at].item()}"
        )


def compare(function, *args, undefined=False, exactly=False, backend="fuse", dynamic=None):
    """Assert that the first call, which records, leaves the next one equal to eager, and return that call's stats.

    `undefined` is for results whose elements may hold anything, and `exactly` allows no rounding. With `dynamic=True`
    the same compiled function is then checked on arguments of other sizes, wherever eager accepts those.
    """
    try:
        expected = observe(function, copied(args))
    except Exception as error:
        raise EagerRaises(repr(error)) from error
    compiled = lockstep.compile(function, backend=backend, dynamic=dynamic)
    same_objects = any(isinstance(leaf, torch.nn.Module) for leaf in _pytree.tree_leaves(args))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lockstep.EagerWarning)
        observe(compiled, given := copied(args))
        actual = observe(compiled, restored(given, args) if same_objects else copied(args))
        require_same(function, args, actual, expected, undefined, exactly)
        stats = lockstep.stats(compiled)
        for other in resized(args) if dynamic else ():
            try:
                expected = observe(function, copied(other))
            except Exception:
                continue
            require_same(function, other, observe(compiled, copied(other)), expected, undefined, exactly)
    return stats


def resized(args):
    """The arguments with each of their two smallest sizes, 0 and 1 apart, made longer wherever it occurs."""
    tensors = [leaf for leaf in _pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor)]

    def longer(tensor, size):
        result, repeats = tensor.detach(), torch.arange(2 * size + 17) % size
        for dim in (dim for dim in range(tensor.ndim) if tensor.shape[dim] == size):
            result = result.index_select(dim, repeats)
        return result.requires_grad_(tensor.requires_grad)

    sizes = sorted({size for tensor in tensors for size in tensor.shape if 1 < size <= 64})
    for size in sizes[:2] if all(map(is_plain, tensors)) else ():
        if all(tensor.shape.count(size) <= 3 for tensor in tensors):
            yield _pytree.tree_map_only(torch.Tensor, partial(longer, size=size), args)


def require_same(function, args, actual, expected, undefined, exactly):
    wide = {}

    def exact(name):
        if not wide:
            try:
                wide.update(observe(function, copied(args, widen=True)))
            except RuntimeError:  # the function itself insists on a dtype
                return None
        return wide[name]

    assert actual.keys() == expected.keys(), "the number of results differs"
    for name, wanted in expected.items():
        got = actual[name]
        assert type(got) is type(wanted), f"{name} is a {type(got).__name__}, not a {type(wanted).__name__}"
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted or (got != got and wanted != wanted), f"{name} is {got}, not {wanted}"
            continue
        assert layout_of(got) == layout_of(wanted), f"{name} is {layout_of(got)}, not {layout_of(wanted)}"
        if exactly:
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
        elif not undefined or name == "random state":
            require_same_values(name, got, wanted, lambda name=name: exact(name))
    assert sharing(actual) == sharing(expected), f"memory is shared as {sharing(actual)}, not {sharing(expected)}"


def restored(used, original):
    """Put the original values back, for arguments such as modules that a compiled call may know by identity."""
    for tensor, source in zip(tensors_in(used), tensors_in(original), strict=True):
        tensor.grad = None
        if not torch.equal(tensor, source):
            tensor.data.copy_(source)
    return used


def agree(function, *args, kernels=None, library_calls=0, **options):
    """As `compare`, and assert that one compiled graph did all the work. None accepts any count."""
    stats = compare(function, *args, **options)
    assert stats.compiled and stats.graphs == 1 and not stats.breaks, stats
    assert kernels in (None, stats.kernels), f"{stats.kernels} kernels, not {kernels}"
    assert library_calls in (None, stats.library_calls), f"{stats.library_calls} library calls, not {library_calls}"
    return stats


@contextmanager
def programs():
    """Collects the fused graph of each CPU program that is built."""
    graphs, build = [], NativeShapes.__init__

    def spy(program, lowered, graph, *rest):
        graphs.append(graph)
        build(program, lowered, graph, *rest)

    with mock.patch.object(NativeShapes, "__init__", spy):
        yield graphs


def nodes_of(graphs, kind):
    return [node for graph in graphs for node in graph.nodes if isinstance(node, kind)]


def with_backward(function):
    """`function`, and then backward from each differentiable result with a gradient that varies between elements."""

    def step(*args):
        results = function(*args)
        results = list(results) if isinstance(results, tuple | list) else [results]
        roots = [result for result in results if result.requires_grad]
        gradients = [
            (torch.arange(root.numel(), device=root.device) % 7 - 2.5).to(root.dtype).view(root.shape) for root in roots
        ]
        if roots:
            torch.autograd.backward(roots, gradients)
        return [result.detach() for result in results]

    return step
