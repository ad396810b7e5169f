"""Turns a write that replaces the whole of a temporary into the definition of a new value.

After `y = x * 2; y.add_(1)`, for example, later nodes read a new value in place of `y`. Unlike a tensor that is written
to, that value can be inlined into its users and recomputed by the backward.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from jitcore.ir import layout, prims
from jitcore.ir.trace import Renaming, Trace, is_view
from jitcore.ir.values import Proxy, Storage


def overwrites(trace: Trace) -> Trace:
    """Return the trace with a `copy` for each `copy_` into a dense temporary that has no live alias."""
    if not any(node.op is prims.OPS["copy_"] for node in trace.nodes):
        return trace.derive("overwrites", [*trace.nodes])
    last_use = {value: index for index, node in enumerate(trace.nodes) for value in node.inputs}
    last_use.update(dict.fromkeys(trace.results, len(trace.nodes)))
    owners: set[Proxy] = set()  # the temporaries that fill a storage of their own
    aliases: dict[Storage, list[Proxy]] = defaultdict(list)
    renaming, nodes = Renaming(), []
    for index, original in enumerate(trace.nodes):
        node = renaming.node(original)
        if node.op is prims.OPS["copy_"] and (target := original.args[0]) in owners:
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
