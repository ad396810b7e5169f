"""Finds the views that linked code need not make on each call. Making and freeing one costs as much as a launch."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from torch import Tensor

from jitcore._torch.memory import unowned_alias
from jitcore.ir import layout, prims, traits
from jitcore.ir.trace import Kind, Node, Trace, symbols_in
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Value, values_in
from jitcore.kernel.product import Product

_MAX_ADDRESSES = 4


class KeptViews(dict[int, Tensor]):
    """One view of an input, such as a transposed weight, for each of the first few addresses that the input has had.

    The views own no memory, so they keep nothing alive. Each is used only while the input is at that address again.
    """

    def keep(self, base: Tensor, view: Tensor) -> Tensor:
        """Remember `view` under the address of `base` if there is room, and return it."""
        if len(self) < _MAX_ADDRESSES and view.untyped_storage().data_ptr():
            self[base.data_ptr()] = unowned_alias(view, layout.span(tuple(view.shape), view.stride()))
        return view


def _users(trace: Trace) -> dict[Value, list[Node | None]]:
    """Return the nodes that use each value, with None for the trace's caller."""
    users: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in trace.results})
    for node in trace.nodes:
        for value in node.inputs:
            users[value].append(node)
    return users


def _sole_reshapes(trace: Trace) -> dict[Proxy, Node]:
    """Return the values whose only use is a view of all their memory, each with the node of that view."""

    def covers(view: Proxy, base: Proxy) -> bool:
        return view.numel == base.numel and layout.is_dense(*view.layout) and layout.is_dense(*base.layout)

    users, views = _users(trace), (node for node in trace.nodes if node.op.kind is Kind.VIEW)
    return {node.args[0]: node for node in views if users[node.args[0]] == [node] and covers(node.result, node.args[0])}


def is_small_product(node: Node | None) -> bool:
    """Return whether a node is a matrix product that an executor runs, given only the addresses of its tensors."""
    return node is not None and isinstance(node.op.description, Product)


class Unmade(NamedTuple):
    """The views whose variables can be given the same object as their bases'."""

    # For each value that is only reshaped, the node of that view. A new result is allocated in the view's layout.
    reshapes: dict[Proxy, Node]
    # The base of each other view that starts where its base does, and that only small products read.
    bases: dict[Proxy, Proxy]


def unmade_views(trace: Trace) -> Unmade:
    """Return the views of a trace that linked code need never make."""
    users, reshapes = _users(trace), _sole_reshapes(trace)
    views = (n for n in trace.nodes if n.op.kind is Kind.VIEW and n.args[3] == 0 and n.args[0] not in reshapes)
    return Unmade(reshapes, {n.result: n.args[0] for n in views if all(map(is_small_product, users[n.result]))})


def sole_owners(trace: Trace) -> set[Proxy]:
    """Return the outputs whose memory is the trace's own and leaves it through no other tensor.

    Such an output is often no view in eager, and autograd limits what can be done with a view. For example, one that
    was made without grad cannot later be updated in place with grad.
    """
    ours = (*prims.KINDS, Kind.KERNEL, Kind.GRAPH)
    foreign = (node for node in trace.nodes if node.op.kind not in ours and not traits.has(node, Trait.ATEN))
    held = {*trace.inputs, *trace.results, *(value for node in foreign for value in (*node.inputs, *node.outputs))}
    holders = Counter(value.storage for value in held if isinstance(value, Proxy))
    outputs = () if trace.boxed else values_in(trace.outputs)
    return {out for out in outputs if isinstance(out, Proxy) and holders[out.storage] == 1}


def matmul_operand_views(trace: Trace) -> set[Node]:
    """Return the nodes that make a view of an input, with fixed sizes, that only matrix products use.

    Such a view can be kept between calls, since a matrix product keeps no reference to its operands.
    """
    # A backward may free an input as soon as it has a view of it, so there the view has to own its memory.
    inputs, users = set(() if trace.boxed else trace.inputs), _users(trace)
    views = (node for node in trace.nodes if node.op.kind is Kind.VIEW and node.args[0] in inputs)
    return {
        node
        for node in views
        if node.result.device.type in ("cpu", "cuda") and not symbols_in([node])
        if all(user and traits.has(user, Trait.MATMUL) and not user.writes for user in users[node.result])
    }
