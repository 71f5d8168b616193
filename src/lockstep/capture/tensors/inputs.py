"""The part of a recording that knows the tensors from outside, and guards what the trace assumes of them."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch

from lockstep import torch_private
from lockstep.capture.attempt import Attempt
from lockstep.capture.effects import EffectLog
from lockstep.capture.expressions import Apply, Attribute, Guard, Item, List, Ref, describe
from lockstep.capture.guards import GuardBuilder
from lockstep.capture.policy import Hint, Kind
from lockstep.capture.registry import Break
from lockstep.capture.tensors.graph import InputGuard, any_has, dynamic_dim, grad_getter
from lockstep.capture.tensors.leaves import any_accumulator_has_hooks, any_has_another_grad_dtype
from lockstep.graph.layout import gaps
from lockstep.torch_private import is_ordinary
from lockstep.trace.ir import TensorType, TensorVar

TENSORS = (torch.Tensor, torch.nn.Parameter)


class Inputs:
    def __init__(self, guards: GuardBuilder, attempt: Attempt, dynamic: bool | None) -> None:
        self._guards, self._attempt, self._policy, self.dynamic = guards, attempt, attempt.policy, dynamic
        self.entries: list[tuple[torch.Tensor, TensorVar, bool]] = []  # with whether each was a leaf
        self.varying: dict[TensorVar, tuple[int, ...]] = {}  # the dims whose sizes are symbolic
        self.grads: dict[TensorVar, TensorVar | None] = {}  # on entry, for those whose `.grad` is used
        self.discarded: list[torch.Tensor] = []  # their `.grad` counts as None on entry, whatever it is
        self.new_data: dict[int, torch.Tensor] = {}  # for those whose `.data` an effect will set
        self.earlier_nodes: set[Any] = set()  # of autograd, built before the segment
        self.needs_backward: Hint | None = None  # where one began to require grad, if no backward has followed
        self.unhooked: dict[int, Ref] = {}  # these must have no hooks
        self.bare: dict[int, Ref] = {}  # these must have no attributes
        self.exact_sizes: set[int] = set()  # a dim that varies is guarded after all if it has one of these
        self._versions: dict[TensorVar, int] = {}  # on entry
        self._no_grads: list[Guard] = []

    @property
    def variables(self) -> Container[TensorVar]:
        return self._versions

    def add(self, tensor: torch.Tensor, number: int) -> TensorVar:
        ref = self._guards.outside.get(id(tensor))
        if type(tensor) not in TENSORS:
            raise Break(f"it uses a {type(tensor).__name__}, and subclasses of Tensor run eagerly")
        if ref is None or not is_ordinary(tensor):
            if ref is not None:  # or ordinary tensors would take this break too
                self._guards.expect(Apply(is_ordinary, ref), False)
            raise Break(
                "it uses a tensor that is sparse, nested, quantized, lazily negated, conjugated or zero, "
                "or on another kind of device"
            )
        var = TensorVar(number, TensorType.of(tensor))
        self.entries.append((tensor, var, tensor.is_leaf))
        self._versions[var] = _version_of(tensor)
        self._guards.distinct.update(TENSORS)
        if dims := self._varying_dims(tensor, ref):
            self.varying[var] = dims
        if not tensor.is_leaf:
            self.earlier_nodes.add(tensor.grad_fn)
        return var

    def read_grad(self, tensor: torch.Tensor) -> torch.Tensor | None:
        source = Attribute(self._guards.outside[id(tensor)], "grad")
        if tensor.grad is None:
            self._no_grads.append(self._guards.expect(source, None, source))
            return None
        return self._guards.read(source, tensor.grad)

    def sparse_field(self, tensor: torch.Tensor, name: str) -> Any:
        """Read a field of a sparse tensor from outside, which is never an input. None for any other tensor."""
        ref = self._guards.outside.get(id(tensor))
        if ref is None or type(tensor) not in TENSORS or tensor.layout not in (torch.sparse_coo, torch.sparse_csr):
            return None
        self._guards.expect(Attribute(ref, "layout"), tensor.layout)
        return self._guards.read(Attribute(ref, name), getattr(tensor, name))

    def rename(self, old: TensorVar, new: TensorVar) -> None:
        self.entries = [(tensor, new if var is old else var, leaf) for tensor, var, leaf in self.entries]
        self._versions[new] = self._versions.pop(old)
        if old in self.varying:
            self.varying[new] = self.varying.pop(old)

    def rewritten(self) -> list[tuple[torch.Tensor, TensorVar]]:
        """Those with a history from before the segment, to which a write in place has added."""
        return [
            (tensor, var)
            for tensor, var, leaf in self.entries
            if not leaf and tensor.grad_fn not in self.earlier_nodes and _version_of(tensor) != self._versions[var]
        ]

    def _varying_dims(self, tensor: torch.Tensor, ref: Any) -> tuple[int, ...]:
        if self.dynamic is False or type(ref) is not Ref:
            return ()
        handed_over, is_parameter = is_handed_over(ref), type(tensor) is not torch.Tensor
        if handed_over:
            self._notice_new_sizes(tensor, ref)
        elif is_parameter:  # a model's own weights get a variant for each shape
            return ()
        dims: Any = range(tensor.ndim) if self.dynamic and handed_over and not is_parameter else ()
        if not dims and tensor.ndim and Hint(Kind.DYNAMIC_SHAPES) in self._policy.hints:
            dims = [dim for dim in range(tensor.ndim) if dynamic_dim(ref, dim) in self._policy.hints]
        return tuple(dim for dim in dims if tensor.shape[dim] > 1)

    def _notice_new_sizes(self, tensor: torch.Tensor, ref: Ref) -> None:
        """The guard that failed may have been another, as it is when gradients are accumulated."""
        shape, strides = tuple(tensor.shape), tensor.stride()
        is_a_slice = max(gaps(shape, strides).values(), default=0) > 0  # perhaps of something whose length varies
        key, now = (describe(ref), tensor.ndim, is_a_slice, torch.is_grad_enabled()), (*shape, *strides * is_a_slice)
        if (before := self._attempt.shapes.setdefault(key, now)) != now:
            changed = [dim for dim, size in enumerate(shape) if size != before[dim]]
            self._policy.learn([Hint(Kind.DYNAMIC_SHAPES), *(dynamic_dim(ref, dim) for dim in (0, *changed))])

    def is_unwritten(self, tensor: torch.Tensor, var: TensorVar | None) -> bool:
        return id(tensor) not in self.new_data and (var is None or _version_of(tensor) == self._versions[var])

    def log_changes(self, effects: EffectLog) -> None:
        for tensor, var, _ in self.entries:
            if var in self.grads or _version_of(tensor) != self._versions[var]:
                effects.changed[id(tensor)] = self._guards.outside[id(tensor)]
        if cleared := [tensor for tensor in self.discarded if tensor.grad is None]:  # the program sees no change
            effects.defer(_clear_grads, *cleared)

    def guard(self) -> Ref:
        """Guard their types, attributes and hooks. Returns the variable that lists them."""
        refs = tuple(self._guards.outside[id(tensor)] for tensor, _, _ in self.entries)
        for var, dims in list(self.varying.items()) if self.exact_sizes else ():
            self.varying[var] = tuple(dim for dim in dims if var.type.shape[dim] not in self.exact_sizes)
            if not self.varying[var]:
                del self.varying[var]
        for guard in self._no_grads:  # not earlier, because the getter can't be set up inside a `torch.func` transform
            guard.source = Apply(grad_getter(), guard.label.operands[0])
        tensors = self._guards.bind(List(*refs))
        if refs:
            expected = [(var.type, leaf, self.varying.get(var, ())) for _, var, leaf in self.entries]
            types = InputGuard(refs, expected, [tensor.is_inference() for tensor, _, _ in self.entries])
            test, passed = (types, True) if types.varying else (types.first_difference, -1)
            guard = self._guards.expect_equal(Apply(test, tensors), passed)
            guard.explain, guard.hints = types.explain, types.hints if self.dynamic is not False else None
        self._expect_none(self.bare, [any_has("__dict__")], "has an attribute now")
        self._expect_none(self.unhooked, list(hook_finders()), "has a hook now")
        return tensors

    def guard_grad_dtypes(self) -> dict[TensorVar, torch.dtype | None]:
        """Returns those that are not the tensor's own dtype."""
        usual, unusual = {}, {}
        for tensor, var, leaf in self.entries:
            if leaf and tensor.is_leaf and (var.type.requires_grad or var in self.grads):
                ref = self._guards.outside[id(tensor)]
                if tensor.grad_dtype is var.type.dtype:
                    usual[id(tensor)] = ref
                else:
                    self._guards.expect(Attribute(ref, "grad_dtype"), tensor.grad_dtype)
                    unusual[var] = tensor.grad_dtype
        self._expect_none(usual, [any_has_another_grad_dtype], "has another grad_dtype now")
        return unusual

    def _expect_none(self, tensors: dict[int, Ref], finders: list[Any], complaint: str) -> None:
        if refs := tuple(tensors.values()):
            listed = self._guards.bind(List(*refs))
            for find in finders:
                self._guards.expect(Apply(find, listed), False).explain = partial(_name_the_first, refs, complaint)


def _name_the_first(refs: tuple[Ref, ...], complaint: str, find: Any, tensors: list[torch.Tensor]) -> str:
    return next(f"{describe(ref)} {complaint}" for ref, tensor in zip(refs, tensors, strict=True) if find([tensor]))


def is_handed_over(ref: Ref) -> bool:
    """Whether a value is an argument, or a local from before a break, or an item of one."""
    match ref.source:
        case Item(operands=(Ref() as whole, _) | (Attribute(operands=(Ref() as whole, "locals" | "stack")), _)):
            return is_handed_over(whole)
        case Apply(operands=(function, Ref() as whole, _)) if getattr(function, "__name__", "") == "__getitem__":
            return is_handed_over(whole)
    return ref.source is None


def hook_finders() -> dict[Callable[[list[torch.Tensor]], bool], str]:
    """For each place where a leaf can have hooks, the function that says whether any of a list has one there."""
    on_tensors = dict.fromkeys(map(any_has, torch_private.TENSOR_HOOKS), "a tensor")
    return {any_accumulator_has_hooks: "a parameter's gradient accumulator", **on_tensors}


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


def _clear_grads(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.grad = None
