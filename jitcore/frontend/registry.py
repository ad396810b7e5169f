"""The table of lookasides: what the recorder does in place of a call that it must not interpret or run blind."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

# Called as handler(recorder, fn, *args, **kwargs).
Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

_BY_IDENTITY: dict[int, tuple[Any, Handler]] = {}
_FAMILIES: list[tuple[Callable[[Any], bool], Handler]] = []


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


def find(fn: Any) -> Handler | None:
    if entry := _BY_IDENTITY.get(id(fn)):
        return entry[1]
    return next((handler for belongs, handler in _FAMILIES if belongs(fn)), None)
