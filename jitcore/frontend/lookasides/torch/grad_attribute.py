"""Records reads and writes of a tensor's `grad`.

A write is a side effect, which the epilogue makes. So a gradient that the call stores and later drops is a temporary of
the trace. Only the real engine acts on `grad` while the trace runs: the writes so far are made before it starts, and
each read after it is a node.
"""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.frontend.lookasides.torch.tensors import call_opaque, mark_irreversible
from jitcore.ir import gradients


def read(rec: TensorContext, tensor: Any) -> Any:
    if id(tensor) in rec.effects.gradients:
        return tensor.grad
    if (run := rec.flags.engine_run) is None:
        return rec.sources.slot(tensor, _torch.GRAD)
    if id(tensor) in run.read:
        return tensor.grad
    run.read[id(tensor)], gradient = tensor, tensor.grad
    if gradient is not None and (type(gradient) is not torch.Tensor or gradient.layout is not torch.strided):
        rec.stop("it reads a gradient that is not an ordinary tensor after a backward that torch runs")
        return gradient
    if source := rec.sources.get(tensor):
        if run.outside:
            failure = f"(id({source.variable}) in {run.outside}) is not {id(tensor) in run.reached_outside}"
            rec.sources.guard(failure, f"the arguments' histories lead to {source.path}, or do not, as before")
        if id(tensor) not in run.changed:
            rec.sources.guard(
                f"({source.variable}.grad is None) is not {gradient is None}",
                f"{source.path} has a grad, or none, as before",
            )
    call_opaque(rec, gradients.read_gradient, tensor, None if gradient is None else gradient.stride())
    if not rec.fallback and (node := rec.builder.nodes[-1]).observed:
        node.observed = node.observed._replace(predictable=True)
    return gradient


def write(rec: TensorContext, tensor: Any, gradient: Any) -> None:
    if gradient is not None:  # torch refuses a gradient that does not suit the tensor, so both need guards
        rec.builder.symbolic((tensor, gradient))
    rec.effects.write_gradient(tensor, gradient)


def flush(rec: TensorContext) -> list[Any]:
    """Record a node for each write that has been left to the epilogue. Return the tensors that they are for."""
    tensors = [*rec.effects.gradients.values()]
    rec.effects.gradients.clear()
    rec.effects.dropped.clear()
    for tensor in tensors:
        call_opaque(rec, gradients.set_gradient, tensor, tensor.grad)
        mark_irreversible(rec)
    return tensors
