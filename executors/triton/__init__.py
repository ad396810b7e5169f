"""The Triton executor. Triton itself is imported only when a kernel is built or run."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection
from functools import cache

import torch

from jitcore.executors.protocol import Executor, Program
from jitcore.executors.triton.standalone import ReproducibleProgram
from jitcore.executors.triton.variant import interpreting
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Trace
from jitcore.kernel.description import Kernel


@cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class TritonExecutor(Executor):
    name = "triton"

    def is_default(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.version.hip is None and _installed()

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        if not _installed():
            return "Triton is not installed (pip install triton)"
        if device.type == "cuda" or (planning and device.type in ("cpu", "meta")):
            return None
        if device.type != "cpu":
            return f"Triton does not run {device.type} tensors"
        return (
            None
            if interpreting()
            else "Triton runs CPU tensors only if TRITON_INTERPRET=1 is set before it is imported"
        )

    def run_time_symbols(self, region: Trace) -> Collection[Symbol]:
        return region.symbols

    def translate(self, kernel: Kernel) -> Program:
        return ReproducibleProgram(kernel)
