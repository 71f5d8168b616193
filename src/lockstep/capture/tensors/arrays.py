"""NumPy's functions, methods, operators and draws, which a replay repeats in NumPy itself.

A call whose arguments are known before the program is *early*: the guards make it, and its result then counts as read
from outside. A call that needs a result of the program is *late*: it is made afterwards, if its own result is kept.
"""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import pickle
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from lockstep.capture.contents import field, items_of
from lockstep.capture.expressions import Apply, Attribute, Label, List, Ref, Tuple
from lockstep.capture.interpreter import prelude
from lockstep.capture.interpreter.machine import Raised
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.pure import derive
from lockstep.capture.registry import Break, methods, redirect, rule
from lockstep.capture.rules.attributes import BIND_AS_METHODS, FIELD_RULES
from lockstep.capture.rules.operators import INDEX_RULES, OPERAND_RULES, is_plain
from lockstep.capture.tensors.array_memory import NUMERIC, expect_apart, overlap, read_early, share
from lockstep.capture.tensors.numbers import comes_from_data
from lockstep.capture.tensors.operations import record
from lockstep.capture.tensors.recording import TensorRecording
from lockstep.capture.tensors.sizes import count_elements, same_size
from lockstep.capture.values import SCALARS
from lockstep.trace.ir import Arithmetic, NumberVar
from lockstep.trace.numbers import OPERATORS

# None of these fails for the values in an array, so they can wait until after the program.
_CAN_WAIT = (
    "sum mean std var min max prod median argmin argmax cumsum round clip copy astype flatten item array "
    "__float__ __neg__ __abs__ __str__ __repr__ __format__"
)
_EARLY_ONLY = (
    "asarray ascontiguousarray zeros ones empty full zeros_like ones_like empty_like full_like arange linspace eye tri "
    "tril triu diag meshgrid concatenate stack hstack vstack column_stack split array_split append delete insert tile "
    "repeat pad reshape ravel squeeze expand_dims transpose swapaxes moveaxis broadcast_to flip roll take where "
    "take_along_axis put put_along_axis fill fill_diagonal copyto nonzero flatnonzero argwhere count_nonzero unique "
    "sort argsort argpartition searchsorted bincount isin setdiff1d all any cumprod diff dot outer interp average "
    "percentile quantile nan_to_num isclose allclose array_equal isscalar ndim shape tolist "
    "__getitem__ __setitem__ __contains__ __bool__ __int__ __index__ __invert__ __pos__"
)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge")
_SEQUENCES = (list, tuple, deque, torch.Size)
_GENERATORS = (np.random.RandomState, np.random.Generator)
_TESTS = {np.isnan: math.isnan, np.isinf: math.isinf, np.isfinite: math.isfinite}  # which a program can make
_LONGEST_SEQUENCE = 1024


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    """Convert the leaves of arguments."""
    if type(value) is slice:
        return slice(*_mapped(convert, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {name: _mapped(convert, each) for name, each in value.items()}
    return type(value)([_mapped(convert, each) for each in value]) if type(value) in (list, tuple) else convert(value)


def opened(rec: TensorRecording, value: Any, leaves: list[Any]) -> Any:
    """An argument with its containers read and copied. What they hold is added to `leaves`."""
    kind = type(value)
    if kind is slice:
        return slice(*(opened(rec, rec.call(getattr, (value, part)), leaves) for part in ("start", "stop", "step")))
    if kind in _SEQUENCES and len(value) <= _LONGEST_SEQUENCE:
        return (tuple if issubclass(kind, tuple) else list)([opened(rec, x, leaves) for x in items_of(rec, value)])
    if not (value.dtype.kind in NUMERIC if kind is np.ndarray else is_plain(value) and not _is_callback(value)):
        raise Break(f"NumPy is passed a {kind.__name__} that can't be followed")
    leaves.append(value)
    return value


def _is_callback(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def early_operand(rec: TensorRecording, value: Any) -> Any:
    """How the guards name an opened argument."""
    if type(value) is slice:
        return Apply(slice, *(early_operand(rec, part) for part in (value.start, value.stop, value.step)))
    if type(value) in (list, tuple):
        return (List if type(value) is list else Tuple)(*(early_operand(rec, each) for each in value))
    symbol = rec.symbols.varying(value)
    if not symbol and type(value) is int:
        rec.attempt.policy.fixed_sizes.add((rec.attempt.where(), value + 0))
    if not symbol or symbol.ref:
        return rec.guards.operand(value)
    if symbol.call:
        return Apply(symbol.call[0], *(early_operand(rec, arg) for arg in symbol.call[1]))
    return _from_input_sizes(rec, symbol.var)


def _from_input_sizes(rec: TensorRecording, number: Any) -> Any:
    """How the guards work out a number that the program computes from sizes. They know only those of the inputs."""
    if type(number) is not NumberVar or number in rec.trace.numbers:
        return rec.trace.numbers.get(number, number)
    node = next((each for each in rec.trace.nodes if type(each) is Arithmetic and each.result is number), None)
    if node:
        return Apply(OPERATORS[node.op], *(_from_input_sizes(rec, arg) for arg in node.args))
    for tensor, var, _ in rec.inputs.entries:
        for dim in rec.inputs.varying.get(var, ()):
            if var.type.shape[dim] == number.example:  # and the program checks that this is no coincidence
                size = rec.symbols[id(rec.trace.query(tensor, "size", dim))].var
                rec.check(rec.trace.add_arithmetic("eq", (number, size), True))
                return Apply(torch.Tensor.size, rec.guards.operand(tensor), dim)
    if (rec.attempt.where(), number.example) not in rec.attempt.policy.fixed_sizes:
        raise Break("NumPy is passed a size that varies, and that no input has")
    rec.check(number)  # it has stayed the same while others changed, as a layer's width does
    return number.example


def _is_late(rec: TensorRecording, value: Any) -> bool:
    return id(value) in rec.heap.late or comes_from_data(rec, value)


def _try(function: Any, call: Any, writable: list[np.ndarray]) -> Any:
    """Make a call that changes nothing: it gets copies of the `writable` arrays, and can't write to the others."""

    def protected(value: Any) -> Any:
        if type(value) in _GENERATORS or any(value is each for each in writable):
            return copy.deepcopy(value)
        if type(value) is np.ndarray:
            value = value.view()
            value.flags.writeable = False
        return value

    args, kwargs = _mapped(protected, call)
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def _rehearse(rec: TensorRecording, function: Any, call: Any, arrays: list[np.ndarray], name: str) -> Any:
    """Find out what a call gives and whether it writes, while it is still possible to break."""
    with contextlib.suppress(Exception):
        return _try(function, call, [])
    reason, kept = (
        f"NumPy's {name}() fails, or writes to an array from outside or under a tensor",
        rec.arrays.unwritable(),
    )
    own = [array for array in arrays if not overlap([array], kept)]
    try:
        result = _try(function, call, own)
    except Exception:
        raise Break(reason) from None
    expect_apart(rec, own, kept, reason)
    return result


def _is_followed(result: Any) -> bool:
    if type(result) in (tuple, list):
        return all(map(_is_followed, result))
    return is_plain(result) or type(result) in (np.ndarray, *_GENERATORS)


def repeat(rec: TensorRecording, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The rule for a call that touches only its arguments. The first may be a generator."""
    name, leaves = function.__name__, list[Any]()
    source = args[:1] if args and type(args[0]) in _GENERATORS and hasattr(type(args[0]), name) else ()
    args = tuple([opened(rec, arg, leaves) for arg in args[len(source) :]])
    kwargs = {key: opened(rec, arg, leaves) for key, arg in kwargs.items()}
    if any(_is_late(rec, leaf) for leaf in leaves):
        return _repeat_late(rec, function, (*source, *args), kwargs, leaves)
    arrays = [leaf for leaf in leaves if type(leaf) is np.ndarray]
    read_early(rec, arrays)
    operands = [early_operand(rec, arg) for arg in args]
    options = {key: early_operand(rec, arg) for key, arg in kwargs.items()}
    if not _is_followed(result := _rehearse(rec, function, ((*source, *args), kwargs), arrays, name)):
        raise Break(f"{name}() gives a {type(result).__name__} that can't be followed")
    call = Apply(function, *(_stand_in(rec, each) for each in source), *operands, **options)
    try:
        result = rec.native(partial(function, *source, *args, **kwargs))
    except Raised:
        rec.attempt.abandon(f"{name}() raised an exception")
        raise
    if type(result) in SCALARS and not (source or arrays or any(map(rec.symbols.varying, leaves))):
        return result
    parts = result if type(result) in (tuple, list) else (result,)
    made = [part for part in parts if type(part) in (np.ndarray, *_GENERATORS) and id(part) not in rec.outside]
    rec.arrays.made.update(map(id, made))
    rec.guards.objects += made
    # Bound first, because a call in a guard's own test is not made again where the same guard is repeated.
    return rec.guards.read(rec.guards.bind(call, Label("the result of {!s}()", name)), result)


def _can_wait(rec: TensorRecording, function: Any, args: Any, kwargs: Any, arrays: list[np.ndarray]) -> bool:
    """Whether a call that works now will work after every replay, when it is too late to raise an exception."""
    if any(id(array) not in rec.heap.late for array in arrays):
        return False
    tensors = [rec.arrays.of_tensors[id(array)] for array in arrays if id(array) in rec.arrays.of_tensors]
    for tensor in tensors:  # `max` needs an element, and `item` exactly one
        derive(rec, operator.gt, count := count_elements(rec, None, tensor), 1) or derive(rec, operator.eq, count, 1)
    could_clash = len(arrays) > 1 and any(array.ndim for array in arrays)
    if could_clash and (len(tensors) < len(arrays) or not all(same_size(rec, None, tensors[0], x) for x in tensors)):
        return False
    if type(function) is np.ufunc or function.__name__ in _ARITHMETIC:
        could_fail = function is np.power or any(array.dtype.kind in "iu" and array.itemsize < 8 for array in arrays)
        return not (could_fail and any(type(arg) is int and rec.symbols.varying(arg) for arg in args))
    options: list[Any] = []
    _mapped(options.append, (args[1:], kwargs))
    if function.__name__ not in _CAN_WAIT.split() or any(_is_late(rec, each) for each in options):
        return False
    _mapped(rec.pin, options)  # such as an axis
    return True


def _repeat_late(rec: TensorRecording, function: Any, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> Any:
    """Nothing that follows in the segment can use the result, except to keep it, print it or pass it on like this."""
    refusal = Break(f"NumPy's {function.__name__}() needs values from a tensor")
    arrays = [leaf for leaf in leaves if type(leaf) is np.ndarray]
    if not _can_wait(rec, function, args, kwargs, arrays):
        raise refusal
    try:
        _try(function, (args, kwargs), [])
        result = function(*args, **kwargs)
    except Exception:
        raise refusal from None
    is_array = type(result) is np.ndarray and not overlap([result], arrays)
    if not (is_array or (type(result) in SCALARS and result != "")):
        raise refusal

    def as_it_is_now(value: Any) -> Any:
        tensor = rec.arrays.of_tensors.get(id(value))
        if tensor is None:
            return value
        return _to_numpy(rec, torch.Tensor.numpy, record(rec, torch.clone, tensor))

    # The partial keeps this apart from arithmetic that the program could take over.
    call = (partial(function), *_mapped(as_it_is_now, (args, kwargs)))
    if not is_array:
        return rec.symbols.add(result, call=call)
    rec.heap.late[id(result)] = result, call
    return result


@rule(torch.Tensor.numpy)
def _to_numpy(rec: TensorRecording, method: Any, tensor: torch.Tensor, *, force: bool = False) -> np.ndarray:
    rec.trace.variable(tensor)
    try:
        array = method(tensor, force=force)
    except Exception:
        raise Break("numpy() fails for this tensor") from None
    if tensor.is_conj() or tensor.is_neg():  # in these cases the array is a copy
        tensor = record(rec, torch.resolve_neg, record(rec, torch.resolve_conj, tensor))
    if not tensor.is_cpu:
        tensor = record(rec, torch.Tensor.cpu, record(rec, torch.detach, tensor))
    alias = rec.arrays.of_tensors[id(array)] = record(rec, torch.detach, tensor)
    rec.heap.late[id(array)] = array, (method, (alias,), {})
    return array


def _state_of(generator: Any) -> Any:
    return generator.bit_generator.state if type(generator) is np.random.Generator else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> Any:
    if type(generator) is np.random.Generator:
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _copy_of(spare: threading.local, generator: Any) -> Any:
    """Making a generator costs more than setting its state, so each thread keeps one for each segment."""
    if not hasattr(spare, "generator"):
        spare.generator = copy.deepcopy(generator)
    spare.start = _state_of(generator)
    return _set_state(spare.generator, spare.start)


def _move_on(generator: Any, spare: threading.local) -> None:
    """If another thread has drawn meanwhile, setting the state could make it draw the same numbers again."""
    if pickle.dumps(_state_of(generator)) == pickle.dumps(spare.start):
        _set_state(generator, _state_of(spare.generator))


def _stand_in(rec: TensorRecording, generator: Any) -> Ref:
    """The guards draw from a copy, so that a miss changes nothing. An effect moves the real generator on."""
    ref = rec.outside[id(generator)]
    if id(generator) in rec.arrays.made:
        return ref
    bits = generator._bit_generator
    if id(bits) not in rec.arrays.generators:
        rec.guards.read(Attribute(ref, "_bit_generator"), bits)
        rec.guards.distinct.add(type(bits))
        spare = rec.guards.fixed(threading.local())
        twin = rec.guards.bind(Apply(_copy_of, spare, ref), ref)
        rec.arrays.generators[id(bits)] = twin, rec.effects.defer(rec.guards.fixed(_move_on), generator, spare)
        rec.effects.changed[id(generator)] = ref
    twin, effect = rec.arrays.generators[id(bits)]
    if effect.args[0] is not generator:
        raise Break("two NumPy generators share a bit generator")
    rec.effects.cancel(effect)  # each draw logs it anew, which shows `checkpoint` that its function has an effect
    rec.arrays.generators[id(bits)] = twin, rec.effects.defer(effect.function, *effect.args)
    return twin


def _draw(rec: TensorRecording, method: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    hint = Hint(Kind.RANDOM_BRANCH)
    if type(generator) not in _GENERATORS or hint in rec.attempt.policy.hints:
        raise Break(f"it draws from NumPy's {type(generator).__name__}, and what follows depends on the result")
    if method.__name__ == "shuffle" and not (args and type(args[0]) is np.ndarray):
        raise Break("NumPy shuffles something other than an array")
    rec.script.fallback_hint = hint
    return repeat(rec, method, generator, *args, **kwargs)


def _ufunc(rec: TensorRecording, ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not all(type(arg) in SCALARS for arg in args):
        return repeat(rec, ufunc, *args, **kwargs)
    if ufunc in _TESTS and len(args) == 1 and type(args[0]) is float:
        return np.bool_(derive(rec, _TESTS[ufunc], args[0]))
    if any(symbol and not symbol.ref for symbol in map(rec.symbols.varying, args)):
        with contextlib.suppress(Break):
            return repeat(rec, ufunc, *args)
    return derive(rec, ufunc, *args)


def _get_field(rec: TensorRecording, descriptor: Any, array: np.ndarray) -> Any:
    if id(array) in rec.heap.late:
        raise Break(f"it reads the {descriptor.__name__} of an array that comes from a tensor")
    return repeat(rec, np.transpose, array) if descriptor.__name__ == "T" else field(rec, array, descriptor)


def _refuse_field(rec: TensorRecording, descriptor: Any, owner: Any, *_: Any) -> None:
    raise Break(f"it uses the {descriptor.__name__} of NumPy's {type(owner).__name__} in a way that can't be followed")


@rule(np.ndarray.__len__)
def _length(rec: TensorRecording, method: Any, array: np.ndarray) -> int:
    if id(array) not in rec.outside or not array.ndim:
        raise Break("it takes the length of an array that has none, or that comes from a tensor")
    return rec.guards.read(Apply(method, ref := rec.outside[id(array)]), method(array), Apply(len, ref))


def _as_index(rec: TensorRecording, array: np.ndarray) -> Any:
    """Torch copies an array that indexes a tensor."""
    if array.dtype.kind not in "bi" or not array.ndim or min(array.strides) < 0 or id(array) not in rec.outside:
        return array
    return share(rec, repeat(rec, np.ndarray.astype, array, np.bool_ if array.dtype.kind == "b" else np.int64))


_NAMES = f"{_CAN_WAIT} {_EARLY_ONLY}"
rule(*methods(np.ndarray, _NAMES), *(vars(np)[name] for name in _NAMES.split() if name in vars(np)))(repeat)
rule(np.linalg.norm, np.random.default_rng, np.random.RandomState)(repeat)
rule(*(each for each in vars(np).values() if type(each) is np.ufunc))(_ufunc)
rule(np.dtype)(derive)
redirect(np.ndarray.__iter__, prelude.each_row)
for _kind in _GENERATORS:
    _public = [each for name, each in vars(_kind).items() if callable(each) and name[0] != "_" and name != "spawn"]
    rule(*_public)(_draw)
    BIND_AS_METHODS.update(map(type, _public))
FIELD_RULES[np.ndarray] = _get_field, _refuse_field
# Until the program has run, only a generator's copy has the state that follows a draw.
FIELD_RULES.update(dict.fromkeys(np.random.BitGenerator.__subclasses__(), (_refuse_field, _refuse_field)))
OPERAND_RULES[np.ndarray] = repeat
INDEX_RULES[np.ndarray] = _as_index
