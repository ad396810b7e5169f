"""The recorder of one segment: it starts from a call or from suspended frames, and ends at a return or a boundary.

When the recording has to stop, the current instruction of the innermost frame that can be suspended becomes the
boundary, together with whatever it has called through lookasides.

The segment ends *before* that instruction. If the instruction has already changed something, that state is gone, so the
recording is dropped and the instruction is marked. The next recording takes a checkpoint there.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore.frontend import origins, recomputation
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.effects import Effect
from jitcore.frontend.epilogue import Rebuilder
from jitcore.frontend.recorder import FallbackReason, Obstacle, Recorder, Recording
from jitcore.frontend.segments import handover, layout_free, obstacles
from jitcore.frontend.segments.following import FrameFollower
from jitcore.frontend.segments.instructions import has_finalizer, unrecordable
from jitcore.frontend.segments.sites import Cause, Mark, Position, Site
from jitcore.frontend.segments.survey import Survey, is_conversion, is_tensor_op
from jitcore.interpreter import Frame
from jitcore.interpreter.exceptions import restore_handled
from jitcore.interpreter.frame import Exit, Suspended
from jitcore.interpreter.instructions import Instruction
from jitcore.interpreter.stack import deep_stack

# A checkpoint takes time in proportion to the trace. After this many, a suspect instruction is a boundary outright.
_MAX_CHECKPOINTS = 32
_USES_GRAPH = "it looks into the autograd graph, which would not be eager's if the code before it were compiled"


class Segment(NamedTuple):
    """A recording, and what the runtime needs to know about the instructions that it covers."""

    recording: Recording
    boundary: FallbackReason | None  # why it ends before the call does, if it does
    rounds: Counter[tuple[Site, int]]  # how often the loop on each line went round
    # If it has no tensor ops and ends in a frame that it resumed: its instructions in those frames.
    glue: tuple[Position, ...] = ()
    steps: int = 0  # how many instructions it ran in them
    calls_python: bool = False
    end: int | None = None  # the index of its boundary, if that lies in the frame in which it began


class SegmentRecorder(FrameFollower):
    """A recorder whose `run` and `resume` raise `Suspended` once they have run the instruction at a boundary."""

    def __init__(
        self,
        root: Site,
        driver: handover.Driver,
        keep: Callable[[Segment], None],
        *,
        strict: bool,
        profile: ShapeProfile,
        heeds_marks: bool,
        leaves_cpu_to_torch: bool,
    ) -> None:
        """Make a recorder for a function with the sites under `root`. `driver` runs generators that are handed over.

        `keep` is given a segment that ends at a boundary. It is called before the boundary runs, since that may change
        torch's global state. `leaves_cpu_to_torch` says that no executor or pass would change a trace on the CPU.
        """
        super().__init__(root, strict=strict, profile=profile, leaves_cpu_to_torch=leaves_cpu_to_torch)
        self._driver, self._keep, self._heeds_marks = driver, keep, heeds_marks
        self.uncompiled: FallbackReason | None = None  # set if the boundary has run tensor ops
        self.abandoned: FallbackReason | None = None  # set if the function must not be suspended at all
        self.is_dropped = False  # whether instructions were marked instead, so that the segment is recorded again
        self._resumed: list[Frame] | None = None
        self._has_unwound = False  # whether a return or an exception has left all the resumed frames
        self._handled_at_start = sys.exception()
        self._checkpoints_taken = 0
        self._is_cutting = False
        self._uses_graph = False
        self._boundary: Position | None = None
        self._survey: Survey | None = None

    # Starting and ending

    def resume(self, frames: list[Frame]) -> Exit | None:
        """Go on with suspended frames while recording. Return None, having run nothing, if nothing can be recorded."""
        self._guard_global_state()
        self._entry_point = frames[-1].site.location(frames[-1].pc)
        if isinstance(interposed := self._state[0], str):
            self.strict = False  # it is refused at its first tensor op, where the program is ready for an error
            Recorder.stop(self, f"it runs under {interposed}")
            return None
        self._resumed, self.frames = frames, [*frames]
        self.sources.track(frames, "fn", None, "frames")
        try:
            with deep_stack():
                return self._run_outwards(self.sources.expression(frames))
        except Suspended:
            raise
        except BaseException:
            self._has_unwound = True
            # A recording that raises is not kept. If the next ends before the `raise`, it will be.
            if self._last_raise and not self.fallback:
                self._last_raise.mark(Cause.FOREIGN, "it raises an exception")
            raise

    def last_segment(self, result: Any) -> Segment | None:
        """Return the segment that has ended the call with `result`, or None if it has to be recorded again."""
        if self._resumed and result:
            self._has_unwound, result = result.returned, result.value
        if self._boundary:  # its instruction has ended the call, as a `yield` does
            return None
        if not self.fallback:
            rebuilder = self._frame_rebuilder() if self._resumed else self._rebuilder("epilogue")
            outcome = self._conclude(rebuilder, partial(self._write_result, result))
            if isinstance(outcome, Recording):
                return self._segment(outcome)
            self.is_dropped = not self.abandoned and obstacles.clear(outcome, (), self._birth_of)
            if self.is_dropped:
                return None
            if self._resumed:
                return self._plain_segment(FallbackReason(outcome[0].reason, self.location()))
            Recorder.stop(self, outcome[0].reason)
        return Segment(self._fallback_recording(), None, self._rounds)

    def _segment(self, recording: Recording) -> Segment:
        ends_in_resumed = not self.frames or type(self.frames[-1].slots) is handover.LazySlots
        glue = tuple(self._visited) if ends_in_resumed and not any(map(is_tensor_op, self._nodes)) else ()
        return Segment(recording, None, self._rounds, glue, self._visited.total(), self._calls_python)

    def _watch_recomputations(self, rebuilder: Rebuilder) -> None:
        pending = [each for each in self.flags.recomputations if each.function()]
        for each in pending:
            each.compare()
        for each in self.flags.recomputations:
            if each.is_stale:
                self.cannot_rebuild(each, recomputation.REASON)
        recomputation.watch(pending, self.builder, rebuilder, obstacles.mark_checkpoint)

    def _is_layout_free(self) -> bool:
        is_whole_call = not self._resumed and not self._is_cutting
        if is_whole_call or not self._may_be_layout_free:
            return False
        return all(layout_free.is_plain_call(node, self.ambient) for node in self._nodes)

    def _write_result(self, result: Any, rebuilder: Any) -> str:
        self._write_handled(sys.exception(), rebuilder)
        return rebuilder.expression(result)

    def _write_handled(self, handled: BaseException | None, rebuilder: Any) -> None:
        """Have the epilogue set the exception that is being handled, if the segment has entered or left a clause."""
        if handled is not self._handled_at_start:
            self.depend_on_handled(self._handled_at_start)
            rebuilder.replay(Effect(restore_handled, (handled,), {}))

    def release(self) -> None:
        for frame in self._resumed or ():
            handover.give_back(frame)
        if self._resumed and self._has_unwound:
            self._resumed.clear()
        if self._boundary:
            self._hand_over_generators()
        if self.is_dropped and self.dynamic.observer:
            self.dynamic.observer.commit()
        self._keep, self.frames = lambda segment: None, []
        self._starts, self._resumed, self._survey, self._handled_at_start = {}, None, None, None
        super().release()

    def _hand_over_generators(self) -> None:
        """Give the generators of the recorded call the driver that they would have if an epilogue had made them."""
        for _, frame in self.unfinished_generators():
            frame.driver = self._driver if origins.is_programs(frame.function) else None

    # Ending a segment

    def _before_instruction(self, frame: Frame, instr: Instruction, depth: int) -> None:
        if self.fallback:
            return
        position = Position(frame.site, frame.pc - 1)
        may_join = self._heeds_marks and not self._resumed and not self._uses_graph
        joins = may_join and position in self.branches.erratic and position.join()
        if self._heeds_marks and (mark := frame.site.marks.get(position.pc)):
            self._heed(mark, depth, is_needed=not joins)
        if self._resumed and not self.fallback and (reason := unrecordable(frame, instr, is_outermost=depth == 1)):
            self._end(FallbackReason(reason, self.location()), depth, is_clean=True)

    def _note_graph_use(self) -> None:
        self._uses_graph = True
        if self._resumed:
            self._abandon(_USES_GRAPH)

    def _suspension(self) -> Suspended:
        if self._boundary and len(self.frames) == self._suspends_at:
            obstacles.note_foreign_entry(self.frames[-1], self._boundary.pc)
        return super()._suspension()

    def enter(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.frames and (caller := self._direct_caller()) and (reason := caller.site.plain_callee(caller.pc, fn)):
            self.sources.guard_function(fn)
            return self.fall_back(reason, fn, *args, **kwargs)
        return super().enter(fn, *args, **kwargs)

    def raised(self, error: BaseException) -> None:
        frame = self.frames[-1]
        if self._resumed and frame.code.instructions[frame.pc - 1].name == "RAISE_VARARGS" and self.sources.get(error):
            self.stop("it raises an exception from an earlier segment")  # a hit would not add to its traceback
        super().raised(error)

    def stop(self, reason: str) -> None:
        self._stop(reason, is_clean=False)

    def fall_back(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stop(reason, is_clean=self._is_clean)
        return self._call_unrecorded(fn, args, kwargs)

    def call_at_boundary(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stop(reason, is_clean=self._is_clean, is_excused=self.can_suspend())
        return self._call_unrecorded(fn, args, kwargs)

    @property
    def follows_boundary(self) -> bool:
        return self._resumed is not None

    def abandon(self, reason: str) -> None:
        # A library that looks at frames for its own messages is content with those that a boundary shows it.
        inner = [frame.function for frame in self.frames[self._outside_library() :]]
        if inner and all(map(origins.is_foreign, inner)) and inner[0].__module__ not in ("inspect", "traceback", "pdb"):
            self.stop(reason)
        else:
            self._abandon(reason)

    def _abandon(self, reason: str) -> None:
        if not self.fallback:
            described = FallbackReason(*origins.in_users_terms(reason, self.frames, self.location()))
            self.abandoned = self.abandoned or described
            self._give_up(self.abandoned)

    def _give_up(self, reason: FallbackReason) -> None:
        self.uncompiled = reason if self._resumed else None
        super()._give_up(reason)

    def _call_unrecorded(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._survey.call(fn, args, kwargs) if self._survey else self.native(fn, *args, **kwargs)

    def _stop(self, reason: str, *, is_clean: bool, is_excused: bool = False) -> None:
        if (
            self._obstacles is not None
            or self.fallback
            or self.finished
            or (depth := self._depth()) not in self._starts
        ):
            Recorder.stop(self, reason)
            return
        described = FallbackReason(*origins.in_users_terms(reason, self.frames, self.location()))
        outside = self._outside_library()
        if outside < depth:  # what the library has done so far is of no account, if it has only computed
            is_clean = len(self._nodes) == self._starts[outside].nodes
        is_clean &= depth == len(self.frames)
        self._end(described, outside, is_clean=is_clean, is_hoisted=outside < depth, is_excused=is_excused)

    def _outside_library(self) -> int:
        """Return the depth of the frame whose instruction becomes the boundary if the recording stops now.

        That is the innermost with a site, unless it belongs to a library such as json that has run no tensor ops. One
        boundary around the library's function is better than many inside it.
        """
        depth = self._depth()
        while depth > 1 and (frame := self.frames[depth - 1]) and depth - 1 in self._starts:
            if frame.site.has_ops or not origins.is_foreign(frame.function) or self._has_ops_since(depth - 1):
                break
            depth -= 1
        return depth

    def _has_ops_since(self, depth: int) -> bool:
        """Return whether the current instruction of the frame at `depth` has recorded tensor ops."""
        start = self._starts[depth]
        if start.call and (start.call[0] is torch.cond or start.call[0] is torch.while_loop):  # these run first
            return True
        nodes = self._nodes[start.nodes :]
        nodes += () if self.builder.nodes is self._nodes else self.builder.nodes  # those of a Function's body
        return any(is_tensor_op(node) and not is_conversion(node.op.fn) for node in nodes)

    def _heed(self, mark: Mark, depth: int, *, is_needed: bool) -> None:
        """Take a checkpoint before a marked instruction, and end the segment there unless it is only suspect.

        The segment is not needed if the mark is new, since the next recording will end at the instruction's first run.
        """
        position, outcome = self._position(depth), self._cut(depth, is_needed=is_needed)
        self._starts[depth].checkpoint = outcome
        self._checkpoints_taken += 1
        if mark.cause is Cause.SUSPECT and self._checkpoints_taken < _MAX_CHECKPOINTS:
            return
        if mark.cause is Cause.VALUE and outcome and not isinstance(outcome, Segment):
            if not obstacles.clear(outcome, self.frames, self._birth_of):
                position.site.marks.pop(position.pc, None)
                position.site.refused.add(position.pc)
                return
            self._starts[depth].checkpoint = []
        self._end(mark.reason, depth, is_clean=True, is_excused=mark.cause is Cause.VALUE)

    def _cut(self, depth: int, *, is_needed: bool = True) -> Segment | list[Obstacle]:
        """Return the segment that ends before the instruction of the frame at `depth`, or its obstacles."""
        frame, start = self.frames[depth - 1], self._starts[depth]
        if self.flags.switched_streams:
            return [Obstacle("it is on another stream than it began on")]
        if self.builder.transforms.is_open:
            return [Obstacle("it is inside a transform")]
        rebuilder = self._frame_rebuilder()
        # A tensor whose address has been taken has to live as long as in eager.
        rebuilder.keeps_all = any(node.op.fn is torch.Tensor.data_ptr for node in self._nodes)
        now = frame.stack, frame.keywords, frame.pc
        frame.stack, frame.keywords, frame.pc = start.stack, start.keywords, frame.pc - 1
        self._is_cutting, callees = True, self.frames[depth:]
        del self.frames[depth:]
        try:
            outcome = self._conclude(rebuilder, partial(self._write_frames, start.handled), is_needed=is_needed)
            return self._segment(outcome) if isinstance(outcome, Recording) else outcome
        finally:
            self._is_cutting = False
            self.frames += callees
            frame.stack, frame.keywords, frame.pc = now

    def _frame_rebuilder(self) -> handover.FrameRebuilder:
        rebuilder = handover.FrameRebuilder("epilogue", self, self._values, self.sources, self.effects)
        rebuilder.driver = self._driver
        return rebuilder

    def _write_frames(self, handled: BaseException | None, rebuilder: handover.FrameRebuilder) -> str:
        frames = rebuilder.hand_over(self.frames, self._resumed)
        self._write_handled(handled, rebuilder)
        return frames

    def _end(
        self, reason: FallbackReason, depth: int, *, is_clean: bool, is_hoisted: bool = False, is_excused: bool = False
    ) -> None:
        """End the segment before the instruction of the frame at `depth`, and run the rest of that one unrecorded.

        With `is_excused`, the tensor ops of that instruction do not count as a fallback.
        """
        if self._uses_graph or self.abandoned:
            self._abandon(_USES_GRAPH)
            return
        position = self._position(depth)
        if (outcome := self._starts[depth].checkpoint) is None and is_clean and self._can_start_again(depth):
            outcome = self._cut(depth)
        if outcome is None:
            is_excused |= self._prepare_next_recording(depth, reason)
        elif (
            outcome and isinstance(outcome, list) and not obstacles.clear(outcome, self.frames[:depth], self._birth_of)
        ):
            reason = FallbackReason(f"{reason.reason}, while {outcome[0].reason}", reason.location)
            if not self._resumed:
                self._give_up(reason)
                return
            outcome = self._plain_segment(reason)
        self.fallback, self._boundary, self._suspends_at = reason, position, depth
        self.is_dropped = not isinstance(outcome, Segment)
        if isinstance(outcome, Segment):
            stays = self._resumed and self.frames[depth - 1] is self._resumed[-1]
            self._keep(outcome._replace(boundary=reason, end=position.pc if stays else None))
            self._hand_over_generators()
        self._forget_finalizable()
        if not is_excused:
            self._watch_boundary(depth, self.frames[depth].site if is_hoisted else None)

    def _plain_segment(self, reason: FallbackReason) -> Segment:
        """Return a segment without a trace, for a later stretch of the call that cannot end where it has to."""
        self.fallback, self._prologue_length_at_stop = reason, len(self.sources.script.lines)
        if any(map(is_tensor_op, self._nodes)):
            self.uncompiled = reason
            self._refuse_if_strict()
        return Segment(self._fallback_recording(), None, self._rounds)

    def _can_start_again(self, depth: int) -> bool:
        """Return whether the instruction of the frame at `depth` has neither written anything nor run an op."""
        start, builder = self._starts[depth], self.builder
        is_in_body = builder.nodes is not self._nodes or builder.checkpointed
        has_ops = any(map(is_tensor_op, self._nodes[start.nodes :]))
        return self.effects.writes == start.writes and not is_in_body and not has_ops

    def _forget_finalizable(self) -> None:
        """Let go of the older objects with finalizers, so that those which the segment has dropped are freed now."""
        for key in [key for key, source in self.sources.by_id.items() if has_finalizer(source.value)]:
            source = self.sources.by_id.pop(key)
            self._values.inputs.pop(self._values.known(source.value), None)
            source.value = None

    def _watch_boundary(self, depth: int, hoisted: Site | None) -> None:
        if self._has_ops_since(depth):
            self._ran_ops(hoisted)
        else:
            self._survey = Survey(self, partial(self._ran_ops, hoisted))

    def _prepare_next_recording(self, depth: int, reason: FallbackReason) -> bool:
        """Mark an instruction that has gone too far to be cut off. Return whether its callee will get segments."""
        position, callee = self._position(depth), self.frames[depth] if depth < len(self.frames) else None
        if callee and callee.code.is_generator:  # it has segments of its own once advancing it is a boundary
            position.mark(Cause.FOREIGN, reason)
            return True
        is_programs = callee and origins.is_programs(callee.function)
        if is_programs and position.pc not in position.site.expanded and self._expansion(depth):
            position.site.expanded.add(position.pc)
            return True
        position.mark(Cause.SUSPECT, reason)
        return False

    def _ran_ops(self, hoisted: Site | None) -> None:
        """Note that the boundary runs tensor ops. If it was `hoisted` out of a library, it goes back inside."""
        assert self._boundary and self.fallback
        site, pc = self._boundary
        if hoisted:
            hoisted.has_ops = self.is_dropped = True
            site.marks.pop(pc, None)
            site.glue.discard(pc)
            site.needs_attention(pc)
            return
        self.uncompiled = site.uncompiled[pc] = self.fallback
        site.needs_attention(pc)
        if self.strict:
            self._suspends_at = 0
            self._refuse_if_strict()
