"""How deeply interpreted calls may nest, and the room on the real stack that they need."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from jitcore._process import interpreting, recursion_limit

__all__ = ["MAX_DEPTH", "call_with_room", "deep_stack", "recursion_limit"]

MAX_DEPTH = 120  # interpreted frames; well within the C stack of every supported Python
_REAL_FRAMES_PER_FRAME = 22


def deep_stack() -> AbstractContextManager[None]:
    """Return a context in which the recursion limit has room for `MAX_DEPTH` interpreted frames."""
    return interpreting(_REAL_FRAMES_PER_FRAME * MAX_DEPTH)


def call_with_room(fn: Callable[..., Any], /, *args: Any) -> Any:
    """Return `fn(*args)`, with the frames of that call in one block of memory.

    CPython keeps frames in blocks of 16 KiB, and maps and unmaps a block each time that a call crosses the end of one.
    A deep recursion does that all the time. A frame that is larger than a block gets one of twice its size instead.
    """
    return fn(*args)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=1 << 15)
