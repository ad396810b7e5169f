"""Makes a backward hand over its gradients in batches while it runs, so that the engine can use the first ones early.

The linked function becomes a generator. After each batch it yields a dict of gradients, and it returns the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jitcore.ir import checks
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy, Value

BATCH_BYTES = 25 << 20  # that of one of DDP's buckets


def stream_gradients(trace: Trace, batches: Sequence[Mapping[int, Proxy]]) -> Trace:
    """Return a backward that yields each batch but the last. A batch maps positions of gradients to their inputs.

    A hook may change a gradient or its input in place, so a batch is handed over only after the last use of both.
    """
    last_use = {value.storage: n for n, node in enumerate(trace.nodes) for value in (*node.inputs, *node.outputs)}
    outputs, after, place = list(trace.outputs), defaultdict[int, list[Node]](list), 0
    for batch in batches[:-1]:
        gradients = {position: outputs[position] for position in batch}
        used = (value for value in (*gradients.values(), *batch.values()) if value is not None)
        place = max(place, *(last_use.get(value.storage, 0) for value in used))
        if place >= len(trace.nodes) - 1:
            break
        # The function's own variables are deleted before it yields, so that the engine need not copy the gradients.
        parcel = Value(trace.names.fresh("gradients"))
        after[place] += [Node(checks.PACK, (gradients,), {}, parcel), Node(checks.YIELD, (parcel,))]
        for position in batch:
            outputs[position] = None
    nodes = [each for n, node in enumerate(trace.nodes) for each in (node, *after.get(n, ()))]
    return replace(trace.derive("stream gradients", nodes), outputs=tuple(outputs))
