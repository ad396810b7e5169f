"""Remembers the sizes and numbers that a function's recordings saw, so that those which change can become dynamic."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from jitcore.frontend import kinds
from jitcore.ir.checks import MAX_INT_BITS
from jitcore.ir.layout import Layout, Shape
from jitcore.ir.trace import Location, Variation

_MAX_REMEMBERED_VALUES = 4


def _count_other_values(now: Shape, earlier: list[Shape]) -> tuple[int, ...]:
    """Return, for each position of `now`, how many other values the tuples in `earlier` have at that position."""
    return tuple(len({other[position] for other in earlier} - {value}) for position, value in enumerate(now))


class ShapeProfile:
    """The layouts and numbers that the recordings of one function have seen.

    An input is identified by the path that it was read from, and a result by the line and the op that made it.
    """

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic  # the `dynamic` option of `jit`
        # The values that were seen, by key and then by how often that key had already occurred in the call.
        self.seen: dict[Hashable, dict[int, list[Any]]] = defaultdict(dict)
        self.failed_check_lines: set[Location | None] = set()  # the lines whose results have failed a check
        self.appended: set[str] = set()  # the paths of the lists that a call has appended to
        # By the position of an argument, which of its sizes the caller has declared dynamic.
        self.declared: dict[int, tuple[bool, ...]] = {}


class ShapeObserver:
    """Compares the layouts and numbers of one recording with a shape profile, and adds them to it on `commit`."""

    def __init__(self, profile: ShapeProfile) -> None:
        self._profile, self._grad = profile, torch.is_grad_enabled()
        self._occurrences: Counter[Hashable] = Counter()
        self._observations: list[tuple[Hashable, int, Any]] = []

    def _observe(self, key: Hashable, value: Any, location: Location | None) -> list[Any]:
        """Note that the next occurrence of `key` has `value`, and return what earlier recordings saw there."""
        key = key, self._grad  # evaluation often has other sizes than training, and neither of them changes
        occurrence = self._occurrences[key]
        self._occurrences[key] += 1
        self._observations.append((key, occurrence, value))
        by_occurrence = self._profile.seen.get(key, {})
        # If a size has changed in one iteration of a loop, such as one over experts, it will change in the others too.
        if location and location in self._profile.failed_check_lines:
            return [other for others in by_occurrence.values() for other in others]
        return by_occurrence.get(occurrence, [])

    def tensor(self, key: Hashable, layout: Layout, location: Location | None = None) -> Variation:
        """Observe a tensor's layout, and return how many other values each of its sizes and strides has had."""
        shape, strides = layout
        earlier = self._observe((key, len(shape)), layout, location)
        if not earlier:
            return Variation()
        size_counts = _count_other_values(shape, [other_shape for other_shape, _ in earlier])
        stride_counts = _count_other_values(strides, [other_strides for _, other_strides in earlier])
        return Variation(None, size_counts, stride_counts)

    def number(self, key: Hashable, value: Any, location: Location | None = None) -> Variation | None:
        """Observe a number, and return its variation if it can be dynamic and has had other values, or else None."""
        is_number = type(value) in (int, float) or kinds.is_numpy_number(value)
        if not is_number or (type(value) is int and abs(value) >> MAX_INT_BITS):
            return None
        # Numbers are compared by `repr`, which tells 0.0 from -0.0 and makes NaNs equal.
        others = {*self._observe((key, type(value).__name__), repr(value), location)} - {repr(value)}
        return Variation(value, (len(others),)) if others else None

    def has_changed(self, key: Hashable, value: Hashable) -> bool:
        """Observe a text or a tuple of atoms, and return whether it has had another value."""
        digest = hash(value)  # the value itself may be large, and a collision only costs a recording
        return any(other != digest for other in self._observe((key, type(value).__name__), digest, None))

    def earlier(self, key: Hashable, value: Any) -> list[Any]:
        """Observe any immutable value, and return the first few that earlier recordings saw in its place."""
        return self._observe(key, value, None)

    def commit(self) -> None:
        """Add this recording's observations to the shape profile."""
        for key, occurrence, value in self._observations:
            values = self._profile.seen[key].setdefault(occurrence, [])
            if value not in values and len(values) < _MAX_REMEMBERED_VALUES:
                values.append(value)
