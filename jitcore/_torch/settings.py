"""Reads torch's global switches, grouped by what they decide.

A switch that decides which ops a call lowers to, or their layouts, is guarded: either for every trace, or for the
traces that have such an op. A switch that a library kernel reads when it runs needs a guard only if a CUDA graph has
captured that kernel.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
import torch.backends.opt_einsum
from torch.nn.attention import current_flash_attention_impl

C: Any = torch._C
call: Any = operator.call
_TRACING_STATE = C._get_tracing_state


def _existing(*names: str) -> tuple[Callable[..., Any], ...]:
    """Return those of the named functions that this version and build of torch has."""
    return tuple(getattr(C, name) for name in names if hasattr(C, name))


def dispatch_settings() -> tuple[bool, ...]:
    """Return the switches by which many composite ops pick their kernels.

    The last item says whether an op without a deterministic kernel raises an error, which a fused kernel would not.
    """
    deterministic = C._get_deterministic_algorithms()
    raises = deterministic and not C._get_deterministic_algorithms_warn_only()
    return C._get_cudnn_enabled(), C._get_mkldnn_enabled(), deterministic, raises


class ForCompiler(NamedTuple):
    """The settings of the whole process that passes go by."""

    default_dtype: torch.dtype
    deterministic: bool
    dispatch: tuple[bool, ...]  # the `dispatch_settings`


_pinned: ContextVar[ForCompiler | None] = ContextVar("pinned", default=None)


def for_compiler() -> ForCompiler:
    """Return the settings that are `pinned` in this thread, or else the present ones."""
    return _pinned.get() or ForCompiler(
        torch.get_default_dtype(), C._get_deterministic_algorithms(), dispatch_settings()
    )


@contextmanager
def pinned(values: ForCompiler) -> Iterator[None]:
    """Have `for_compiler` return these values in the block, whatever another thread sets meanwhile."""
    token = _pinned.set(values)
    try:
        yield
    finally:
        _pinned.reset(token)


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
    """Restore the switches from a result of `attention_settings`."""
    for change, value in zip(ATTENTION_SETTERS, settings):
        change(value)


def cpu_convolution_settings() -> tuple[bool, bool]:
    """Return the switches besides `dispatch_settings` that pick a convolution's kernel on the CPU.

    The choice affects strides, since only some of the kernels keep the channels-last layout.
    """
    return C._get_nnpack_enabled(), torch.get_num_threads() > 1


_GPU_CONVOLUTION_GETTERS = _existing("_get_cudnn_depthwise_kernel")


def gpu_convolution_settings() -> tuple[Any, ...]:
    """Return the switches besides `dispatch_settings` that pick a convolution's kernel on a GPU."""
    return tuple(map(call, _GPU_CONVOLUTION_GETTERS))


def einsum_settings() -> tuple[Any, ...]:
    """Return the switches that decide the order in which `einsum` contracts its operands."""
    return torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy


# Torch has two APIs for TF32, and the older getters raise once a program has used both. The precision getter returns
# the value that kernels use, whichever API set it.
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


def multiplies_slowly_on_cpu(dtype: torch.dtype) -> bool:
    """Return whether torch multiplies matrices of a half type with its own loops, since oneDNN cannot on this CPU."""
    kind = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    if kind is None:
        return False
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{kind}_supported")())


def matmul_precision(device: torch.device) -> str:
    """Return the format to which torch's library may round the operands of a float32 product, such as "tf32"."""
    return C._get_fp32_precision_getter("cuda" if device.type == "cuda" else "mkldnn", "matmul")


def kernel_settings() -> tuple[Any, ...]:
    """Return the switches that a GPU's library kernels read when they run. A CUDA graph fixes their values."""
    # The enums are converted to ints, because comparing two of pybind11's enums is slower than that.
    libraries = C._get_blas_preferred_backend().__index__(), C._get_linalg_preferred_backend().__index__()
    return *map(call, _KERNEL_GETTERS), *libraries


# Torch has hundreds of getters, which differ between versions and builds, so they are matched by name.
_GETTER = re.compile(r"_?(cuda_|xpu_|mps_|accelerator_|autograd_)?(is|get|has|are|len)[_A-Z].*|_dispatch_tls_is.*")
_STREAM_GETTER = re.compile(r"Stream|getDevice(Index)?$")
_TENSOR_KIND_TEST = re.compile(r"_?is_.*(tensor|batched|wrapped).*")


def reads_tracing_state(fn: Any) -> bool:
    """Return whether `fn` is the function by which each call of a module asks whether `torch.jit.trace` is running."""
    return fn is _TRACING_STATE


def is_getter(fn: Any) -> bool:
    """Return whether `fn` is a C function of torch that is named like a query. A few operators are named so too."""
    if type(fn) is not BuiltinFunctionType:
        return False
    return (fn.__module__ or "").partition(".")[0] == "torch" and bool(_GETTER.fullmatch(fn.__name__))


def reads_current_stream(getter: Any) -> bool:
    """Return whether the answer of a getter may change when the current stream or device does."""
    return bool(_STREAM_GETTER.search(getter.__name__))


def tests_tensor_kind(getter: Any) -> bool:
    """Return whether a getter asks if its argument is a special kind of tensor, such as one that `vmap` has batched."""
    return bool(_TENSOR_KIND_TEST.fullmatch(getter.__name__))
