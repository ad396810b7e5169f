"""An entry that another thread is still compiling, for `background=True`.

The calling thread records and lowers, since both run the program's code and set switches of the whole process. The
other thread runs the passes, links the result and waits for its kernels.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch

from jitcore._process import leave_collector_running, new_lock
from jitcore._torch import settings
from jitcore.executors.common import background
from jitcore.frontend.segments.recorder import Segment
from jitcore.ir import modes
from jitcore.logs import mark_as_background
from jitcore.runtime.entry import Entry

log = logging.getLogger(__name__)
_TURN = new_lock()  # with the GIL, two compilations at once would only delay the first


class PendingEntry(Entry):
    """The guards of a recording. A call that passes them runs in eager, until `finish` has returned in its thread."""

    has_fast_path = False

    def __init__(self, segment: Segment, finish: Callable[[], Entry], *, is_whole_call: bool) -> None:
        super().__init__(segment, None)
        self.is_whole_call = is_whole_call
        self.finished: Entry | None = None  # stays None if compiling fails
        self._done, self._process = threading.Event(), os.getpid()
        arguments = finish, settings.for_compiler(), modes.current_gpu()
        threading.Thread(target=self._run, args=arguments, name="jitcore-compile", daemon=False).start()

    def _run(self, finish: Callable[[], Entry], compiler_settings: settings.ForCompiler, gpu: int) -> None:
        mark_as_background()
        leave_collector_running()
        try:
            with _TURN, settings.pinned(compiler_settings), torch.cuda.device(gpu) if gpu else nullcontext():
                entry = finish()
                for fragment in entry.compilation.fragments if entry.compilation else ():
                    fragment.link_likely_backward()
                background.wait()
            self.finished = None if entry.fallback else entry
        except Exception:  # the calling thread compiles it again, and deals with the error
            log.debug("compiling in the background failed", exc_info=True)
        finally:
            self._done.set()

    def wait(self) -> None:
        if not self.is_done:
            self._done.wait()

    @property
    def is_done(self) -> bool:
        """Whether no more is to be waited for. The thread does not survive a fork."""
        return self._done.is_set() or self._process != os.getpid()
