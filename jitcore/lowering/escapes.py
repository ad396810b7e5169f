"""What leaves a region, and how it keeps the aliasing and the history that eager would give it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from jitcore.ir.trace import Node, is_view
from jitcore.ir.values import Proxy, Storage
from jitcore.lowering.tracer import Unlowerable


class Exits(NamedTuple):
    outputs: tuple[Proxy, ...]  # no two share memory, nor does one with an input
    views: list[Node]  # run again after the region, under eager autograd, on its inputs and outputs


def _keep_opaque(reason: str, node: Node) -> Unlowerable:
    return Unlowerable(reason, node, layout_known=True)


def find_exits(nodes: list[Node], inputs: tuple[Proxy, ...], used_later: Callable[[Proxy], bool]) -> Exits:
    older: set[Storage] = {proxy.storage for proxy in inputs}
    for node in nodes:
        assert node.mode and node.observed
        if node.mode.grad and node.observed.tracked and any(proxy.storage in older for proxy in node.writes):
            changes_history = node.op.bodies or not node.outputs or any(p in node.observed.tracked for p in node.writes)
            if changes_history:
                raise _keep_opaque("it rewrites the history of an older tensor", node)
    maker = {out: node for node in nodes for out in node.outputs}
    needed = dict.fromkeys(filter(used_later, maker))
    views: set[Node] = set()
    while True:
        sharing = Counter(proxy.storage for proxy in needed)
        aliases = [p for p in needed if (p.storage in older or sharing[p.storage] > 1) and maker[p] not in views]
        pending = [p for p in aliases if any(value.storage is p.storage for value in maker[p].inputs)]
        if not pending:
            break
        for node in (maker[proxy] for proxy in pending):
            if not is_view(node) or node.writes or node.op.bodies:
                raise _keep_opaque("it returns an alias that cannot be made again", node)
            views.add(node)
            needed.update((value, None) for value in node.inputs if value in maker)
    outputs = tuple(proxy for proxy in needed if maker[proxy] not in views)
    for proxy, count in zip(outputs, map(Counter(p.storage for p in outputs).get, (p.storage for p in outputs))):
        if count != 1:
            raise _keep_opaque("its results share memory", maker[proxy])
    # A hook on a view must see the gradient of its uses in here, which a view made again would miss.
    for node in nodes:
        for proxy in node.observed.tracked if node.observed and node.mode and node.mode.grad else ():
            if maker.get(proxy) in views and used_later(proxy):
                raise _keep_opaque("it returns a view that is also differentiated through", maker[proxy])
    return Exits(outputs, [node for node in nodes if node in views])
