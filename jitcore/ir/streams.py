"""The ops by which a trace switches CUDA streams and devices, or orders the work on them."""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch


def switch(fn: Any, /, *args: Any) -> Any:
    """Make a call that may change the current stream or device."""
    return fn(*args)


def order(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on streams or events, such as a wait, that leaves the current stream as it is."""
    return fn(*args, **kwargs)


def record_use(*tensors: torch.Tensor) -> None:
    """Keep the allocator from reusing the memory of these tensors before the current stream is done with them.

    A trace frees a tensor after its last use, and not after the wait that the program held it for.
    """
    for tensor in tensors:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Position:
    """The current device, and the current stream of each device, as they were when this was made."""

    def __init__(self) -> None:
        self.device = torch.cuda.current_device()
        self.streams = [torch.cuda.current_stream(index) for index in range(torch.cuda.device_count())]

    def restore(self) -> None:
        """Go back after a run that ended half way, and so made neither its switches back nor its waits."""
        for index, stream in enumerate(self.streams):
            if (left := torch.cuda.current_stream(index)) != stream:
                torch.cuda.set_stream(stream)
                if not _torch.is_capturing():
                    left.synchronize()
        torch.cuda.set_device(self.device)
