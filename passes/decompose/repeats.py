"""Remembers what a rule made of a call, so that it need not run again for the same call on other tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from jitcore.ir.trace import Node
from jitcore.ir.values import CONSTANTS, Names, Proxy, Storage, leaves, map_leaves


class Repeats:
    """The primitives of the first call of each form in one trace, or None where the rule declined that call."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._first: dict[Any, tuple[Node, list[Node] | None]] = {}

    def primitives(self, node: Node, apply_rule: Callable[[], list[Node] | None]) -> list[Node] | None:
        """Return what `apply_rule` gives for a node, by copying the primitives of an earlier one if possible."""
        if (form := _form(node)) is None:
            return apply_rule()
        if form not in self._first:
            self._first[form] = node, (nodes := apply_rule())
            return nodes
        first, nodes = self._first[form]
        return nodes and self._moved(nodes, first, node)

    def _moved(self, nodes: list[Node], first: Node, node: Node) -> list[Node]:
        """Return the primitives of `first`, with the tensors of `node` and with new temporaries."""
        own = dict(zip((*first.inputs, *first.outputs), (*node.inputs, *node.outputs)))
        storages = {old.storage: new.storage for old, new in own.items()}

        def move(leaf: Any) -> Any:
            if type(leaf) is not Proxy:
                return leaf
            if leaf not in own:
                storage = storages.setdefault(leaf.storage, Storage())
                own[leaf] = Proxy(self._names.fresh(), leaf.dtype, leaf.device, *leaf.layout, leaf.offset, storage)
            return own[leaf]

        return [
            each.replace(
                args=map_leaves(move, each.args),
                result=move(each.result),
                writes=tuple(map(move, each.writes)),
                location=node.location,
                checkpointed=node.checkpointed,
            )
            for each in nodes
        ]


def _form(node: Node) -> Any:
    """Return a key that is equal for two calls if a rule cannot tell them apart, or None if there is no such key.

    A random op depends on the draws before it, and a tensor of indices on what is known of its range.
    """
    tensors, call = (*node.inputs, *node.outputs), (node.args, node.kwargs, node.result, node.writes)
    if node.op.random or any(t.dtype is torch.int64 or t.lazy or not t.is_fixed or 0 in t.shape for t in tensors):
        return None
    if not all(type(leaf) is Proxy or _is_told_by_repr(leaf) for leaf in leaves(call)):
        return None
    positions = {tensor: {position} for position, tensor in enumerate(tensors)}  # no constant is a set
    storages = [tensor.storage for tensor in tensors]
    layouts = [(t.dtype, t.device, t.shape, t.strides, t.offset, storages.index(t.storage)) for t in tensors]
    return node.op, repr(map_leaves(lambda leaf: positions[leaf] if type(leaf) is Proxy else leaf, call)), *layouts


def _is_told_by_repr(leaf: Any) -> bool:
    return type(leaf) in CONSTANTS or type(leaf) is bool or (type(leaf) is float and not math.isnan(leaf))
