"""Clears the way for a segment that cannot end where it has to.

A frame may hold an object that no epilogue can make, or be inside a block that a hit would not have entered. The
instruction that made the object or entered the block then becomes a boundary too. From then on it really runs, and for
later segments the object is an older one like any other.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from jitcore.frontend import recomputation
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.recorder import Obstacle
from jitcore.frontend.segments.sites import Cause, Position, position_of
from jitcore.interpreter import Frame
from jitcore.ir.trace import Location

# An epilogue repeats all that these context managers do.
_REPLAYABLE = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, contextlib.nullcontext)


class ForeignExit:
    """The `__exit__` of a block that was entered at a boundary, and so has to be left at one."""

    __slots__ = ("method",)

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __call__(self, *args: Any) -> Any:
        return self.method(*args)


@lookaside(ForeignExit.__call__)
def _leave_block(rec: PythonContext, fn: Any, leave: ForeignExit, /, *args: Any) -> Any:
    return rec.fall_back("it leaves a block that it entered at a boundary", leave.method, *args)


def note_foreign_entry(frame: Frame, pc: int) -> None:
    """If the instruction `pc` has just entered a `with` block at a boundary, make leaving that block a boundary too."""
    if frame.pc == pc + 1 and frame.code.enters_block(pc) and not _is_replayable(frame.stack[-2]):
        frame.stack[-2] = ForeignExit(frame.stack[-2])


def _is_replayable(leave: Any) -> bool:
    return type(leave) is types.MethodType and type(leave.__self__) in _REPLAYABLE


def mark_checkpoint(location: Location | None) -> bool:
    """Make a boundary of a checkpoint that has to recompute in eager, and return whether that is a change."""
    position = position_of(location)
    return position is not None and position.mark(Cause.FOREIGN, recomputation.REASON)


def clear(obstacles: list[Obstacle], frames: Sequence[Frame], birth_of: Callable[[Any], Position | None]) -> bool:
    """Mark the instructions that caused some obstacles, and return whether another recording may now get further."""
    has_changed = False
    for obstacle in obstacles:
        if type(obstacle.culprit) is recomputation.Recomputation:
            has_changed |= mark_checkpoint(obstacle.culprit.location)
        elif birth := birth_of(obstacle.culprit):
            has_changed |= birth.mark(Cause.FOREIGN, "it makes an object that a trace cannot make again")
    if has_changed:
        return True
    for frame in frames:
        for handler, is_with in frame.code.enclosing_blocks(frame.pc - 1):
            leave = frame.stack[handler.depth - 1] if is_with and handler.depth <= len(frame.stack) else None
            if leave is None or type(leave) is ForeignExit or _is_replayable(leave):
                continue
            entry = Position(frame.site, frame.code.entry_of(handler))
            has_changed |= entry.mark(Cause.FOREIGN, "it enters a block that has a boundary inside")
            frame.stack[handler.depth - 1] = ForeignExit(leave)
    return has_changed
