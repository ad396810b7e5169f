"""Passes interpreted frames from one segment to the next.

A segment guards a variable of a resumed frame only when it reads it. Its epilogue stores the variables that it has
assigned, and builds the frames that it has entered.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, GeneratorType
from typing import Any

import torch

from jitcore.frontend import iterators, kinds, origins
from jitcore.frontend.epilogue import Rebuilder
from jitcore.frontend.guards.sources import GuardSources
from jitcore.frontend.segments.sites import Site
from jitcore.interpreter import MISSING, Frame, Interpreter, code
from jitcore.interpreter.frame import Exit
from jitcore.interpreter.liveness import live_slots

Driver = Callable[[Frame, BaseException | None], Exit]
_IDLE = Interpreter()  # a generator that has a driver never uses the interpreter that made it
_MAX_DEAD_DEPTH = 8
_TRACEBACK = vars(BaseException)["__traceback__"]


class LazySlots(list[Any]):
    """The variables of a resumed frame while it is recorded. Each gets a guard source when it is first read."""

    def __init__(self, frame: Frame, expression: str, sources: GuardSources) -> None:
        """Take the variables of a frame that the prologue finds by `expression`."""
        super().__init__(frame.slots)
        self._names, self._expression, self._sources = frame.code.variables, expression, sources
        self.unread, self.assigned = set(range(len(self))), set[int]()

    def __getitem__(self, slot: Any) -> Any:
        if slot in self.unread:
            self.unread.remove(slot)
            expression, store = f"{self._expression}.slots[{slot}]", partial(list.__setitem__, self, slot)
            self._sources.track(super().__getitem__(slot), expression, None, self._names[slot], store)
        return super().__getitem__(slot)

    def __setitem__(self, slot: Any, value: Any) -> None:
        slots = range(len(self))[slot] if isinstance(slot, slice) else (slot,)
        self.unread.difference_update(slots)
        self.assigned.update(slots)
        super().__setitem__(slot, value)


def adopt(frame: Frame, expression: str, sources: GuardSources) -> None:
    """Guard the stack of a frame that is about to be resumed, and arrange to guard the variables that it reads."""
    frame.slots, stack = LazySlots(frame, expression, sources), frame.stack
    for n, value in enumerate(stack):
        sources.track(value, f"{expression}.stack[{n}]", None, f"operand{n}", partial(stack.__setitem__, n))
    for namespace, hint in ((frame.globals, "module_globals"), (frame.builtins, "builtin_names")):
        if id(namespace) not in sources.by_id:  # the site fixes which they are
            sources.guard_identity(namespace, hint)
    if not frame.pc:  # it has yet to copy the cells of its closure
        sources.guard_function(sources.track(frame.function, f"{expression}.function", None, "function"))
    if frame.code.is_generator:
        sources.track(frame.handled, f"{expression}.handled", None, "handled")


def give_back(frame: Frame) -> None:
    """Undo `adopt`, once the recording is over."""
    if type(frame.slots) is LazySlots:
        frame.slots = list.copy(frame.slots)


def new_frame(function: FunctionType, site: Site | None, pc: int, slots: list[Any], stack: list[Any]) -> Frame:
    """Return a frame that is about to run the instruction `pc`. Epilogues call this."""
    frame = Frame(function, site.code if site else code.decode(function.__code__), slots)
    frame.site, frame.pc, frame.stack = site, pc, stack
    return frame


def new_generator(frame: Frame, driver: Driver, name: str, qualified_name: str) -> Any:
    """Return a generator that goes on with a frame by means of `driver`. Epilogues call this."""
    frame.driver = driver
    generator = _IDLE.generator_for(frame)
    generator.__name__, generator.__qualname__ = name, qualified_name
    return generator


class FrameRebuilder(Rebuilder):
    """The writer of an epilogue that ends at a boundary. It can also rebuild the iterators that frames hold."""

    driver: Driver  # what runs the generators that it rebuilds
    keeps_all = False  # whether dead variables are handed over too
    _is_in_frames = False

    def hand_over(self, frames: list[Frame], resumed: list[Frame] | None) -> str:
        """Append the lines that make `frames` as they are now, and return the expression for the list of them.

        `resumed` is the list of frames that the segment started from, which is updated in place.
        """
        self._is_in_frames, lines = True, self.script.lines
        kept = sum(old is new for old, new in zip(resumed or (), frames))
        result = self.expression(resumed) if resumed else self.script.bind("frames", "[]")
        if resumed and kept < len(resumed):
            lines.append(f"del {result}[{kept}:]")
        changed = [(n, frame) for n, frame in enumerate(frames) if n >= kept or type(frame.slots) is LazySlots]
        # What is live comes first, since a dead variable is kept if its object has to be made anyway.
        for _, frame in changed:
            self._name_live_values(frame)
        for n, frame in changed:
            if n < kept:
                self._update(self.script.bind("frame", f"{result}[{n}]"), frame)
                continue
            site, slots, stack = frame.site, self._display(self._slots(frame).values()), self._stack(frame)
            arguments = f"{self._function(frame)}, {self.script.constant(site, 'site')}, {frame.pc}"
            lines.append(f"{result}.append({self.script.constant(new_frame)}({arguments}, {slots}, {stack}))")
            if frame.keywords:
                lines.append(f"{result}[-1].keywords = {frame.keywords!r}")
        return result

    def _update(self, name: str, frame: Frame) -> None:
        """Append the lines that bring the frame in the variable `name` to the state of `frame`."""
        lines = self.script.lines
        for slot, expression in self._slots(frame).items():
            lines.append(f"{name}.slots[{slot}] = {expression}")
        lines.append(f"{name}.stack, {name}.pc, {name}.keywords = {self._stack(frame)}, {frame.pc}, {frame.keywords!r}")
        if frame.code.is_generator:
            lines.append(f"{name}.handled = {self.expression(frame.handled)}")

    @staticmethod
    def _display(expressions: Any) -> str:
        return f"[{', '.join(expressions)}]"

    def _function(self, frame: Frame) -> str:
        """Return an expression for a frame's function. One that has started no longer needs its closure."""
        if not frame.pc:
            return self.expression(frame.function)
        source = frame.function.__code__
        stand_in = FunctionType(source, frame.globals, closure=tuple(CellType() for _ in source.co_freevars))
        return self.script.constant(stand_in)

    def _stack(self, frame: Frame) -> str:
        return self._display([*map(self.expression, frame.stack)])

    def _assigned(self, frame: Frame) -> list[tuple[int, Any, bool]]:
        """Return each slot that the segment has assigned, with its value and whether that is still needed."""
        slots, live = frame.slots, -1 if self.keeps_all else live_slots(frame)
        assigned = sorted(slots.assigned) if type(slots) is LazySlots else range(len(slots))
        return [(slot, slots[slot], bool(live >> slot & 1)) for slot in assigned]

    def _name_live_values(self, frame: Frame) -> None:
        for value in (*frame.stack, *(value for _, value, is_live in self._assigned(frame) if is_live)):
            self.expression(value)

    def _slots(self, frame: Frame) -> dict[int, str]:
        """Return an expression for each slot that the segment has assigned."""
        expressions = {}
        for slot, value, is_live in self._assigned(frame):
            if not is_live and value is not MISSING:
                value = tuple(self._owned(value, 0)) or None
            expressions[slot] = self.expression(value)
        return expressions

    def _owned(self, value: Any, depth: int) -> list[Any]:
        """Return what a dead variable has to keep alive, since the program could notice that it had been freed.

        That leaves out new tensors, which would otherwise be outputs of the trace, and the plain containers of them.
        """
        if id(value) in self.named or (source := self._sources.by_id.get(id(value))):
            is_constant = id(value) not in self.named and source and source.identity_guarded
            return [] if is_constant else [value]
        if kinds.is_atom(value) or kinds.is_tensor(value) or kinds.is_singleton(value):
            return []
        if type(value) in (tuple, list, dict) and depth < _MAX_DEAD_DEPTH:
            items = [*value, *value.values()] if type(value) is dict else value
            return [owned for item in items for owned in self._owned(item, depth + 1)]
        return [value]

    def _rebuild(self, obj: Any) -> str:
        cls = type(obj)
        if kinds.is_a(obj, BaseException) and _TRACEBACK.__get__(obj):
            self._host.cannot_rebuild(obj, "it keeps an exception that it has raised")
            return "None"
        if not self._is_in_frames:  # an effect may store an iterator before others change what it reads
            return super()._rebuild(obj)
        if cls is GeneratorType and self._is_portable(obj):
            return self._new_generator(obj)
        if cls in iterators.OVER_DICTS and self._is_portable(obj):
            if (mapping := iterators.container_of(obj)) is None:
                return self._construct(obj, iter, ())
            view, count = iterators.OVER_DICTS[cls], iterators.consumed(obj)
            return self._construct(obj, iterators.resume_view, view, mapping, count)
        if (cls in iterators.OVER_SEQUENCES or cls in (enumerate, zip)) and self._is_portable(obj):
            make, arguments, *state = obj.__reduce__()
            name = self._construct(obj, make, *arguments)
            if state and state[0] is not None:
                self.script.lines.append(f"{name}.__setstate__({state[0]!r})")
            return name
        return super()._rebuild(obj)

    def _is_portable(self, iterator: Any) -> bool:
        """Return whether a new iterator, and each one inside it, can be made again without running any other code."""
        cls = type(iterator)
        if self._sources.get(iterator):
            return kinds.is_builtin_type(cls)
        if cls is GeneratorType:
            if not Interpreter.owns(iterator) or iterator.gi_running:
                return False
            # The generator of torch or of a library such as tqdm is better run by CPython than in segments.
            frame = Interpreter.frame_of(iterator)
            return frame is None or origins.is_programs(frame.function)
        if cls in (enumerate, zip):
            return all(map(self._is_portable, iterator.__reduce__()[1][: 1 if cls is enumerate else None]))
        if cls in iterators.OVER_SEQUENCES:
            make, (items,), *state = iterator.__reduce__()
            if type(items) not in (list, tuple, range, str, torch.Size):
                return False
            # `__setstate__` would move an index that lies beyond a list which has shrunk.
            return type(items) is not list or not state or state[0] + (make is reversed) <= len(items)
        return cls in iterators.OVER_DICTS and iterators.can_look_ahead(iterator)

    def _new_generator(self, generator: Any) -> str:
        if (frame := Interpreter.frame_of(generator)) is None:
            return self._construct(generator, _finished_generator)
        constant = self.script.constant
        function = self._function(frame)
        # The variables come last, since they may refer to the generator.
        name = self.script.bind("frame", f"{constant(new_frame)}({function}, None, {frame.pc}, [], [])")
        if frame.handled is not None:
            self.script.lines.append(f"{name}.handled = {self.expression(frame.handled)}")
        arguments = f"{name}, {constant(self.driver, 'driver')}, {generator.__name__!r}, {generator.__qualname__!r}"
        result = self._remember(generator, self.script.bind("generator", f"{constant(new_generator)}({arguments})"))
        slots = self._display(self._slots(frame).values())
        self.script.lines.append(f"{name}.slots, {name}.stack = {slots}, {self._stack(frame)}")
        return result


def _finished_generator() -> Any:
    generator = (item for item in ())  # type: ignore[var-annotated]
    generator.close()
    return generator
