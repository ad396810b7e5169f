"""Lookasides for the state of the Python process: the exception being handled, the recursion limit and imports."""

from __future__ import annotations

import builtins
import sys
from importlib.util import resolve_name
from typing import Any

from jitcore.frontend import kinds, process_state
from jitcore.frontend.lookasides import data
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.interpreter.stack import recursion_limit

_NO_GLOBALS: dict[str, Any] = {}  # `__import__` treats these as it treats an omitted argument, and None differently


@lookaside(sys.exception, sys.exc_info)
def _current_exception(rec: PythonContext, fn: Any, /) -> Any:
    """Return the exception that is being handled, and guard it if it is the caller's."""
    process_state.depend_on_handled(rec, error := sys.exception())
    if error is not None and fn is sys.exc_info:
        rec.sources.attribute(error, "__traceback__")
    return fn()


@lookaside(sys._getframe, breakpoint)
def _inspect_stack(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give up on a program that looks at its own frames, since those of the interpreter are not real."""
    rec.abandon(f"it calls {kinds.describe(fn)}, which needs the real frames of the program")
    return rec.native(fn, *args, **kwargs)


@lookaside(sys.getrecursionlimit)
def _recursion_limit(rec: PythonContext, fn: Any, /) -> int:
    """Return and guard the program's recursion limit, which is lower than the one in force during a recording."""
    return rec.sources.read_call(recursion_limit)


def import_failure(name: str, wanted: tuple[str, ...]) -> str | None:
    """Try an import, and return the `repr` of its error, or None if it succeeds. The prologue calls this."""
    try:
        __import__(name, fromlist=wanted)
    except Exception as error:
        return repr(error)
    return None


@lookaside(builtins.__import__)
def _import(
    rec: PythonContext,
    fn: Any,
    /,
    name: str,
    globals: Any = _NO_GLOBALS,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """Import a module and guard its entry in `sys.modules`. Eager too loads it only once, so no effect is logged."""
    if not kinds.is_a(name, str) or not data.specialize(rec, (name, fromlist, level)):
        return rec.fall_back("it passes objects to __import__", fn, name, globals, locals, fromlist, level)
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
