"""C accelerators of the standard library are recorded as the Python code that they replace."""

from __future__ import annotations

import bisect
import builtins
import functools
import heapq
import sys
from types import BuiltinFunctionType
from typing import TYPE_CHECKING, Any

from jitcore.frontend.lookasides.registry import lookaside

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder


@functools.cache
def _unaccelerated(name: str) -> dict[str, Any]:
    """The namespace that a module would have if its C part were missing."""

    def load(wanted: str, *args: Any) -> Any:
        if wanted == f"_{name}":
            raise ImportError(wanted)
        return __import__(wanted, *args)

    namespace = {"__name__": name, "__builtins__": vars(builtins) | {"__import__": load}}
    loader: Any = sys.modules[name].__loader__
    exec(loader.get_code(name), namespace)
    return namespace


_ACCELERATED = [fn for module in (heapq, bisect) for fn in vars(module).values() if type(fn) is BuiltinFunctionType]


@lookaside(functools.cmp_to_key, *_ACCELERATED)
def _as_python(rec: Recorder, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    twin = _unaccelerated(fn.__module__.removeprefix("_"))[fn.__name__]
    return rec.enter(twin, *args, **kwargs)
