"""Recognises what FSDP, DataParallel and torch.compile do to the modules and functions that they are given."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

# The method that DataParallel calls to make a module's replica for another device.
REPLICATE_METHOD = "_replicate_for_data_parallel"


def is_sharded(module: nn.Module) -> bool:
    """Return whether FSDP's `fully_shard` has been applied to a module."""
    return hasattr(type(module), "_get_fsdp_state")


def is_compiled_by_dynamo(target: Any) -> bool:
    """Return whether a function or a module is the result of `torch.compile` or of `Module.compile`."""
    candidates = target, getattr(target, "forward", None), getattr(target, "_compiled_call_impl", None)
    return any(hasattr(candidate, "_torchdynamo_orig_callable") for candidate in candidates)


def without_dynamo_wrapper(module: nn.Module) -> Any:
    """Return the module that `torch.compile` has wrapped to make `module`, or else `module` itself."""
    return module._modules.get("_orig_mod", module)


def running_under_dynamo() -> Iterator[Any]:
    """Yield each callable that was given to `torch.compile` and is running in this thread, innermost first."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__", "").startswith("torch."):
            yield frame.f_locals.get("fn")
        frame = frame.f_back
