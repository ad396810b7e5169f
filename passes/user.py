"""Runs a user's pass on a copy of the trace and verifies the result, so that a mistake is reported under its name."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from jitcore.errors import InvalidTrace, KernelWarning, summary
from jitcore.ir.sizes import Undecided
from jitcore.ir.trace import Node, Op, Pass, Trace, symbols_in
from jitcore.ir.values import Proxy, map_leaves
from jitcore.ir.verifier import verify


def _copy(trace: Trace) -> Trace:
    """Return a copy of a trace with new nodes.

    A user's pass may edit nodes in place. That must not change an earlier stage, nor leave `Node.inputs` stale.
    """
    nodes = [replace(n, args=map_leaves(lambda x: x, tuple(n.args)), kwargs=dict(n.kwargs)) for n in trace.nodes]
    return replace(trace, nodes=nodes, inputs=tuple(trace.inputs), outputs=tuple(trace.outputs))


def _tensor_types(values: tuple[Any, ...]) -> list[Any]:
    """Return the values with each tensor replaced by its dtype, device and layout."""
    return [(v.dtype, v.device, v.layout) if isinstance(v, Proxy) else v for v in values]


def supervised(user_pass: Pass) -> Pass:
    """Return a pass that runs `user_pass`, and raises an error that names it if it fails or breaks the trace."""
    named = getattr(user_pass, "func", user_pass)  # a partial goes by its function's name
    name = getattr(named, "__name__", type(named).__name__)

    def run(trace: Trace) -> Trace:
        try:
            result = user_pass(_copy(trace))
        except KernelWarning:
            raise
        except Exception as error:
            # `Undecided` has the trace compiled again with fixed sizes, where a real mistake will raise once more.
            if symbols_in(trace.nodes, trace.inputs):
                raise Undecided(f"the pass {name!r} cannot take a symbol: {summary(error)}") from error
            raise InvalidTrace(f"the pass {name!r} raised {summary(error)}") from error
        if not isinstance(result, Trace):
            raise TypeError(f"the pass {name} must return a Trace, not {type(result).__name__}")
        result = replace(result, stage=name, nodes=list(result.nodes))
        for node in result.nodes:
            if not isinstance(node, Node) or not isinstance(node.op, Op):
                what = f"a node whose op is {node.op!r}" if isinstance(node, Node) else repr(node)
                raise InvalidTrace(f"after pass {name!r}: the trace holds {what}; make nodes with replace_pattern")
        result = _copy(result)
        if result.inputs != trace.inputs or _tensor_types(result.saved) != _tensor_types(trace.saved):
            raise InvalidTrace(f"after pass {name!r}: the inputs, or the values saved for the backward, have changed")
        verify(result, trace)
        return result

    return run
