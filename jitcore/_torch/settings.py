"""Torch's global switches, grouped by what they decide.

A switch that decides which ops a call lowers to, or their layouts, is guarded: for every trace, or for those that have
such an op. A switch that a library kernel reads when it runs needs a guard only where a CUDA graph bakes it in.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.backends.opt_einsum
from torch.nn.attention import current_flash_attention_impl

C: Any = torch._C
call: Any = operator.call


def _existing(*names: str) -> tuple[Callable[..., Any], ...]:
    """Return those of the named functions that this version and build of torch has."""
    return tuple(getattr(C, name) for name in names if hasattr(C, name))


def dispatch_settings() -> tuple[bool, ...]:
    """Return the switches that many composite ops pick their kernels by.

    The last says whether an op without a deterministic kernel raises, which its fused form would not.
    """
    deterministic = C._get_deterministic_algorithms()
    raises = deterministic and not C._get_deterministic_algorithms_warn_only()
    return C._get_cudnn_enabled(), C._get_mkldnn_enabled(), deterministic, raises


ATTENTION_BACKENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_ATTENTION_SWITCHES = (
    *((f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in (*ATTENTION_BACKENDS, "fa3")),
    ("_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"),
    ("_get_sdp_priority_order", "_set_sdp_priority_order"),
)
ATTENTION_GETTERS, ATTENTION_SETTERS = (_existing(*names) for names in zip(*_ATTENTION_SWITCHES))
attention_order, set_attention_order = ATTENTION_GETTERS[-1], ATTENTION_SETTERS[-1]


def attention_settings() -> tuple[Any, ...]:
    """Return which kernels attention may pick, whether its math kernel stays in half precision, and their order."""
    *switches, order = map(call, ATTENTION_GETTERS)
    return *switches, tuple(order)


def set_attention_settings(settings: tuple[Any, ...]) -> None:
    for change, value in zip(ATTENTION_SETTERS, settings):
        change(value)


def cpu_convolution_settings() -> tuple[bool, bool]:
    """Return what else picks a convolution's kernel on the CPU. Only some of the kernels keep channels last."""
    return C._get_nnpack_enabled(), torch.get_num_threads() > 1


_GPU_CONVOLUTION_GETTERS = _existing("_get_cudnn_depthwise_kernel")


def gpu_convolution_settings() -> tuple[Any, ...]:
    """Return what else picks a convolution's kernel on a GPU."""
    return tuple(map(call, _GPU_CONVOLUTION_GETTERS))


def einsum_settings() -> tuple[Any, ...]:
    """Return what decides the order in which `einsum` contracts its operands."""
    return torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy


# The old TF32 getters raise once both APIs were used. These give what kernels go by, whichever API set it.
_KERNEL_GETTERS = (
    *(partial(C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv", "rnn")),
    *_existing(
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_accumulation",
        "_get_cublaslt_prefer_grouped_gemm",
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
    *(_existing("_get_miopen_immediate", "_get_rocm_fa_preferred_backend") if torch.version.hip else ()),
    current_flash_attention_impl,
)


def kernel_settings() -> tuple[Any, ...]:
    """Return the switches that a GPU's library kernels read when they run, which a CUDA graph bakes in."""
    # Comparing two of pybind11's enums costs more than taking their numbers.
    libraries = C._get_blas_preferred_backend().__index__(), C._get_linalg_preferred_backend().__index__()
    return *map(call, _KERNEL_GETTERS), *libraries
