"""Wraps CUDA's initialisation, device switches, capture status and generators."""

from __future__ import annotations

from types import BuiltinFunctionType, FunctionType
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
    """Return whether a CUDA graph is being captured on the current stream, without initialising CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_alias(generator: torch.Generator) -> torch.Generator:
    """Return a second generator that shares the seed and offset of a CUDA generator.

    Set them through the second one. Setting them on the original would make the next cuDNN RNN reseed its dropout.
    """
    return generator.graphsafe_get_state()


def dropout_mask(x: torch.Tensor, kept: float, generator: torch.Generator) -> torch.Tensor:
    """Return the mask of CUDA's dropout. `native_dropout` runs the same kernel, but takes no generator."""
    return torch.ops.aten._fused_dropout(x, kept, generator)[1]


def sets_device(fn: Any) -> bool:
    """Return whether `fn` is one of the functions that take an index and make that device the current one."""
    if fn is torch.cuda._exchange_device or fn is torch.cuda._maybe_exchange_device:
        return True
    name = fn.__name__ if type(fn) in (FunctionType, BuiltinFunctionType) else ""
    return name in _DEVICE_SETTERS and fn is getattr(C, name, None)
