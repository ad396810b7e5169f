"""The ops by which a trace switches CUDA streams and devices, or orders the work on them."""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import wrapping


def switch(fn: Any, /, *args: Any) -> Any:
    """Make a call that may change the current stream or device."""
    return fn(*args)


def order(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on streams or events, such as a wait, that leaves the current stream as it is."""
    return fn(*args, **kwargs)


def record_use(*tensors: torch.Tensor) -> None:
    """Keep the allocator from reusing the memory of these tensors before the current stream is done with them.

    The program may have kept a tensor alive until it had waited for the stream, but a trace frees the tensor straight
    after its last use.
    """
    for part in (part for tensor in tensors for part in wrapping.plain_tensors(tensor) if part.device.type == "cuda"):
        part.record_stream(torch.cuda.current_stream(part.device))


class Position:
    """A snapshot of the current device and of the current stream of each device."""

    def __init__(self) -> None:
        self.device = torch.cuda.current_device()
        self.streams = [torch.cuda.current_stream(index) for index in range(torch.cuda.device_count())]

    def restore(self) -> None:
        """Return to the saved device and streams, and wait for the work on each stream that is being left.

        This is for a run that stopped half way, and so never reached the program's own switches and waits.
        """
        for index, stream in enumerate(self.streams):
            if (abandoned := torch.cuda.current_stream(index)) != stream:
                torch.cuda.set_stream(stream)
                if not _torch.is_capturing():
                    abandoned.synchronize()
        torch.cuda.set_device(self.device)
