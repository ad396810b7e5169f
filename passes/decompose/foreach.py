"""Splits a `_foreach_` op into one ordinary op for each of its tensors, so that the ordinary rules apply."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from jitcore.ir import layout, traits
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Kind, Node, Op
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy

_RENAMED = {"norm": "linalg_vector_norm"}
# The foreach forms of these ops take by position what the ordinary forms take as the keyword `value`.
_TAKES_VALUE = ("addcmul", "addcmul_", "addcdiv", "addcdiv_")


def _takes_one_kernel(tensors: list[Proxy]) -> bool:
    """Return whether CUDA divides these tensors in a kernel of the foreach op's own, and not one by one."""
    alike = len({(t.dtype, t.device) for t in tensors}) == 1 and tensors[0].dtype.is_floating_point
    return alike and all(layout.is_dense(*map(hints, t.layout)) for t in tensors)


def per_tensor(node: Node) -> list[Node] | None:
    """Return one node for each tensor of a foreach op, or None if the node is another op or cannot be split.

    The nodes are only for the rules to read, and must not be run: each has the right op but an arbitrary overload.
    """
    if not traits.has(node, Trait.FOREACH):
        return None
    name = traits.name(node).removeprefix("_foreach_")
    packet = getattr(torch.ops.aten, _RENAMED.get(name, name), None)
    args: Any = node.args
    kwargs = node.kwargs
    if packet is None or not isinstance(args[0], list) or "out" in kwargs:
        return None
    if name in _TAKES_VALUE and len(args) == 4:
        if isinstance(args[3], Proxy):
            return None
        args, kwargs = args[:3], {"value": args[3]}
    if name in ("div", "div_") and isinstance(args[1], (list, tuple)) and _takes_one_kernel(args[0]):
        kwargs = {"divides": True}
    op = Op(f"aten.{name}", getattr(packet, packet.overloads()[0]), Kind.LIBRARY)

    def part(position: int) -> Node:
        def pick(arg: Any) -> Any:
            return arg[position] if isinstance(arg, (list, tuple)) else arg

        own, named = tuple(map(pick, args)), {key: pick(value) for key, value in kwargs.items()}
        return replace(
            node, op=op, args=own, kwargs=named, result=pick(node.result), writes=own[:1] if node.writes else ()
        )

    return [part(position) for position in range(len(args[0]))]
