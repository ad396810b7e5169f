"""The Triton executor, which turns a kernel description into Triton source and launches it on an NVIDIA GPU.

A Kernel enters and a `TritonProgram` leaves. Start reading at `program.py`. `schedule.py` and `product_schedule.py`
choose block sizes, and `emitter.py` writes the source with the help of `traversal.py`, `writer.py`, `reductions.py`,
`operations.py` and `helpers.py`. `variant.py` specializes that source to its arguments, `binaries.py` compiles it and
`launching.py` launches it.

In this package a "program" in lower case is Triton's word for one block of a launch's grid. Triton itself is imported
only when a kernel is built or run.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Collection
from functools import cache

import torch

from jitcore.executors.protocol import Executor, Program
from jitcore.executors.triton.attention.program import AttentionProgram
from jitcore.executors.triton.program import TritonProgram
from jitcore.executors.triton.variant import interpreting
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Node, Trace
from jitcore.kernel.attention import AttentionKernel
from jitcore.kernel.description import Kernel


@cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


class TritonExecutor(Executor):
    """The default executor for CUDA tensors. In Triton's interpreter it can also run CPU tensors."""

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
        if not interpreting():
            return "Triton runs CPU tensors only if TRITON_INTERPRET=1 is set before it is imported"
        return None

    def run_time_symbols(self, region: Trace) -> Collection[Symbol]:
        return region.symbols

    def _fuses_product(self, node: Node, has_computed_weights: bool) -> bool:
        return True

    def translate(self, kernel: Kernel) -> Program:
        return AttentionProgram(kernel) if isinstance(kernel, AttentionKernel) else TritonProgram(kernel)
