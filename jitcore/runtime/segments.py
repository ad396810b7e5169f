"""Runs a call from its first boundary to its end.

The call's state is a list of interpreted frames. The driver runs the instruction at a boundary as plain Python, looks up
the segment that starts at the position which that leaves, and so on until the outermost frame returns.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from jitcore.frontend import FallbackReason, Stopped
from jitcore.frontend.segments import obstacles
from jitcore.frontend.segments.recorder import Segment, SegmentRecorder
from jitcore.frontend.segments.sites import Site
from jitcore.frontend.segments.survey import Survey
from jitcore.interpreter import Frame, exceptions
from jitcore.interpreter.frame import Exit
from jitcore.interpreter.stepping import Stepper
from jitcore.runtime.entry import Entry
from jitcore.runtime.places import Call, Owner, Place, Recorded, strict_error

# No segment starts with one of these, which would only make it guard a value that it does not need.
_TRIVIAL = ("POP_TOP", "STORE_FAST", "JUMP_", "POP_JUMP_", "PUSH_EXC_INFO", "RESUME", "NOP", "END_FOR", "POP_ITER", "YIELD_VALUE", "UNPACK_SEQUENCE")
_AT_BOUNDARY, _MOVED = object(), object()
_COST_OF_SEGMENT = 16  # in plain instructions, each of which takes about a microsecond
# A segment without tensor ops is left to plain Python if it is this short, or once its place has recorded this often.
_GLUE_STEPS, _GLUE_RECORDINGS = 64, 2
_SURVEYED_RUNS = 2
_NO_KEYWORDS: dict[str, Any] = {}


class Tally:
    """What has happened in one call of several segments."""

    __slots__ = ("costs", "entries", "fallback", "has_recorded", "work")

    def __init__(self) -> None:
        self.has_recorded = False
        self.fallback: FallbackReason | None = None  # the first reason why tensor ops ran as plain Python
        self.entries: dict[Entry, None] = {}  # those that ran, in order
        self.costs: dict[Site, int] = {}  # the overhead of the segments and instructions that started at each site
        self.work: dict[Site, int] = {}  # the `Entry.work` of the segments that started or ended there

    def add(self, recorded: Recorded) -> None:
        self.has_recorded, self.fallback = True, self.fallback or recorded.fallback
        if recorded.entry:
            self.entries[recorded.entry] = None


def run_frames(
    owner: Owner, frames: list[Frame], tally: Tally, *, at_boundary: bool = False, error: BaseException | None = None
) -> Exit:
    """Run suspended frames until the outermost returns or yields. If there is an `error`, start by raising it.

    `at_boundary` says that the next instruction is one that the last segment could not cover.
    """
    stepper, costs = Stepper(frames), tally.costs
    context = stepper, tally
    try:
        if error is not None:
            stepper.throw(error)
        while True:
            frame = frames[-1]
            site, pc = frame.site, frame.pc
            if at_boundary or pc in site.glue or not (place := site.places.get(pc) or _new_place(owner, site, pc)):
                costs[site] = costs.get(site, 0) + 1
                if pc in site.uncompiled:
                    _note_fallback(owner, stepper, tally, site.uncompiled[pc])
                outcome, at_boundary = _step(stepper, frame), False
            else:
                costs[site] = costs.get(site, 0) + _COST_OF_SEGMENT
                outcome = place.run(frames, context)
                at_boundary = outcome is _AT_BOUNDARY
            if type(outcome) is Exit:
                return outcome
    except Stopped as stopped:
        raise strict_error(owner, stopped.args[0]) from None
    except BaseException as raised:
        _leave_blocks(frames, raised)
        exceptions.blame(raised, None)
        raise
    finally:
        del error


def _new_place(owner: Owner, site: Site, pc: int) -> _ResumedPlace | None:
    """Return a new place for the segments that start at an instruction, or make it glue if none should."""
    if site.code.instructions[pc].name.startswith(_TRIVIAL):
        site.glue.add(pc)
        return None
    return site.places.setdefault(pc, _ResumedPlace(owner, site, pc))


def _step(stepper: Stepper, frame: Frame) -> Exit | None:
    pc = frame.pc
    outcome = stepper.step()
    if stepper.frames[-1] is frame:
        obstacles.note_foreign_entry(frame, pc)
    return outcome


def _note_fallback(owner: Owner, stepper: Stepper, tally: Tally, reason: FallbackReason) -> None:
    """Note that tensor ops are about to run as plain Python, or unwind the program if the options are strict."""
    tally.fallback = tally.fallback or reason
    if owner.options.strict:
        stepper.abort(Stopped(reason))


def _leave_blocks(frames: list[Frame], error: BaseException) -> None:
    """Call `__exit__` for the `with` blocks of frames that an error has bypassed, since compiled code raised it.

    The frames are still where the segment began, so their `except` clauses may not be those around the failing op.
    """
    while frames:
        frame = frames.pop()
        for handler, is_with in frame.code.enclosing_blocks(frame.pc):
            if is_with and handler.depth <= len(frame.stack):
                frame.stack[handler.depth - 1](type(error), error, error.__traceback__)


def _count_foreign_exits(frame: Frame) -> int:
    return sum(type(value) is obstacles.ForeignExit for value in frame.stack)


class _ResumedPlace(Place):
    """A place after a boundary. Its `call` takes the frames, and the stepper and the tally as `args`."""

    def __init__(self, owner: Owner, site: Site, pc: int) -> None:
        super().__init__(owner.options, f"first time after the boundary at {site.location(max(pc - 1, 0))}")
        self._shared = owner
        self._site, self._plain_runs, self._has_plain_ops = site, 0, False

    def run(self, frames: list[Frame], context: tuple[Stepper, Tally]) -> Any:
        """Run one segment. Return `_AT_BOUNDARY`, `_MOVED`, or the `Exit` of the outermost frame."""
        outcome = self.call(frames, context, _NO_KEYWORDS)
        if type(outcome) is not tuple:
            return outcome
        (entry, result), tally = outcome, context[1]
        self.hits += 1
        tally.entries[entry], work = None, tally.work
        work[self._site] = work.get(self._site, 0) + entry.work
        if entry.boundary is None:
            return Exit(result, True)
        if (site := frames[-1].site) is not self._site:
            work[site] = work.get(site, 0) + entry.work
        return _AT_BOUNDARY

    def _go_on(self, entry: Entry, result: Any) -> Any:
        return entry, result

    @property
    def _owner(self) -> Owner:
        return self._shared

    def _run_disabled(self, call: Call) -> Any:
        return self._step_through(call)

    def _run_plain(self, reason: FallbackReason, call: Call, context: AbstractContextManager[Any]) -> Any:
        """Step through the segment. It counts as a fallback if one of its first runs is seen to have tensor ops."""
        stepper, tally = call[1]

        def on_ops() -> None:
            self._has_plain_ops = True
            if self._owner.options.strict:
                raise Stopped(reason)

        self._plain_runs += 1
        if self._owner.options.strict or (not self._has_plain_ops and self._plain_runs <= _SURVEYED_RUNS):
            survey = Survey(stepper, on_ops)
            stepper.call = lambda fn, /, *args, **kwargs: survey.call(fn, args, kwargs)
        try:
            with context:
                return self._step_through(call)
        finally:
            vars(stepper).pop("call", None)
            if self._has_plain_ops:
                tally.fallback = tally.fallback or reason

    def _step_through(self, call: Call) -> Any:
        """Run the innermost frame as plain Python until it ends, leaves a foreign block, or reaches another place."""
        frames, (stepper, tally), _ = call
        frame, site = frames[-1], self._site
        blocks = _count_foreign_exits(frame)
        while True:
            tally.costs[site] += 1
            if outcome := _step(stepper, frame):
                return outcome
            if frames[-1] is not frame or ((place := site.places.get(frame.pc)) and place.entries):
                return _MOVED
            if blocks and frame.code.instructions[frame.pc].name == "POP_TOP" and _count_foreign_exits(frame) < blocks:
                return _MOVED

    def _run_recorder(self, recorder: SegmentRecorder, call: Call) -> Any:
        return recorder.resume(call[0])

    def _after_recording(self, recorded: Recorded, call: Call) -> Any:
        frames, (_, tally), _ = call
        if recorded.fallback and not recorded.frames and not recorded.result:  # the recorder has run nothing
            tally.has_recorded = True
            return self._fall_back(recorded.fallback, call, None)
        tally.add(recorded)
        if recorded.frames:
            frames[:] = recorded.frames
        return recorded.result or _MOVED

    def _absorbs(self, segment: Segment) -> bool:
        is_short = segment.steps <= _GLUE_STEPS and not segment.calls_python
        keeps_missing = self._limits.recordings > _GLUE_RECORDINGS
        if not segment.glue or not (is_short or keeps_missing) or any(entry.work for entry in self.entries):
            return False
        for site, pc in segment.glue:
            site.glue.add(pc)
        return True
