"""What leaves a fragment, and how it keeps the aliasing and the history that eager would give it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from jitcore.fake_tracing.tracer import Unlowerable
from jitcore.ir import layout
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Node, is_view
from jitcore.ir.values import Proxy, Storage


class Exits(NamedTuple):
    outputs: tuple[Proxy, ...]  # no two share memory, nor does one with an input
    views: list[Node]  # run again after the fragment, under eager autograd, on its inputs and outputs


def _keep_opaque(reason: str, node: Node) -> Unlowerable:
    return Unlowerable(reason, node, layout_known=True)


def _check_writes(nodes: list[Node], older: set[Storage]) -> None:
    """A fragment's edges are made after it has run, so they must be the ones that its inputs had before."""
    differentiated: set[Storage] = set()
    for node in nodes:
        assert node.mode and node.observed
        tracked = node.observed.tracked if node.mode.grad else {}
        changes_history = node.op.bodies or not node.outputs or any(proxy in tracked for proxy in node.writes)
        if tracked and changes_history and any(proxy.storage in older for proxy in node.writes):
            raise _keep_opaque("it rewrites the history of an older tensor", node)
        # Even without grad, a write gives each view of that memory a new `grad_fn`, without the old one's hooks.
        if any(proxy.storage in differentiated for proxy in node.observed.counted):
            raise _keep_opaque("it overwrites an older tensor that has been differentiated through", node)
        if node.observed.tracked_results or node.writes:
            differentiated.update(proxy.storage for proxy in tracked if proxy.storage in older)


def _check_views(nodes: list[Node], views: set[Node], used_later: Callable[[Proxy], bool]) -> None:
    """A view that is made again after the fragment has missed whatever happened to its history in there."""
    made: dict[Proxy, Node] = {}
    for node in nodes:
        assert node.mode and node.observed
        tracked = node.observed.tracked if node.mode.grad else {}
        for proxy in tracked:
            if proxy in made and used_later(proxy):  # a hook on it must see the gradient of this use
                raise _keep_opaque("it returns a view that is also differentiated through", made[proxy])
        for written in node.observed.counted:
            for view in (view for proxy, view in made.items() if proxy.storage is written.storage):
                if tracked or (view.observed and view.observed.tracked_results):
                    raise _keep_opaque("it returns an alias whose history a later write may change", view)
        if node in views:
            made.update(dict.fromkeys(node.outputs, node))


def _needs_its_base(proxy: Proxy, maker: Node) -> bool:
    """Autograd cannot follow a later write to a tensor that overlaps itself, unless it knows it for a view."""
    return bool(maker.mode and maker.mode.grad) and is_view(maker) and layout.may_overlap(*map(hints, proxy.layout))


def find_exits(nodes: list[Node], inputs: tuple[Proxy, ...], used_later: Callable[[Proxy], bool]) -> Exits:
    older: set[Storage] = {proxy.storage for proxy in inputs}
    _check_writes(nodes, older)
    maker = {out: node for node in nodes for out in node.outputs}
    needed = dict.fromkeys(filter(used_later, maker))
    views: set[Node] = set()
    while True:
        sharing = Counter(proxy.storage for proxy in needed)
        aliases = [
            p
            for p in needed
            if maker[p] not in views and (p.storage in older or sharing[p.storage] > 1 or _needs_its_base(p, maker[p]))
        ]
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
    _check_views(nodes, views, used_later)
    return Exits(outputs, [node for node in nodes if node in views])
