"""Allocates the results of C++ kernels. Large ones come from the pool in `memory.cpp`, which reuses freed blocks."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path

import torch

from jitcore._torch.memory import empty_strided_cpu
from jitcore.executors.cpp import toolchain
from jitcore.ir import layout
from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy
from jitcore.logs import log

_LARGE = 4 << 20  # bytes; malloc reuses smaller blocks well by itself
_CPU = torch.device("cpu")


@cache
def _allocator() -> int | None:
    """Build the pool and return the address of its `c10::Allocator`, or None if it cannot be built."""
    home = Path(torch.__file__).parent
    source = f"// For torch {torch.__version__}\n{Path(__file__).with_suffix('.cpp').read_text()}"
    try:
        flags = ("-std=c++20", "-O1", "-fexceptions", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10")
        create = toolchain.find().library(source, flags).allocator
    except (toolchain.Unavailable, toolchain.CompileError, OSError) as error:
        log.debug("large results take their memory from torch: %s", error)
        return None
    create.restype = ctypes.c_void_p
    return create()


def is_large(tensor: Proxy) -> bool:
    """Return whether a tensor, at its recorded sizes, is large enough to come from the pool."""
    return hint(layout.span(*tensor.layout)) * tensor.dtype.itemsize >= _LARGE


def pooled(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialised CPU tensor, from the pool if it is large and from torch if it is not."""
    size = layout.span(shape, strides) * dtype.itemsize
    if size < _LARGE or not (address := _allocator()):
        return empty_strided_cpu(shape, strides, dtype)
    storage = torch.UntypedStorage(size, allocator=address)
    # `set_` bumps the tensor's version. Its `data` has the version 0, as a new tensor should.
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides).data
