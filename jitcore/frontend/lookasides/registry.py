"""The table that maps a callable to its lookaside.

`find` prefers a user's substitute, then a lookaside that was registered for that very callable, then a family, and
last a broad family. A handler is entered only with arguments that the real callable accepts.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, TypeVar

from jitcore.frontend import kinds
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
# Whether a C function's signature, given as text, accepts a number of positional arguments and some keywords.
_ACCEPTED: dict[tuple[Any, ...], bool] = {}


def _accepts(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call suits `fn`, as far as a function that is written in C says what it takes."""
    kind = type(fn)
    if kind in kinds.C_INSTANCE_METHODS:
        if not (args and kinds.is_a(args[0], fn.__objclass__)):
            return False
    elif kind not in kinds.C_BOUND:
        return True
    if (text := fn.__text_signature__) is None:
        return True
    if (key := (kind, text, len(args), *kwargs)) not in _ACCEPTED:
        try:
            inspect.signature(fn).bind(*args, **kwargs)
            _ACCEPTED[key] = True
        except (TypeError, ValueError) as error:  # the latter says that `inspect` cannot read the text
            _ACCEPTED[key] = type(error) is ValueError
    return _ACCEPTED[key]


def refuse(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call whose arguments `fn` should refuse with a TypeError. Stop the recording if it does anything else."""
    is_refused = False
    try:
        return rec.native(fn, *args, **kwargs)
    except TypeError:
        is_refused = True
        raise
    finally:
        if not is_refused:
            rec.stop(f"it passes unusual arguments to {kinds.describe(fn)}")


@functools.cache
def _checked(handler: Handler) -> Handler:
    """Wrap a handler, so that the real callable gets the arguments that do not fit its signature or the handler's."""

    @functools.wraps(handler)
    def check(rec: TensorContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _accepts(fn, args, kwargs):
            try:
                return handler(rec, fn, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ is None or error.__traceback__.tb_next:  # the handler was entered
                    raise
        return refuse(rec, fn, *args, **kwargs)

    return check


def lookaside(*functions: Any) -> Callable[[H], H]:
    """Return a decorator that registers a handler for each of `functions`."""

    def register(handler: H) -> H:
        _BY_IDENTITY.update({id(fn): (fn, _checked(handler)) for fn in functions})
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
        _FAMILIES.append(_Family(belongs, _checked(handler), broad))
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


def find(fn: Any, memo_of: Callable[[Any], dict[Any, Any] | None] | None = None) -> Handler | None:
    """Return the handler for calls of `fn`, or None if it has no lookaside.

    Asking each family takes a while, so the answer is kept in `memo_of(fn)`, a dict that belongs to `fn`.
    """
    if id(fn) in _SUBSTITUTES and id(fn) not in _active.ids:
        return _call_substitute
    if entry := _BY_IDENTITY.get(id(fn)):
        return entry[1]
    if type(fn) in kinds.C_INSTANCE_METHODS:
        return _family_of_method(fn)
    if memo_of is None or (memo := memo_of(fn)) is None:
        return _family_of(fn)
    return memo["family"] if "family" in memo else memo.setdefault("family", _family_of(fn))


def _family_of(fn: Any) -> Handler | None:
    return next((each.handler for each in _FAMILIES if each.belongs(fn)), None)


_family_of_method = functools.cache(_family_of)  # each read of an attribute calls one, and none ever changes
