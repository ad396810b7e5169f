"""Redirects the calls of modules, and recognises what FSDP, DataParallel and torch.compile do to them."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from jitcore._torch.frames import keep_dynamo_out_of

# The method that DataParallel calls to make a module's replica for another device.
REPLICATE_METHOD = "_replicate_for_data_parallel"


class _OfferedCall:
    """A default for the attribute in which `Module.compile` leaves a module's compiled call."""

    def __init__(self, choose: Callable[[nn.Module], Any]) -> None:
        self._choose = choose

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        return None if module is None else self._choose(module)


@functools.cache
def offer_calls_to(choose: Callable[[nn.Module], Any]) -> None:
    """From now on, have each call of a module run `choose(module)` in place of `plain_call(module)`, unless it is None.

    This is never undone, since CPython stops caching the attributes of a class that keeps changing.
    """
    keep_dynamo_out_of(_OfferedCall.__get__.__code__)
    nn.Module._compiled_call_impl = _OfferedCall(choose)  # type: ignore[assignment]


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """Return the method that runs a module's hooks and its `forward`."""
    return module._call_impl


def dotted(path: str) -> str:
    """Return a path with each step through a module's private dicts written as an attribute."""
    return re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", path)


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
