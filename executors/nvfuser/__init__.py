"""The nvFuser executor, which translates a kernel's region of primitives into a FusionDefinition.

A Kernel enters, and an `NvFuserProgram` leaves unless nvFuser cannot express the region. nvFuser schedules its own
kernels, so the subkernels are not used. Start reading at `translation.py`, which writes source into a `Definition` with
the help of `arithmetic.py`, `movement.py` and `memory.py`. `program.py` builds and runs that source. The nvFuser
library is imported only when a definition is built.
"""

from __future__ import annotations

import importlib.util
from functools import cache

import torch

from jitcore.executors.nvfuser.definition import Unsupported
from jitcore.executors.nvfuser.program import NvFuserProgram
from jitcore.executors.nvfuser.translation import scalars_of
from jitcore.executors.protocol import Executor, Program
from jitcore.ir.sizes import Symbol
from jitcore.ir.trace import Trace
from jitcore.kernel.description import Kernel

_INSTALL = "pip install --pre torch==2.10.0 nvfuser-cu128-torch210, with Python 3.12"


@cache
def _installed() -> bool:
    return importlib.util.find_spec("nvfuser_direct") is not None


class NvFuserExecutor(Executor):
    """The executor for CUDA tensors that is tried after Triton, if nvFuser is installed."""

    name = "nvfuser"
    program = NvFuserProgram

    def is_default(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.version.hip is None and _installed()

    def obstacle(self, device: torch.device, *, planning: bool) -> str | None:
        if not _installed():
            return f"nvFuser is not installed ({_INSTALL})"
        usable = device.type == "cuda" or (planning and device.type in ("cpu", "meta"))
        return None if usable else f"nvFuser does not run {device.type} tensors"

    def run_time_symbols(self, region: Trace) -> list[Symbol]:
        return scalars_of(region)

    def translate(self, kernel: Kernel) -> Program | None:
        try:
            return self.program(kernel)
        except Unsupported:
            return None
