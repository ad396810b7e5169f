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
    memory_budget: float | None = None
    max_recordings: int = 64
    background: bool = False


def parse(given: dict[str, Any], check_executors: Callable[[Any], tuple[Any, ...]]) -> Options:
    """Return the options for these keywords, or raise an error that says what is wrong with them."""
    valid = [field.name for field in fields(Options)]
    for name, value in given.items():
        if name not in valid:
            raise TypeError(f"unknown option {name!r}; the valid ones are {', '.join(valid)}")
        if name in ("executors", "passes", "memory_budget", "max_recordings") or (name == "dynamic" and value is None):
            continue
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if (budget := given.get("memory_budget")) is not None:
        if isinstance(budget, bool) or not isinstance(budget, (int, float)):
            raise TypeError(f"memory_budget must be a number or None, not {budget!r}")
        if not 0 < budget <= 1:
            raise ValueError(f"memory_budget is a share of what would be saved, above 0 and at most 1, not {budget!r}")
    if type(limit := given.get("max_recordings", 1)) is not int:
        raise TypeError(f"max_recordings must be an int, not {limit!r}")
    if limit < 1:
        raise ValueError(f"max_recordings must be at least 1, not {limit}")
    passes, names = given.get("passes", ()), given.get("executors")
    if not isinstance(passes, Sequence) or not all(map(callable, passes)):
        raise TypeError(f"passes must be a list of functions from trace to trace, not {passes!r}")
    return replace(Options(**given), passes=tuple(passes), executors=names if names is None else check_executors(names))
