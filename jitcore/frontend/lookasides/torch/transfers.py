"""Handles pinned memory, and copies between the host and a GPU, whose effects fake tensors do not model."""

from __future__ import annotations

from typing import Any

from jitcore.frontend.builder import opaque
from jitcore.frontend.lookasides.context import TensorContext
from jitcore.ir import traits
from jitcore.ir.trace import Op
from jitcore.ir.values import Proxy

# The tensor methods that can copy between devices without blocking. In each, the first bool is `non_blocking`.
_COPIES = ("to", "cpu", "cuda", "copy_", "type", "type_as")


def pins_argument(fn: Any) -> bool:
    """Return whether `fn` is `pin_memory`, which copies its argument only if that is not pinned yet."""
    return traits.name(fn) == "pin_memory"


def pins(fn: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether a call asks for pinned memory, which a fused kernel would not allocate."""
    return traits.name(fn) in ("pin_memory", "_pin_memory") or bool(kwargs.get("pin_memory"))


def keep_in_order(rec: TensorContext, op: Op) -> None:
    """Make the node just recorded for `op` opaque if it is a blocking copy that follows a non-blocking one.

    The program may rely on the blocking copy to wait for the earlier one, so no pass may move or remove it. Any op
    with tensors both on the host and on a GPU is taken to be such a copy.
    """
    if rec.fallback or not rec.builder.nodes or (node := rec.builder.nodes[-1]).op is not op:
        return
    devices = {value.device.type for value in (*node.inputs, *node.outputs) if isinstance(value, Proxy)}
    if devices != {"cpu", "cuda"}:
        return
    flags = [argument for argument in node.args if type(argument) is bool] if traits.name(op.fn) in _COPIES else []
    if node.kwargs.get("non_blocking") or any(flags[:1]):
        rec.flags.copied_without_blocking = True
    elif rec.flags.copied_without_blocking:
        node.op = opaque(node.op)
