"""Notices when an object that the call reads is changed during the recording, by anything but the call's own effects.

A guard describes what the first read of a place found. If the program finds something else there later, because another
thread or a signal handler has written to it, the recording holds a value that no guard covers, and must be discarded.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Container, Iterable
from itertools import starmap
from typing import Any

from jitcore.frontend import kinds
from jitcore.frontend.guards.tracker import GuardSource
from jitcore.ir.checks import same


def is_unchanged(now: Any, before: Any) -> bool:
    """Return whether a place that held `before` still holds it, or an atom that no guard could tell from it."""
    return now is before or (kinds.is_atom(before) and same(before, now))


def iterates_as(container: Any, expected: tuple[Any, ...]) -> bool:
    """Return whether iterating over a builtin container still gives the items, or the keys, that are `expected`."""
    now = tuple(kinds.container_base(container).__iter__(container))
    return len(now) == len(expected) and all(map(is_unchanged, now, expected))


def find_changed_container(sources: Iterable[GuardSource], run_time_ids: Container[int]) -> str:
    """Return the path of a container that holds anything but what the call found or put there, or else "".

    Builtin methods read whole containers, and items of sequences, out of the recorder's sight, so these are tested once
    the call has ended. A run-time number, whose id is in `run_time_ids`, has changed even if an equal one replaced it.
    """

    def is_as_expected(now: Any, expected: Any) -> bool:
        return now is expected if id(expected) in run_time_ids else is_unchanged(now, expected)

    for source in sources:
        try:
            if all(starmap(is_as_expected, _pairs_to_compare(source))):
                continue
        except (LookupError, ValueError, RuntimeError):  # its length has changed, or is changing even now
            pass
        return source.path or f"a {type(source.value).__name__}"
    return ""


def _pairs_to_compare(source: GuardSource) -> Iterable[tuple[Any, Any]]:
    """Return each thing that the call has read of a container as it is now, paired with what it should be."""
    container, base = source.value, kinds.container_base(source.value)
    if base is None or base is tuple or base is frozenset:
        return ()
    if source.contents is None:
        if base in kinds.MAPPINGS or source.writes:
            return ()
        return [(base.__getitem__(container, index), before) for index, before in source.seen.items()]
    now, expected = kinds.contents(container), _with_own_writes(source, base)
    if base is set:  # a copy may iterate in another order
        return [(set(now) == set(expected), True)]
    if type(now) is not dict:
        return zip(now, expected, strict=True)
    if base is types.MappingProxyType:  # the call may have written to the mapping behind it
        return ()
    return zip((*now, *now.values()), (*expected, *expected.values()), strict=True)


def _with_own_writes(source: GuardSource, base: Any) -> Any:
    """Return the contents that a container would have if only the call had written to it."""
    if not source.writes:
        return source.contents
    copy: Any = base()
    if base is deque:
        copy = deque(source.contents, vars(deque)["maxlen"].__get__(source.value))
    else:
        (copy.extend if base is list else copy.update)(source.contents)
    for method, args, kwargs in source.writes:
        method(copy, *args, **kwargs)
    return kinds.contents(copy)
