"""Copies a source trace, so that lowering can edit the copy and leave the recording as it was."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from jitcore.frontend.lookasides.torch.autograd_function import FunctionCall
from jitcore.ir.attention import FlexAttention, MaskMaker
from jitcore.ir.control_flow import ControlFlow
from jitcore.ir.trace import Node, Observed, Op, Trace
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Names, Proxy, map_leaves


def copy_source(source: Trace) -> Trace:
    """Return a copy of a source trace with its own nodes, proxies, autograd.Function bodies and allocator of names.

    Storages, other ops and values that are not tensors are shared with the original, since nothing changes them.
    """
    return _Copier(copy.deepcopy(source.names)).trace(source)


def with_body(node: Node, nodes: list[Node]) -> Node:
    """Return a copy of the node of an autograd.Function or of a transform, whose body consists of `nodes`.

    The node of a `cond`, a loop or attention is returned as it is. Its bodies need no further checks.
    """
    call = node.op.fn
    if isinstance(call, (ControlFlow, FlexAttention, MaskMaker)):
        return node
    if isinstance(call, TransformCall):
        body = replace(call.body, nodes=nodes)
        return replace(node, op=replace(node.op, fn=TransformCall(body), bodies=(body,)))
    assert isinstance(call, FunctionCall)
    return replace(node, op=_calling(node.op, replace(call, forward=replace(call.forward, nodes=nodes))))


def _calling(op: Op, call: FunctionCall) -> Op:
    """Return an op like `op` for another call. Both the op and the call refer to the body."""
    return replace(op, fn=call, bodies=(call.forward,))


class _Copier:
    """Copies the parts of one trace. Each proxy is copied once, however many nodes and bodies mention it."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self._proxies: dict[Proxy, Proxy] = {}

    def leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, Proxy):
            return leaf
        if leaf not in self._proxies:
            self._proxies[leaf] = replace(leaf, inner=tuple(map(self.leaf, leaf.inner)))
        return self._proxies[leaf]

    def tree(self, tree: Any) -> Any:
        return map_leaves(self.leaf, tree)

    def trace(self, trace: Trace) -> Trace:
        return replace(
            trace,
            inputs=self.tree(trace.inputs),
            nodes=[*map(self.node, trace.nodes)],
            outputs=self.tree(trace.outputs),
            names=self.names,
            dynamic_values={self.leaf(value): variation for value, variation in trace.dynamic_values.items()},
        )

    def node(self, node: Node) -> Node:
        args, kwargs, result, writes = self.tree((node.args, node.kwargs, node.result, node.writes))
        op = _calling(node.op, self.function_call(node.op.fn)) if isinstance(node.op.fn, FunctionCall) else node.op
        observed = self.observed(node.observed) if node.observed else None
        return node.replace(op=op, args=args, kwargs=kwargs, result=result, writes=writes, observed=observed)

    def observed(self, observed: Observed) -> Observed:
        return observed._replace(
            tracked={self.leaf(proxy): is_leaf for proxy, is_leaf in observed.tracked.items()},
            tracked_results=frozenset(map(self.leaf, observed.tracked_results)),
            version_bumped=self.tree(observed.version_bumped),
        )

    def function_call(self, call: FunctionCall) -> FunctionCall:
        arguments, returned, state, extras = self.tree((call.arguments, call.returned, call.state, call.extras))
        forward = self.trace(call.forward)
        return replace(call, forward=forward, arguments=arguments, returned=returned, state=state, extras=extras)
