"""Runs one segment for real, and notes what it read from outside and what it did there."""

from __future__ import annotations

import copy
import operator
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from lockstep.capture.cache import Cache
from lockstep.capture.interpreter.decode import Code
from lockstep.capture.interpreter.frames import COLLECTED, FUNCTION, Frame, user_location, without_own_frames
from lockstep.capture.interpreter.machine import Generator, Machine, Raised
from lockstep.capture.interpreter.primitives import NULL
from lockstep.capture.interrupts import Hold
from lockstep.capture.output import Output, OutputFailed
from lockstep.capture.policy import Hint, Kind, Policy
from lockstep.capture.registry import RULES, TYPE_RULES, Break, name_of
from lockstep.capture.script import Script
from lockstep.capture.steps import EACH, PINNED, Ref, Step, underlying
from lockstep.capture.values import BY_VALUE, SCALARS, TRUSTED, TUPLE_LIKE, Symbol, is_constant, is_unique
from lockstep.errors import Location

MOST_CALLS = 20_000_000

_COMMUTING = (list.append, list.extend, deque.append, deque.extend, ContextVar.set, ContextVar.reset)
"""Writes that need not wait for another thread's: they replace nothing, or each thread has its own state."""


@dataclass(slots=True, eq=False)
class Effect:
    """A call to repeat after the program. `result` is its value in the recording, if later effects may use it."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any] | None = None
    result: Any = None


class Fresh(Exception):
    """The value was made inside the segment, so guards can't name it."""


class Recording(Machine):
    """Knows nothing of tensors: a subclass fills in the methods at the end."""

    def __init__(self, frames: list[Frame], policy: Policy) -> None:
        super().__init__(frames)
        self.policy = policy
        self.new_hints: list[Hint] = []  # these take effect when this recording has ended
        self.script = Script()
        self.outside: dict[int, Any] = {}  # the operand that stands for each outside object
        self.symbols: dict[int, Symbol] = {}
        self.effects: list[Effect] = []
        self.changed: dict[int, Any] = {}  # the operands of the outside objects that the segment reads and changes
        self.failures: list[OutputFailed] = []  # empty here; on a replay, its twin collects the errors from output
        self.has_output = False
        self.last_outputs: list[Output] = []  # those with no handler around them and no tensor work after them
        self.held: Hold | None = None
        self.views: dict[int, Any] = {}  # what is known of each outside container
        self.fields: dict[tuple[int, Any], Any] = {}  # an outside object's slots and `__dict__`, as read or written
        self.varying_items: dict[tuple[int, int], Any] = {}  # read from an outside container with a symbol as the key
        self.id_symbols: dict[int, int] = {}  # the result of `id()` for each object
        self.sums: dict[int, tuple[Any, Any, Any]] = {}  # the operator and operands of a symbol made by `+` or `-`
        self.random_copies: dict[int, Ref] = {}  # the copy of each `random.Random` that the guards draw from
        self.context_sets: dict[int, list[Effect]] = {}  # each context variable's `set` calls that have not been reset
        self.context_resets: set[int] = set()  # the variables that were reset to a value from before the segment
        self.cache = Cache()
        self.distinct: set[type] = set()  # outside objects of these types must not turn out to be the same
        self.objects: list[Any] = []  # keeps every `id` above valid
        self.spent: list[Any] = []  # native handles that have done their job, and are rebuilt as None
        self.generators: list[Frame] = []
        self.adopted: list[Frame] = []
        self.pending: tuple[Any, Sequence[Any], dict[str, Any] | None] | None = None
        self.abandoned: tuple[Location | None, str, Hint | None] | None = None  # where, why, and how to avoid it
        self.started = False
        self._outer_loops: list[Any] = []  # their iterators
        self._tuples: dict[int, tuple[Any, ...]] = {}
        self._calls_left = MOST_CALLS
        self._collected = Generator.collected
        self._unstable_lines = policy.lines(Kind.UNSTABLE_VALUE)
        self._stale_reads: set[Location | None] = set()  # the lines that read a value which other code has changed

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        handler = RULES.get(id(function)) or TYPE_RULES.get(type(function)) or TYPE_RULES[object]
        try:
            return handler(self, function, *args, **kwargs) if kwargs else handler(self, function, *args)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
        raise Break(f"{name_of(function)} is called with arguments that can't be recorded")

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> None:
        self._calls_left -= 1
        if not self._calls_left:
            self.abandon("it runs too much Python to record as straight-line code")
        if self.held:
            self.poll()
        if self._collected != Generator.collected:
            self._notice_dropped_generators()
        try:
            if self.abandoned and function is next and any(args[0] is each for each in self._outer_loops):
                if self.abandoned[2] == Hint(Kind.TRAINING_LOOP):  # the loop's line was not known until now
                    self.abandoned = *self.abandoned[:2], self.hint(Kind.TRAINING_LOOP)
                raise Break("")
            # A native `is` would tell a number from the recording's copy of it, so `is` never breaks.
            if self._unstable_lines and self.frames and not self.abandoned and function is not operator.is_:
                frame = self.frames[-1]
                if frame.code.is_user and (reason := self._unstable_lines.get(frame.location)):
                    raise Break(reason)
            result = self.call_natively(function, args, kwargs) if self.abandoned else self.call(function, args, kwargs)
        except Raised:
            raise
        except Exception as error:
            if type(error) is not Break or self.abandoned or not (hint := self._copy_under_way()):
                self.pending = function, args, kwargs
                raise
            self.abandon(error.reason, hint)
        else:
            return self.deliver(result)
        self.deliver(self.call_natively(function, args, kwargs))

    def poll(self) -> None:
        """Run the signal handlers that are waiting. An exception from one is the program's, and can't be replayed."""
        held = self.held
        try:
            if held and self.abandoned:  # native code may block, or set handlers of its own
                self.held = None
                held.release()
            elif held:
                held.deliver()
        except BaseException as error:
            self.abandon("")
            raise Raised(without_own_frames(error)) from None

    def _notice_dropped_generators(self) -> None:
        """Their clean-up has run natively, so what the recording knows of outside state may be out of date."""
        self._collected = Generator.collected
        for frame in self.generators:
            if frame.state == COLLECTED:
                self.abandon(dropped_generator(frame))

    def _copy_under_way(self) -> Hint | None:
        """The hint to run an enclosing `deepcopy` natively. No guard could match its table of `id`s after a break."""
        for depth, frame in enumerate(self.frames if self.policy.may_break else ()):
            if frame.code.code is copy.deepcopy.__code__:
                hint = Hint(Kind.NATIVE_FUNCTION, user_location(self.frames[:depth]), frame.code.title)
                return None if hint in self.policy.hints else hint
        return None

    def hint(self, kind: Kind, subject: str | None = None) -> Hint:
        return Hint(kind, self.where(), subject)

    def break_if_hinted(self, kind: Kind, subject: str | None = None) -> None:
        """Break if an earlier recording or replay found that this operation on the current line must run natively."""
        if self.policy.hints and (reason := self.policy.hints.get(self.hint(kind, subject))):
            raise Break(reason)

    def generator_made(self, frame: Frame) -> None:
        self.generators.append(frame)

    def set_context(self, error: BaseException, context: BaseException | None) -> None:
        self.write(BaseException.__setattr__, error, "__context__", context)
        if id(error) in self.outside:
            self.fields[id(error), vars(BaseException)["__context__"]] = context

    def value_of(self, stop: StopIteration) -> Any:
        return self.read("{0}.value", (self.outside[id(stop)],), stop.value) if id(stop) in self.outside else stop.value

    def native(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Do for real what a rule has accounted for."""
        try:
            return function(*args, **kwargs)
        except Exception as error:
            raise Raised(without_own_frames(error)) from None

    def abandon(self, reason: str, hint: Hint | None = None) -> None:
        """Give up on a segment when it is too late to break. The rest of the call runs natively.

        If `hint` lets the next recording avoid the problem, recording resumes when an enclosing loop next iterates.
        """
        if hint and self.policy.may_break and not self.abandoned:
            self._outer_loops = [each for frame in self.frames if frame.code.is_user for each in frame.stack]
        self.abandoned = self.abandoned or (self.where(), reason, hint)

    def where(self) -> Location | None:
        return user_location(self.frames)

    def bind(self, template: str, operands: tuple[Any, ...], label: str | None = None) -> Ref:
        return self.script.bind(Step(template, operands, label, self.where()), self.script.guards)

    def expect(
        self,
        template: str,
        operands: tuple[Any, ...],
        expected: Any,
        label: str | None = None,
        test: str = "is",
        explain: Callable[..., str] | None = None,
    ) -> None:
        self.script.guards.append(Step(template, operands, label, self.where(), None, test, expected, explain))

    def read(self, template: str, operands: tuple[Any, ...], value: Any, label: str | None = None) -> Any:
        """Account for `value`, which the expression gives on entry. The program must go on with what this returns."""
        if is_unique(value):
            self.expect(template, operands, self.operand(value), label)
            return value
        known = self._tuples.get(id(value), value)
        if id(known) in self.outside:
            self.expect(template, operands, self.outside[id(known)], label)
            return known
        return self.track(self.bind(template, operands, label), value)

    def confirm(self, known: Any, actual: Any) -> None:
        """Compare what was read earlier with what is there now, since another thread or a signal handler may write it.

        One read of the old value is as if that write had come later. A line that reads it again is polling.
        """
        kind = type(known)
        copied = kind is tuple or (kind in SCALARS and kind is type(actual) and (known == actual or known != known))
        if known is not actual and not (copied and kind is type(actual)):
            if (hint := self.hint(Kind.UNSTABLE_VALUE)).where in self._stale_reads:
                self.abandon(reason := "what this line reads was changed by other code during the call", hint)
                raise Break(reason)
            self._stale_reads.add(hint.where)

    def track(self, ref: Ref, value: Any) -> Any:
        kind = type(value)
        self.expect("type({0})", (ref,), self.script.class_operand(kind), "the type of {0}")
        if kind in SCALARS and (kind is not str or value):
            return self.symbol(value, ref=ref)
        if kind in BY_VALUE or kind is str or _is_literal(value):
            self.expect("{0}", (ref,), value, test="==")
            return value
        if kind is tuple:
            # A copy, so that it can hold symbols, and can't be mistaken for a constant of some code object.
            self.expect("len({0})", (ref,), len(value), test="==")
            self.objects.append(value)
            parts = [self.read("{0}[{1}]", (ref, position), part) for position, part in enumerate(value)]
            self._tuples[id(value)] = value = tuple(parts)
        self.outside[id(value)] = ref
        self.objects.append(value)
        if kind is Frame:
            for name in ("code", "pc", "state"):
                self.expect(f"{{0}}.{name}", (ref,), getattr(value, name), f"a generator's {name}", "==")
            self.adopted.append(value)
            self._adopt(ref, value)
        return value

    def fixed(self, value: Any) -> Any:
        """Account for a value that is the same object in every call."""
        if type(value) not in SCALARS and type(value) is not tuple and not is_constant(value):
            known = self.outside.setdefault(id(value), value)
            if known is value:
                self.objects.append(value)
            elif self.cache.is_first(value, "identity"):
                self.expect("{0}", (known,), value)
        return value

    def fix(self, value: Any) -> None:
        """Guard that an outside object is this very one. The segment then keeps it alive."""
        if id(value) not in self.outside:
            raise Break(f"a new {type(value).__name__} is passed to native code")
        self.fixed(value)

    def begin_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first, second, third = self.script.roots
        function = self.read("{0}", (first,), function)
        self.expect("len({0})", (second,), len(args), "the number of arguments", "==")
        self.expect("[*{0}]", (third,), list(kwargs), "the keyword arguments", "==")
        args = tuple(self.read("{0}[{1}]", (second, position), arg) for position, arg in enumerate(args))
        kwargs = {name: self.read("{0}[{1}]", (third, name), arg, "{1!s}") for name, arg in kwargs.items()}
        self.started = True
        self.apply(function, args, kwargs)
        if self.frames:
            self._name_locals(self.frames[-1])

    def begin_frames(self) -> None:
        for position, frame in enumerate(self.frames):
            if frame.state == FUNCTION and not frame.code.reads_locals:  # otherwise others may refer to it
                self._adopt(self.bind("{0}[{1}]", (self.script.roots[0], position)), frame)
            else:
                self.read("{0}[{1}]", (self.script.roots[0], position), frame)
        self.started = True

    def _adopt(self, ref: Ref, frame: Frame) -> None:
        """Read everything in a frame that was there on entry. From here on its contents count as fresh."""
        if id(frame.globals) in TRUSTED:
            self.fixed(frame.globals)
        else:
            self.read("{0}.globals", (ref,), frame.globals, "globals()")
        frame.handled = self.read("{0}.handled", (ref,), frame.handled, "the exception being handled")
        live = frame.live
        for slot, value in enumerate(frame.locals):
            if value is not NULL or live >> slot & 1:
                name = frame.code.slot_names[slot]
                frame.locals[slot] = self.read("{0}.locals[{1}]", (ref, slot, name), value, "{2!s}")
        for slot, value in enumerate(frame.stack):
            frame.stack[slot] = self.read("{0}.stack[{1}]", (ref, slot), value, "an intermediate value")

    def _name_locals(self, frame: Frame) -> None:
        for name, value in zip(frame.code.code.co_varnames, frame.locals, strict=False):
            symbol = self.symbols.get(id(value))
            ref = symbol.ref if symbol else self.outside.get(id(value))
            if type(ref) is Ref and not frame.code.is_own:
                ref.alias = name

    def operand(self, value: Any) -> Any:
        """How guards name a value. Raises `Fresh` if they can't."""
        kind = type(value)
        if symbol := self.symbols.get(id(value)):
            if not symbol.pinned and symbol.ref is None:
                raise Fresh
            return value if symbol.pinned else symbol.ref
        if id(value) in self.outside:
            return self.outside[id(value)]
        if issubclass(kind, type):
            return self.script.class_operand(value)
        if kind in SCALARS or is_constant(value) or _is_literal(value):
            return value
        if kind in TUPLE_LIKE:
            parts = self.operand(tuple(value))
            return self.bind("{0}({1})", (kind, parts), "{1}") if type(parts) is Ref else kind(parts)
        if kind is tuple or kind is list:
            parts = tuple(map(self.operand, value))
            if any(type(part) is Ref for part in parts):
                return self.bind(f"({EACH})" if kind is tuple else f"[{EACH}]", parts)
            return kind(parts)
        raise Fresh

    def symbol(self, value: Any, **origin: Any) -> Any:
        value = SCALARS[type(value)](value)
        self.symbols[id(value)] = Symbol(value, **origin)
        return value

    def varying(self, value: Any) -> Symbol | None:
        symbol = self.symbols.get(id(value))
        return None if symbol is None or symbol.pinned else symbol

    def pin(self, value: Any) -> Any:
        """Make the segment depend on a scalar's exact value. Anything else passes through."""
        symbol = self.symbols.get(id(value))
        if symbol is None or symbol.pinned:
            return value
        if symbol.ref is not None:
            has_hints = self.policy.hints and self.where() in self.policy.lines(Kind.PINNED_VALUE)
            if has_hints and self.hint(Kind.PINNED_VALUE, name := symbol.ref.describe()) in self.policy.hints:
                raise Break(f"the value of {name} keeps changing, and this line needs it to be a constant")
            self.script.guards.append(pin_step(symbol.ref, value, self.where()))
        elif symbol.call is None:
            self.check(symbol)
        elif symbol.call[0] is id:
            (obj,) = symbol.call[1]
            if id(obj) in self.outside:
                self.expect("id({0})", (self.outside[id(obj)],), value, test="==")
            elif not is_unique(obj):
                raise Break("the id() of a new object is used as a number")
        elif not symbol.inputs:
            raise Break("it looks into the text of a tensor")
        else:
            for each in symbol.inputs:
                self.pin(each.value)
        symbol.pinned = True
        return value

    def defer(self, function: Any, *args: Any, **kwargs: Any) -> Effect:
        self.effects.append(Effect(function, args, kwargs))
        return self.effects[-1]

    def write(self, function: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Change `owner` now, and again on every replay if it is an outside object."""
        result = self.native(function, owner, *args, **kwargs)
        if id(owner) in self.outside:
            self.distinct.add(type(owner))
            self.defer(function, owner, *args, **kwargs)
            if function not in _COMMUTING:
                self.changed[id(owner)] = self.outside[id(owner)]
        return result

    def increment(self, old: Any, new: Any, get: Any, put: Any) -> tuple[Any, ...] | None:
        """If `new` is `old` plus or minus something, the arguments with which `adjust` can write it."""
        function, left, right = self.sums.get(id(new), (None, None, None))
        return (self.fixed(get), self.fixed(put), function, right) if function and left is old else None

    def namespace_of(self, function: FunctionType) -> dict[str, Any]:
        if id(function) in self.outside and self.cache.is_first(function, "globals"):
            self.read("{0}.__globals__", (self.outside[id(function)],), function.__globals__)
        return function.__globals__

    def unwrap(self, view: Any) -> Any:
        """The mapping behind a dict view or a mapping proxy."""
        if id(view) in self.outside and self.cache.is_first(view, "mapping"):
            self.read("underlying({0})", (self.outside[id(view)],), underlying(view), "{0}")
        return underlying(view)

    def obstacle(self) -> str | None:
        """Why nothing can be recorded in the thread's present state."""
        return None

    def check(self, symbol: Symbol) -> None:
        """Make the program check that a number which it computes has its recorded value."""
        raise NotImplementedError

    def arithmetic(self, function: Any, args: Sequence[Any], value: Any) -> Any:
        """Put arithmetic on the program's numbers into the program and return its variable, or return None."""
        return None

    def output(self, value: Any) -> Ref | None:
        """The variable that will hold a tensor or number which the program computes, or None for anything else."""
        return None

    def is_heavy(self, value: Any) -> bool:
        """Whether a value should be let go at a break once no code can read it."""
        return False

    def has_no_attributes(self, value: Any) -> bool:
        """Whether an object's `__dict__` is empty, if that can be guarded more cheaply than reading it."""
        return False

    def tensor_free_callers(self) -> list[tuple[Code, Hint]]:
        """The functions on the stack that have made no torch call, outermost first, with hints to run them natively."""
        return []

    def claim(self) -> Step:
        """The step that waits for other threads' replays to finish with the objects that this segment changes."""
        return Step(f"turn and turn.claim({EACH})", tuple(self.changed.values()))

    def close(self) -> None:
        """Log the effects that are only known at the end."""

    def graph(self) -> Any:
        """Finish the trace, if there is one. Called after all the outputs have been asked for."""
        return None


def dropped_generator(frame: Frame) -> str:
    return f"the generator {frame.code.code.co_name}() is dropped inside a `try` or `with` block"


def adjust(owner: Any, key: Any, get: Any, put: Any, function: Any, amount: Any) -> None:
    """Writes `count += 1` from what is there after the program, so that another thread's update is not lost."""
    put(owner, key, function(get(owner, key), amount))


def pin_step(ref: Ref, value: Any, where: Location | None) -> Step:
    if isinstance(value, int | str) or (value == value and value != 0):
        return Step("{0}", (ref,), PINNED, where, None, "==", value)
    return Step("repr({0})", (ref,), PINNED, where, None, "==", repr(value))  # NaN, and the sign of zero


def _is_literal(value: Any) -> bool:
    if type(value) is frozenset:
        return all(type(member) in SCALARS for member in value)
    return type(value) is tuple and not value
