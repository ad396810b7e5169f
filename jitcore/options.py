"""The keywords of `jit`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from jitcore import executors
from jitcore.executors.protocol import Executor
from jitcore.ir.trace import Trace

Pass = Callable[[Trace], Trace]


@dataclass(frozen=True)
class Options:
    executors: tuple[str | Executor, ...] | None = None
    strict: bool = False
    dynamic: bool | None = None
    fast_random: bool = False
    cuda_graphs: bool = False
    passes: tuple[Pass, ...] = ()


def parse(given: dict[str, Any]) -> Options:
    valid = [field.name for field in fields(Options)]
    for name, value in given.items():
        if name not in valid:
            raise TypeError(f"unknown option {name!r}; the valid ones are {', '.join(valid)}")
        if name not in ("executors", "passes") and not (
            isinstance(value, bool) or (name == "dynamic" and value is None)
        ):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    passes, names = given.get("passes", ()), given.get("executors")
    if not isinstance(passes, Sequence) or not all(map(callable, passes)):
        raise TypeError(f"passes must be a list of functions from trace to trace, not {passes!r}")
    return replace(
        Options(**given), passes=tuple(passes), executors=names if names is None else executors.validate(names)
    )
