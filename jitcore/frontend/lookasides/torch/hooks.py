"""Lookasides for autograd's hooks."""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.registry import lookaside
from jitcore.frontend.lookasides.torch.tensors import call_opaque, mark_irreversible


def _note_hook(rec: TensorContext, hook: Any) -> None:
    rec.builder.hooks.append(hook)
    rec.sources.next_hook_id = torch.utils.hooks.RemovableHandle.next_id


@lookaside(torch.Tensor.register_hook)
def _register_hook(rec: TensorContext, fn: Any, tensor: Any, hook: Any) -> Any:
    if rec.dry and rec.sources.get(tensor):
        rec.stop("planning cannot undo a hook on an argument")
    handle = call_opaque(rec, _torch.register_hook, tensor, hook)
    _note_hook(rec, hook)
    if rec.sources.get(tensor):
        mark_irreversible(rec)
    return handle


@lookaside(torch.utils.hooks.RemovableHandle.remove)
def _remove_hook(rec: TensorContext, fn: Any, handle: Any, /) -> None:
    """Remove a hook: in the trace if a node registered it, and otherwise as an ordinary side effect."""
    if rec.builder.known(handle):
        call_opaque(rec, fn, handle)
    else:
        rec.enter(fn, handle)


@lookaside(torch.utils.hooks.BackwardHook.setup_input_hook, torch.utils.hooks.BackwardHook.setup_output_hook)
def _attach_module_hooks(rec: TensorContext, fn: Any, hook: Any, values: Any, /) -> Any:
    """Record how a module attaches its backward hooks to its arguments or results.

    Torch passes the tensors through an identity Function, and hangs the hooks on its node in the autograd graph.
    """
    is_tuple = kinds.is_a(values, tuple)
    parts = rec.call(list, values) if is_tuple else [values]
    passed = call_opaque(rec, fn, hook, tuple(part if kinds.is_tensor(part) else None for part in parts))
    _note_hook(rec, hook)
    parts = [new if kinds.is_tensor(old) else old for old, new in zip(parts, passed)]
    if all(new is None or not new.requires_grad for new in passed):
        return values
    if not is_tuple:
        return parts[0]
    return tuple(parts) if type(values) is tuple else rec.call(type(values), *parts)
