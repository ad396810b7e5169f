"""How deeply interpreted calls may nest, and the room on the real stack that they need."""

from __future__ import annotations

from contextlib import AbstractContextManager

from jitcore._process import recursion_limit, recursion_limit_raised

__all__ = ["MAX_DEPTH", "deep_stack", "recursion_limit"]

MAX_DEPTH = 120  # interpreted frames; well within the C stack of every supported Python
_REAL_FRAMES_PER_FRAME = 22


def deep_stack() -> AbstractContextManager[None]:
    """Return a context in which the recursion limit has room for `MAX_DEPTH` interpreted frames."""
    return recursion_limit_raised(_REAL_FRAMES_PER_FRAME * MAX_DEPTH)
