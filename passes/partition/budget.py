"""Chooses what to save under `memory_budget`, by giving memory a price in the minimum cut.

A cut alone would be content to recompute the whole forward from its inputs, and the backward would then hold all of it
at once. So the forward is divided into segments, as by checkpoints, and what passes between two of them is saved.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Collection
from functools import cache

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.passes.partition.cut import SavingCost, minimum_cut
from jitcore.passes.partition.recipes import Recipes, is_cheap

_SEGMENTS_IN_BUDGET = 8  # recomputing one segment takes about this fraction of the budget
_PRICES = (0, *(2**n for n in range(-1, 14)))  # for a saved byte, in bytes of traffic
_PLACES = 32  # at how many places in the forward the price may change


def activation_bytes(saved: Collection[Proxy], forward: Trace) -> int:
    """Return the memory that saving these values adds to that of the forward's inputs and outputs."""
    there_anyway = storages_of((*forward.inputs, *forward.outputs))
    sizes = {value.storage: value.nbytes for value in sorted(saved, key=lambda value: value.nbytes)}
    return sum(size for storage, size in sizes.items() if storage not in there_anyway)


def _between_segments(forward: Trace, default: Collection[Proxy], count: int) -> set[Storage]:
    """Return the storages that pass between `count` segments, each of which has an equal share of what is saved."""
    inputs, nodes = storages_of(forward.inputs), forward.nodes
    spans: dict[Storage, list[int]] = {}  # the first and last position of each, and its size
    for position, node in enumerate(nodes):
        for value in (value for value in (*node.inputs, *node.outputs) if value.storage not in inputs):
            spans.setdefault(value.storage, [position, position, value.nbytes])[1] = position
    changes, saved, kept = [0] * len(nodes), [0] * len(nodes), storages_of(default)
    for storage, (first, last, size) in spans.items():
        changes[first] += size
        changes[last] -= size
        saved[first] += size * (storage in kept)
    live, progress = [*itertools.accumulate(changes)], [*itertools.accumulate(saved)]
    ends = [bisect.bisect(progress, progress[-1] * (n + 0.5) / count) for n in range(count)]
    # Each boundary is where the least is alive, such as between two layers.
    boundaries = [
        min(range(start, end), key=live.__getitem__) for start, end in itertools.pairwise(ends) if start < end
    ]
    return {
        s
        for s, (first, last, _) in spans.items()
        if bisect.bisect_left(boundaries, first) < bisect.bisect_left(boundaries, last)
    }


def within_budget(
    forward: Trace, residuals: list[Proxy], recipes: Recipes, cost: SavingCost, default: list[Proxy], share: float
) -> list[Proxy]:
    """Return the values to save that take at most `share` of the memory of the `default` ones, or else the least."""
    limit = share * activation_bytes(default, forward)
    count, least = min(math.ceil(_SEGMENTS_IN_BUDGET / share), math.isqrt(4 * len(default)) + 1), default
    while count and activation_bytes(least, forward) > limit:  # what passes between the segments may be too much
        found = _with_segments(forward, residuals, recipes, cost, default, limit, count)
        least, count = min(least, found, key=lambda saved: activation_bytes(saved, forward)), count // 2
    return least


def _with_segments(
    forward: Trace,
    residuals: list[Proxy],
    recipes: Recipes,
    cost: SavingCost,
    default: list[Proxy],
    limit: float,
    count: int,
) -> list[Proxy]:
    """Return the cheapest values to save within `limit` bytes, or else the least, if there are `count` segments."""
    boundary = _between_segments(forward, default, count)
    recipes = {
        value: recipe
        for value, recipe in recipes.items()
        if value.storage not in boundary or cost(value) is None or (is_cheap(recipe.first) and not recipe.inputs)
    }
    there_anyway = storages_of((*forward.inputs, *forward.outputs))
    places = {
        out: position * _PLACES // len(forward.nodes) for position, n in enumerate(forward.nodes) for out in n.outputs
    }

    @cache
    def cut(level: int, dear_until: int = _PLACES) -> list[Proxy]:
        def priced(value: Proxy) -> int | None:
            if (traffic := cost(value)) is None or value.storage in there_anyway:
                return traffic
            return traffic + int(value.nbytes * _PRICES[level - (places[value] >= dear_until)])

        return minimum_cut(residuals, recipes, priced)

    def fits(saved: list[Proxy]) -> bool:
        return activation_bytes(saved, forward) <= limit

    level = 1 + bisect.bisect_left(range(1, len(_PRICES)), True, key=lambda level: fits(cut(level)))
    if level == len(_PRICES):
        return cut(level - 1)
    # Like layers all tip over at one price. So only the first ones pay it, and the backward starts from saved values.
    return cut(level, bisect.bisect_left(range(_PLACES), True, key=lambda until: fits(cut(level, until))))
