"""Lookasides that interpret a polyfill: the standard library's own Python version of a C function.

These functions compare the program's objects or call its callbacks, which has to be recorded.
"""

from __future__ import annotations

import bisect
import builtins
import functools
import heapq
import sys
from types import BuiltinFunctionType
from typing import Any

from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside


@functools.cache
def _unaccelerated(name: str) -> dict[str, Any]:
    """Run the named module again with its C accelerator hidden, and return its namespace."""

    def load(wanted: str, *args: Any) -> Any:
        if wanted == f"_{name}":
            raise ImportError(wanted)
        return __import__(wanted, *args)

    namespace = {"__name__": name, "__builtins__": vars(builtins) | {"__import__": load}}
    loader: Any = sys.modules[name].__loader__
    exec(loader.get_code(name), namespace)
    return namespace


_ACCELERATED = [fn for module in (heapq, bisect) for fn in vars(module).values() if type(fn) is BuiltinFunctionType]


def _has_plain_arguments(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Return whether a call gives what the C function would check or convert in the form that both versions take."""
    if fn.__module__ == "_heapq":  # the C functions bypass the methods of a subclass
        return type(args[0]) is list
    given = {"lo": 0, "hi": None, **dict(zip(("lo", "hi"), args[2:])), **kwargs}
    bounds = (given["lo"], 0 if given["hi"] is None else given["hi"])
    return all(type(bound) is int and bound >= 0 for bound in bounds)


@lookaside(functools.cmp_to_key, *_ACCELERATED)
def _call_polyfill(rec: PythonContext, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _has_plain_arguments(fn, args, kwargs):
        return rec.fall_back(f"it passes unusual arguments to {fn.__name__}", fn, *args, **kwargs)
    polyfill = _unaccelerated(fn.__module__.removeprefix("_"))[fn.__name__]
    return rec.enter(polyfill, *args, **kwargs)
