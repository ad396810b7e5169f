"""Runs one call in the interpreter, and records its source trace, its guards and its side effects.

`Recorder.run` makes the call, in which every operation passes through `Recorder.call`. `Recorder.finish` then returns
the `Recording`. The recorder hands out the work to these collaborators, none of which imports it:

- `GuardSources` knows the objects that are older than the call, and writes a guard for each read of one.
- `ValueTable` knows which objects are values of the trace.
- `DynamicValues` knows which of those values may have other sizes, or be other numbers, in a later call.
- `Builder` appends the nodes of the trace.
- `Effects` logs the writes to older objects, and `Rebuilder` writes the epilogue that repeats them.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore._process import extra_threads
from jitcore._torch.dynamo import only_disables_dynamo
from jitcore.frontend import kinds, origins, process_state
from jitcore.frontend.builder import Builder
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.dynamic.values import DynamicValues
from jitcore.frontend.effects import Effect, Effects
from jitcore.frontend.epilogue import Rebuilder
from jitcore.frontend.guards import aliasing, consistency, invariants, overrides
from jitcore.frontend.guards.facts import PlainTest
from jitcore.frontend.guards.prologue import compile_prologue
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.guards.state_guard import state_guard
from jitcore.frontend.guards.tracker import Guard
from jitcore.frontend.lookasides import registry
from jitcore.frontend.lookasides.context import CallFlags
from jitcore.frontend.updates import conflict_finder
from jitcore.frontend.value_table import ValueTable
from jitcore.interpreter import MISSING, Frame, Interpreter, exceptions, introspection, patterns, unsupported
from jitcore.interpreter.stack import MAX_DEPTH, deep_stack
from jitcore.ir import modes
from jitcore.ir.printer import tuple_source
from jitcore.ir.trace import Kind, Location, Mode, Node, Op, Trace
from jitcore.ir.values import Proxy

# The three that are left out are emulated only once the recording has stopped.
_EMULATED = frozenset(introspection.EMULATED).difference(map(id, (eval, exec, sys._getframe)))
_COMMON_OWNERS = frozenset((*kinds.CONTAINERS, *kinds.PLAIN_TENSORS))
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]


class FallbackReason(NamedTuple):
    """The reason why a call cannot be compiled, and the line of the program at which that became clear."""

    reason: str
    location: Location | None

    def __str__(self) -> str:
        return f"{self.reason} (at {self.location})" if self.location else self.reason


class Stopped(BaseException):
    """The exception that unwinds a strict recording, which may not fall back to eager.

    It does not derive from `Exception`, so that the program's `except Exception` does not catch it.
    """


@dataclass
class Recording:
    """The result of recording one call: a trace and an epilogue, or else a fallback reason, and the guards for either.

    `prologue(fn, args, kwargs)` returns the index in `guards` of a guard that fails. If all pass, it returns two
    tuples: the inputs of the trace, and the older objects that the epilogue needs. `epilogue` takes those objects
    followed by the outputs of the trace, repeats the side effects, and returns the result of the call. If the call
    depends on something that it overwrites, `find_conflict` takes the same arguments, and returns the path of such a
    thing that has changed since the prologue ran, or None.

    If `changed` is not empty, it is the path of something that changed during the recording, which is then of no use.
    """

    prologue: Callable[..., Any]
    guards: list[Guard]
    fallback: FallbackReason | None = None
    trace: Trace | None = None
    epilogue: Any = None
    has_effects: bool = False
    find_conflict: Callable[..., str | None] | None = None
    changed: str = ""
    is_layout_free: bool = False  # whether the trace has to run as it is, since its tensors' layouts are not guarded
    # Set for a later segment that changes nothing but tensors and frames, and so leaves most guards as they were.
    split_prologue: Callable[[], invariants.SplitPrologue] | None = None


class Obstacle(NamedTuple):
    """Something that keeps a recording from ending where it is, and the object at fault if there is one."""

    reason: str
    culprit: Any = None


def _is_library(frame: Frame) -> bool:
    return origins.is_torch(frame.function.__code__)


def _only_restores_modes(leave: Any) -> bool:
    """Return whether an `__exit__` method is torch's or `nullcontext`'s, which neither handle an error nor note it."""
    if type(leave) is not types.MethodType or type(function := leave.__func__) is not types.FunctionType:
        return False
    if type(leave.__self__) is contextlib._GeneratorContextManager:
        frame = Interpreter.frame_of(leave.__self__.gen)
        return frame is not None and _is_library(frame)
    return function is contextlib.nullcontext.__exit__ or origins.is_torch(function.__code__)


class Recorder(Interpreter):
    """An interpreter that runs one call on the caller's real objects, and records it.

    When the recorder meets something that it cannot record, it stops, and the rest of the call runs in eager. The
    subclass in `segments/` ends only a segment there.
    """

    ambient: Mode  # the grad mode, autocast state and attention backends at the start of the call

    def __init__(
        self, *, strict: bool = False, dry: bool = False, pure: bool = False, profile: ShapeProfile | None = None
    ) -> None:
        """Make a recorder for one call.

        A `strict` recorder raises `Stopped` instead of falling back to eager. A `dry` one serves `plan`: the call's
        effects will be undone, so it writes no output. A `pure` one allows no side effects, and takes any unknown
        tensor as an input, without a guard. Both are also strict. Without a `profile`, no sizes are dynamic.
        """
        super().__init__()
        self.strict = strict or dry or pure
        self.dry = dry
        self.pure = pure
        self.ambient = modes.current()
        # Reading a number from an older object may make it a dynamic value, whose type is then guarded in turn.
        self.sources: GuardSources = GuardSources(
            self.location,
            lambda *read: self.dynamic.input_number(*read),
            lambda number: self.builder.specialize(number),
        )
        self._values = ValueTable(on_wrapper_class=partial(overrides.guard_settings, self.sources))
        self.dynamic: DynamicValues = DynamicValues(self._values, self.sources, profile)
        self.builder = Builder(self, self._values, self.sources, self.dynamic)
        self.effects = Effects(self, self.sources, self.builder)
        self.sampled_state = process_state.sample()
        self.flags = CallFlags()
        self.fallback: FallbackReason | None = None  # set when the recording stops
        self.has_refused = False  # whether it has raised `Stopped`
        self.finished = False  # set by `release`
        self.was_interrupted = False  # whether the program has met an exception that did not follow from its inputs
        self._entry_point: Location | None = None  # the definition of the first of the user's functions that was called
        self._parameters = [self.sources.script.names.fresh(name) for name in ("fn", "args", "kwargs")]
        self._prologue_length_at_stop = 0
        self._method_memos: dict[Any, dict[Any, Any]] = defaultdict(dict)  # see `_memo_of`
        self._compares_dicts = False  # whether the program may have asked if two dicts are the same object
        self._obstacles: list[Obstacle] | None = None  # while `_conclude` runs, what `stop` has been told

    # Recording one call

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call `fn(*args, **kwargs)` while recording, and return its result."""
        self._guard_global_state()
        self._guard_call_signature(fn, args, kwargs)
        interposed = self._state[0]
        if isinstance(interposed, str) and not self.dry:
            self.stop(f"it runs under {interposed}")
            return fn(*args, **kwargs)
        positional, keywords = self._track_arguments(args, kwargs)
        try:
            with deep_stack():
                return self.call(fn, *positional, **keywords)
        except Stopped:
            torch.set_grad_enabled(self.ambient.grad)
            raise

    def _guard_global_state(self) -> None:
        script, self._state = self.sources.script, modes.global_state()
        self.ambient = self._state[1]
        # `finish` replaces this test, once it is known whether the attention backends matter.
        self._state_test_name = script.constant(state_guard(self._state, attention=True), "same_state")
        probe = f"{script.constant(modes.describe)}()"
        failure = f"not {self._state_test_name}()"
        self.sources.guard(failure, modes.describe(self._state), probe, PlainTest(failure))

    def _guard_call_signature(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Track the callee, and guard the number of positional arguments and the names of the keywords."""
        sources = self.sources
        sources.track(fn, "fn", None, "self" if kinds.is_a(fn, torch.nn.Module) else "")
        sources.guard(f"len(args) != {len(args)}", f"there are {len(args)} positional arguments", "len(args)")
        other_keywords = f"tuple(kwargs) != {tuple(kwargs)}" if kwargs else "kwargs"
        sources.guard(other_keywords, f"the keywords are {list(kwargs)}", "list(kwargs)")

    def _track_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Track each argument. Return the arguments again, with a run-time number in place of each dynamic number."""
        sources, positional, keywords = self.sources, list(args), dict(kwargs)
        for position, arg in enumerate(args):
            step = f"arg{position}"
            sources.track(arg, f"args[{position}]", None, step, partial(positional.__setitem__, position))
            if (source := sources.by_id.get(id(arg))) and source.step == step:
                source.awaits_name = True
        for key, arg in kwargs.items():
            sources.track(arg, f"kwargs[{key!r}]", None, key, partial(keywords.__setitem__, key))
        return positional, keywords

    def finish(self, result: Any) -> Recording:
        """Return the recording of the call, after `run` has returned `result`."""
        if not self.fallback:
            outcome = self._conclude(self._rebuilder("epilogue"), lambda rebuilder: rebuilder.expression(result))
            if isinstance(outcome, Recording):
                return outcome
            Recorder.stop(self, outcome[0].reason)
        return self._fallback_recording()

    def _conclude(
        self, rebuilder: Rebuilder, write_result: Callable[[Any], str], *, is_needed: bool = True
    ) -> Recording | list[Obstacle]:
        """Return a recording of the call up to here, or what stands in the way. The recorder can go on afterwards.

        `write_result(rebuilder)` returns the expression for what the epilogue returns. If the recording is not
        needed, return the list of obstacles even if it is empty.
        """
        self._obstacles = obstacles = list[Obstacle]()
        try:
            self._stop_if_unfinished()
            for effect in (effects := self.effects.so_far()):
                rebuilder.replay(effect)
            returned = write_result(rebuilder)
            self._watch_recomputations(rebuilder)
            for generator in self.generators_with_cleanup():
                if id(generator) not in rebuilder.named:
                    self.stop("it leaves a generator suspended inside a `try` or `with` block")
            sources = [*self.sources.by_id.values()]
            tests = self.effects.updates.conflict_tests(sources, self.builder.nodes, rebuilder)
            self.sources.batches.guard()
            if not (is_layout_free := not effects and self._is_layout_free()):
                self._guard_overlaps()
        finally:
            self._obstacles = None
        if obstacles or not is_needed:
            return obstacles
        aliasing.guard_distinct(self.sources, dicts=not is_layout_free or self._compares_dicts)
        state_test = state_guard(self._state, attention=self.builder.touched_attention)
        self.sources.script.namespace[self._state_test_name] = state_test
        recording = self._assemble(rebuilder, returned, effects, tests, is_layout_free=is_layout_free)
        recording.changed = self.sources.changed
        if extra_threads() and not recording.changed:
            recording.changed = consistency.find_changed_container(sources, self.sources.originals)
        if self.dynamic.observer:
            self.dynamic.observer.commit()
        return recording

    def _watch_recomputations(self, rebuilder: Rebuilder) -> None:
        """Deal with the variables that a backward would read again. A plain recorder's trace never has one run."""

    def _is_layout_free(self) -> bool:
        """Return whether the trace is to run as it is, on tensors of any layout. See `segments/layout_free.py`."""
        return False

    def _guard_overlaps(self) -> None:
        builder = self.builder
        is_fixed = not any(isinstance(value, Proxy) and value in self.dynamic.values for value in builder.inputs)
        aliasing.guard_overlaps(
            self.sources, builder.inputs, builder.extents, builder.nodes, self.stop, has_fixed_sizes=is_fixed
        )

    def _stop_if_unfinished(self) -> None:
        """Stop if the call has left a change in place that its trace relies on not being there."""
        if self.flags.open_ranges:
            self.stop("it leaves a profiler's range open")
        if any(read(*args) != before for (read, *args), before in self.flags.autocast_settings.items()):
            self.stop("it leaves a setting of autocast changed")
        for (fn, _), definition in self.flags.definitions.items():
            if not definition.is_current():  # lowering is about to call the function again
                self.stop(f"it patches or restores something that {kinds.describe(fn)} reads, after calling it")

    def _assemble(
        self,
        rebuilder: Rebuilder,
        returned: str,
        effects: list[Effect],
        conflict_tests: list[tuple[str, str]],
        *,
        is_layout_free: bool,
    ) -> Recording:
        """Make the trace, and compile the prologue, the conflict tests and the epilogue that returns `returned`."""
        builder, sources = self.builder, self.sources
        # The epilogue gets older objects and input numbers from the prologue, and its other parameters from the trace.
        needed = rebuilder.parameters
        from_prologue = {name: source.variable for name, obj in needed.items() if (source := sources.get(obj))}
        numbers = {name: self.dynamic.variables.get(builder.known(obj)) for name, obj in needed.items()}
        from_prologue |= {name: variable for name, variable in numbers.items() if variable}
        from_trace = {name: builder.known(obj) for name, obj in needed.items() if name not in from_prologue}
        inputs = [self.dynamic.variables.get(value) or sources.expression(obj) for value, obj in builder.inputs.items()]
        prologue_result = f"{tuple_source(inputs)}, {tuple_source([*from_prologue.values()])}"
        script = copy.copy(sources.script)  # it is pruned later, and the recorder may add lines until then
        vars(script).update({k: v.copy() for k, v in vars(script).items() if type(v) in (list, dict)})
        if is_layout_free:  # such a segment tends to meet other objects each time, which pruning does not suit
            script.relax_tensor_guards()
            prologue, prologue_source = script.finish(self._parameters, prologue_result)
        else:
            prologue, prologue_source = compile_prologue(script, self._parameters, prologue_result)
        epilogue, epilogue_source = rebuilder.script.finish([*from_prologue, *from_trace], returned)

        name = builder.names.fresh(self._entry_point.function if self._entry_point else "computation")
        trace = Trace(name, tuple(builder.inputs), [*builder.nodes], tuple(from_trace.values()), builder.names)
        trace.ambient, trace.prologue, trace.epilogue = self.ambient, prologue_source, epilogue_source
        trace.dynamic_values, trace.frozen = dict(self.dynamic.values), self.dynamic.frozen
        trace.drops_gradients = tuple(
            n for n, obj in enumerate(builder.inputs.values()) if id(obj) in self.effects.dropped
        )
        find_conflict = conflict_finder(rebuilder.script, [*from_prologue, *from_trace], conflict_tests)
        recording = Recording(prologue, [*sources.guards], None, trace, epilogue, bool(effects), find_conflict)
        recording.is_layout_free = is_layout_free
        if is_layout_free and self.follows_boundary:
            recording.split_prologue = partial(
                invariants.split, script, self._parameters[0], [*inputs, *from_prologue.values()]
            )
        return recording

    def _fallback_recording(self) -> Recording:
        """Return a recording without a trace, whose guards pass for calls that would fall back at the same point."""
        sources, length = self.sources, self._prologue_length_at_stop
        del sources.script.lines[length:]
        # With other sizes or numbers the program may take another path, on which it need not fall back.
        for line, failure in self.dynamic.static_guards:
            if line <= length:
                sources.guard(failure, "the sizes and numbers are the same")
        prologue, _ = sources.script.finish(self._parameters, "(), ()")
        return Recording(prologue, sources.guards, self.fallback)

    def release(self) -> None:
        """Drop all references to the program's objects. Generators and callbacks that outlive the call run in eager."""
        self.finished, self.strict = True, False
        self.sources.restore_originals()
        sources, values = self.sources, self._values
        for table in (sources.by_id, sources.class_searches, values.by_id, values.inputs, self.sampled_state):
            table.clear()
        self.effects, self.flags = Effects(self, self.sources, self.builder), CallFlags()

    # Services for lookasides and collaborators

    def stop(self, reason: str) -> Any:
        """Stop recording, so that the rest of the call runs in eager. A strict recorder raises `Stopped` instead.

        `reason` is a clause about the call, which the user sees. Only the first stop of a recording counts.
        """
        if self._obstacles is not None:
            self._obstacles.append(Obstacle(reason))
        elif not self.fallback:
            self._give_up(FallbackReason(*origins.in_users_terms(reason, self.frames, self.location())))

    def _give_up(self, reason: FallbackReason) -> None:
        self.fallback, self._prologue_length_at_stop = reason, len(self.sources.script.lines)
        self._refuse_if_strict()

    def _refuse_if_strict(self) -> None:
        if self.strict:
            self.has_refused = True
            raise Stopped(self.fallback)

    def fall_back(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stop recording, then call `fn` in eager and return its result."""
        self.stop(reason)
        return self.native(fn, *args, **kwargs)

    def call_at_boundary(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.fall_back(reason, fn, *args, **kwargs)

    @property
    def follows_boundary(self) -> bool:
        return False

    def abandon(self, reason: str) -> None:
        Recorder.stop(self, reason)

    def plain_class(self) -> type[Recorder]:
        return Recorder

    def can_suspend(self) -> bool:
        return False

    def cannot_rebuild(self, obj: Any, reason: str) -> None:
        """Stop recording, because an epilogue would have to make a copy of `obj` and cannot."""
        if self._obstacles is None:
            self.stop(reason)
        else:
            self._obstacles.append(Obstacle(reason, obj))

    def location(self) -> Location | None:
        """Return the current line of the innermost frame of the user's code, or of the innermost frame if none is."""
        if not self.frames:
            return self._entry_point
        for frame in reversed(self.frames):
            if not origins.is_torch(frame.function.__code__):
                break
        else:
            frame = self.frames[-1]
        return Location(frame.function.__code__.co_filename, frame.line, frame.function.__code__.co_name)

    def may_catch(self) -> bool:
        """Return whether the user's code might catch an exception that was raised now."""
        return any(frame.may_catch(_only_restores_modes) for frame in self.frames if not _is_library(frame))

    def depend_on_handled(self, error: BaseException | None) -> None:
        """Guard the exception that the caller was handling at the start of the call, if `error` is that exception."""
        process_state.depend_on_handled(self, error)

    def set_ambient(self, mode: Mode) -> None:
        """Treat the call as if it had started in `mode`, both in the trace and in the guard on torch's global state."""
        self.ambient = mode
        self._state = (self._state[0], mode, *self._state[2:])

    def publish(self, obj: Any) -> None:
        """Make `obj` available while the trace runs, so that an opaque node can take it as an argument.

        An object that is older than the call becomes an input of the trace. A new one gets a node that builds it.
        """
        builder = self.builder
        if kinds.is_atom(obj) or builder.known(obj):
            return
        if self.sources.get(obj):
            builder.value_of(obj)
            return
        rebuilder = self._rebuilder("build")
        rebuilder.expression(obj)
        built = {name: item for name, item in rebuilder.named.values() if name not in rebuilder.parameters}
        if type(obj) is tuple:  # the script writes a tuple as a display, and gives it no variable
            built[rebuilder.expression(obj)] = obj
        args = tuple(builder.value_of(item) for item in rebuilder.parameters.values())
        fn, _ = rebuilder.script.finish([*rebuilder.parameters], tuple_source([*built]))
        op = Op(builder.names.fresh(f"build_{type(obj).__name__}"), fn, Kind.OPAQUE)
        builder.append(Node(op, args, result=tuple(self._values.define(item) for item in built.values())))

    def _rebuilder(self, name: str) -> Rebuilder:
        return Rebuilder(name, self, self._values, self.sources, self.effects)

    # The interpreter's hooks

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make and record one call of the program: by its lookaside if it has one, and else by interpreting it.

        A function in C that has no lookaside stops the recording, since nothing says what it reads and writes.
        """
        # A dry run keeps recording while it unwinds, since the writes of `finally` clauses must be undone too.
        if self.finished or (self.fallback and not self.dry):
            return self._call_unrecorded(fn, args, kwargs)
        sources = self.sources
        if type(fn) is types.MethodType:
            return self.call(sources.attribute(fn, "__func__"), sources.attribute(fn, "__self__"), *args, **kwargs)
        if id(fn) in _EMULATED and self.frames and (emulate := introspection.emulation(fn, args)):
            return self._call_lookaside(emulate, self.frames[-1], args, kwargs)
        if handler := registry.find(fn, self._memo_of):
            if type(fn) is types.FunctionType and sources.get(fn):
                # A wrapper of Dynamo's may be made anew for each call, and its lookaside guards what it wraps.
                (sources.guard_function if only_disables_dynamo(fn) else sources.guard_identity)(fn)
            return self._call_lookaside(handler, fn, args, kwargs)
        if type(fn) is types.FunctionType:
            return self.enter(fn, *args, **kwargs)
        # Lookasides of C methods are registered for the descriptors, such as `list.append`.
        if kinds.is_bound_builtin(fn) and (method := _descriptor_of(fn)):
            sources.attribute(fn, "__qualname__")
            return self.call(method, sources.attribute(fn, "__self__"), *args, **kwargs)
        method = self.class_attribute(type(fn), "__call__")
        if method is MISSING:  # `fn` is not callable, so this raises eager's TypeError
            return self.native(fn, *args, **kwargs)
        if type(method) is types.WrapperDescriptorType and not registry.find(method):
            reason = f"it calls {kinds.describe(fn)}, which may have effects that a trace cannot replay"
            return self.fall_back(reason, fn, *args, **kwargs)
        return self.call(self.bind_descriptor(method, fn, type(fn)), *args, **kwargs)

    def _memo_of(self, fn: Any) -> dict[Any, Any] | None:
        """Return a dict for what is found out about an older callable or a common bound method, or else None."""
        if source := self.sources.by_id.get(id(fn)):
            return source.cached_reads
        if type(fn) is types.BuiltinFunctionType and (cls := type(fn.__self__)) in _COMMON_OWNERS:
            return self._method_memos[cls, fn.__name__]
        if type(fn) is types.MethodWrapperType:
            return self._method_memos[type(fn), fn.__name__]
        return None

    def tail_call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(fn, *args, **kwargs)

    def _call_lookaside(self, handler: Any, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return handler(self, fn, *args, **kwargs)

    def _call_unrecorded(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.native(fn, *args, **kwargs)

    def enter(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Guard and interpret the Python function `fn`, even if it has a lookaside."""
        sources, code = self.sources, fn.__code__
        is_users = not origins.is_torch(code)
        if is_users and self._entry_point is None:
            self._entry_point = Location(code.co_filename, code.co_firstlineno, code.co_name)
        sources.guard_function(fn)
        if len(self.frames) >= MAX_DEPTH:
            return self.fall_back(f"its calls nest more than {MAX_DEPTH} deep", fn, *args, **kwargs)
        if problem := unsupported(fn):
            return self.fall_back(f"{fn.__qualname__} uses {problem}", fn, *args, **kwargs)
        if len(args) < code.co_argcount:
            sources.guard_contents(sources.attribute(fn, "__defaults__"))
        if code.co_kwonlyargcount:
            sources.guard_contents(sources.attribute(fn, "__kwdefaults__"))
        if is_users:
            self._name_arguments(code, args)
        return self.interpret(fn, args, kwargs)

    def _name_arguments(self, code: types.CodeType, args: tuple[Any, ...]) -> None:
        """Name the call's positional arguments and dynamic numbers after the first parameters that receive them."""
        for name, arg in zip(code.co_varnames[: code.co_argcount], args):
            if (source := self.sources.by_id.get(id(arg))) and source.awaits_name:
                source.step, source.awaits_name = name, False
            elif self._values.known(arg) in self.dynamic.variables:
                self._values.suggest_name(arg, name)

    def class_attribute(self, cls: type, name: str) -> Any:
        return self.sources.class_attribute(cls, name)

    def has_flag(self, cls: type, flag: int) -> bool:
        if kinds.is_builtin_type(cls) or self.finished or not self.sources.get(cls):
            return patterns.has_flag(cls, flag)
        return self.sources.read_call(patterns.has_flag, cls, flag)

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else value is not None and super().truth(value)

    def read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        if id(namespace) not in self.sources.by_id and not self.finished:
            self.sources.guard_identity(namespace, "namespace")
        return self.sources.entry(namespace, name)

    def read_items(self, container: Any) -> Any:
        if type(container) is tuple:
            return self.sources.with_dynamic_items(container)
        self.sources.guard_contents(container)  # an earlier segment may have built it
        return container

    def read_cell(self, cell: types.CellType) -> Any:
        """Return the contents of a closure cell, or `MISSING`, and guard them if the cell is older than the call."""
        return self.sources.slot(cell, _CELL_CONTENTS)

    def write_cell(self, cell: types.CellType, value: Any) -> None:
        self.effects.write_slot(cell, _CELL_CONTENTS, value)

    def raised(self, error: BaseException) -> None:
        self.was_interrupted |= exceptions.is_interrupt(error)
        if self.sources.get(error) and not self.fallback:  # raising it has made the handled exception its context
            self.depend_on_handled(handled := sys.exception())
            if handled is not None and error.__context__ is handled:
                self.effects.write_slot(error, vars(BaseException)["__context__"], handled)

    def assigned(self, frame: Frame, name: str, value: Any) -> None:
        if id(value) in self._values.by_id and not _is_library(frame):
            self._values.suggest_name(value, name)


def _descriptor_of(method: Any) -> Any:
    """Return the descriptor that a bound C method came from, or None if its object's classes have none."""
    owner = method.__self__
    for cls in type(owner).__mro__:
        descriptor: Any = vars(cls).get(method.__name__)
        if type(descriptor) in kinds.C_INSTANCE_METHODS and descriptor.__get__(owner, type(owner)) == method:
            return descriptor
    return None
