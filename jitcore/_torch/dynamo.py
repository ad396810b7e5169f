"""Recognises the marks and wrappers that torch.compile leaves on a program."""

from __future__ import annotations

import os
from types import (
    FunctionType,
)
from typing import Any

import torch


def marked_dynamic(tensor: torch.Tensor) -> tuple[bool, ...]:
    """For each dimension, whether it was given to `mark_dynamic` or `maybe_mark_dynamic`."""
    marks = [vars(tensor).get(name, ()) for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices")]
    return tuple(any(dim in each for each in marks) for dim in range(tensor.ndim))


def only_disables_dynamo(fn: Any) -> bool:
    """Whether a function is the wrapper that `torch.compiler.disable` or its internal twin puts around another."""
    files = (os.path.join("torch", "_compile.py"), os.path.join("torch", "_dynamo", "eval_frame.py"))
    return fn.__code__.co_filename.endswith(files) and "__wrapped__" in vars(fn)


def tags_modules_for_dynamo(fn: Any) -> bool:
    """Once torch.compile has run, `Module.__init__` is patched to call this."""
    return (
        type(fn) is FunctionType and fn.__qualname__ == "GenerationTracker.tag" and fn.__module__.startswith("torch.")
    )
