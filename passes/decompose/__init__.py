"""Rewrites ATen ops as primitives, on the devices that a fusing executor claims."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from jitcore import _torch
from jitcore.ir import layout, prims
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.values import Proxy, leaves
from jitcore.passes.decompose import activations, norms, pointwise, reductions  # noqa: F401  (they fill RULES)
from jitcore.passes.decompose.terms import RULES, Decline, Emitter


def _claimed(node: Node, claims: Callable[[torch.device], bool]) -> bool:
    tensors = (*node.inputs, *node.outputs)
    if (
        node.op.kind is not Kind.LIBRARY
        or not node.op.name.startswith("aten.")
        or len({t.device for t in tensors}) != 1
    ):
        return False
    if any(isinstance(leaf, (torch.Tensor, complex)) for leaf in leaves((node.args, node.kwargs))):
        return False
    return claims(tensors[0].device) and all(t.dtype in prims.DTYPES and t.numel and not t.lazy for t in tensors)


def _as_views(node: Node, bases: dict[Proxy, Proxy]) -> list[Node] | None:
    base = bases.get(node.inputs[0], node.inputs[0])
    if any(out.dtype is not base.dtype or out.storage is not base.storage for out in node.outputs):
        return None
    bases.update(dict.fromkeys(node.outputs, base))
    view = prims.OPS["strided"]
    return [
        replace(node, op=view, args=(base, *o.layout, o.offset - base.offset), kwargs={}, result=o)
        for o in node.outputs
    ]


def _by_rule(node: Node, trace: Trace) -> list[Node] | None:
    name = _torch.schema(node.op.fn).name.removeprefix("aten::")
    in_place = name not in RULES and name.endswith("_") and node.writes == node.args[:1]
    rule = RULES.get(name[:-1] if in_place else name)
    if rule is None or any(layout.may_overlap(*t.layout) for t in (*node.outputs, *node.writes)):
        return None
    if any(t in node.writes for t in leaves(node.kwargs)) or any(out.offset for out in node.outputs):
        return None
    try:
        return Emitter(node, name, trace.names, in_place).apply(rule)
    except Decline:
        return None


def decompose(trace: Trace, claims: Callable[[torch.device], bool]) -> Trace:
    nodes: list[Node] = []
    bases: dict[Proxy, Proxy] = {}
    for node in trace.nodes:
        if not _claimed(node, claims):
            nodes.append(node)
        else:
            nodes += (_as_views(node, bases) if is_view(node) and not node.writes else _by_rule(node, trace)) or [node]
    return trace.derive("decompose", nodes)
