"""Notes which lines of the script call a module, run backward or step an optimizer, and wakes the loops around them.

The three hooks return before the work that they announce begins, so they are in none of its tracebacks.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
import threading
from collections import ChainMap, Counter
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lockstep import startup, torch_private
from lockstep.errors import Location
from lockstep.tools.run import choice, hints, imports, probes
from lockstep.tools.run.probes import Loop, Mark, Scope, Statement
from lockstep.tools.run.state import this_run
from lockstep.tools.run.tracebacks import PACKAGE

_ALWAYS_NOTED = 256  # calls from one place. After that, code that stays native is only sampled
_SAMPLING = 61
_MODEL = Mark.FORWARD | Mark.INFER

_calls: Counter[tuple[int, int]] = Counter()
_replacements: dict[CodeType, _Replacement | None] = {}


def start() -> None:
    torch_private.before_backward(on_backward)
    torch_private.before_module_call(on_module)
    register_optimizer_step_pre_hook(on_step)
    this_run.guess = _guess_first_round


def on_backward() -> None:
    _note(Mark.BACKWARD, sys._getframe(2))


def on_step(*_: Any) -> None:
    _note(Mark.STEP, sys._getframe(1))


def on_module(_: Any, module: Any, cls: Any = None) -> None:
    """A descriptor's `__get__`. A module with no weights, such as an image transform, says nothing about a line."""
    call = sys._getframe(1)
    if call.f_code is torch_private.MODULE_CALL and torch_private.may_have_parameters(module) and call.f_back:
        _calls[place := (id(call.f_back.f_code), call.f_back.f_lasti)] += 1
        if _calls[place] < _ALWAYS_NOTED or not _calls[place] % _SAMPLING:
            _note(Mark.FORWARD if module.training and torch.is_grad_enabled() else Mark.INFER, call.f_back, module)


def _note(mark: Mark, frame: FrameType | None, module: Any = None) -> None:
    frames: list[FrameType] = []  # of the script and its libraries, innermost first
    is_compilers = False
    while frame is not None:
        code = frame.f_code
        if code is torch_private.MODULE_CALL:
            if module is not None:
                return  # one of a model's layers
            frames.clear()
        elif not code.co_filename.startswith(PACKAGE):
            if code.co_name not in probes.MODEL_METHODS and imports.may_train(
                str(frame.f_globals.get("__name__")), code.co_filename
            ):
                frames.append(frame)
        elif mark is Mark.INFER and frame.f_globals["__name__"].startswith("lockstep.capture"):
            break  # what a step runs natively may be a whole loop of evaluation
        elif code.co_qualname == "Dispatcher.run":
            if mark is not Mark.BACKWARD or (dispatcher := frame.f_locals["self"]) in this_run.spans:
                return
            this_run.trainers.add(dispatcher)
            mark, is_compilers, frames = Mark.FOREIGN, False, []
        elif mark is not Mark.FOREIGN:
            is_compilers |= frame.f_globals["__name__"].startswith(("lockstep.lower", "lockstep.program"))
        frame = frame.f_back
    if frames and not is_compilers:
        _mark(frames, mark, module)


def _mark(frames: list[FrameType], mark: Mark, module: Any) -> None:
    if mark is Mark.BACKWARD and this_run.backward_line is None:
        this_run.backward_line = Location(frames[0].f_code.co_filename, frames[0].f_lineno)
    if mark is Mark.STEP:
        this_run.native_steps[Location(frames[0].f_code.co_filename, frames[0].f_lineno)] += 1
    inner: set[Loop] = set()
    has_step = False  # whether a frame so far has a whole step, or a loop
    for depth, frame in enumerate(frames):
        seen = probes.seen_in(frame.f_code)[frame.f_lineno]
        is_new = mark not in seen.marks
        seen.marks |= mark
        seen.backwards += mark is Mark.BACKWARD
        if module is not None:
            seen.module = seen.module or id(module)
            seen.module_calls += seen.module == id(module)
        seen.loops |= inner
        statement = _statement(frame)
        if statement is None and not has_step and mark & (Mark.BACKWARD | Mark.STEP):
            statement = _replace_function(frame, frames[depth + 1 :], seen.backwards)
            has_step = _is_a_whole_step(frame.f_code)
        has_step |= statement is not None
        if statement is not None:
            inner.update(statement.loops())
            if is_new or statement.scope.thread is None:
                _wake(statement, frame)


def _statement(frame: FrameType) -> Statement | None:
    """The one that a frame is at, if it is in a prepared loop."""
    scope = probes.scopes.get(id(frame.f_code))
    statement = scope.at_line.get(frame.f_lineno) if scope else None
    return statement if statement and statement.loop else None


def _wake(statement: Statement, frame: FrameType) -> None:
    scope, this_run.findings = statement.scope, this_run.findings + 1
    scope.thread = scope.thread or threading.get_ident()
    if choice.marks_of([statement]) & (Mark.BACKWARD | Mark.STEP):
        variables = _variables(scope, frame)
        for each in scope.statements:
            if each.loop and any(Mark.BACKWARD in seen.marks for seen in choice.seen_on(each)):
                hints.add_hints(each, variables)
    for loop in statement.loops():
        loop.watch(_count_round)


def _variables(scope: Scope, frame: FrameType) -> ChainMap[str, Any]:
    snapshot = frame.f_locals
    variables = ChainMap(dict(snapshot), frame.f_globals)
    scope.release(snapshot)
    return variables


def _guess_first_round(loop: Loop) -> None:
    """Under a memory budget an eager step may not fit, so a loop that plainly trains is compiled at once."""
    loop.watch(None)
    statements = [each for each in loop.walk() if not each.blocks]
    variables = _variables(statements[0].scope, sys._getframe(3))
    for each in statements:
        each.hints |= hints.of_a_step(each, variables)
        if Mark.BACKWARD in each.hints:
            hints.add_hints(each, variables, has_run=False)
    if Mark.BACKWARD | Mark.STEP in choice.marks_of(loop.body):
        _count_round(loop)


def _count_round(loop: Loop) -> None:
    loop.rounds += 1
    this_run.findings += 1
    if loop.rounds >= choice.rounds_needed(loop):
        loop.watch(None)
        if startup.can_compile(this_run.options):  # which loads the compiler
            from lockstep.tools.run import spans

            spans.plan(loop)


def _replace_function(frame: FrameType, callers: list[FrameType], backwards: int) -> Statement | None:
    """Prepare a function for its later calls, so that its body counts as a loop's."""
    code = frame.f_code
    if code not in _replacements:
        if backwards < _backwards_needed(code, callers):
            return None
        scope = probes.prepare_function(code)
        _replacements[code] = _Replacement(scope) if scope else None
    replacement = _replacements[code]
    return replacement.scope.at_line.get(frame.f_lineno) if replacement and replacement.apply(code, backwards) else None


def _backwards_needed(code: CodeType, callers: list[FrameType]) -> float:
    """A function with a whole step is replaced at once, which keeps its own logging out of the span.

    Any other is left to the loops around it, unless they turn out to be out of reach, as in a running library.
    """
    has_model, is_in_loop = bool(_marks_in(code) & _MODEL), any(map(_statement, callers))
    if _is_a_whole_step(code):
        return 0 if is_in_loop and "<locals>" not in code.co_qualname else 2  # a closure may last only one round
    if is_in_loop:
        return 3 * choice.MOST_UNROLLED if has_model else math.inf
    return math.inf if any(_replacements.get(each.f_code) for each in callers) else 3 if has_model else 4


def _marks_in(code: CodeType) -> Mark:
    return functools.reduce(Mark.__or__, (seen.marks for seen in probes.seen_in(code).values()))


def _is_a_whole_step(code: CodeType) -> bool:
    marks = _marks_in(code)
    return bool(marks & _MODEL) and Mark.BACKWARD in marks and (Mark.STEP in marks or "grad" in code.co_names)


class _Replacement:
    """A closure that is made again has the old code. Finding it is slow, so searches that gain nothing get rarer."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._is_in_use, self._next, self._gap, self._span_runs = False, 0, 2, -1

    def apply(self, code: CodeType, backwards: int) -> bool:
        if backwards >= self._next:
            self._gap = 2 * self._gap if self._span_runs == this_run.span_runs else 2
            self._next, self._span_runs = backwards + self._gap, this_run.span_runs
            for function in gc.get_referrers(code):
                if type(function) is FunctionType and function.__code__ is code:
                    function.__code__, self._is_in_use = self.scope.code, True
        return self._is_in_use
