"""Compares a runner's outputs, gradients, weights and optimizer state with float64's, relative to eager's own error."""

from __future__ import annotations

import copy
import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import median
from types import MethodType
from typing import Any

import torch

from lockstep.tools import runners
from lockstep.tools.bench.job import Job
from lockstep.tools.devices import RandomState, map_tensors
from lockstep.tools.training import Training
from lockstep.tools.usage import UsageError

LIMIT = 10
"""A tensor may be this many times as far from float64's as eager's is."""

_STEPS = 3
_MOST_STEPS = 16
_EAGER_IS_LOST = 0.25

Tensors = dict[tuple[str, str], torch.Tensor]
"""Keyed by kind (output, gradient, weight, or an entry of the optimizer's state) and name."""

Errors = dict[tuple[str, str], tuple[float, float]]
Method = Callable[[Training, Any], Sequence[torch.Tensor | None]]


@dataclass(frozen=True)
class Accuracy:
    """`worst` names the tensor whose error is the most times eager's, and `ratio` is that number."""

    ratio: float
    worst: str
    ran_compiled: bool

    @property
    def passed(self) -> bool:
        return self.ratio <= LIMIT


class AccuracyCheck:
    """Three copies of the model take the same step from the same state: the runner's, eager's and float64's."""

    def __init__(self, job: Job) -> None:
        make = job.source.load()
        self._inference, self._warm_up_steps = job.mode.inference, job.mode.warm_up_steps
        self._exact = job.mode.build(make, float64=True).training
        self._eager = job.mode.build(make).training
        work = job.mode.build(make)
        self._subject, self._batch = work.training, work.batch
        if self._subject.device.type != "cpu":  # only the CPU draws the same dropout masks for float64
            for training in (self._exact, self._eager, self._subject):
                training.model.eval()
        self._runner = job.runner

    def measure(self) -> Accuracy:
        """Checks the step that is timed, and then a variant of it that keeps its outputs and gradients.

        The variant is another program: it can't skip the rows that only those outputs need, or take them in chunks.
        """
        ratios, ran_compiled = self._check(Training.infer if self._inference else Training.step)
        if not self._inference:
            ratios = self._check(Training.open_step)[0] + ratios
        ratio, worst = max(ratios, key=itemgetter(0))
        return Accuracy(ratio, worst, ran_compiled)

    def _check(self, method: Method) -> tuple[list[tuple[float, str]], bool]:
        """Each tensor's ratio over the latest steps, and whether all of those ran compiled."""
        step = runners.prepare(self._runner, self._subject, MethodType(method, self._subject), same_dropout=True)
        for _ in range(self._warm_up_steps):
            step.call(self._batch())
        latest: deque[tuple[Errors, runners.Counters]] = deque(maxlen=_STEPS)
        # A batch of a new size is recorded, which is eager, and the program that follows has symbolic sizes.
        for _ in range(_MOST_STEPS):
            latest.append((self._compare_step(method, step), step.counters()))
            steady = all(each.compiled and each.compilations == latest[-1][1].compilations for _, each in latest)
            if len(latest) == _STEPS and (steady or not runners.is_lockstep(self._runner)):
                break
        errors: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        for found, _ in latest:
            for key, pair in found.items():
                errors[key].append(pair)
        return [(_ratio(pairs), " ".join(key)) for key, pairs in errors.items()], all(c.compiled for _, c in latest)

    def _compare_step(self, method: Method, step: runners.Runnable) -> Errors:
        for twin in (self._exact, self._eager):
            _copy_state(self._subject, twin)
        batch, random = self._batch(), RandomState.save(self._subject.device)
        wide = map_tensors(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.clone(), batch)
        exact = self._gather(self._exact, method(self._exact, wide))
        random.restore()
        eager = self._gather(self._eager, method(self._eager, map_tensors(torch.clone, batch)))
        random.restore()
        return relative_errors(exact, eager, self._gather(self._subject, step.call(batch)))

    def _gather(self, training: Training, outputs: Sequence[torch.Tensor | None]) -> Tensors:
        tensors = {("output", str(i) if i else "loss"): out for i, out in enumerate(outputs) if out is not None}
        if not self._inference:
            weights = dict(training.model.named_parameters())
            tensors |= {("gradient", n): w.grad for n, w in weights.items() if w.grad is not None}
            tensors |= {("weight", n): w for n, w in training.model.state_dict().items() if isinstance(w, torch.Tensor)}
            # Moments show the gradients of a step that keeps none, where Adam's update would hide their scale.
            for name, weight in weights.items():
                for kind, state in training.optimizer.state.get(weight, {}).items():
                    if isinstance(state, torch.Tensor) and state.ndim:
                        tensors[kind, name] = state
        return tensors


def relative_errors(exact: Tensors, eager: Tensors, subject: Tensors) -> Errors:
    """For each tensor, the subject's error and the error that rounding explains, as root mean squares."""
    sizes = {key: _rms(tensor) for key, tensor in exact.items()}
    typical = {kind: median(size for key, size in sizes.items() if key[0] == kind) for kind in {k for k, _ in sizes}}
    errors = {key: (math.inf, 1.0) for key in eager | subject if (key in eager) != (key in subject)}
    for key in (key for key in eager if key in subject):
        truth, theirs, ours = exact[key], eager[key], subject[key]
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            errors[key] = (math.inf, 1.0)
            continue
        own = _rms(theirs.double() - truth.double())
        if key == ("output", "loss") and not own <= _EAGER_IS_LOST * sizes[key]:
            raise UsageError(
                f"eager's loss is {theirs.item():.4g} and float64's is {truth.item():.4g}, so there is no reference. "
                "Does the step diverge, or draw random numbers whose values depend on the dtype?"
            )
        # Eager can be exact by luck, and a gradient that should be zero is all rounding from its neighbours.
        size = sizes[key] if key[0] == "output" else max(sizes[key], typical[key[0]])
        floor = torch.finfo(ours.dtype).eps * size / 2 if ours.is_floating_point() else 0.0
        if math.isfinite(own):  # a float16 step that overflows in eager too is skipped by the loss scaler
            errors[key] = (_rms(ours.double() - truth.double()), own + floor)
    return errors


def _ratio(pairs: list[tuple[float, float]]) -> float:
    """The subject's best step against eager's worst.

    An activation within rounding of a ReLU's corner now and then falls on the other side, which moves every gradient
    before it by far more than rounding. A fault in the compiler shows at every step.
    """
    ours, explained = zip(*pairs, strict=True)
    if not all(map(math.isfinite, ours)):
        return math.inf
    return min(ours) / max(*explained, math.ulp(0))


def _rms(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor.double()).item() / math.sqrt(max(tensor.numel(), 1))


def _copy_state(source: Training, target: Training) -> None:
    target.model.load_state_dict(source.model.state_dict())
    target.optimizer.load_state_dict(copy.deepcopy(source.optimizer.state_dict()))
    if source.scaler is not None and target.scaler is not None:
        target.scaler.load_state_dict(source.scaler.state_dict())
