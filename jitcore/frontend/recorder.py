"""The interpreter that records."""

from __future__ import annotations

import os
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore import errors
from jitcore.frontend import kinds, process_state
from jitcore.frontend.builder import Builder
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.dynamic.values import DynamicValues
from jitcore.frontend.effects import Effects
from jitcore.frontend.epilogue import Rebuilder
from jitcore.frontend.guards import aliasing
from jitcore.frontend.guards import prologue as quick_prologue
from jitcore.frontend.guards.facts import CellRead, FunctionTest
from jitcore.frontend.guards.sources import Guard, GuardSources
from jitcore.frontend.guards.state_guard import state_guard
from jitcore.frontend.lookasides import registry
from jitcore.interpreter import MISSING, Frame, Interpreter, introspection, patterns, unsupported
from jitcore.interpreter.stack import MAX_DEPTH, deep_stack
from jitcore.ir import modes
from jitcore.ir.printer import tuple_source
from jitcore.ir.trace import Kind, Location, Node, Op, Trace

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, errors.__file__))
_CELL = vars(types.CellType)["cell_contents"]


class FallbackReason(NamedTuple):
    """Why a call cannot be compiled."""

    reason: str
    location: Location | None

    def __str__(self) -> str:
        return f"{self.reason} (at {self.location})" if self.location else self.reason


class Stopped(BaseException):
    """Unwinds a recording that may not go on in eager. Not an Exception, so that the program does not catch it."""


@dataclass
class Recording:
    """`prologue(fn, args, kwargs)` gives the number of a failed guard, or the inputs of the trace and the epilogue."""

    prologue: Callable[..., Any]
    guards: list[Guard]
    fallback: FallbackReason | None = None
    trace: Trace | None = None
    epilogue: Any = None
    has_effects: bool = False


def _is_library(frame: Frame) -> bool:
    return frame.function.__code__.co_filename.startswith(_LIBRARIES)


class Recorder(Interpreter):
    """Runs one call for real. Once it has to stop, the call goes on in eager, or unwinds if `strict`."""

    def __init__(
        self, *, strict: bool = False, dry: bool = False, pure: bool = False, profile: ShapeProfile | None = None
    ) -> None:
        super().__init__()
        self.strict = strict or dry or pure
        self.dry = dry  # its effects will be undone, so output is held back
        self.pure = pure  # it may have no effects, and its tensors come from the caller
        self.dynamic = DynamicValues(self, profile)
        self.sources = GuardSources(self.location, self.dynamic.input_number)
        self.builder = Builder(self)
        self.effects = Effects(self)
        self.surroundings = process_state.sample()
        self.fallback: FallbackReason | None = None
        self.finished = False
        self.start: Location | None = None
        self.name = "computation"
        self._parameters = [self.sources.script.names.fresh(name) for name in ("fn", "args", "kwargs")]
        self._stopped_at = 0

    # One call

    def run(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sources, state = self.sources, modes.global_state()
        self.ambient, self._state = state[1], state
        self._same_state = sources.script.constant(state_guard(state, attention=True), "same_state")
        sources.guard(
            f"not {self._same_state}()", modes.describe(state), f"{sources.script.constant(modes.describe)}()"
        )
        sources.track(fn, "fn", None, "self" if kinds.is_a(fn, torch.nn.Module) else "")
        sources.guard(f"len(args) != {len(args)}", f"there are {len(args)} positional arguments", "len(args)")
        sources.guard(
            f"tuple(kwargs) != {tuple(kwargs)}" if kwargs else "kwargs",
            f"the keywords are {list(kwargs)}",
            "list(kwargs)",
        )
        if isinstance(state[0], str) and not self.dry:
            self.stop(f"it runs under {state[0]}")
            return fn(*args, **kwargs)
        given, kwargs = list(args), dict(kwargs)
        for position, arg in enumerate(args):
            sources.track(arg, f"args[{position}]", None, f"arg{position}", partial(given.__setitem__, position))
            if (shadow := sources.by_id.get(id(arg))) and shadow.step == f"arg{position}":
                shadow.provisional = True
        for key, arg in kwargs.items():
            sources.track(arg, f"kwargs[{key!r}]", None, key, partial(kwargs.__setitem__, key))
        try:
            with deep_stack():
                return self.call(fn, *given, **kwargs)
        except Stopped:
            torch.set_grad_enabled(self.ambient.grad)
            raise

    def finish(self, result: Any) -> Recording:
        """Write the trace, prologue and epilogue of a call that has returned."""
        builder, sources = self.builder, self.sources
        if not self.fallback:
            self.effects.close()
            rebuilder = Rebuilder(self, "epilogue")
            for effect in self.effects.log:
                rebuilder.replay(effect)
            returned = rebuilder.expression(result)
            aliasing.guard(self)
        if self.fallback:
            return self.guards_for_fallback()
        sources.guard_distinct()
        sources.script.namespace[self._same_state] = state_guard(self._state, attention=builder.touched_attention)
        old = {name: shadow.variable for name, obj in rebuilder.parameters.items() if (shadow := sources.get(obj))}
        new = {name: builder.known(obj) for name, obj in rebuilder.parameters.items() if name not in old}
        inputs = [self.dynamic.variables.get(value) or sources.expression(obj) for value, obj in builder.inputs.items()]
        handover = f"{tuple_source(inputs)}, {tuple_source([*old.values()])}"
        prologue, prologue_source = quick_prologue.finish(sources.script, self._parameters, handover)
        epilogue, epilogue_source = rebuilder.script.finish([*old, *new], returned)
        names = builder.names
        trace = Trace(names.fresh(self.name), tuple(builder.inputs), builder.nodes, tuple(new.values()), names)
        trace.ambient, trace.prologue, trace.epilogue = self.ambient, prologue_source, epilogue_source
        trace.varying, trace.frozen = self.dynamic.values, self.dynamic.frozen
        if self.dynamic.observer:
            self.dynamic.observer.commit()
        return Recording(prologue, sources.guards, None, trace, epilogue, bool(self.effects.log))

    def guards_for_fallback(self) -> Recording:
        """Guards under which a call would be refused again."""
        del self.sources.script.lines[self._stopped_at :]
        for line, failure in self.dynamic.exact:  # other values may take another path
            if line <= self._stopped_at:
                self.sources.guard(failure, "the sizes and numbers are the same")
        return Recording(self.sources.script.finish(self._parameters, "(), ()")[0], self.sources.guards, self.fallback)

    def release(self) -> None:
        """Let go of the program's objects. Generators and callbacks that outlive the call go on in eager."""
        self.finished, self.strict = True, False
        for table in (self.sources.by_id, self.builder.table, self.builder.inputs, self.surroundings):
            table.clear()
        self.effects = Effects(self)

    def stop(self, reason: str) -> Any:
        if not self.fallback:
            self.fallback = FallbackReason(reason, self.location())
            self._stopped_at = len(self.sources.script.lines)
            if self.strict:
                raise Stopped(self.fallback)

    def fall_back(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stop, and make the call in eager."""
        self.stop(reason)
        return self.native(fn, *args, **kwargs)

    def location(self) -> Location | None:
        frame = next((f for f in reversed(self.frames) if not _is_library(f)), self.frames[-1] if self.frames else None)
        if frame is None:
            return self.start
        return Location(frame.function.__code__.co_filename, frame.line, frame.function.__code__.co_name)

    def may_catch(self) -> bool:
        return any(frame.may_catch() for frame in self.frames if not _is_library(frame))

    def publish(self, obj: Any) -> None:
        """Make a new object exist while the trace runs, so that an op can be given it."""
        builder = self.builder
        if kinds.is_atom(obj) or builder.known(obj):
            return
        if self.sources.get(obj):
            builder.value_of(obj)
            return
        rebuilder = Rebuilder(self, "build")
        rebuilder.expression(obj)
        made = {name: item for name, item in rebuilder.made.values() if name not in rebuilder.parameters}
        made = made if type(obj) is not tuple else {**made, rebuilder.expression(obj): obj}
        args = tuple(builder.value_of(item) for item in rebuilder.parameters.values())
        fn, _ = rebuilder.script.finish([*rebuilder.parameters], tuple_source([*made]))
        op = Op(builder.names.fresh(f"build_{type(obj).__name__}"), fn, Kind.OPAQUE)
        builder.append(Node(op, args, result=tuple(builder.define(item) for item in made.values())))

    # The interpreter's hooks

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A dry run keeps watching while it unwinds, since what `finally` clauses write must be undone too.
        if self.finished or (self.fallback and not self.dry):
            return self.native(fn, *args, **kwargs)
        sources = self.sources
        if type(fn) is types.MethodType:
            return self.call(sources.attribute(fn, "__func__"), sources.attribute(fn, "__self__"), *args, **kwargs)
        if self.frames and (emulate := introspection.emulation(fn, args)) and fn is not eval and fn is not exec:
            return emulate(self, self.frames[-1], *args, **kwargs)
        if handler := registry.find(fn):
            if type(fn) is types.FunctionType and sources.get(fn):
                sources.guard_identity(fn)
            return handler(self, fn, *args, **kwargs)
        if type(fn) is types.FunctionType:
            return self.enter(fn, *args, **kwargs)
        if kinds.is_bound_builtin(fn) and (method := _unbound(fn)):
            sources.attribute(fn, "__qualname__")
            return self.call(method, sources.attribute(fn, "__self__"), *args, **kwargs)
        method = self.class_attribute(type(fn), "__call__")
        if method is MISSING:
            return self.native(fn, *args, **kwargs)
        if type(method) is types.WrapperDescriptorType and not registry.find(method):
            reason = f"it calls {kinds.describe(fn)}, which may have effects that a trace cannot replay"
            return self.fall_back(reason, fn, *args, **kwargs)
        return self.call(self.bind_descriptor(method, fn, type(fn)), *args, **kwargs)

    def enter(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Interpret a Python function."""
        sources, code = self.sources, fn.__code__
        if self.start is None and not code.co_filename.startswith(_LIBRARIES):
            self.start, self.name = Location(code.co_filename, code.co_firstlineno, code.co_name), code.co_name
        if (shadow := sources.get(fn)) and "opened" not in shadow.settled:
            # By its code and not its identity, so that a closure made anew for each call still hits.
            shadow.settled.add("opened")
            scope = sources.guard_identity(fn.__globals__, "module_globals").variable
            expected = sources.script.constant(code, f"{code.co_name}_code")
            failure = f"{shadow.variable}.__code__ is not {expected} or {shadow.variable}.__globals__ is not {scope}"
            claim = f"{shadow.path or 'the callee'} is the function {code.co_qualname}"
            sources.guard(failure, claim, fact=FunctionTest(shadow.variable, expected, scope))
            sources.guard_identity(fn.__builtins__, "builtin_names")
            for position, (name, cell) in enumerate(zip(code.co_freevars, fn.__closure__ or ())):
                read = CellRead(shadow.variable, position)
                sources.track(cell, f"{shadow.variable}.__closure__[{position}]", None, name, read=read)
        if len(self.frames) >= MAX_DEPTH:
            return self.fall_back(f"its calls nest more than {MAX_DEPTH} deep", fn, *args, **kwargs)
        if problem := unsupported(fn):
            return self.fall_back(f"{fn.__qualname__} uses {problem}", fn, *args, **kwargs)
        if len(args) < code.co_argcount:
            sources.expand(sources.attribute(fn, "__defaults__"))
        if code.co_kwonlyargcount:
            sources.expand(sources.attribute(fn, "__kwdefaults__"))
        if not code.co_filename.startswith(_LIBRARIES):
            for name, arg in zip(code.co_varnames[: code.co_argcount], args):
                if (shadow := sources.by_id.get(id(arg))) and shadow.provisional:
                    shadow.step, shadow.provisional = name, False
                elif self.builder.known(arg) in self.dynamic.variables:
                    self.builder.suggest_name(arg, name)
        return self.interpret(fn, args, kwargs)

    def class_attribute(self, cls: type, name: str) -> Any:
        return self.sources.class_attribute(cls, name)

    def has_flag(self, cls: type, flag: int) -> bool:
        if kinds.is_builtin_type(cls) or self.finished or not self.sources.get(cls):
            return patterns.has_flag(cls, flag)
        return self.sources.read_call(patterns.has_flag, cls, flag)

    def truth(self, value: Any) -> bool:
        return value if type(value) is bool else super().truth(value)

    def read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        if id(namespace) not in self.sources.by_id and not self.finished:
            self.sources.guard_identity(namespace, "namespace")
        return self.sources.entry(namespace, name)

    def read_cell(self, cell: types.CellType) -> Any:
        return self.sources.slot(cell, _CELL)

    def write_cell(self, cell: types.CellType, value: Any) -> None:
        self.effects.write_slot(cell, _CELL, value)

    def assigned(self, frame: Frame, name: str, value: Any) -> None:
        if id(value) in self.builder.table and not _is_library(frame):
            self.builder.suggest_name(value, name)


def _unbound(method: Any) -> Any:
    """The descriptor that a bound C method came from."""
    owner = method.__self__
    found: Any = (vars(cls).get(method.__name__) for cls in type(owner).__mro__)
    return next(
        (d for d in found if type(d) in kinds.C_DESCRIPTORS[:2] and d.__get__(owner, type(owner)) == method), None
    )
