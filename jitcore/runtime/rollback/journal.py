"""Keeps only the elements that a write is about to replace, so that undoing it needs no copy of a large buffer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from jitcore import _torch
from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Proxy, Storage, Value, values_in

Journal = list[Callable[[], Any]]  # steps back, to be taken last first


def keep_view(journal: Journal, base: Tensor, *view: Any) -> None:
    with _torch.below_autograd():
        target = prims.OPS["strided"].fn(base, *view) if view else base
        journal.append(partial(target.copy_, target.clone()))


def keep_items(journal: Journal, tensor: Tensor, subscript: Any) -> None:
    with _torch.below_autograd():
        journal.append(partial(operator.setitem, tensor, subscript, tensor[subscript].clone()))


def keep_scattered(journal: Journal, tensor: Tensor, dim: int, index: Tensor) -> None:
    with _torch.below_autograd():
        journal.append(partial(tensor.scatter_, dim, index, tensor.gather(dim, index)))


_OPS = {fn: Op(fn.__name__, fn, Kind.OPAQUE) for fn in (keep_view, keep_items, keep_scattered)}
_ALL = slice(None)
# For each op that writes by index, what to keep, from its leading arguments.
_BY_INDEX: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(
        ("index_copy_", "index_add_", "index_fill_", "index_reduce_"),
        lambda x, dim, index, *_: (keep_items, x, (*[_ALL] * (dim % x.ndim), index)),
    ),
    **dict.fromkeys(
        ("scatter_", "scatter_add_", "scatter_reduce_"), lambda x, dim, index, *_: (keep_scattered, x, dim, index)
    ),
    "index_put_": lambda x, indices, *_: (keep_items, x, tuple(_ALL if i is None else i for i in indices)),
    "setitem": lambda x, subscript, *_: (keep_items, x, subscript),
}


def _keepers(node: Node, target: Proxy) -> list[tuple[tuple[Any, ...], int]]:
    """The calls that keep what a node overwrites of a tensor, each with about how many bytes that is."""
    if node.op.kind is Kind.KERNEL:
        parts = (p for inner in node.op.bodies[0].nodes for p in inner.writes if p.storage is target.storage)
        return [((keep_view, target, *p.layout, p.offset - target.offset), p.nbytes) for p in parts]
    rule = _BY_INDEX.get(traits.name(node))
    if rule and len(node.args) > 2 and node.args[0] is target and target.ndim:
        return [(rule(*node.args), sum(v.nbytes for v in values_in(node.args[1:]) if isinstance(v, Proxy)))]
    return [((keep_view, target), target.nbytes)]


def add_journal(trace: Trace, storages: Collection[Storage]) -> tuple[Trace, set[Storage]]:
    """The trace with a journal as its last input, and those of `storages` for which that beats a copy."""
    budget: dict[Storage, int] = {}
    for value in (v for v in trace.inputs if isinstance(v, Proxy) and v.storage in storages):
        budget[value.storage] = budget.get(value.storage, 0) + value.nbytes // 2
    calls: dict[Node, list[tuple[Any, ...]]] = {}
    for node in trace.nodes:
        for target in (proxy for proxy in node.writes if proxy.storage in budget):
            for call, size in _keepers(node, target):
                calls.setdefault(node, []).append(call)
                budget[target.storage] -= size + 1
    kept = {storage for storage, left in budget.items() if left >= 0}
    if not kept:
        return trace, kept
    journal, nodes = Value(trace.names.fresh("journal")), []
    for node in trace.nodes:
        wanted = (call for call in calls.get(node, ()) if call[1].storage in kept)
        nodes += [
            *(Node(_OPS[fn], (journal, *args), location=node.location, mode=node.mode) for fn, *args in wanted),
            node,
        ]
    return replace(trace, inputs=(*trace.inputs, journal), nodes=nodes), kept
