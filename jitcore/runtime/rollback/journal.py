"""Saves only the elements that a write is about to replace, so that undoing it needs no copy of a large buffer."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from jitcore import _torch
from jitcore.ir import prims, traits
from jitcore.ir.trace import Kind, Node, Op, Trace
from jitcore.ir.values import Proxy, Storage, Value, values_in

Journal = list[Callable[[], Any]]  # each function undoes one write; they are called in reverse order


def keep_view(journal: Journal, base: Tensor, *view: Any) -> None:
    """Journal the view of `base` that has this shape, strides and relative offset, or else all of `base`."""
    with _torch.below_autograd():
        target = prims.OPS["strided"].fn(base, *view) if view else base
        journal.append(partial(target.copy_, target.clone()))


def keep_items(journal: Journal, tensor: Tensor, subscript: Any) -> None:
    """Journal the elements `tensor[subscript]`."""
    with _torch.below_autograd():
        journal.append(partial(operator.setitem, tensor, subscript, tensor[subscript].clone()))


def keep_scattered(journal: Journal, tensor: Tensor, dim: int, index: Tensor) -> None:
    """Journal the elements that `tensor.scatter_(dim, index, ...)` writes."""
    with _torch.below_autograd():
        journal.append(partial(tensor.scatter_, dim, index, tensor.gather(dim, index)))


_OPS = {fn: Op(fn.__name__, fn, Kind.OPAQUE) for fn in (keep_view, keep_items, keep_scattered)}
_ALL = slice(None)
# For each op that writes by index, a rule. It takes the op's arguments, and returns the function that journals the
# write, followed by the arguments which that function takes after the tensor.
_INDEXED_WRITES: dict[str, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys(
        ("index_copy_", "index_add_", "index_fill_", "index_reduce_"),
        lambda x, dim, index, *_: (keep_items, (*[_ALL] * (dim % x.ndim), index)),
    ),
    **dict.fromkeys(
        ("scatter_", "scatter_add_", "scatter_reduce_"), lambda x, dim, index, *_: (keep_scattered, dim, index)
    ),
    "index_put_": lambda x, indices, *_: (keep_items, tuple(_ALL if i is None else i for i in indices)),
    "setitem": lambda x, subscript, *_: (keep_items, subscript),
}


class _Save(NamedTuple):
    """A call `fn(journal, target, *args)` that has to come before a write."""

    fn: Any
    target: Proxy
    args: tuple[Any, ...]
    nbytes: int  # an estimate of how much it copies


def _saves_for(node: Node, target: Proxy) -> list[_Save]:
    """Return the calls that journal what a node overwrites of `target`."""
    if node.op.kind is Kind.KERNEL:
        views = (view for inner in node.op.bodies[0].nodes for view in inner.writes if view.storage is target.storage)
        return [_Save(keep_view, target, (*view.layout, view.offset - target.offset), view.nbytes) for view in views]
    rule = _INDEXED_WRITES.get(traits.name(node))
    if rule and len(node.args) > 2 and node.args[0] is target and target.ndim:
        fn, *args = rule(*node.args)
        nbytes = sum(value.nbytes for value in values_in(node.args[1:]) if isinstance(value, Proxy))
        return [_Save(fn, target, tuple(args), nbytes)]
    return [_Save(keep_view, target, (), target.nbytes)]


def _budgets(trace: Trace, storages: Collection[Storage]) -> dict[Storage, int]:
    """Return how many bytes a journal may save of each input among `storages`, which is as many as a whole copy.

    Where the two cost the same, the journal is better: it leaves alone the elements that other threads may be writing.
    """
    budgets: dict[Storage, int] = defaultdict(int)
    for value in trace.inputs:
        if isinstance(value, Proxy) and value.storage in storages:
            budgets[value.storage] += value.nbytes
    return budgets


def add_journal(trace: Trace, storages: Collection[Storage]) -> tuple[Trace, set[Storage]]:
    """Journal the writes to those of `storages` for which that is cheaper than a whole copy.

    Return the new trace, which takes the journal as a further input, and the journalled storages. If there are none,
    the trace is returned unchanged.
    """
    budgets = _budgets(trace, storages)
    saves: dict[Node, list[_Save]] = defaultdict(list)
    for node in trace.nodes:
        for target in (proxy for proxy in node.writes if proxy.storage in budgets):
            for save in _saves_for(node, target):
                saves[node].append(save)
                budgets[target.storage] -= save.nbytes + 1
    journalled = {storage for storage, left in budgets.items() if left >= 0}
    if not journalled:
        return trace, journalled

    journal, nodes = Value(trace.names.fresh("journal")), []
    for node in trace.nodes:
        for save in saves[node]:
            if save.target.storage in journalled:
                args = (journal, save.target, *save.args)
                nodes.append(Node(_OPS[save.fn], args, location=node.location, mode=node.mode))
        nodes.append(node)
    return replace(trace, inputs=(*trace.inputs, journal), nodes=nodes), journalled
