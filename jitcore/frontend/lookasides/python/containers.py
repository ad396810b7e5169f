"""Lookasides for the methods that all the builtin containers have. `mappings`, `sequences` and `sets` have the rest.

Each guards what the method reads and logs what it writes. `rec.sources.guard_contents` guards all of a container's
contents, so a method that reads a single item guards that item alone.
"""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from typing import Any

from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside, methods

_ALL = (dict, OrderedDict, list, tuple, deque, set, frozenset)


@lookaside(*methods(_ALL, "__len__"))
def _length(rec: PythonContext, fn: Any, container: Any, /) -> int:
    if found := rec.sources.dynamic_length(container):
        before, gained = found
        return data.call_pure(rec, operator.add, before, gained) if gained else before
    return rec.sources.length(container)


@lookaside(*methods(_ALL, "__iter__ __reversed__ keys values items __getnewargs__"))
@lookaside(*methods((list, set, frozenset), "copy"))
def _read_all(rec: PythonContext, fn: Any, container: Any, /) -> Any:
    """Run a method that depends on all the contents of a container, and calls no method of a subclass."""
    return fn(rec.sources.with_dynamic_items(container))


@lookaside(*methods(_ALL, "clear popleft reverse"), dict.popitem)
def _mutate_whole(rec: PythonContext, fn: Any, container: Any, /) -> Any:
    """Run a method that changes a container in a way that depends on all its contents."""
    rec.sources.guard_contents(container)
    return rec.effects.mutate(fn, container)


@lookaside(*methods((tuple, frozenset), "__hash__"))
def _hash(rec: PythonContext, fn: Any, container: Any, /) -> int:
    return data.call_pure(rec, fn, container)


@lookaside(*methods(data.VIEWS, "__iter__ __reversed__ __len__"))
def _read_view(rec: PythonContext, fn: Any, view: Any, /) -> Any:
    if rec.sources.get(view):
        rec.stop("it reads a dict view that is older than the call")
    return fn(view)
