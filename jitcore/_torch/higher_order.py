"""Recognises torch's higher-order operators for control flow and for launching Triton kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def _is_named(fn: Any, name: str) -> bool:
    return issubclass(type(fn), HigherOrderOperator) and fn.name() == name


def launches_kernel(fn: Any) -> bool:
    """Return whether `fn` is the operator by which a graph of Dynamo's launches a user's Triton kernel."""
    return _is_named(fn, "triton_kernel_wrapper_mutation")


def registered_kernel(kernel_idx: int, constant_args_idx: int) -> tuple[Any, dict[str, Any]]:
    """Return the kernel and the constant arguments that such an operator refers to by their numbers."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    return kernel_side_table.get_kernel(kernel_idx), kernel_side_table.get_constant_args(constant_args_idx)


def is_cond(fn: Any) -> bool:
    """Return whether `fn` is the operator behind `torch.cond`, which takes and gives flat tuples."""
    return _is_named(fn, "cond")


def is_while_loop(fn: Any) -> bool:
    """Return whether `fn` is the operator behind `torch.while_loop`, which takes and gives flat tuples."""
    return _is_named(fn, "while_loop")


def cond(*args: Any) -> Any:
    return torch.ops.higher_order.cond(*args)


def while_loop(*args: Any) -> Any:
    return torch.ops.higher_order.while_loop(*args)


def fake_mode_for_real_tensors() -> FakeTensorMode:
    """Return a mode in which each op gives fake tensors, even if it is given real ones."""
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


class MadeUpValues(TorchDispatchMode):
    """A mode in which a fake tensor gives a number for its value, so that `x[i]` and `item` can be recorded."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except DataDependentOutputException:
            if func is not torch.ops.aten._local_scalar_dense.default or args[0].dtype is torch.bool:
                raise
            return 1j if args[0].is_complex() else 1.0 if args[0].is_floating_point() else 0


flatten, unflatten = pytree.tree_flatten, pytree.tree_unflatten
