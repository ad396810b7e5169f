"""Reads and sets CUDA's current device, capture status and generators."""

from __future__ import annotations

from types import (
    BuiltinFunctionType,
    FunctionType,
)
from typing import Any

import torch

C: Any = torch._C

initialise_cuda = torch.cuda._lazy_init

CudaStreamBase: type = C._CudaStreamBase
CudaEventBase: type = C._CudaEventBase
_DEVICE_SETTERS = (
    "_cuda_setDevice",
    "_accelerator_setDeviceIndex",
    "_accelerator_exchangeDevice",
    "_accelerator_maybeExchangeDevice",
)


def is_capturing() -> bool:
    """Return whether a CUDA graph is being captured on the current stream. It never initialises CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def sharing_state(generator: torch.Generator) -> torch.Generator:
    """Return a second handle on a CUDA generator's seed and offset, through which they can be set unnoticed.

    Setting them on the generator itself tells the next cuDNN RNN to draw a new seed for its dropout.
    """
    return generator.graphsafe_get_state()


def sets_device(fn: Any) -> bool:
    """Return whether this is one of the functions that take an index and make that device the current one."""
    if fn is torch.cuda._exchange_device or fn is torch.cuda._maybe_exchange_device:
        return True
    name = fn.__name__ if type(fn) in (FunctionType, BuiltinFunctionType) else ""
    return name in _DEVICE_SETTERS and fn is getattr(C, name, None)
