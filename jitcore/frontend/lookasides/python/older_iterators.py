"""Records a step of a builtin iterator that is older than the call, such as that of a loop around a boundary.

The prologue looks ahead for the item and guards it like any other read, and the epilogue takes the step. The iterator's
position is not guarded, so one recording serves every round of a loop.
"""

from __future__ import annotations

from typing import Any

from jitcore.frontend import iterators
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.interpreter import MISSING


def is_predictable(rec: PythonContext, iterator: Any) -> bool:
    """Return and guard whether the prologue can tell the next item of an older iterator."""
    if type(iterator) in iterators.LEAVES:
        if not iterators.can_look_ahead(iterator):
            return False
        # The prologue sees a container as it was before the call wrote to it.
        container = _read(rec, iterator, iterators.container_of)
        return container is None or rec.sources.by_id[id(container)].original is None
    if type(iterator) not in (enumerate, zip) or not (inner := _read(rec, iterator, iterators.inner_iterators)):
        return False
    rec.sources.guard_contents(inner)
    return all(is_predictable(rec, each) for each in inner)


def advance(rec: PythonContext, iterator: Any) -> Any:
    """Take and return the next item of an iterator that `is_predictable`, or return `MISSING` if it has ended."""
    item = _look_ahead(rec, iterator, {})
    rec.effects.perform(next, iterator, None)
    return item


def _read(rec: PythonContext, iterator: Any, reader: Any) -> Any:
    """Return and guard `reader(iterator)`, as it was when it was first asked for."""
    cached = rec.sources.by_id[id(iterator)].cached_reads
    if reader not in cached:
        cached[reader] = rec.sources.read_call(reader, iterator)
    return cached[reader]


def _look_ahead(rec: PythonContext, iterator: Any, pending: dict[int, int]) -> Any:
    """Return and guard the next item. `pending` counts the items of each iterator that this step has already taken."""
    sources, taken = rec.sources, rec.effects.advanced.get(id(iterator), 0)
    source, constant = sources.by_id[id(iterator)], sources.script.constant
    if type(iterator) in iterators.LEAVES:
        item = iterators.upcoming(iterator, ahead := pending.get(id(iterator), 0))
        expression, step = f"{constant(iterators.upcoming)}({source.variable}, {taken})", "item"
    else:
        items = []
        for inner in _read(rec, iterator, iterators.inner_iterators):
            items.append(_look_ahead(rec, inner, pending))
            if items[-1] is MISSING:
                return MISSING
        if type(iterator) is zip:
            return tuple(items)
        item = iterators.count_of(iterator) + (ahead := pending.get(id(iterator), 0))
        expression, step = f"({constant(iterators.count_of)}({source.variable}) + {taken})", "count"
    rec.effects.advanced[id(iterator)], pending[id(iterator)] = taken + 1, ahead + 1
    item = sources.track(item, expression, None, step, lambda copy: None)
    return (item, *items) if type(iterator) is enumerate else item
