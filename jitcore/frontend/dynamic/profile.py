"""Which sizes and numbers to treat as varying: those that earlier recordings saw with other values."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch

from jitcore.ir.layout import Layout
from jitcore.ir.trace import Location, Variation

_LARGEST = 1 << 62
_REMEMBERED = 4


def _changed(now: tuple[int, ...], before: list[tuple[int, ...]]) -> tuple[int, ...]:
    """For each position, how many other values it has had."""
    return tuple(len({other[n] for other in before} - {value}) for n, value in enumerate(now))


class ShapeProfile:
    """What the recordings of one function saw, by the path that a value was read from or the line that made it."""

    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.seen: dict[Hashable, dict[int, list[Any]]] = defaultdict(dict)  # by key, then by occurrence in the call
        self.unsteady: set[Location | None] = set()  # lines whose results have failed a check
        self.declared: dict[int, tuple[bool, ...]] = {}  # for positional arguments: which of their sizes will vary


class Observer:
    """One recording's view of a history."""

    def __init__(self, profile: ShapeProfile) -> None:
        self.profile, self.grad = profile, torch.is_grad_enabled()
        self._counts: Counter[Hashable] = Counter()
        self._now: list[tuple[Hashable, int, Any]] = []

    def _before(self, key: Hashable, value: Any, location: Location | None) -> list[Any]:
        key = key, self.grad  # evaluation often has sizes of its own, which never change
        occurrence = self._counts[key]
        self._counts[key] += 1
        self._now.append((key, occurrence, value))
        known = self.profile.seen.get(key, {})
        # A loop over experts, say: if one turn's size has changed, any other's will.
        if location and location in self.profile.unsteady:
            return [other for others in known.values() for other in others]
        return known.get(occurrence, [])

    def tensor(self, key: Hashable, layout: Layout, location: Location | None = None) -> Variation:
        before = self._before((key, len(layout[0])), layout, location)
        if not before:
            return Variation()
        return Variation(None, *(_changed(layout[part], [other[part] for other in before]) for part in (0, 1)))

    def number(self, key: Hashable, value: Any, location: Location | None = None) -> Variation | None:
        """None unless it has changed."""
        if type(value) not in (int, float) or (type(value) is int and abs(value) >= _LARGEST):
            return None
        others = {*self._before((key, type(value).__name__), repr(value), location)} - {repr(value)}
        return Variation(value, (len(others),)) if others else None

    def commit(self) -> None:
        for key, occurrence, value in self._now:
            values = self.profile.seen[key].setdefault(occurrence, [])
            if value not in values and len(values) < _REMEMBERED:
                values.append(value)
