"""Memory for the results of C++ kernels. Large ones come from the allocator in `memory.cpp`."""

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
    """The address of a `c10::Allocator`, or None if it cannot be built."""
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
    return hint(layout.span(*tensor.layout)) * tensor.dtype.itemsize >= _LARGE


def pooled(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size = layout.span(shape, strides) * dtype.itemsize
    if size < _LARGE or not (address := _allocator()):
        return empty_strided_cpu(shape, strides, dtype)
    storage = torch.UntypedStorage(size, allocator=address)
    # Unlike the tensor that `set_` wrote, its `data` is at version 0.
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides).data
