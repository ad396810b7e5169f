"""Finds the points at which a source trace can fail, and the nodes whose effects could not be undone by then."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from jitcore.ir import checks, rnn, streams, traits
from jitcore.ir.nesting import calls, walk
from jitcore.ir.sizes import symbols_of
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, leaves, storages_of


def _through_last(nodes: Sequence[Node], matches: Callable[[Node], bool]) -> Sequence[Node]:
    """Return the nodes up to and including the last one that matches, or none if none matches."""
    last = max((position for position, node in enumerate(nodes) if matches(node)), default=-1)
    return nodes[: last + 1]


def _is_check(node: Node) -> bool:
    """Return whether a node is a check, or an opaque node with a check in its bodies.

    The bodies of a lowered `autograd.Function` do not count, since their checks on numbers have become guards.
    """
    return node.op.fn in checks.TESTS or (node.op.kind is Kind.OPAQUE and calls(node, *checks.TESTS))


def is_caught(node: Node) -> bool:
    """Return whether the program would handle an exception that this node raised."""
    return bool(node.observed and node.observed.caught)


def is_marked_irreversible(node: Node) -> bool:
    """Return whether the recording saw a node change an input in a way that restoring its memory would not undo."""
    return bool(node.observed and node.observed.irreversible)


def through_last_check(trace: Trace) -> Sequence[Node]:
    """Return the nodes up to and including the last check. It must be possible to undo every one of them."""
    return _through_last(trace.nodes, _is_check)


def through_last_failure_point(source: Trace, has_effects: bool) -> Sequence[Node]:
    """Return the nodes up to and including the last one that can fail for reasons which the guards do not cover.

    Only the writes of these nodes need a copy. `has_effects` says whether the call has Python side effects.
    """

    def may_fail(node: Node) -> bool:
        has_doubtful_fake_kernel = bool(source.dynamic_values) and traits.has(node, Trait.CUSTOM)
        if _is_check(node) or is_caught(node) or has_doubtful_fake_kernel:
            return True
        return any(_may_raise_on_values(inner, has_effects) for inner in walk([node]))

    return _through_last(source.nodes, may_fail)


def _may_raise_on_values(node: Node, has_effects: bool) -> bool:
    """Return whether a node may raise for some values, so that the call has to be made again in eager."""
    # The epilogue does not run after an error, so only eager can make the Python side effects that precede it.
    return _may_raise_on_host(node) or (has_effects and traits.has(node, Trait.REJECTS_FLOATS | Trait.CUSTOM))


def _may_raise_on_host(node: Node) -> bool:
    """Return whether Python or a CPU kernel may raise for some values. On a GPU such an error is fatal anyway."""
    is_opaque = node.op.kind is Kind.OPAQUE
    if node.op.kind is Kind.NUMBER or (is_opaque and node.observed is None):
        return False  # it reads a size, or it was added to the trace to serve a check
    if node.op.fn in (streams.order, streams.switch):
        return False
    if (is_opaque or traits.has(node, Trait.REJECTS_NUMBERS)) and _takes_run_time_numbers(node):
        return True
    tensors = [value for value in node.inputs if isinstance(value, Proxy)]
    if any(tensor.device.type != "cpu" for tensor in tensors):
        return False
    may_take_indices = any(not tensor.dtype.is_floating_point for tensor in tensors)
    return may_take_indices or node.op.fn is int or traits.has(node, Trait.REJECTS_FLOATS_ON_CPU)


def _takes_run_time_numbers(node: Node) -> bool:
    takes_non_tensor = any(not isinstance(value, Proxy) for value in node.inputs)
    return takes_non_tensor or bool(symbols_of(leaves((node.args, node.kwargs))))


def find_irreversible(source: Trace, nodes: Sequence[Node]) -> Node | None:
    """Return one of `nodes`, which end with the last check of `source`, that could not be undone if a check failed."""
    wrappers = storages_of(value for value in source.inputs if isinstance(value, Proxy) and value.wrapping)
    return (
        next(filter(is_marked_irreversible, nodes), None)
        or next((node for node in nodes if storages_of(node.writes) & wrappers), None)  # wrappers are not copied
        or _find_irreversible_on_cuda(source, nodes)
    )


def _find_irreversible_on_cuda(source: Trace, nodes: Sequence[Node]) -> Node | None:
    """Return one of `nodes` that writes an input after a stream op, or that draws cuDNN's dropout before a branch."""
    # Checks on layouts do not count as branches: one fails only while sizes are being learnt, and they are everywhere.
    before_branch = set(_through_last(nodes, lambda node: calls(node, checks.check, checks.assume)))
    inputs, after_stream_op = storages_of(source.inputs), False
    for node in nodes:
        # The copy that undoes a write is made at the start of the call, before the waits that the write relies on.
        after_stream_op = after_stream_op or calls(node, streams.order, streams.switch)
        if after_stream_op and storages_of(node.writes) & inputs:
            return node
        if node in before_branch and rnn.draws_irreversibly(node):
            return node
    return None
