"""The acyclic graph of which steps of a trace have to run before which.

Fusion asks for a path at each merge that it tries, and NetworkX takes several times as long to answer.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Dependencies(Generic[T]):
    """Steps, each with those that come directly `before` it and directly `after` it."""

    def __init__(self) -> None:
        self.before: dict[T, set[T]] = {}
        self.after: dict[T, set[T]] = {}

    def add(self, step: T, before: set[T]) -> None:
        """Add a step that follows some older ones."""
        self.before[step], self.after[step] = before, set()
        for other in before:
            self.after[other].add(step)

    def contract(self, a: T, b: T) -> None:
        """Remove `b`, and give its edges to `a`. No third step may lie on a path between the two."""
        for edges, opposite in ((self.before, self.after), (self.after, self.before)):
            for other in edges[b]:
                opposite[other].remove(b)
                if other is not a:
                    opposite[other].add(a)
                    edges[a].add(other)
        del self.before[b], self.after[b]

    def has_indirect_path(self, start: T, end: T) -> bool:
        """Return whether `end` waits for a third step that waits for `start`."""
        # The search spreads from both ends, always from the one whose frontier is smaller.
        edges, seen = (self.after, self.before), [self.after[start] - {end}, self.before[end] - {start}]
        frontiers, side = [set(seen[0]), set(seen[1])], 0
        while frontiers[side].isdisjoint(seen[1 - side]):
            side = len(frontiers[1]) < len(frontiers[0])
            if not frontiers[side]:
                return False
            frontiers[side] = set[T]().union(*map(edges[side].__getitem__, frontiers[side])) - seen[side]
            seen[side] |= frontiers[side]
        return True

    def in_order(self, position: Callable[[T], int]) -> Iterable[T]:
        """Yield the steps in an order that they can run in. Of those that are ready, the least `position` is next."""
        waiting = {step: len(before) for step, before in self.before.items()}
        ready = sorted((position(step), step) for step, count in waiting.items() if not count)
        while ready:
            yield (step := heapq.heappop(ready)[1])
            for other in self.after[step]:
                waiting[other] -= 1
                if not waiting[other]:
                    heapq.heappush(ready, (position(other), other))
