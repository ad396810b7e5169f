"""The keyword options of `jit`, and their validation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Options:
    """The options of one compiled function. docs/api.md describes each of them."""

    executors: tuple[Any, ...] | None = None  # each is a name or an Executor; None means the default ones
    strict: bool = False
    dynamic: bool | None = None
    fast_random: bool = False
    cuda_graphs: bool = False
    passes: tuple[Callable[[Any], Any], ...] = ()  # functions from Trace to Trace


def parse(given: dict[str, Any], check_executors: Callable[[Any], tuple[Any, ...]]) -> Options:
    """Return the options for these keywords, or raise an error that says what is wrong with them."""
    valid = [field.name for field in fields(Options)]
    for name, value in given.items():
        if name not in valid:
            raise TypeError(f"unknown option {name!r}; the valid ones are {', '.join(valid)}")
        if name in ("executors", "passes") or (name == "dynamic" and value is None):
            continue
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    passes, names = given.get("passes", ()), given.get("executors")
    if not isinstance(passes, Sequence) or not all(map(callable, passes)):
        raise TypeError(f"passes must be a list of functions from trace to trace, not {passes!r}")
    return replace(Options(**given), passes=tuple(passes), executors=names if names is None else check_executors(names))
