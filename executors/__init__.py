"""What runs a trace. Fusing executors turn kernel descriptions into code; torch runs everything else."""

from __future__ import annotations

from collections.abc import Sequence

from jitcore.executors.protocol import Executor
from jitcore.executors.torch_eager import TorchExecutor
from jitcore.executors.triton import TritonExecutor

EXECUTORS: dict[str, Executor] = {executor.name: executor for executor in (TritonExecutor(), TorchExecutor())}


def validate(names: Sequence[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise TypeError(f"executors must be a list of names, such as ['triton'], not {names!r}")
    for name in names:
        if not isinstance(name, str) or name not in EXECUTORS:
            raise ValueError(f"unknown executor {name!r}; the valid ones are {', '.join(map(repr, EXECUTORS))}")
    return tuple(names)
