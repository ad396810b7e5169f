"""State of the Python process that a call can depend on without naming it.

The recorder samples this state before the call, because the call may change it. A part of the state gets a guard only
once the call turns out to depend on it.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from jitcore.frontend.guards.sources import GuardSources

# Maps each function that reads a part of the process state to what it returned before the call.
Sample = dict[Callable[[], Any], Any]


class Sampler(Protocol):
    """The members of the recorder that this module uses."""

    @property
    def sources(self) -> GuardSources: ...

    @property
    def sampled_state(self) -> Sample:
        """The parts of the sampled process state that have no guard yet."""


def raising_filters() -> str:
    """Return the `repr` of the warning filters if any of them turns a warning into an error, and else ""."""
    return repr(warnings.filters) if any(action == "error" for action, *_ in warnings.filters) else ""


# Each reader, and the words for it in the message of a failed guard.
_READERS: dict[Callable[[], Any], str] = {
    sys.exception: "the caller's exception",
    raising_filters: "the filter that makes warnings errors",
}


def sample() -> Sample:
    """Read every part of the process state."""
    return {read: read() for read in _READERS}


def depend_on(rec: Sampler, read: Callable[[], Any]) -> None:
    """Guard that `read()` returns what it did before the call, unless that is guarded already."""
    if read in rec.sampled_state:
        rec.sources.track(rec.sampled_state.pop(read), f"{rec.sources.script.constant(read)}()", None, _READERS[read])


def depend_on_handled(rec: Sampler, error: BaseException | None) -> None:
    """Guard the exception that the caller is handling, if that is `error`.

    Call this whenever the program gets hold of the current exception, or of the `__context__` of an exception.
    """
    if error is rec.sampled_state.get(sys.exception):
        depend_on(rec, sys.exception)
