"""Rewrites ATen ops as primitives, on the devices that a fusing executor claims."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from jitcore.ir import layout, prims, traits
from jitcore.ir.sizes import Undecided, below
from jitcore.ir.trace import Kind, Node, Trace, is_view
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves
from jitcore.kernel.machines import Machine
from jitcore.passes.dead_code import dead_code
from jitcore.passes.decompose import (  # noqa: F401  (they fill RULES)
    activations,
    division,
    indexing,
    losses,
    norms,
    pointwise,
    random,
    rearranging,
    reductions,
)
from jitcore.passes.decompose.foreach import per_tensor
from jitcore.passes.decompose.terms import RULES, Decline, PrimBuilder, Rule
from jitcore.passes.overwrites import overwrites

Machines = Callable[[torch.device], Machine | None]


def _claimed(node: Node, machines: Machines) -> Machine | None:
    """Return the machine that a node can be fused for, or None if it has to stay as it is."""
    tensors = (*node.inputs, *node.outputs)
    if node.op.kind is not Kind.LIBRARY or not traits.has(node, Trait.ATEN) or len({t.device for t in tensors}) != 1:
        return None
    if any(isinstance(leaf, (torch.Tensor, complex)) for leaf in leaves((node.args, node.kwargs))):
        return None
    supported = all(t.dtype in prims.DTYPES and not t.lazy for t in tensors)
    filled = all(t.numel != 0 for t in (*node.inputs, *node.outputs[:1]))
    return machines(tensors[0].device) if supported and filled and all(map(_is_bounded, tensors)) else None


def _is_bounded(tensor: Proxy) -> bool:
    """Whether it can be shown of its symbolic sizes and strides what index arithmetic relies on."""
    sizes = all(type(size) is int or below(1, size) for size in tensor.shape)
    return sizes and all(below(-1, stride) for stride in tensor.strides)


def _as_views(node: Node, bases: dict[Proxy, Proxy]) -> list[Node] | None:
    base = bases.get(node.inputs[0], node.inputs[0])
    if any(out.numel == 0 or out.dtype is not base.dtype or out.storage is not base.storage for out in node.outputs):
        return None
    bases.update(dict.fromkeys(node.outputs, base))
    view = prims.OPS["strided"]
    return [
        replace(node, op=view, args=(base, *o.layout, o.offset - base.offset), kwargs={}, result=o)
        for o in node.outputs
    ]


def _by_rule(node: Node, trace: Trace, rules: dict[str, Rule], machine: Machine) -> list[Node] | None:
    name = traits.name(node)
    in_place = name not in rules and traits.has(node, Trait.IN_PLACE) and node.writes == node.args[:1]
    rule = rules.get(name[:-1] if in_place else name)
    if rule is None or any(layout.may_overlap(*t.layout) for t in (*node.outputs, *node.writes)):
        return None
    if any(t in node.writes for t in leaves(node.kwargs)) or any(out.offset != 0 for out in node.outputs):
        return None
    try:
        return PrimBuilder(node, name, trace.names, in_place, machine).apply(rule)
    except (Decline, Undecided):
        return None


def decompose(trace: Trace, machines: Machines, fast_random: bool = False) -> Trace:
    rules = RULES | (random.RULES if fast_random else {})
    # A kernel checks an index when it gets to it, which may be after a write that eager would not have reached.
    if trace.written().isdisjoint(value.storage for value in trace.inputs):
        used = {*trace.results, *(value for node in trace.nodes for value in node.inputs)}
        whole = _rewrite(trace, machines, rules, used)
        # No kernel gets to a lookup whose values turn out not to matter, as in `zeros_like(x[i])`.
        if not (checks := _count_checks(whole)) or checks == _count_checks(dead_code(overwrites(whole))):
            return whole
    return _rewrite(trace, machines, rules, set())


def _count_checks(trace: Trace) -> int:
    return sum(node.op is prims.OPS["in_range"] for node in trace.nodes)


def _rewrite(trace: Trace, machines: Machines, rules: dict[str, Rule], used: set[Proxy]) -> Trace:
    """A lookup is rewritten only if its result is among `used`."""
    checking = rules | indexing.CHECKING
    nodes: list[Node] = []
    bases: dict[Proxy, Proxy] = {}
    for whole in trace.nodes:
        parts = per_tensor(whole) or [whole]
        rewritten: list[Node] = []
        for node in parts:
            found = None
            if machine := _claimed(node, machines):
                usable = rules if used.isdisjoint(node.outputs[:1]) else checking
                only_views = is_view(node) and not node.writes
                found = _as_views(node, bases) if only_views else _by_rule(node, trace, usable, machine)
            if found is None:
                rewritten = [whole]
                break
            rewritten += found
        nodes += rewritten
    return trace.derive("decompose", nodes)
