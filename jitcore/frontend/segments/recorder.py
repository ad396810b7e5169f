"""The recorder of one segment: it starts from a call or from suspended frames, and ends at a return or a boundary.

A frame can be suspended if it was called straight from a call instruction of such a frame, so that resuming its caller
only takes pushing the result. Those frames have a `site`. When the recording has to stop, the current instruction of the
innermost of them becomes the boundary, together with whatever it has called through lookasides.

The segment ends *before* that instruction. If the instruction has already changed something, that state is gone, so the
recording is dropped and the instruction is marked. The next recording takes a checkpoint there.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from jitcore.frontend import kinds, origins
from jitcore.frontend.dynamic.profile import ShapeProfile
from jitcore.frontend.effects import Effect
from jitcore.frontend.recorder import FallbackReason, Obstacle, Recorder, Recording
from jitcore.frontend.segments import expansions, handover, layout_free, obstacles
from jitcore.frontend.segments.instructions import has_finalizer, unrecordable
from jitcore.frontend.segments.sites import Cause, Mark, Position, PositionedLocation, Site
from jitcore.frontend.segments.survey import Survey, is_conversion, is_tensor_op
from jitcore.interpreter import Frame
from jitcore.interpreter.exceptions import set_handled
from jitcore.interpreter.frame import Exit, Suspended
from jitcore.interpreter.stack import deep_stack
from jitcore.ir.trace import Location

_CALLS = frozenset(("CALL", "CALL_KW", "CALL_FUNCTION_EX"))
# An epilogue can make any object of these types, so it does not matter where one was made.
_COMMON_TYPES = frozenset((*kinds.ATOMS, *kinds.PLAIN_TENSORS, tuple, list, dict, types.MethodType, types.FunctionType))
# A checkpoint takes time in proportion to the trace. After this many, a suspect instruction is a boundary outright.
_MAX_CHECKPOINTS = 32


class Segment(NamedTuple):
    """A recording, and what the runtime needs to know about the instructions that it covers."""

    recording: Recording
    boundary: FallbackReason | None  # why it ends before the call does, if it does
    rounds: Counter[tuple[Site, int]]  # how often the loop on each line went round
    # If it has no tensor ops and ends in a frame that it resumed: its instructions in those frames.
    glue: tuple[Position, ...] = ()
    steps: int = 0  # how many instructions it ran in them
    calls_python: bool = False


@dataclass(slots=True)
class _Start:
    """The state of a frame before its current instruction."""

    stack: list[Any]
    keywords: tuple[str, ...]
    handled: BaseException | None
    nodes: int  # the length of the trace
    writes: int  # the count of `Effects.writes`
    call: tuple[Any, tuple[Any, ...]] | None = None  # the callable and the arguments that it has given a lookaside
    checkpoint: Segment | list[Obstacle] | None = None

    def drop_operands(self) -> None:
        """Let the operands be freed when they would be in eager."""
        self.stack.clear()
        self.call = None


class SegmentRecorder(Recorder):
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
        super().__init__(strict=strict, profile=profile)
        self._root, self._driver, self._keep, self._heeds_marks = root, driver, keep, heeds_marks
        self.uncompiled: FallbackReason | None = None  # set if the boundary has run tensor ops
        self.abandoned: FallbackReason | None = None  # set if the function must not be suspended at all
        self.is_dropped = False  # whether instructions were marked instead, so that the segment is recorded again
        self._visited: set[Position] = set()  # the instructions that have run in the resumed frames
        self._steps = 0
        self._calls_python = False
        self._rounds: Counter[tuple[Site, int]] = Counter()
        self._has_unwound = False  # whether a return or an exception has left all the resumed frames
        self._resumed: list[Frame] | None = None
        self._handled_at_start, self._nodes = sys.exception(), self.builder.nodes
        self._detours = 0  # the lookasides that are running, and will do more than pass on the result of a call
        self._starts: dict[int, _Start] = {}  # by the depth of each frame that has a site
        self._is_clean = False  # whether no call of the innermost frame's instruction has returned
        self._checkpoints_taken = 0
        self._may_be_layout_free, self._is_cutting = leaves_cpu_to_torch, False
        self._births: dict[int, tuple[type, Position]] = {}  # by id, where uncommon objects were made or raised
        self._last_raise: Position | None = None
        self._boundary: Position | None = None
        self._boundary_depth = 0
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

    def _run_outwards(self, variable: str) -> Exit:
        """Run the innermost frame, and pass its result or its exception on to each of its callers in turn."""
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

    def last_segment(self, result: Any) -> Segment | None:
        """Return the segment that has ended the call with `result`, or None if it has to be recorded again."""
        if self._resumed and result:
            self._has_unwound, result = result.returned, result.value
        if self._boundary:  # its instruction has ended the call, as a `yield` does
            return None
        if not self.fallback:
            outcome = self._conclude(self._rebuilder("epilogue"), partial(self._write_result, result))
            if isinstance(outcome, Recording):
                return self._segment(outcome)
            self.is_dropped = obstacles.clear(outcome, (), self._birth_of)
            if self.is_dropped:
                return None
            Recorder.stop(self, outcome[0].reason)
        return Segment(self._fallback_recording(), None, self._rounds)

    def _segment(self, recording: Recording) -> Segment:
        ends_in_resumed = not self.frames or type(self.frames[-1].slots) is handover.LazySlots
        glue = tuple(self._visited) if ends_in_resumed and not any(map(is_tensor_op, self._nodes)) else ()
        return Segment(recording, None, self._rounds, glue, self._steps, self._calls_python)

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
            rebuilder.replay(Effect(set_handled, (handled,), {}))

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
            frame.driver = None if origins.is_foreign(frame.function) else self._driver

    # Following the frames that can be suspended

    def entered(self, frame: Frame) -> None:
        self._is_clean, self._calls_python = False, True
        if (
            not frame.code.is_generator
            and not self.fallback
            and not self.finished
            and (caller := self._direct_caller())
        ):
            frame.site = caller.site.child(caller.pc, frame)

    def _direct_caller(self) -> Position | None:
        """Return the instruction whose result is that of the call which is being made, if its frame has a site."""
        if self._detours:
            return None
        if not self.frames:
            return Position(self._root, 0)
        frame = self.frames[-1]
        pc = frame.pc - 1
        is_call = frame.code.instructions[pc].name in _CALLS and not frame.code.enters_block(pc)
        is_direct = frame.site and (is_call or pc in frame.site.expanded)
        return Position(frame.site, pc) if is_direct else None

    def can_suspend(self) -> bool:
        return bool(self.frames) and self._depth() == len(self.frames)

    def _depth(self) -> int:
        """Return how many frames have a site. They are the outermost ones."""
        depth = len(self.frames)
        while depth and self.frames[depth - 1].site is None:
            depth -= 1
        return depth

    def _position(self, depth: int) -> Position:
        frame = self.frames[depth - 1]
        return Position(frame.site, frame.pc - 1)

    def location(self) -> Location | None:
        """Return the program's line, and with it the instruction that would be a boundary if that one were marked."""
        location, depth = super().location(), self._depth()
        if not depth or not location or (depth < len(self.frames) and not self.frames[depth].code.is_generator):
            return location
        positioned = PositionedLocation(*location)
        positioned.position = self._position(depth)
        return positioned

    def execute(self, frame: Frame) -> Any:
        site = frame.site
        if site is None or self.finished:
            try:
                return super().execute(frame)
            finally:
                self._is_clean = False
        instructions, depth, starts, signal = frame.code.instructions, len(self.frames), self._starts, None
        is_resumed = type(frame.slots) is handover.LazySlots
        while signal is None:
            pc = frame.pc
            if depth <= self._boundary_depth:
                raise self._suspension()
            instr = instructions[pc]
            frame.pc += 1
            start = _Start(frame.stack[:], frame.keywords, sys.exception(), len(self._nodes), self.effects.writes)
            starts[depth] = start
            self._is_clean = True
            if is_resumed:
                self._visited.add(Position(site, pc))
                self._steps += 1
            if pc in site.marks and self._heeds_marks and not self.fallback:
                self._heed(site.marks[pc], depth)
            elif (
                self._resumed and not self.fallback and (reason := unrecordable(frame, instr, is_outermost=depth == 1))
            ):
                self._end(FallbackReason(reason, self.location()), depth, is_clean=True)
            signal = instr.run(self, frame, instr)
            start.drop_operands()
            if frame.pc <= pc:
                self._rounds[site, instructions[frame.pc].line] += 1
                self._rounds[site, instr.line] += instr.line != instructions[frame.pc].line
        self._is_clean = False
        return signal

    def _suspension(self) -> Suspended:
        assert self._boundary
        if len(self.frames) == self._boundary_depth:
            obstacles.note_foreign_entry(self.frames[-1], self._boundary.pc)
        return Suspended([*self.frames])

    def enter(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.frames and (caller := self._direct_caller()) and (reason := caller.site.plain_callee(caller.pc, fn)):
            self.sources.guard_function(fn)
            return self.fall_back(reason, fn, *args, **kwargs)
        return super().enter(fn, *args, **kwargs)

    def _call_lookaside(self, handler: Any, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._detours and self.frames and (frame := self.frames[-1]).site:
            self._starts[len(self.frames)].call = fn, args
            if frame.pc - 1 in frame.site.expanded and (expansion := self._expansion(len(self.frames))):
                return self.call(*expansion, **kwargs)
        was_clean = self._is_clean
        self._detours += 1
        try:
            result = handler(self, fn, *args, **kwargs)
        except BaseException:
            self._is_clean &= _only_reads(fn)
            raise
        finally:
            self._detours -= 1
        if self._is_clean:
            self._is_clean = _only_reads(fn)
        if was_clean and (fn is tuple or fn is dict) and len(args) == 1 and type(args[0]) in (tuple, list, dict):
            self._copied_arguments()
        if self._may_be_layout_free:
            is_short = len(self._nodes) <= layout_free.MAX_OPS
            self._may_be_layout_free = is_short and not layout_free.reveals_metadata(fn, (args, kwargs), result)
        if type(result) not in _COMMON_TYPES:
            # Only the lookaside that made an object returns one that nothing else refers to.
            unshared = object()
            self._note_birth(result, is_new=sys.getrefcount(result) <= sys.getrefcount(unshared))
        return result

    def _expansion(self, depth: int) -> tuple[Any, ...] | None:
        """Return the call of a polyfill that can replace the lookaside which the frame at `depth` has called."""
        frame, call = self.frames[depth - 1], self._starts[depth].call
        return call and expansions.find(self, frame.code.instructions[frame.pc - 1], *call)

    def _copied_arguments(self) -> None:
        """Note that the instruction has only copied a plain container, as one does before a call with `*` or `**`."""
        if self._detours == 0 and (start := self._starts.get(len(self.frames))):
            start.writes, self._is_clean = self.effects.writes, True

    def interpret(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: Any = None) -> Any:
        result = super().interpret(function, args, kwargs, names)
        if type(result) is types.GeneratorType and function.__code__.co_flags & inspect.CO_GENERATOR:
            self._note_birth(result, is_new=True)
        return result

    def tail_call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._detours -= 1
        try:
            return self.call(fn, *args, **kwargs)
        finally:
            self._detours += 1

    def bind_descriptor(self, found: Any, obj: Any, owner: type) -> Any:
        self._detours += 1
        try:
            return super().bind_descriptor(found, obj, owner)
        finally:
            self._detours -= 1

    def _note_birth(self, obj: Any, *, is_new: bool) -> None:
        if (is_new or not self._birth_of(obj)) and (depth := self._depth()):
            self._births[id(obj)] = type(obj), self._position(depth)

    def _birth_of(self, obj: Any) -> Position | None:
        cls, position = self._births.get(id(obj), (None, None))
        return position if cls is type(obj) and id(cls) not in self.sources.fresh_classes else None

    def raised(self, error: BaseException) -> None:
        frame, self._is_clean = self.frames[-1], False
        name = frame.code.instructions[frame.pc - 1].name
        if name == "RAISE_VARARGS" and self._resumed and self.sources.get(error):
            self.stop("it raises an exception from an earlier segment")  # a hit would not add to its traceback
        super().raised(error)
        if frame.site and not self.finished:
            if start := self._starts.get(len(self.frames)):
                start.drop_operands()
            if name in ("RAISE_VARARGS", "RERAISE"):
                self._last_raise = self._position(len(self.frames))
            self._note_birth(error, is_new=name == "RAISE_VARARGS")

    # Ending a segment

    def stop(self, reason: str) -> None:
        self._stop(reason, is_clean=False)

    def fall_back(self, reason: str, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._stop(reason, is_clean=self._is_clean)
        return self._call_unrecorded(fn, args, kwargs)

    def abandon(self, reason: str) -> None:
        # A library that looks at frames for its own messages is content with those that a boundary shows it.
        inner = [frame.function for frame in self.frames[self._outside_library() :]]
        if inner and all(map(origins.is_foreign, inner)) and inner[0].__module__ not in ("inspect", "traceback", "pdb"):
            self.stop(reason)
        elif not self.fallback:
            self.abandoned = FallbackReason(*origins.in_users_terms(reason, self.frames, self.location()))
            self._give_up(self.abandoned)

    def _call_unrecorded(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._survey.call(fn, args, kwargs) if self._survey else self.native(fn, *args, **kwargs)

    def _stop(self, reason: str, *, is_clean: bool) -> None:
        if self._obstacles is not None or self.fallback or self.finished or not (depth := self._depth()):
            Recorder.stop(self, reason)
            return
        described = FallbackReason(*origins.in_users_terms(reason, self.frames, self.location()))
        outside = self._outside_library()
        self._end(described, outside, is_clean=is_clean and outside == len(self.frames), is_hoisted=outside < depth)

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
        nodes = self._nodes[self._starts[depth].nodes :]
        nodes += () if self.builder.nodes is self._nodes else self.builder.nodes  # those of a Function's body
        return any(is_tensor_op(node) and not is_conversion(node.op.fn) for node in nodes)

    def _heed(self, mark: Mark, depth: int) -> None:
        """Take a checkpoint before a marked instruction, and end the segment there unless it is only suspect."""
        position, outcome = self._position(depth), self._cut(depth)
        self._starts[depth].checkpoint = outcome
        self._checkpoints_taken += 1
        if mark.cause is Cause.SUSPECT and self._checkpoints_taken < _MAX_CHECKPOINTS:
            return
        if mark.cause is Cause.VALUE and not isinstance(outcome, Segment):
            if not obstacles.clear(outcome, self.frames, self._birth_of):
                position.site.marks.pop(position.pc, None)
                position.site.refused.add(position.pc)
                return
            self._starts[depth].checkpoint = []
        self._end(mark.reason, depth, is_clean=True, is_excused=mark.cause is Cause.VALUE)

    def _cut(self, depth: int) -> Segment | list[Obstacle]:
        """Return the segment that ends before the innermost frame's instruction, or its obstacles."""
        frame, start = self.frames[-1], self._starts[depth]
        if self.flags.switched_streams:
            return [Obstacle("it is on another stream than it began on")]
        rebuilder = handover.FrameRebuilder("epilogue", self, self._values, self.sources, self.effects)
        rebuilder.driver = self._driver
        # A tensor whose address has been taken has to live as long as in eager.
        rebuilder.keeps_all = any(node.op.fn is torch.Tensor.data_ptr for node in self._nodes)
        now = frame.stack, frame.keywords, frame.pc
        frame.stack, frame.keywords, frame.pc = start.stack, start.keywords, frame.pc - 1
        self._is_cutting = True
        try:
            outcome = self._conclude(rebuilder, partial(self._write_frames, start.handled))
        finally:
            self._is_cutting = False
            frame.stack, frame.keywords, frame.pc = now
        return self._segment(outcome) if isinstance(outcome, Recording) else outcome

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
        position, callee = self._position(depth), self.frames[depth] if depth < len(self.frames) else None
        if (outcome := self._starts[depth].checkpoint) is None:
            is_unchanged = is_clean and self.effects.writes == self._starts[depth].writes
            is_whole = self.builder.nodes is self._nodes and not self.builder.checkpointed
            has_ops = any(map(is_tensor_op, self._nodes[self._starts[depth].nodes :]))
            outcome = self._cut(depth) if is_unchanged and is_whole and not has_ops else None
        if outcome is None:
            is_excused |= self._prepare_next_recording(depth, reason)
        elif (
            outcome and isinstance(outcome, list) and not obstacles.clear(outcome, self.frames[:depth], self._birth_of)
        ):
            self._give_up(FallbackReason(f"{reason.reason}, while {outcome[0].reason}", reason.location))
            return
        self.fallback, self._boundary, self._boundary_depth = reason, position, depth
        self.is_dropped = not isinstance(outcome, Segment)
        if isinstance(outcome, Segment):
            self._keep(outcome._replace(boundary=reason))
            self._hand_over_generators()
        # What the segment has dropped must be finalized before the boundary can tell.
        for key in [key for key, source in self.sources.by_id.items() if has_finalizer(source.value)]:
            self.sources.by_id.pop(key).value = None
        if is_excused:
            return
        on_ops = partial(self._ran_ops, callee.site if callee and is_hoisted and self.is_dropped else None)
        if self._has_ops_since(depth):
            on_ops()
        else:
            self._survey = Survey(self, on_ops)

    def _prepare_next_recording(self, depth: int, reason: FallbackReason) -> bool:
        """Mark an instruction that has gone too far to be cut off. Return whether its callee will get segments."""
        position, callee = self._position(depth), self.frames[depth] if depth < len(self.frames) else None
        if callee and callee.code.is_generator:  # it has segments of its own once advancing it is a boundary
            position.mark(Cause.FOREIGN, reason)
            return True
        is_programs = (
            callee and not origins.is_foreign(callee.function) and not origins.is_torch(callee.function.__code__)
        )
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
            hoisted.has_ops = True
            site.marks.pop(pc, None)
            return
        self.uncompiled = site.uncompiled[pc] = self.fallback
        site.quick.discard(pc)
        if self.strict:
            self._boundary_depth = 0
            self._refuse_if_strict()


def _only_reads(fn: Any) -> bool:
    """Return whether a function changes nothing by itself, so that an instruction can start again after it."""
    if type(fn) is types.WrapperDescriptorType:
        return fn.__name__ in ("__get__", "__getattribute__")
    return fn is getattr or fn is isinstance or fn is len
