"""Recognises torch's higher-order operators for control flow and for launching Triton kernels."""

from __future__ import annotations

from typing import Any

from torch._ops import HigherOrderOperator


def _is_named(fn: Any, name: str) -> bool:
    return issubclass(type(fn), HigherOrderOperator) and fn.name() == name


def launches_kernel(fn: Any) -> bool:
    """Return whether `fn` is the operator by which a graph of Dynamo's launches a user's Triton kernel."""
    return _is_named(fn, "triton_kernel_wrapper_mutation")


def registered_kernel(kernel_idx: int, constant_args_idx: int) -> tuple[Any, dict[str, Any]]:
    """Return the kernel and the constant arguments that such an operator refers to by their numbers."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(kernel_idx), kernel_side_table.get_constant_args(constant_args_idx)
