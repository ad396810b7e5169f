"""Turns a write that replaces the whole of a temporary into a new value, which can be fused and recomputed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from jitcore.ir import layout, prims
from jitcore.ir.trace import Kind, Renaming, Trace, is_view
from jitcore.ir.values import Proxy, Storage


def overwrites(trace: Trace) -> Trace:
    last_use = {value: index for index, node in enumerate(trace.nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(trace.results, len(trace.nodes)))
    owners: set[Proxy] = set()
    aliases: dict[Storage, list[Proxy]] = defaultdict(list)
    renaming, nodes = Renaming(), []
    for index, original in enumerate(trace.nodes):
        node = renaming.node(original)
        if node.op.kind is Kind.WRITE and (target := original.args[0]) in owners:
            shared = any(last_use.get(alias, -1) > index for alias in aliases[target.storage] if alias is not target)
            if not shared:
                new = replace(target, name=trace.names.fresh(target.name), storage=Storage())
                node = replace(node, op=prims.OPS["copy"], args=(node.args[1], target.shape), result=new, writes=())
                renaming.add(target, new)
        for out in original.outputs:
            aliases[out.storage].append(out)
            if not is_view(original) and out.offset == 0 and layout.is_dense(*out.layout):
                owners.add(out)
        nodes.append(node)
    return trace.derive("overwrites", nodes, renaming)
