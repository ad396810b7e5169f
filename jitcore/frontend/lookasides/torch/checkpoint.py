"""The lookaside for activation checkpointing."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint

from jitcore import _torch
from jitcore.frontend.lookasides.context import PythonContext
from jitcore.frontend.lookasides.registry import lookaside


@lookaside(torch.utils.checkpoint.checkpoint)
def _checkpoint(rec: PythonContext, fn: Any, /, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the real `checkpoint`, and mark the nodes of `function` as checkpointed.

    The reentrant variant is an `autograd.Function`, and is interpreted like any other.
    """
    if kwargs.get("use_reentrant") is not False:
        return rec.call(rec.call(getattr, fn, "__wrapped__"), function, *args, **kwargs)
    if "context_fn" in kwargs:
        return rec.fall_back("it checkpoints with a context_fn", fn, function, *args, **kwargs)
    pending = [rec]  # the autograd graph keeps `recorded_once`, which must not keep the recorder alive

    def recorded_once(*inner_args: Any, **inner_kwargs: Any) -> Any:
        if not pending:  # the backward of the recorded call is recomputing, which it does in eager
            return function(*inner_args, **inner_kwargs)
        builder = (recorder := pending.pop()).builder
        outer, builder.checkpointed = builder.checkpointed, torch.is_grad_enabled()
        try:
            return recorder.call(function, *inner_args, **inner_kwargs)
        finally:
            builder.checkpointed = outer

    if kwargs.get("preserve_rng_state", True):
        return fn.__wrapped__(recorded_once, *args, **kwargs)
    if _torch.is_capturing():
        reason = "it checkpoints without the RNG state during a CUDA graph capture, where its draws cannot be told"
        return rec.fall_back(reason, fn, function, *args, **kwargs)
    before, result = _random_states(), fn.__wrapped__(recorded_once, *args, **kwargs)
    if _random_states() != before:
        rec.stop("it checkpoints random ops without the RNG state, so that eager draws again in the backward")
    return result


def _random_states() -> list[Any]:
    """Return the states of the default generators of the CPU and of each CUDA device."""
    with _torch.without_modes():
        return [source.get_state().tolist() for source in (torch.default_generator, *torch.cuda.default_generators)]
