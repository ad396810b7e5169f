"""Reads and steers the autograd engine, its hooks and its version counters."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

C: Any = torch._C

FunctionBase: type = C._FunctionBase
InferenceGuard: type = C._InferenceMode
set_grad_enabled = C._set_grad_enabled
keeps_graph = C._autograd._get_current_graph_task_keep_graph
current_autograd_node = C._current_autograd_node
next_sequence_number = C._autograd._get_sequence_nr
bump_versions = C._increment_version
set_versions = C._autograd._unsafe_set_version_counter


def version(tensor: torch.Tensor) -> int:
    """The count of writes to a tensor; inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def untied_alias(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that passes gradients on to `tensor`'s history without keeping `tensor` itself alive."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    return C._autograd._top_saved_tensors_default_hooks(False)


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    removed = []
    while hooks := saved_tensor_hooks():
        removed.append(hooks)
        C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            C._autograd._push_saved_tensors_default_hooks(*hooks)


def register_hook(tensor: torch.Tensor, hook: Any) -> Any:
    """Torch's own crashes on a view that is unused since its base was written, as it is once dead code is gone."""
    _ = tensor.grad_fn
    return torch.Tensor.register_hook(tensor, hook)


def hook_table(tensor: Any) -> dict[int, Any]:
    """The dict that `tensor.register_hook` will fill. It outlives the tensor, as the hooks do."""
    hooks: dict[int, Any] = OrderedDict()
    tensor._backward_hooks = hooks
    tensor.grad_fn._register_hook_dict(tensor)
    return hooks


def requested_gradients() -> list[Any] | None:
    """The `inputs` of the backward passes under way, or None if none can be found.

    The engine does not say which gradients it captures. On CUDA the caller waits in another thread.
    """
    entry = torch.autograd.graph._engine_run_backward.__code__
    found: list[Any] | None = None
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is entry:
                args = frame.f_locals["args"]
                found = [*(found or ()), *(args[3] if len(args) > 3 else frame.f_locals["kwargs"].get("inputs", ()))]
            frame = frame.f_back
    return found


def graph_task() -> int:
    """Which backward pass is running."""
    return C._current_graph_task_id()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base
