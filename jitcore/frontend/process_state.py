"""State of the Python process that a call can depend on without naming it."""

from __future__ import annotations

import builtins
import sys
import warnings
from collections.abc import Callable
from importlib.util import resolve_name
from typing import TYPE_CHECKING, Any

from jitcore.frontend.lookasides.registry import lookaside
from jitcore.interpreter.stack import recursion_limit

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder


def raising_filters() -> str:
    """The warning filters, if any of them makes an error."""
    return repr(warnings.filters) if any(action == "error" for action, *_ in warnings.filters) else ""


_READERS: dict[Callable[[], Any], str] = {
    sys.exception: "the caller's exception",
    raising_filters: "the filter that makes warnings errors",
}


def sample() -> dict[Callable[[], Any], Any]:
    """Taken before the call, which may change any of it."""
    return {read: read() for read in _READERS}


def depend_on(rec: Recorder, read: Callable[[], Any]) -> None:
    if read in rec.surroundings:
        rec.sources.track(rec.surroundings.pop(read), f"{rec.sources.script.constant(read)}()", None, _READERS[read])


def depend_on_handled(rec: Recorder, error: BaseException | None) -> None:
    """`error` was found as the current exception or as a context, so it may be the one that the caller is handling."""
    if error is rec.surroundings.get(sys.exception):
        depend_on(rec, sys.exception)


@lookaside(sys.exception, sys.exc_info)
def _handled(rec: Recorder, fn: Any, /) -> Any:
    depend_on_handled(rec, error := sys.exception())
    if error is not None and fn is sys.exc_info:
        rec.sources.attribute(error, "__traceback__")
    return fn()


@lookaside(sys.getrecursionlimit)
def _recursion_limit(rec: Recorder, fn: Any, /) -> int:
    return rec.sources.read_call(recursion_limit)


def import_failure(name: str, wanted: tuple[str, ...]) -> str | None:
    try:
        __import__(name, fromlist=wanted)
    except Exception as error:
        return repr(error)
    return None


@lookaside(builtins.__import__)
def _import(
    rec: Recorder, fn: Any, /, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """Loading a module happens once in eager too, so there is nothing to replay."""
    rec.builder.specialize(name)
    package = globals.get("__package__") if level and globals else None
    absolute = resolve_name("." * level + name, package) if package else name
    try:
        module = fn(name, globals, locals, fromlist, level)
    except Exception as error:  # eager tries again on every call
        script = rec.sources.script
        attempt = f"{script.constant(import_failure)}({absolute!r}, {tuple(fromlist or ())!r})"
        rec.sources.guard(f"{attempt} != {script.constant(repr(error))}", f"importing {absolute} fails", attempt)
        raise
    for key in (absolute, absolute if fromlist else absolute.partition(".")[0]):
        rec.read_variable(sys.modules, key)
    return module
