"""The table of lookasides: what the recorder does in place of a call that it must not interpret or run blind."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

# Called as handler(recorder, fn, *args, **kwargs).
Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

_BY_IDENTITY: dict[int, tuple[Any, Handler]] = {}
_FAMILIES: list[tuple[Callable[[Any], bool], Handler]] = []
# What users record in place of a function, by its id; and those functions, kept so that their ids stay theirs.
_SUBSTITUTES: dict[int, Any] = {}
_SUBSTITUTED: dict[int, Any] = {}


class _Running(threading.local):
    """The functions whose substitutes this thread is inside."""

    ids: frozenset[int] = frozenset()


_running = _Running()


def lookaside(*functions: Any) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _BY_IDENTITY.update({id(fn): (fn, handler) for fn in functions})
        return handler

    return register


def methods(classes: Any, names: str) -> list[Any]:
    """The named attributes of those classes that define them."""
    classes = classes if isinstance(classes, tuple) else (classes,)
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


def family(belongs: Callable[[Any], bool]) -> Callable[[H], H]:
    """Register a handler for callables too many to list. A lookaside by identity wins over it."""

    def register(handler: H) -> H:
        _FAMILIES.append((belongs, handler))
        return handler

    return register


def substitute(fn: Any, replacement: Any) -> None:
    """A user's lookaside, which wins over all others."""
    _SUBSTITUTED[id(fn)], _SUBSTITUTES[id(fn)] = fn, replacement


def _call_substitute(rec: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Read through the shadows, so that guards cover the callee, the replacement and all that it closes over.
    rec.sources.guard_identity(fn)
    rec.sources.guard_identity(_SUBSTITUTES, "lookasides")
    replacement = rec.sources.entry(_SUBSTITUTES, id(fn))
    outer, _running.ids = _running.ids, _running.ids | {id(fn)}
    try:
        return rec.call(replacement, *args, **kwargs)
    finally:
        _running.ids = outer


def find(fn: Any) -> Handler | None:
    if id(fn) in _SUBSTITUTES and id(fn) not in _running.ids:
        return _call_substitute
    if entry := _BY_IDENTITY.get(id(fn)):
        return entry[1]
    return next((handler for belongs, handler in _FAMILIES if belongs(fn)), None)
