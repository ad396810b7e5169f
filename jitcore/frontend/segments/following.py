"""Follows the frames of a recorded call that can be suspended, and resumes such frames.

A frame can be suspended if it was called straight from a call instruction of such a frame, so that resuming its caller
only takes pushing the result. Those frames have a `site`, and are the outermost ones. Any other frame has a lookaside
between itself and its caller, whose state lies on the real stack.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch.autograd.function import BackwardCFunction

from jitcore.frontend import kinds, origins
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.recorder import Recorder
from jitcore.frontend.segments import expansions, handover, layout_free
from jitcore.frontend.segments.branches import Branches
from jitcore.frontend.segments.sites import Position, PositionedLocation, Site
from jitcore.interpreter import Frame
from jitcore.interpreter.frame import Exit, Suspended
from jitcore.interpreter.instructions import Instruction
from jitcore.ir.trace import Location

_CALLS = frozenset(("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
_CALL_CLASS = vars(type)["__call__"]
_METHODS = (types.FunctionType, *kinds.C_INSTANCE_METHODS)
_OF_EVERY_NODE = ("next_functions", "register_hook", "register_prehook", "name")
# An epilogue can make any object of these types, so it does not matter where one was made.
_COMMON_TYPES = frozenset((*kinds.ATOMS, *kinds.PLAIN_TENSORS, tuple, list, dict, types.MethodType, types.FunctionType))


@dataclass(slots=True)
class Start:
    """The state of a frame before its current instruction."""

    stack: list[Any]
    keywords: tuple[str, ...]
    handled: BaseException | None
    nodes: int  # the length of the trace
    writes: int  # the count of `Effects.writes`
    call: tuple[Any, tuple[Any, ...]] | None = None  # the callable and the arguments that it has given a lookaside
    checkpoint: Any = None  # the outcome of ending the segment before the instruction, if that has been tried

    def drop_operands(self) -> None:
        """Let the operands be freed when they would be in eager."""
        self.stack, self.call = [], None


class FrameFollower(Recorder):
    """A recorder that knows which instruction each frame with a site is running, and how far that has got."""

    def __init__(self, root: Site, *, strict: bool, profile: ShapeProfile, leaves_cpu_to_torch: bool) -> None:
        super().__init__(strict=strict, profile=profile)
        self._root = root
        self._nodes = self.builder.nodes  # the builder has another list while it records a body
        self._detours = 0  # the lookasides that are running, and will do more than pass on the result of a call
        self._starts: dict[int, Start] = {}  # by the depth of each frame that has a site
        self._is_clean = False  # whether the innermost frame's instruction has finished no call but reads
        self._births: dict[int, tuple[type, Position]] = {}  # by id, where uncommon objects were made or raised
        self._locations: dict[tuple[Site, int], Location | None] = {}
        self._last_raise: Position | None = None
        self._rounds: Counter[tuple[Site, int]] = Counter()
        self._visited: Counter[Position] = Counter()  # the instructions that have run in the resumed frames
        self._calls_python = False
        self.branches = Branches(self.builder)
        self._may_be_layout_free = leaves_cpu_to_torch
        self._suspends_at = 0  # once set, no frame at this depth or further out starts another instruction

    def _before_instruction(self, frame: Frame, instr: Instruction, depth: int) -> None:
        """Observe an instruction that may have to become a boundary. `frame.pc` already points past it."""

    def _note_graph_use(self) -> None:
        """Observe that the program is about to look into the autograd graph, or at a view's base."""

    def _suspension(self) -> Suspended:
        return Suspended([*self.frames])

    # Where the program is

    def can_suspend(self) -> bool:
        return bool(self.frames) and self._depth() == len(self.frames)

    def _depth(self) -> int:
        """Return how many frames have a site."""
        depth = len(self.frames)
        while depth and self.frames[depth - 1].site is None:
            depth -= 1
        return depth

    def _position(self, depth: int) -> Position:
        frame = self.frames[depth - 1]
        return Position(frame.site, frame.pc - 1)

    def _direct_caller(self) -> Position | None:
        """Return the instruction whose result is that of the call which is being made, if its frame has a site."""
        if self._detours:
            return None
        if not self.frames:
            return Position(self._root, 0)
        frame = self.frames[-1]
        pc = frame.pc - 1
        is_call = frame.code.instructions[pc].name in _CALLS and not frame.code.enters_block(pc)
        return Position(frame.site, pc) if frame.site and (is_call or pc in frame.site.expanded) else None

    def location(self) -> Location | None:
        """Return the program's line, and with it the instruction to mark if what happens now keeps changing."""
        if not (self.frames and (frame := self.frames[-1]).site):
            return self._find_location()
        if (key := (frame.site, frame.pc)) not in self._locations:  # a site stands for all the outer frames too
            self._locations[key] = self._find_location()
        return self._locations[key]

    def _find_location(self) -> Location | None:
        location, depth = super().location(), self._depth()
        if not depth or not location or (depth < len(self.frames) and not _is_worth_marking(self.frames[depth])):
            return location
        positioned = PositionedLocation(*location)
        positioned.position = self._position(depth)
        return positioned

    def _birth_of(self, obj: Any) -> Position | None:
        """Return the instruction that made or raised an object, if making that a boundary would help."""
        cls, position = self._births.get(id(obj), (None, None))
        is_hopeless = cls is not type(obj) or id(cls) in self.sources.fresh_classes or _looks_into_graph(obj)
        return None if is_hopeless else position

    def _note_birth(self, obj: Any, *, is_new: bool) -> None:
        if (is_new or not self._birth_of(obj)) and (depth := self._depth()):
            self._births[id(obj)] = type(obj), self._position(depth)

    # Running frames

    def _run_outwards(self, variable: str) -> Exit:
        """Run the innermost frame, and pass its result or its exception on to each of its callers in turn.

        The prologue has the list of the frames in `variable`.
        """
        error: BaseException | None = None
        outcome: Exit | None = None
        try:
            while self.frames:
                frame = self.frames[-1]
                if not self.fallback:
                    handover.adopt(frame, f"{variable}[{len(self.frames) - 1}]", self.sources)
                if outcome:
                    frame.stack.append(outcome.value)
                outcome = None
                try:
                    outcome, error = self.run_frame(self.frames.pop(), error), None
                except Suspended:
                    raise
                except BaseException as raised:
                    if not self.frames:
                        raise
                    error = raised
        finally:
            error = None
        assert outcome
        return outcome

    def entered(self, frame: Frame) -> None:
        self._is_clean, self._calls_python = False, True
        # A boundary lies around all of a transform, whose levels a hit would not enter and whose guards would not hold.
        is_whole = frame.code.is_generator or origins.is_transform(frame.function.__code__)
        if not (is_whole or self.fallback or self.finished) and (caller := self._direct_caller()):
            frame.site = caller.site.child(caller.pc, frame)

    def execute(self, frame: Frame) -> Any:
        site = frame.site
        if site is None or self.finished:
            try:
                return super().execute(frame)
            finally:
                self._is_clean = False
        instructions, depth, signal = frame.code.instructions, len(self.frames), None
        is_resumed, nodes, effects = type(frame.slots) is handover.LazySlots, self._nodes, self.effects
        # In a first segment, an instruction that only moves values cannot stop the recording unless it is marked.
        is_later, moves = self.follows_boundary, frame.code.moves
        marks, erratic = site.marks, self.branches.erratic
        self._starts[depth] = start = Start([], (), None, len(nodes), effects.writes)
        while signal is None:
            if depth <= self._suspends_at:
                raise self._suspension()
            instr = instructions[pc := frame.pc]
            frame.pc += 1
            if pc in moves and not is_later and pc not in marks:
                signal = instr.run(self, frame, instr)
            else:
                start.stack, start.keywords, start.handled = frame.stack[:], frame.keywords, sys.exception()
                start.nodes, start.writes, start.checkpoint, self._is_clean = len(nodes), effects.writes, None, True
                if is_resumed:
                    self._visited[Position(site, pc)] += 1
                if is_later or erratic or pc in marks:
                    self._before_instruction(frame, instr, depth)
                signal = instr.run(self, frame, instr)
                start.drop_operands()
                if len(nodes) > start.nodes:
                    self.branches.observe(Position(site, pc))
            if frame.pc <= pc:
                self._rounds[site, instr.line] += 1
                if (line := instructions[frame.pc].line) != instr.line:
                    self._rounds[site, line] += 1
        self._is_clean = False
        return signal

    def raised(self, error: BaseException) -> None:
        super().raised(error)
        frame, self._is_clean = self.frames[-1], False
        if frame.site and not self.finished:
            name = frame.code.instructions[frame.pc - 1].name
            if start := self._starts.get(len(self.frames)):
                start.drop_operands()
            if name in ("RAISE_VARARGS", "RERAISE"):
                self._last_raise = self._position(len(self.frames))
            self._note_birth(error, is_new=name == "RAISE_VARARGS")

    # Making calls

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: Any = None) -> Any:
        if names is not None:  # an earlier segment may have made the function for the body of a class
            self.sources.guard_function(function)
        result = super().interpret(function, args, kwargs, names)
        if function.__code__.co_flags & inspect.CO_GENERATOR:
            self._note_birth(result, is_new=True)
        return result

    def tail_call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._detours -= 1
        try:
            return self.call(fn, *args, **kwargs)
        finally:
            self._detours += 1

    def bind_descriptor(self, found: Any, obj: Any, owner: type) -> Any:
        if type(found) in _METHODS:  # binding it reads nothing
            return found.__get__(obj, owner)
        self._detours += 1
        try:
            return super().bind_descriptor(found, obj, owner)
        finally:
            self._detours -= 1

    def _expansion(self, depth: int) -> tuple[Any, ...] | None:
        """Return the call of a polyfill that can replace the lookaside which the frame at `depth` has called."""
        frame, call = self.frames[depth - 1], self._starts[depth].call
        return call and expansions.find(self, frame.code.instructions[frame.pc - 1], *call)

    def _call_lookaside(self, handler: Any, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = None
        if not self._detours and self.frames and (frame := self.frames[-1]).site:
            start = self._starts[len(self.frames)]
            start.call = fn, args
            if frame.pc - 1 in frame.site.expanded and (expansion := self._expansion(len(self.frames))):
                return self.call(*expansion, **kwargs)
        if fn is getattr and _looks_into_graph(*args[:2]):
            self._note_graph_use()
        was_clean = self._is_clean
        self._detours += 1
        try:
            result = handler(self, fn, *args, **kwargs)
        finally:
            self._detours -= 1
            self._is_clean = self._is_clean and _only_reads(fn)
        if start and was_clean and _copies_arguments(fn, args):
            start.writes, self._is_clean = self.effects.writes, True
        if self._may_be_layout_free:
            is_short = len(self._nodes) <= layout_free.MAX_OPS
            self._may_be_layout_free = is_short and not layout_free.reveals_metadata(fn, args, kwargs, result)
            self._compares_dicts |= layout_free.compares_dicts(fn, args)
        if type(result) not in _COMMON_TYPES and id(result) not in self.sources.by_id:
            # Only the lookaside that made an object returns one that nothing else refers to.
            unshared = object()
            self._note_birth(result, is_new=sys.getrefcount(result) <= sys.getrefcount(unshared))
        return result


def _is_worth_marking(callee: Frame) -> bool:
    """Return whether making a boundary of the call of a frame without a site would leave at most one op uncompiled."""
    return callee.code.is_generator or callee.function.__qualname__.startswith("Tensor.__")


def _looks_into_graph(obj: Any = None, name: Any = None) -> bool:
    if kinds.is_tensor(obj):
        return type(name) is str and name == "_base"
    if kinds.is_a(obj, BackwardCFunction):  # a Function's `ctx` is one too
        return name in _OF_EVERY_NODE
    return kinds.is_builtin_type(type(obj)) and "next_functions" in vars(type(obj)) and name != "__class__"


def _only_reads(fn: Any) -> bool:
    """Return whether a function changes nothing by itself, so that an instruction can start again after it."""
    if type(fn) is types.WrapperDescriptorType:
        return fn.__name__ in ("__get__", "__getattribute__")
    return fn is getattr or fn is isinstance or fn is len


def _copies_arguments(fn: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a call only copies a plain container, as an instruction does before a call with `*` or `**`."""
    if fn is _CALL_CLASS:
        fn, args = args[0], args[1:]
    return (fn is tuple or fn is dict) and len(args) == 1 and type(args[0]) in (tuple, list, dict)
