"""Finds the tensors that escape a fragment, and keeps the aliasing and autograd history that eager would give them.

A fragment runs below autograd, so autograd cannot know that one of its results is a view of another tensor. The
fragment therefore returns only the base, and the source node that made the view runs again afterwards, under eager
autograd. Where that would differ from eager, the node at fault is made opaque.

An *older* tensor is one that exists before the fragment runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from jitcore.fake_tracing.tracer import Unlowerable
from jitcore.ir import gradients, layout
from jitcore.ir.sizes import hints
from jitcore.ir.trace import Node, is_view
from jitcore.ir.transforms import TransformCall
from jitcore.ir.values import Proxy, Storage


class Escapes(NamedTuple):
    """What a fragment has to provide to the rest of the trace."""

    outputs: tuple[Proxy, ...]  # no two share memory, nor does one share memory with an input
    views: list[Node]  # run again after the fragment, under eager autograd, on its inputs and outputs


def find_escapes(nodes: list[Node], inputs: tuple[Proxy, ...], used_later: Callable[[Proxy], bool]) -> Escapes:
    """Return the outputs of a run of nodes, and the views to make again after it. Raise Unlowerable if none will do."""
    older = {proxy.storage for proxy in inputs}
    _check_writes(nodes, older)
    producers = {out: node for node in nodes for out in node.outputs}
    outputs, views = _split_off_views(filter(used_later, producers), producers, older)
    sharing = Counter(proxy.storage for proxy in outputs)
    for proxy in outputs:
        if sharing[proxy.storage] != 1:
            raise _unlowerable("its results share memory", producers[proxy])
    _check_views(nodes, views, used_later)
    return Escapes(outputs, [node for node in nodes if node in views])


def _unlowerable(reason: str, node: Node) -> Unlowerable:
    return Unlowerable(reason, node, layout_known=True)


def _split_off_views(
    escaping: Iterable[Proxy], producers: dict[Proxy, Node], older: set[Storage]
) -> tuple[tuple[Proxy, ...], set[Node]]:
    """Return the tensors that the fragment itself returns, and the view nodes that make the other escaping ones.

    The arguments of a view that is made outside must escape too, so this repeats until it finds no more views.
    """
    needed = dict.fromkeys(escaping)
    views: set[Node] = set()
    while aliasing := _aliasing_producers(needed, producers, older, views):
        for node in aliasing:
            if not is_view(node) or node.writes or node.op.bodies:
                raise _unlowerable("it returns an alias that cannot be made again", node)
            views.add(node)
            needed.update((value, None) for value in node.inputs if value in producers)
    return tuple(proxy for proxy in needed if producers[proxy] not in views), views


def _aliasing_producers(
    needed: Collection[Proxy], producers: dict[Proxy, Node], older: set[Storage], views: set[Node]
) -> list[Node]:
    """Return the nodes, not yet among `views`, that make a needed tensor which autograd must know to be an alias."""
    sharing = Counter(proxy.storage for proxy in needed)
    found = []
    for proxy in needed:
        if (node := producers[proxy]) in views:
            continue
        alias_matters = proxy.storage in older or sharing[proxy.storage] > 1 or _is_overlapping_view(proxy, node)
        if alias_matters and any(value.storage is proxy.storage for value in node.inputs):
            found.append(node)
    return found


def _is_overlapping_view(proxy: Proxy, producer: Node) -> bool:
    """Return whether a proxy is a view, made with grad enabled, whose elements may overlap.

    Autograd can follow a later write to such a tensor only if it knows that the tensor is a view.
    """
    with_grad = bool(producer.mode and producer.mode.grad)
    return with_grad and is_view(producer) and layout.may_overlap(*map(hints, proxy.layout))


def _tracked_arguments(node: Node) -> Collection[Proxy]:
    """Return the arguments of a source node that autograd tracked through it."""
    assert node.mode and node.observed
    return node.observed.tracked if node.mode.grad else ()


def _writes_history(node: Node) -> bool:
    """Return whether autograd may record a source node's writes in the history of the tensors that it writes."""
    tracked = _tracked_arguments(node)
    if isinstance(node.op.fn, TransformCall):  # the replay shows whether another tensor has got a history
        return any(proxy in tracked for proxy in node.writes)
    return bool(tracked) and (bool(node.op.bodies) or not node.outputs or any(p in tracked for p in node.writes))


def _check_writes(nodes: list[Node], older: set[Storage]) -> None:
    """Raise if a write would change the autograd history of an older tensor.

    The edges to a fragment's inputs are made after it has run, so each input must still have its earlier history then.
    A fragment that holds a backward gets no edges.
    """
    differentiated: set[Storage] = set()
    has_edges = not any(map(gradients.is_backward, nodes))
    for node in nodes:
        assert node.observed
        if _writes_history(node) and any(proxy.storage in older for proxy in node.writes):
            raise _unlowerable("it rewrites the history of an older tensor", node)
        # Even without grad, a write gives each view of that memory a new `grad_fn`, without the old one's hooks.
        if has_edges and any(proxy.storage in differentiated for proxy in node.observed.version_bumped):
            raise _unlowerable("it overwrites an older tensor that has been differentiated through", node)
        if node.observed.tracked_results or node.writes:
            differentiated.update(proxy.storage for proxy in _tracked_arguments(node) if proxy.storage in older)


def _check_views(nodes: list[Node], views: set[Node], used_later: Callable[[Proxy], bool]) -> None:
    """Raise if a view that is made again after the fragment would miss a part of its history from inside it."""
    made: dict[Proxy, Node] = {}
    for node in nodes:
        assert node.observed
        tracked = _tracked_arguments(node)
        for proxy in tracked:
            if proxy in made and used_later(proxy):  # a hook on the view must see the gradient of this use
                raise _unlowerable("it returns a view that is also differentiated through", made[proxy])
        for written in node.observed.version_bumped:
            for view in (view for proxy, view in made.items() if proxy.storage is written.storage):
                if tracked or (view.observed and view.observed.tracked_results):
                    raise _unlowerable("it returns an alias whose history a later write may change", view)
        if node in views:
            made.update(dict.fromkeys(node.outputs, node))
