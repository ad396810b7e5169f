"""Says in the user's terms why a cache entry did not serve a call, for `explain` and the log."""

from __future__ import annotations

import reprlib
import sys
import types
from contextlib import suppress
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import FallbackReason, kinds
from jitcore.frontend.guards.prologue import plain_form
from jitcore.frontend.guards.sources import Guard
from jitcore.interpreter import MISSING
from jitcore.ir.printer import one_line
from jitcore.runtime.entry import Entry, Failure, Rejection


def _describe_tensor(tensor: torch.Tensor) -> str:
    with _torch.without_overrides():
        text = f"{tensor.device} {str(tensor.dtype).removeprefix('torch.')}"
        if tensor.layout is torch.strided and not tensor.is_nested:
            text += f"{list(tensor.shape)} strides {tensor.stride()}"
        if tensor.requires_grad:
            text += ", requiring grad"
    return text if type(tensor) is torch.Tensor else f"a {type(tensor).__name__}, {text}"


def _describe(value: Any) -> str:
    """Return a short description of a value, without running any of the program's code."""
    if kinds.is_tensor(value):
        return _describe_tensor(value)
    if value is MISSING:
        return "absent"
    if kinds.is_atom(value) or (type(value) is list and kinds.is_atom(tuple(value))):
        return one_line(reprlib.repr(value) if len(repr(value)) > 120 else repr(value))
    return kinds.describe(value)


def _first_failure(entry: Entry, number: int, call: tuple[Any, ...]) -> tuple[Guard, str]:
    """Return the first guard that fails on a call, and a clause that says what the guarded value is now.

    Guard `number` is known to fail, but a pruned prologue may have skipped an earlier one. So the plain prologue runs
    again, with a `miss` function that looks at its variables.
    """
    guard, now = entry.guards[number], ""

    def miss(first: int) -> None:
        nonlocal guard, now
        guard, frame = entry.guards[first], sys._getframe(1)
        if guard.probe:
            value = eval(guard.probe, frame.f_globals, dict(frame.f_locals))
            now = f"; now {value}" if guard.probe.startswith("describe") else f"; now it is {_describe(value)}"

    with suppress(Exception):
        prologue = plain_form(entry.prologue)
        types.FunctionType(prologue.__code__, prologue.__globals__ | {"miss": miss})(*call)
    return guard, now


def describe_rejection(entry: Entry, rejection: Rejection, *call: Any) -> FallbackReason:
    """Return why an entry rejected a call, and at which line. `call` is the function, its args and its kwargs."""
    if isinstance(rejection, Failure):
        return FallbackReason(rejection.error, rejection.location)
    if rejection is None:
        return FallbackReason("something that it read is gone", None)
    guard, now = _first_failure(entry, rejection, call)
    return FallbackReason(f"it is no longer true that {guard.claim}{now}", guard.location)


def advice(fallback: FallbackReason) -> str:
    """Return a sentence on what the user can do about a fallback."""
    if fallback.reason.startswith("it has been recorded"):
        return "Keep that from changing, move the line under torch.compiler.disable, or raise max_recordings."
    if fallback.reason.startswith(("compiling it failed", "its compiled code failed")):
        return "That is a fault in jitcore; please report it."
    return "Move that code out of the jitted function, or accept this by moving it under torch.compiler.disable."
