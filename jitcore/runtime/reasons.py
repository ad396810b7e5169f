"""Why an entry did not serve a call, in the user's terms."""

from __future__ import annotations

import reprlib
import sys
import types
from contextlib import suppress
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.guards.prologue import plain_form
from jitcore.frontend.guards.sources import Guard
from jitcore.interpreter import MISSING
from jitcore.ir.printer import one_line
from jitcore.ir.trace import Location
from jitcore.runtime.entry import Entry, Failure


def _describe(value: Any) -> str:
    """Without running any of the program's code."""
    if kinds.is_tensor(value):
        with _torch.without_overrides():
            dtype, tracked = str(value.dtype).removeprefix("torch."), ", requiring grad" * value.requires_grad
            strides = f" strides {value.stride()}" if value.layout is torch.strided and not value.is_nested else ""
            kind = "" if type(value) is torch.Tensor else f"a {type(value).__name__}, "
            return f"{kind}{value.device} {dtype}{list(value.shape) if strides else ''}{strides}{tracked}"
    if value is MISSING:
        return "absent"
    if kinds.is_atom(value) or (type(value) is list and kinds.is_atom(tuple(value))):
        return one_line(reprlib.repr(value) if len(repr(value)) > 120 else repr(value))
    return kinds.describe(value)


def _first_failure(entry: Entry, number: int, call: tuple[Any, ...]) -> tuple[Guard, str]:
    """Return the first guard that fails, which may come before guard `number`, and what its subject now is."""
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


def _at(location: Location | None) -> str:
    return f" (at {location})" if location else ""


def why(entry: Entry, rejection: Any, *call: Any) -> str:
    """`rejection` is a Failure, the number of a guard, or None if the prologue raised."""
    if type(rejection) is Failure:
        return rejection.error + _at(rejection.location)
    if rejection is None:
        return "something that it read is gone"
    guard, now = _first_failure(entry, rejection, call)
    return f"it is no longer true that {guard.claim}{now}{_at(guard.location)}"
