"""Pinned memory, and copies between the host and a GPU. Fake tensors know nothing of either's effects."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from jitcore.frontend.builder import opaque
from jitcore.ir.trace import Node
from jitcore.ir.values import Proxy

if TYPE_CHECKING:
    from jitcore.frontend.recorder import Recorder

COPIES = ("to", "cpu", "cuda", "copy_", "type", "type_as")
_COPYING: weakref.WeakSet[Recorder] = weakref.WeakSet()


def pins(name: str, kwargs: dict[str, Any]) -> bool:
    """Return whether a call of the op of this name asks for pinned memory, which a kernel would not allocate."""
    return name in ("pin_memory", "_pin_memory") or bool(kwargs.get("pin_memory"))


def keep_in_order(rec: Recorder, node: Node) -> None:
    """Make a blocking copy opaque if it waits for an earlier copy that did not block, so that no pass moves it."""
    devices = {value.device.type for value in (*node.inputs, *node.outputs) if isinstance(value, Proxy)}
    if devices != {"cpu", "cuda"}:
        return
    if node.kwargs.get("non_blocking") or any(argument is True for argument in node.args):
        _COPYING.add(rec)
    elif rec in _COPYING:
        node.op = opaque(node.op)
