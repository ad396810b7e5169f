"""The list of built-in executors, and the lookup of an executor by name."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from jitcore.executors.cpp import CppExecutor
from jitcore.executors.nvfuser import NvFuserExecutor
from jitcore.executors.protocol import Executor
from jitcore.executors.torch_eager import TorchExecutor
from jitcore.executors.triton import TritonExecutor

# The built-in executors, in the order in which they are tried when the user names none.
EXECUTORS: dict[str, Executor] = {
    e.name: e for e in (TritonExecutor(), NvFuserExecutor(), CppExecutor(), TorchExecutor())
}
ENTRY_POINTS = "jitcore.executors"
_installed: dict[str, Executor] = {}


def names() -> list[str]:
    """Return the names of the built-in executors, and then of those that packages have installed."""
    return list(dict.fromkeys([*EXECUTORS, *sorted(metadata.entry_points(group=ENTRY_POINTS).names)]))


def _load(name: str) -> Executor:
    """Import the executor that a package has installed under this name. No other entry point is imported."""
    points = metadata.entry_points(group=ENTRY_POINTS)
    if name not in points.names:
        valid = ", ".join(map(repr, names()))
        raise ValueError(f"unknown executor {name!r}; the valid ones are {valid}")
    point = points[name]
    try:
        found = point.load()
        found = found() if callable(found) and not isinstance(found, Executor) else found
    except Exception as error:
        raise ImportError(f"the executor {name!r} cannot be loaded from {point.value}: {error!r}") from error
    if not isinstance(found, Executor):
        raise TypeError(f"the entry point {name} = {point.value} must give a jitcore.Executor, not {found!r}")
    return found


def resolve(given: Any) -> Executor:
    """Return the Executor that `given` names, or `given` itself if it is one."""
    if isinstance(given, str):
        if given not in EXECUTORS and given not in _installed:
            _installed[given] = _load(given)
        given = EXECUTORS.get(given) or _installed[given]
    if not isinstance(given, Executor):
        hint = f"; did you mean {given.__name__}()?" if isinstance(given, type) and issubclass(given, Executor) else ""
        raise TypeError(f"an executor is a name or an instance of jitcore.Executor, not {given!r}{hint}")
    if not given.name:  # a subclass that has not called `__init__`
        given.name = type(given).__name__
    return given


def validate(given: Sequence[str | Executor]) -> tuple[str | Executor, ...]:
    """Return the `executors` option as a tuple, or raise an error that says what is wrong with it."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(f"executors must be a list of names or Executors, such as ['triton'], not {given!r}")
    for executor in map(resolve, given):
        if not executor.claims and not executor.translates:
            raise ValueError(f"the executor {executor.name} would run nothing: call its claim, or define translate")
    return tuple(given)
