"""Torch's global switches, grouped by what they decide."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any

import torch
from torch.nn.attention import current_flash_attention_impl

C: Any = torch._C


def _getters(*names: str) -> tuple[Callable[[], Any], ...]:
    """Return those of the named functions that this version and build of torch has."""
    return tuple(getattr(C, name) for name in names if hasattr(C, name))


# The old TF32 getters raise once both APIs were used. These give what kernels go by, whichever API set it.
_KERNEL_GETTERS = (
    *(partial(C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv", "rnn")),
    *_getters(
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_accumulation",
        "_get_sm_carveout_experimental",
        "_get_cudnn_enabled",
        "_get_cudnn_benchmark",
        "_cuda_get_cudnn_benchmark_limit",
        "_get_cudnn_deterministic",
        "_get_cudnn_depthwise_kernel",
        "_get_deterministic_algorithms",
        "_get_deterministic_algorithms_warn_only",
        "_get_deterministic_fill_uninitialized_memory",
    ),
    *(_getters("_get_miopen_immediate", "_get_rocm_fa_preferred_backend") if torch.version.hip else ()),
    current_flash_attention_impl,
)


def kernel_settings() -> tuple[Any, ...]:
    """Return the switches that a GPU's library kernels read when they run, which a CUDA graph bakes in."""
    # Comparing two of pybind11's enums costs more than taking their numbers.
    libraries = C._get_blas_preferred_backend().__index__(), C._get_linalg_preferred_backend().__index__()
    return *map(call, _KERNEL_GETTERS), *libraries
