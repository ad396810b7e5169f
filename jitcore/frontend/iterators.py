"""Looks into the builtin iterators without advancing them. Prologues and epilogues call these functions."""

from __future__ import annotations

import gc
import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from jitcore.interpreter import MISSING

# The iterators that can be made again from what `__reduce__` returns, which refers to the sequence itself.
OVER_SEQUENCES = frozenset(map(type, (iter([]), iter(()), iter(range(1)), iter("a"), iter("\u0100"), reversed([]))))
# For each iterator over a dict, the method that gives its view. Their `__reduce__` copies the remaining items.
OVER_DICTS: dict[type, Any] = {type(iter(view({}))): view for view in (dict.keys, dict.values, dict.items)}
_OVER_ORDERED_DICT: type = type(iter(OrderedDict()))
LEAVES = frozenset((*OVER_SEQUENCES, *OVER_DICTS, _OVER_ORDERED_DICT))
_MAX_COPIED_ITEMS = 256


def can_look_ahead(iterator: Any) -> bool:
    """Return whether `upcoming` takes constant time for one of the `LEAVES`, and does not raise."""
    if type(iterator) in OVER_SEQUENCES:
        return True
    if len(container_of(iterator) or ()) > _MAX_COPIED_ITEMS:
        return False
    try:
        iterator.__reduce__()
    except RuntimeError:  # its dict has changed size
        return False
    return True


def upcoming(iterator: Any, distance: int) -> Any:
    """Return the item that one of the `LEAVES` gives after `distance` others, or `MISSING` if it ends before."""
    make, (items,), *state = iterator.__reduce__()
    index = (state[0] or 0) if state else 0
    if make is reversed:
        return (
            list.__getitem__(items, index - distance)
            if index - distance >= 0 and index < list.__len__(items)
            else MISSING
        )
    base: Any = list if issubclass(type(items), list) else tuple if issubclass(type(items), tuple) else type(items)
    base = str if issubclass(base, str) else base
    return base.__getitem__(items, index + distance) if index + distance < base.__len__(items) else MISSING


def container_of(iterator: Any) -> Any:
    """Return the list or dict that one of the `LEAVES` reads, or None if what it reads cannot change."""
    referents = gc.get_referents(iterator)
    return referents[0] if referents and issubclass(type(referents[0]), (list, dict)) else None


def inner_iterators(iterator: Any) -> tuple[Any, ...] | None:
    """Return the iterators that an `enumerate` or a `zip` advances, or None if it checks that they end together."""
    _, arguments, *is_strict = iterator.__reduce__()
    return None if is_strict else arguments[:1] if type(iterator) is enumerate else arguments


def count_of(iterator: Any) -> int:
    """Return the number that an `enumerate` gives next."""
    return iterator.__reduce__()[1][1]


def consumed(iterator: Any) -> int:
    """Return how many items one of the iterators in `OVER_DICTS` has given."""
    return dict.__len__(container_of(iterator)) - operator.length_hint(iterator)


def resume_view(view: Any, mapping: Any, count: int) -> Iterator[Any]:
    """Return an iterator over `view(mapping)` that has given `count` items."""
    iterator = iter(view(mapping))
    next(itertools.islice(iterator, count, count), None)
    return iterator
