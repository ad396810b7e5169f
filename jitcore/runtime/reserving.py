"""Decides whether a call may reserve eager's random numbers for its kernels, or has to leave the drawing to torch.

Both ways give the same numbers. Python can only read a generator's offset and then set it, which fails during the
capture of a CUDA graph, and could lose a draw that another thread makes in between.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from jitcore import _torch
from jitcore._process import extra_threads
from jitcore._torch import cuda
from jitcore.compiler.compilation import Compilation
from jitcore.ir import prims, traits
from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy
from jitcore.kernel.eager_draws import VECTOR_BYTES

# The threads that these modules start only move data, keep time or talk to other processes.
_HOUSEKEEPING = (
    "torch.utils.data.", "multiprocessing.queues.", "concurrent.futures.process.", "tqdm.",
    "ipykernel.", "IPython.", "tensorboard.", "tensorboardX.", "wandb.", "sentry_sdk.", "pytest_timeout.",
)  # fmt: skip


def _may_draw(thread: threading.Thread) -> bool:
    """Return whether a thread may run the program's own code."""
    # Autograd's threads have the name "Dummy", and work only for another thread, which waits for them.
    module = getattr(getattr(thread, "_target", None) or thread.run, "__module__", None)
    return not (thread.name.startswith(("jitcore-build", "Dummy-")) or f"{module}.".startswith(_HOUSEKEEPING))


def obstacle(devices: Iterable[torch.device]) -> str | None:
    """Return why this thread cannot reserve numbers on these devices now, or None if it can."""
    # A capture is warmed up on a side stream, and that has to compile the kernels which the capture will launch.
    if _torch.is_capturing() or any(device.type == "cuda" and cuda.current_stream(device.index) for device in devices):
        return "it runs on a side stream, as for the capture of a CUDA graph"
    if extra_threads():
        current = threading.current_thread()
        if other := next((t for t in threading.enumerate() if t is not current and _may_draw(t)), None):
            return f"the thread {other.name} may draw at the same time"
    return None


class Reservations:
    """What the kernels of one compilation rely on when they draw eager's numbers. It is false if none of them does."""

    def __init__(self, compilation: Compilation) -> None:
        reserving = (node for node in compilation.executed.nodes if node.op in (prims.RESERVE, prims.DEVICE_RESERVE))
        self._devices = {node.args[0] for node in reserving}
        lowered = (node for compiled in compilation.fragments for node in compiled.fragment.forward.nodes)
        dropped = {node.args[0].storage for node in lowered if traits.name(node) == "native_dropout"}
        # The position of each input that a dropout reads, and how far the kernel takes it to be from a whole vector.
        self._misalignments = [
            (position, hint(value.offset) * value.dtype.itemsize % VECTOR_BYTES)
            for position, value in enumerate(compilation.source.inputs)
            if isinstance(value, Proxy) and value.storage in dropped
        ]

    def __bool__(self) -> bool:
        return bool(self._devices)

    def obstacle(self, inputs: Sequence[Any]) -> str | None:
        """Return why a call with these inputs cannot use the compilation, or None if it can."""
        if any(inputs[position].data_ptr() % VECTOR_BYTES != expected for position, expected in self._misalignments):
            return "the operand of a dropout has another alignment"
        return obstacle(self._devices)
