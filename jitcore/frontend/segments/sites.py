"""The tree of the paths of calls in one jitted function, with what has been learned about their instructions."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from jitcore.frontend.recorder import FallbackReason
from jitcore.interpreter import Frame
from jitcore.interpreter.code import decode
from jitcore.ir.trace import Location


class Cause(enum.Enum):
    """Why an instruction is marked."""

    # It once led to something that cannot be recorded. It is a boundary only in a recording in which it does so again.
    SUSPECT = enum.auto()
    # It makes an object or enters a block that a later boundary cannot hand over, or it advances a generator.
    FOREIGN = enum.auto()
    # It takes a value that keeps changing, as a branch does. It is a boundary wherever a segment can end.
    VALUE = enum.auto()


class Mark(NamedTuple):
    cause: Cause
    reason: FallbackReason


class Site:
    """A function, as it is reached by one path of calls. Its tables are keyed by the index of an instruction."""

    def __init__(self, frame: Frame | None = None, caller: Position | None = None) -> None:
        """Make the site of a frame, or without one the root of a tree, whose children are the outermost frames."""
        self.caller = caller
        self.children: dict[tuple[Any, ...], Site] = {}
        self.marks: dict[int, Mark] = {}
        self.expanded: set[int] = set()  # these call the program's method through a polyfill from `expansions`
        self.refused: set[int] = set()  # no segment could end there, so they are not marked for a value again
        self.glue: set[int] = set()  # between segments these run as plain Python, since a segment would gain nothing
        # The glue that the runtime has found to need no attention, with how often each has been run on its own.
        self.quick: dict[int, int] = {}
        self.stretches: dict[int, Any] = {}  # what the runtime has linked, by the glue that it begins with
        self.callers: dict[int, Any] = {}  # see `Stepper`
        self.uncompiled: dict[int, FallbackReason] = {}  # the boundaries that run tensor ops
        self.start_points: dict[int, Any] = {}  # the runtime's entries for the segments that start there
        self.plain: str | None = None  # if set, the reason why each call of the function is a boundary
        self.has_ops = False  # whether this function of a foreign library has been seen to run tensor ops
        if frame:
            self.code, self._code, self._globals = frame.code, frame.function.__code__, frame.globals

    def child(self, pc: int, frame: Frame) -> Site:
        """Return the site of a frame that the instruction `pc` has called."""
        key = pc, frame.code, id(frame.globals)
        return self.children.get(key) or self.children.setdefault(key, Site(frame, Position(self, pc)))

    def plain_callee(self, pc: int, function: FunctionType) -> str | None:
        """Return why a call of `function` by the instruction `pc` has to be a boundary, or None if it need not be."""
        child = self.children.get((pc, decode(function.__code__), id(function.__globals__)))
        return child.plain if child else None

    def needs_attention(self, pc: int) -> None:
        """Have the runtime look at an instruction again before it runs it as glue."""
        self.quick.pop(pc, None)
        self.unlink()

    def unlink(self) -> None:
        """Drop the stretches, because what they stand for has changed. They are linked again if they stay hot."""
        self.stretches.clear()
        self.quick.update(dict.fromkeys([*self.quick], 0))

    def location(self, pc: int) -> Location:
        return Location(self._code.co_filename, self.code.instructions[pc].line, self._code.co_name)

    def subtree(self) -> Iterator[Site]:
        yield self
        for child in list(self.children.values()):
            yield from child.subtree()


class Position(NamedTuple):
    """An instruction on one path of calls."""

    site: Site
    pc: int

    def mark(self, cause: Cause, reason: str | FallbackReason) -> bool:
        """Mark the instruction, and return whether that changes how it is recorded."""
        old = self.site.marks.get(self.pc)
        if (old and cause is not Cause.FOREIGN and old.cause is not Cause.SUSPECT) or (old and old.cause is cause):
            return False
        if cause is Cause.VALUE and self.pc in self.site.refused:
            return False
        if isinstance(reason, str):
            reason = FallbackReason(reason, self.site.location(self.pc))
        self.site.marks[self.pc] = Mark(cause, reason)
        return True

    def join(self) -> bool:
        """Mark a use of a changing value, and the head of the innermost `for` loop around it, where its paths join."""
        site, pc = self
        instructions = site.code.instructions
        heads = (n for n in reversed(range(pc)) if instructions[n].name == "FOR_ITER" and instructions[n].value > pc)
        if (head := next(heads, None)) is not None:
            Position(site, head).mark(Cause.VALUE, "the paths through a loop join there")
            site.glue.add(head)
        return self.mark(Cause.VALUE, "it depends on a value that changes")


class PositionedLocation(Location):
    """A line of the program, with the instruction to mark if a guard or a check from that line keeps failing."""

    position: Position

    def __reduce__(self) -> tuple[Any, ...]:
        return Location, tuple(self)


def position_of(location: Location | None) -> Position | None:
    return location.position if isinstance(location, PositionedLocation) else None
