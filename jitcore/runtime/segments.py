"""Runs a call from its first boundary to its end.

The call's state is a list of interpreted frames. `run_frames` runs the instruction at a boundary as plain Python,
looks up the segment that starts at the position which that leaves, and so on until the outermost frame returns.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from jitcore.frontend import FallbackReason, Stopped
from jitcore.frontend.segments import obstacles
from jitcore.frontend.segments.recorder import Segment, SegmentRecorder
from jitcore.frontend.segments.sites import Cause, Site
from jitcore.frontend.segments.survey import Survey
from jitcore.interpreter import Frame, exceptions
from jitcore.interpreter.frame import Exit
from jitcore.interpreter.stepping import Bypass, Stepper
from jitcore.runtime import linking
from jitcore.runtime.entry import Entry
from jitcore.runtime.start_points import Call, Owner, Recorded, StartPoint, strict_error

# No segment starts with one of these, which would only make it guard a value that it does not need.
_TRIVIAL = (
    "POP_TOP", "STORE_FAST", "JUMP_", "POP_JUMP_", "PUSH_EXC_INFO", "RESUME", "NOP", "END_FOR", "POP_ITER",
    "YIELD_VALUE", "UNPACK_SEQUENCE",
)  # fmt: skip
_MOVED = object()  # says that the frames have moved on, to where a segment may start
HOT_RUNS = 32  # glue that has run this often is linked with what follows it
# A segment without tensor ops is left to plain Python if it is this short, or after this many recordings.
_GLUE_STEPS, _GLUE_RECORDINGS = 64, 2
_SURVEYED_RUNS = 2
_COSTLY = 1000  # steps, after which a call keeps account of where it spends them
_NO_KEYWORDS: dict[str, Any] = {}


class Tally:
    """What has happened in one call of several segments."""

    __slots__ = ("costs", "entries", "fallback", "has_recorded", "linked_work", "work")

    def __init__(self) -> None:
        self.has_recorded = False
        self.fallback: FallbackReason | None = None  # the first reason why tensor ops ran as plain Python
        self.entries: dict[Entry, None] = {}  # those that ran, in order
        self.costs: dict[Site, int] = {}  # the overhead of the segments and instructions that started at each site
        self.work: dict[Site, int] = {}  # the `Entry.work` of the segments that started or ended there
        self.linked_work = 0  # that of the segments which stretches have run since the last `attribute`

    def attribute(self, stepper: Stepper, site: Site, outcome: Any) -> None:
        """Charge the steps beyond `_COSTLY` to a site, and credit it with the work of the segment that it has run."""
        self.costs[site] = self.costs.get(site, 0) + stepper.steps - _COSTLY
        self.work[site] = self.work.get(site, 0) + self.linked_work
        stepper.steps, self.linked_work = _COSTLY, 0
        if type(outcome) is Entry:
            for each in {site, stepper.frames[-1].site}:
                self.work[each] = self.work.get(each, 0) + outcome.work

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
    stepper = Stepper(frames)
    try:
        while True:
            try:
                if error is not None:
                    stepper.throw(error)
                return _alternate(owner, stepper, tally, at_boundary)
            except Stopped as stopped:
                error = strict_error(owner, stopped.args[0])
            except Bypass as bypass:
                error = bypass.args[0]
            except BaseException as raised:
                error = raised
            if not frames or not isinstance(error, KeyboardInterrupt):
                break
            # It has arrived in compiled code, and the program gets it where the segment began.
            frames[-1].pc, at_boundary = frames[-1].pc + 1, False
        _leave_blocks(frames, error)
        exceptions.blame(error, None)
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # `raise` may have replaced it
    finally:
        error = context = None  # a traceback must not keep its own exception alive


def _alternate(owner: Owner, stepper: Stepper, tally: Tally, at_boundary: bool) -> Exit:
    """Run segments and the instructions between them in turn, until the outermost frame returns or yields."""
    frames, context = stepper.frames, (stepper, tally)
    while True:
        frame = frames[-1]
        site, pc = frame.site, frame.pc
        if stretch := site.stretches.get(pc):
            outcome, at_boundary = stepper.step(stretch, tally), False
        elif pc in site.quick:
            site.quick[pc] = runs = site.quick.get(pc, 0) + 1
            if runs >= HOT_RUNS:
                site.stretches[pc] = linking.link(site, pc)
                continue
            outcome, at_boundary = stepper.step(), False
        elif at_boundary or pc in site.glue or not (start := site.start_points.get(pc) or _begin(owner, site, pc)):
            outcome, at_boundary = _step_with_care(owner, stepper, tally), False
        elif type(outcome := start.call(frames, context, _NO_KEYWORDS)) is Entry:  # it has ended at a boundary
            tally.entries[outcome] = None
            stepper.steps, at_boundary = stepper.steps + linking.COST_OF_SEGMENT, True
        elif type(outcome) is tuple:  # an entry has ended the call
            tally.entries[outcome[0]] = None
            return Exit(outcome[1], True)
        if type(outcome) is Exit:
            return outcome
        if stepper.steps > _COSTLY:
            tally.attribute(stepper, site, outcome)


def _begin(owner: Owner, site: Site, pc: int) -> _AfterBoundary | None:
    """Return a new start point at an instruction, or make the instruction glue if no segment should start there."""
    if site.code.instructions[pc].name.startswith(_TRIVIAL):
        site.glue.add(pc)
        return None
    return site.start_points.setdefault(pc, _AfterBoundary(owner, site, pc))


def _step(stepper: Stepper, frame: Frame) -> Exit | None:
    pc = frame.pc
    outcome = stepper.step()
    if stepper.frames[-1] is frame:
        obstacles.note_foreign_entry(frame, pc)
    return outcome


def _step_with_care(owner: Owner, stepper: Stepper, tally: Tally) -> Exit | None:
    """Run an instruction that may be a fallback or enter a block. If it is glue and does neither, note that."""
    frame = stepper.frames[-1]
    site, pc = frame.site, frame.pc
    if reason := site.uncompiled.get(pc):
        tally.fallback = tally.fallback or reason
        if owner.options.strict:
            stepper.abort(Stopped(reason))
    elif not site.code.enters_block(pc) and (pc in site.glue or _is_always_boundary(site, pc)):
        site.quick[pc] = 0
    return _step(stepper, frame)


def _is_always_boundary(site: Site, pc: int) -> bool:
    return pc in site.marks and site.marks[pc].cause is not Cause.SUSPECT


def _leave_blocks(frames: list[Frame], error: BaseException) -> None:
    """Leave the `with` blocks and the clauses of frames that an error of compiled code has bypassed.

    The frames are still where the segment began, so their `except` clauses may not be those around the failing op.
    """
    innermost = frames[-1] if frames else None
    while frames:
        frame = frames.pop()
        pc = frame.pc if frame is innermost else frame.pc - 1  # the instruction after a call may lie outside its block
        for handler, is_with in frame.code.enclosing_blocks(pc):
            if is_with and handler.depth <= len(frame.stack):
                frame.stack[handler.depth - 1](type(error), error, error.__traceback__)
        if (depth := frame.code.outermost_clause(pc)) and depth <= len(frame.stack):
            exceptions.restore_handled(frame.stack[depth - 1])


def _count_foreign_exits(frame: Frame) -> int:
    return sum(type(value) is obstacles.ForeignExit for value in frame.stack)


class _AfterBoundary(StartPoint):
    """A start point after a boundary. Its `call` takes the frames, and the stepper and the tally as `args`.

    That returns the entry which has run up to a boundary, or a tuple of the entry which has ended the call and the
    result. Without an entry, it returns the `Exit` of the outermost frame, or else `_MOVED`.
    """

    def __init__(self, owner: Owner, site: Site, pc: int) -> None:
        super().__init__(
            owner.options, owner.budget, f"first time after the boundary at {site.location(max(pc - 1, 0))}"
        )
        self._shared = owner
        self._site, self._plain_runs, self._has_plain_ops = site, 0, False

    def _go_on(self, entry: Entry, result: Any) -> Any:
        self.hits += 1
        return entry if entry.boundary else (entry, result)

    @property
    def _owner(self) -> Owner:
        return self._shared

    def forget_entries(self) -> None:
        super().forget_entries()
        self._site.unlink()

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
            stepper.watcher = Survey(stepper, on_ops).call
        try:
            with context:
                return self._step_through(call)
        finally:
            stepper.watcher = None
            if self._has_plain_ops:
                tally.fallback = tally.fallback or reason

    def _step_through(self, call: Call) -> Any:
        """Run the innermost frame as plain Python until it ends, leaves a foreign block, or reaches other entries."""
        frames, (stepper, _), _ = call
        frame, site = frames[-1], self._site
        blocks = _count_foreign_exits(frame)
        while True:
            if outcome := _step(stepper, frame):
                return outcome
            if frames[-1] is not frame or ((start := site.start_points.get(frame.pc)) and start.entries):
                return _MOVED
            if blocks and frame.code.instructions[frame.pc].name == "POP_TOP" and _count_foreign_exits(frame) < blocks:
                return _MOVED

    def _run_recorder(self, recorder: SegmentRecorder, call: Call) -> Any:
        return recorder.resume(call[0])

    def _after_recording(self, recorded: Recorded, call: Call) -> Any:
        frames, (_, tally), _ = call
        self._site.unlink()
        if recorded.plain and not recorded.frames and not recorded.result:  # the recorder has run nothing
            tally.has_recorded = True
            return self._fall_back(recorded.plain, call, None)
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
