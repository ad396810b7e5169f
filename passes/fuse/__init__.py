"""Replaces the primitives of a trace with kernels.

`jitcore.kernel.loops` first turns the primitives into loops. grouping.py merges loops that touch the same memory into
one iteration space, which fitting.py finds, and horizontal.py then gives independent kernels one launch. Both keep
to the order in dependencies.py. This file makes a node of each launch.
"""

from __future__ import annotations

import textwrap
from dataclasses import replace

from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Op, Trace, free_values, symbols_in, unlinked
from jitcore.ir.values import Storage, storages_of
from jitcore.kernel.description import build_kernel
from jitcore.passes.dead_code import dead_code
from jitcore.passes.fuse.grouping import FusionGraph, Group, Machines
from jitcore.passes.fuse.horizontal import fuse_horizontally

_LONGEST_LABEL = 48


def fuse(trace: Trace, machines: Machines) -> Trace:
    """Return the trace with its primitives fused into kernels. `machines` describes each device for the cost model."""
    graph = FusionGraph(trace, machines)
    fuse_horizontally(graph, storages_of(trace.outputs) if trace.boxed else ())
    rejected = {merge.consumer.current(): merge for merge in graph.rejected}
    kernel_names: dict[Group, str] = {}
    nodes = []
    for group in graph.order():
        if group.node:
            nodes.append(group.node)
            continue
        node = _kernel_node(group, graph, trace)
        if (merge := rejected.get(group)) and (producer := kernel_names.get(merge.producer.current())):
            node.note = f"is apart from {producer}: {merge.reason}"
        kernel_names[group] = node.op.description.name
        nodes.append(node)
    return replace(dead_code(trace.derive("fuse", nodes)), stage="fuse")


def materialised(trace: Trace, machines: Machines) -> set[Storage]:
    """Return the storages that are written to memory when the trace is fused, by a kernel or by a library call."""
    graph = FusionGraph(dead_code(trace), machines)
    by_library = {out.storage for node in trace.nodes if node.op.kind not in prims.KINDS for out in node.outputs}
    return by_library | {proxy.storage for group in graph.groups for proxy in graph.outputs_of(group)}


def _kernel_node(group: Group, graph: FusionGraph, trace: Trace) -> Node:
    """Return the node that launches the kernel of a group of loops."""
    body, outputs = graph.trace_loops.nodes_of(group.loops), graph.outputs_of(group)
    inputs, name = free_values(body), f"fused_{_label(body)}"
    symbols = symbols_in(body, inputs)
    region = Trace(trace.names.fresh(name), inputs, body, outputs, trace.names, "fuse", symbols=symbols)
    kernel = build_kernel(name, region, group.spaces, graph.machines(group.device))
    op = Op(region.name, unlinked, Kind.KERNEL, bodies=(region,), description=kernel)
    stored = dict.fromkeys(store.tensor for subkernel in kernel.subkernels for store in subkernel.stores)
    writes = tuple(tensor for tensor in stored if tensor not in outputs)
    return Node(op, (*inputs, *symbols), {}, outputs, writes, group.loops[-1].node.location)


def _label(nodes: list[Node]) -> str:
    """Return a label such as "add_relu_sum", made of the names of the ATen ops that the primitives came from."""
    names = [node.origin or prims.short_name(node.op) for node in nodes if node.op.kind is not Kind.VIEW]
    distinct = dict.fromkeys(name.strip("_").removeprefix("native_") for name in names)
    return textwrap.shorten(" ".join(distinct), _LONGEST_LABEL, placeholder="").replace(" ", "_")
