"""Wraps a trace in a CUDA graph, where replaying its launches is the same as making them."""

from __future__ import annotations

from collections import Counter

from jitcore.executors import graphs
from jitcore.ir import prims
from jitcore.ir.trace import Kind, Node, Op, Trace, symbols_in
from jitcore.passes.free_dead_values import free_dead_values


def _replayable(node: Node) -> bool:
    # A seed is drawn on the host, a custom op may run Python, and an op without results reads values to check them.
    on_host = node.op is prims.SEED or node.op.name.startswith("torch.ops.") or not (node.outputs or node.writes)
    return not on_host and all(graphs.supports(value.device) for value in (*node.inputs, *node.outputs))


def capture(trace: Trace) -> Trace:
    written = trace.written()
    sharing = Counter(value.storage for value in trace.inputs)
    devices = {value.device for node in trace.nodes for value in (*node.inputs, *node.outputs)}
    if len(devices) != 1 or not all(map(_replayable, trace.nodes)) or any(sharing[storage] > 1 for storage in written):
        return trace.derive("capture", trace.nodes)
    results = tuple(value for value in trace.results if value not in trace.inputs)
    name = trace.names.fresh("cuda_graph")
    body = free_dead_values(Trace(name, trace.inputs, trace.nodes, results, trace.names))
    body.symbols = symbols_in(trace.nodes, trace.inputs)
    graphed = (graphs.GraphedBySize if body.symbols else graphs.Graphed)(body, devices.pop())
    random = any(node.op.random for node in trace.nodes)
    op = Op(name, graphed, Kind.GRAPH, ordered=True, random=random, bodies=(body,))
    writes = tuple(value for value in trace.inputs if value.storage in written)
    return trace.derive(
        "capture", [Node(op, (*trace.inputs, *body.symbols), {}, results, writes, trace.nodes[0].location)]
    )
