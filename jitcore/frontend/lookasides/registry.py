"""The table that maps a callable to its lookaside.

`find` prefers a user's substitute, then a lookaside that was registered for that very callable, then a family, and
last a broad family.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, TypeVar

from jitcore.frontend.lookasides.context import PythonContext, TensorContext

# A handler is called as `handler(rec, fn, *args, **kwargs)`.
Handler = Callable[Concatenate[TensorContext, Any, ...], Any]
H = TypeVar("H", bound=Callable[..., Any])


class _Family(NamedTuple):
    """A handler for all the callables that satisfy a predicate."""

    belongs: Callable[[Any], bool]
    handler: Handler
    broad: bool


# The tables are keyed by `id`, since not every callable is hashable. They keep the callables so that no id is reused.
_BY_IDENTITY: dict[int, tuple[Any, Handler]] = {}
_FAMILIES: list[_Family] = []
_SUBSTITUTES: dict[int, Any] = {}  # the function that a user wants recorded in place of each callable
_SUBSTITUTED: dict[int, Any] = {}  # those callables themselves


class _ActiveSubstitutes(threading.local):
    """The ids of the callables whose substitutes this thread is running. A substitute may call its original."""

    ids: frozenset[int] = frozenset()


_active = _ActiveSubstitutes()


def lookaside(*functions: Any) -> Callable[[H], H]:
    """Return a decorator that registers a handler for each of `functions`."""

    def register(handler: H) -> H:
        _BY_IDENTITY.update({id(fn): (fn, handler) for fn in functions})
        return handler

    return register


def methods(classes: Any, names: str) -> list[Any]:
    """Return the attributes with these space-separated names that a class, or each of a tuple, defines itself."""
    classes = classes if isinstance(classes, tuple) else (classes,)
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def family(belongs: Callable[[Any], bool], *, broad: bool = False) -> Callable[[H], H]:
    """Return a decorator that registers a handler for every callable for which `belongs` is true.

    A family serves callables that are too many to list, or whose module may never be imported. Modules register in no
    particular order, so two families may overlap only if exactly one is `broad`, and the other then wins.
    """

    def register(handler: H) -> H:
        _FAMILIES.append(_Family(belongs, handler, broad))
        _FAMILIES.sort(key=lambda each: each.broad)
        return handler

    return register


def substitute(fn: Any, replacement: Any) -> None:
    """Register a user's function to be recorded in place of `fn`."""
    _SUBSTITUTED[id(fn)], _SUBSTITUTES[id(fn)] = fn, replacement


def _call_substitute(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The table is read through `rec.sources`, so that guards cover the replacement and all that it closes over.
    rec.sources.guard_identity(fn)
    rec.sources.guard_identity(_SUBSTITUTES, "lookasides")
    replacement = rec.sources.entry(_SUBSTITUTES, id(fn))
    outer, _active.ids = _active.ids, _active.ids | {id(fn)}
    try:
        return rec.call(replacement, *args, **kwargs)
    finally:
        _active.ids = outer


def find(fn: Any) -> Handler | None:
    """Return the handler for calls of `fn`, or None if it has no lookaside."""
    if id(fn) in _SUBSTITUTES and id(fn) not in _active.ids:
        return _call_substitute
    if entry := _BY_IDENTITY.get(id(fn)):
        return entry[1]
    return next((each.handler for each in _FAMILIES if each.belongs(fn)), None)
