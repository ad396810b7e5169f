"""Makes a cache entry of a recording, by calling the compiler.

The compiler is passed the two parts of the runtime that it needs but may not import: the function that attaches an
autograd node, and the runner of CUDA graphs.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from jitcore import _torch
from jitcore._process import cached_property, closes_its_blocks, collector_paused
from jitcore._torch import transforms
from jitcore.compiler import Linker
from jitcore.compiler.compilation import Compilation
from jitcore.compiler.verbatim import VerbatimCompilation
from jitcore.errors import KernelWarning
from jitcore.executors.selection import Selection
from jitcore.frontend import FallbackReason
from jitcore.frontend.segments import layout_free
from jitcore.frontend.segments.recorder import Segment
from jitcore.ir.trace import Pass, Trace
from jitcore.ir.verifier import InvalidTrace
from jitcore.logs import compiling
from jitcore.options import Options
from jitcore.runtime import reserving
from jitcore.runtime.backward.attaching import AutogradAttacher
from jitcore.runtime.entry import Entry
from jitcore.runtime.graphs import GraphRunner, Pools
from jitcore.runtime.pending import PendingEntry

log = logging.getLogger(__name__)


def compile_trace(source: Trace, executors: Selection, passes: tuple[Pass, ...]) -> Compilation:
    """Return the finished `Compilation` of a source trace that is only to be looked at."""
    with compiling(source.name):
        return _start(source, executors, passes).finish()


def _start(
    source: Trace,
    executors: Selection,
    passes: tuple[Pass, ...],
    *,
    hold_inputs: bool = True,
    may_reserve: bool = True,
    uses_disk: bool = False,
    on_overwritten_input: Callable[[], None] = lambda: None,
) -> Compilation:
    """Return the unfinished `Compilation` of a source trace, under these executors and the user's `passes`.

    With `hold_inputs`, a backward may recompute values from inputs that eager would not have saved. If the caller
    overwrites such an input first, the backward calls `on_overwritten_input` and then raises. For `may_reserve`, see
    `reserving.py`. With `uses_disk`, the cache of traces on disk is read and written.
    """
    linker = Linker(executors, partial(GraphRunner, pools=Pools()))
    attach = AutogradAttacher(source, on_overwritten_input).attach
    return Compilation(
        source,
        executors,
        passes,
        linker=linker,
        attach=attach,
        hold_inputs=hold_inputs,
        may_reserve=may_reserve,
        uses_disk=uses_disk,
    )


def _finish(segment: Segment, compilation: Compilation, is_whole_call: bool, *, runs_source: bool) -> Entry:
    with compiling(compilation.source.name), _torch.without_modes():
        compilation.finish(will_run=True)
    entry = Entry(segment, compilation, runs_source=runs_source)
    entry.is_whole_call = is_whole_call
    return entry


class EntryCompiler:
    """Compiles the segments of one jitted function."""

    def __init__(self, options: Options, note: Callable[[str], None], drop_entries: Callable[[], None]) -> None:
        """`note` is given events for `explain`. `drop_entries` is a method that empties the function's cache."""
        self._executors, self._passes, self._note = Selection(options), options.passes, note
        self._drop_entries = weakref.WeakMethod(drop_entries)
        self._in_background, self._pending = options.background, weakref.WeakSet[PendingEntry]()
        self._hold_inputs = True  # see `_start`
        self.reserving_obstacle: str | None = None  # why the latest entry leaves its random draws to torch

    @cached_property
    def leaves_cpu_to_torch(self) -> bool:
        """Whether every op on the CPU is run by torch as it was recorded."""
        chosen = self._executors
        is_unfused = chosen.by_default or len(chosen.executors) == 1
        is_plain = not (self._passes or chosen.has_claims or chosen.memory_budget)
        return is_plain and is_unfused and not chosen.fuses(torch.device("cpu"))

    @closes_its_blocks
    @collector_paused()
    @transforms.without_levels()  # a segment is compiled when the recording stops, which may be inside a transform
    def entry(self, segment: Segment, *, is_whole_call: bool, refusal: str | None) -> Entry:
        """Return an entry that runs a segment compiled, or one that falls back to eager if compiling fails.

        `refusal` says why an earlier entry could not reserve random numbers in this call.
        """
        trace = segment.recording.trace
        assert trace
        if segment.recording.is_layout_free:
            linker = Linker(self._executors, partial(GraphRunner, pools=Pools()))
            return Entry(segment, VerbatimCompilation(trace, linker), runs_source=True)
        self.reserving_obstacle = refusal or reserving.obstacle(trace.devices())
        # The rest of the call may overwrite a segment's inputs, which in eager would be intermediate values.
        hold_inputs = self._hold_inputs and is_whole_call
        entry = self._compile(segment, trace, hold_inputs, is_whole_call)
        if entry.fallback and trace.dynamic_values and not trace.frozen:  # it may still compile without symbolic sizes
            self._note(f"kept its sizes fixed: {entry.fallback}")
            entry = self._compile(segment, replace(trace, frozen=True), hold_inputs, is_whole_call)
        return entry

    def _compile(self, segment: Segment, trace: Trace, hold_inputs: bool, is_whole_call: bool) -> Entry:
        # The reference is weak so that an autograd graph does not keep the cache alive.
        stop_holding_inputs = weakref.WeakMethod(self._stop_holding_inputs)
        try:
            with _torch.without_modes():
                compilation = _start(
                    trace,
                    self._executors,
                    self._passes,
                    hold_inputs=hold_inputs,
                    may_reserve=self.reserving_obstacle is None,
                    uses_disk=True,
                    on_overwritten_input=lambda: (method := stop_holding_inputs()) and method(),
                )
            is_short = not is_whole_call and len(trace.nodes) <= layout_free.MAX_OPS and not compilation.fusing
            finish = partial(
                _finish, segment, compilation, is_whole_call, runs_source=is_short and self.leaves_cpu_to_torch
            )
            if is_short or not self._in_background:
                return finish()
            self._pending.add(pending := PendingEntry(segment, finish, is_whole_call=is_whole_call))
            return pending
        except Exception as error:
            # The user has to see a warning that their filter has made an error, and a fault in a pass of their own.
            may_be_users_pass = self._passes and isinstance(error, (InvalidTrace, TypeError))
            if isinstance(error, KernelWarning) or may_be_users_pass:
                raise
            log.debug("compiling %s failed", trace.name, exc_info=True)
            location = next((node.location for node in trace.nodes), None)
            fallback = FallbackReason(f"compiling it failed with {type(error).__name__}: {error}", location)
            return Entry(segment, None, fallback)

    @property
    def is_idle(self) -> bool:
        """Whether no segment is being compiled in the background."""
        return all(entry.is_done for entry in list(self._pending))

    def wait(self) -> None:
        """Wait for the segments that are being compiled in the background."""
        for entry in list(self._pending):
            entry.wait()

    def leave_background(self) -> None:
        """Compile later recordings in the calling thread, where a failure can be raised or reported."""
        if self._in_background:
            self._note("compiles in the foreground from now on, since compiling in the background did not succeed")
        self._in_background = False

    def _stop_holding_inputs(self) -> None:
        """Drop all compiled entries, and compile later ones so that their backward reads only what eager's would."""
        self._hold_inputs = False
        if drop_entries := self._drop_entries():
            drop_entries()
