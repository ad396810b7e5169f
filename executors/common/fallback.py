"""The ordered alternatives for running one kernel or one op, from which those that fail are dropped."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from jitcore._process import new_lock
from jitcore.errors import KernelWarning

T = TypeVar("T")


class FallbackChain(Generic[T]):
    """Alternatives in order of preference. One that fails is dropped for good, with one warning.

    `owner` returns the executor or the claim behind an alternative. Failures are recorded by the owner's identity, so
    all the alternatives of one owner are dropped together.
    """

    def __init__(self, alternatives: Iterable[T], owner: Callable[[T], object]) -> None:
        self._alternatives, self._owner = tuple(alternatives), owner
        self._failed: dict[int, object] = {}  # it holds each owner, so that no other object can take its id
        self._lock = new_lock()

    def share_failures(self, other: FallbackChain[T]) -> None:
        """Use `other`'s record of failures, so that an owner dropped from either chain is dropped from both."""
        self._failed, self._lock = other._failed, other._lock

    def remaining(self) -> tuple[T, ...]:
        """Return the alternatives that have not been dropped, in order."""
        if not self._failed:
            return self._alternatives
        return tuple([item for item in self._alternatives if id(self._owner(item)) not in self._failed])

    def drop(self, alternative: T, message: Callable[[], str], stacklevel: int) -> None:
        """Drop an alternative and warn with `message()`, unless another call or thread has dropped it already.

        `stacklevel` is counted from the caller, as in `warnings.warn`.
        """
        owner = self._owner(alternative)
        with self._lock:
            if id(owner) in self._failed:
                return
            self._failed[id(owner)] = owner
        warnings.warn(message(), KernelWarning, stacklevel=stacklevel + 1)
