"""Taking back what a run did before it failed, so that another trace or eager can start afresh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import checks, rnn, streams, traits, wrapping
from jitcore.ir.checks import memory_of
from jitcore.ir.nesting import calls
from jitcore.ir.sizes import symbols_of
from jitcore.ir.trace import Kind, Node, Trace
from jitcore.ir.traits import Trait, communicates
from jitcore.ir.values import Proxy, leaves, storages_of
from jitcore.runtime import rng
from jitcore.runtime.rollback.collectives import add_collective_log
from jitcore.runtime.rollback.journal import add_journal


def is_check(node: Node) -> bool:
    """The guards have settled the checks on numbers in a Function that was lowered."""
    inner = (step for body in node.op.bodies for step in body.nodes) if node.op.kind is Kind.OPAQUE else ()
    return node.op.fn in checks.TESTS or any(_checks_within(step) for step in inner)


def _checks_within(node: Node) -> bool:
    return node.op.fn in checks.TESTS or any(_checks_within(step) for body in node.op.bodies for step in body.nodes)


def _rejects_values_on_host(node: Node) -> bool:
    """Whether Python or a CPU kernel may raise for some values. On a GPU such an error is fatal to the process."""
    tensors = [value for value in node.inputs if isinstance(value, Proxy)]
    if node.op.kind is Kind.NUMBER or (node.observed is None and node.op.kind is Kind.OPAQUE):
        return False  # it reads a size, or sits among the checks
    if node.op.fn in (streams.order, streams.switch):
        return False
    if node.op.kind is Kind.OPAQUE and (
        len(tensors) < len(node.inputs) or symbols_of(leaves((node.args, node.kwargs)))
    ):
        return True  # it computes with run-time numbers
    if any(tensor.device.type != "cpu" for tensor in tensors):
        return False
    indexes = any(not tensor.dtype.is_floating_point for tensor in tensors)
    return indexes or node.op.fn is int or traits.has(node, Trait.REJECTS_FLOATS_ON_CPU)


def _may_raise_on_values(node: Node, has_effects: bool) -> bool:
    if _rejects_values_on_host(node) or (has_effects and traits.has(node, Trait.REJECTS_FLOATS | Trait.CUSTOM)):
        return True
    return any(_may_raise_on_values(inner, has_effects) for body in node.op.bodies for inner in body.nodes)


def _obstacle_on_cuda(trace: Trace, nodes: list[Node]) -> Node | None:
    """Return one of `nodes`, which end with a check, whose effect on a GPU could not be taken back."""
    inputs, ordered = storages_of(trace.inputs), False
    # A check on layouts fails only while sizes are being learnt, and every opaque node has one.
    last_branch = max((n for n, node in enumerate(nodes) if calls(node, checks.check, checks.assume)), default=-1)
    for index, node in enumerate(nodes):
        # The copy that undoes a write is made at the start of the call, before the waits that the write relies on.
        ordered = ordered or calls(node, streams.order, streams.switch)
        if (ordered and storages_of(node.writes) & inputs) or (index <= last_branch and rnn.draws_irreversibly(node)):
            return node
    return None


class Undo:
    """What an entry has to keep while it runs. Writes after the last point of failure need no copy."""

    def __init__(self, trace: Trace, executed: Trace, generators: list[torch.Generator], has_effects: bool) -> None:
        """`trace` is the source trace with its checks. What has to run is `self.executed`."""
        nodes = trace.nodes

        def must_survive(node: Node) -> bool:
            return (
                is_check(node)
                or bool(node.observed and node.observed.caught)
                or (bool(trace.varying) and traits.has(node, Trait.CUSTOM))  # its fake kernel may prove wrong
                or _may_raise_on_values(node, has_effects)
            )

        last = max((index for index, node in enumerate(nodes) if must_survive(node)), default=-1)
        last_check = max((index for index, node in enumerate(nodes) if is_check(node)), default=-1)
        self.has_checks = last_check >= 0
        self.obstacle = next((n for n in nodes[: last_check + 1] if n.observed and n.observed.irreversible), None)
        wrapped = storages_of(v for v in trace.inputs if isinstance(v, Proxy) and v.wrapping)
        self.obstacle = self.obstacle or next(
            (n for n in nodes[: last_check + 1] if storages_of(n.writes) & wrapped), None
        )
        self.obstacle = self.obstacle or _obstacle_on_cuda(trace, nodes[: last_check + 1])
        self.switches = any(calls(node, streams.switch) for node in nodes)
        self.storages = {proxy.storage for node in nodes[: last + 1] for proxy in node.writes}
        self.executed, journalled = add_journal(executed, self.storages)
        catches = any(node.observed and node.observed.caught for node in nodes)
        window = max((n for n, node in enumerate(self.executed.nodes) if catches or is_check(node)), default=-1)
        with_collectives = add_collective_log(self.executed, window)
        self.executed, self.has_collective_log = with_collectives or self.executed, with_collectives is not None
        self._repeatable = set(self.executed.nodes[: window + 1])
        self.has_journal = bool(journalled)
        tensors = ((n, v.storage) for n, v in enumerate(trace.inputs) if isinstance(v, Proxy) and not v.wrapping)
        self.tensors = [(n, storage not in journalled) for n, storage in tensors if storage in self.storages]
        self.generators = rng.drawn_from(executed.nodes, generators)
        self.objects = [n for n, value in enumerate(trace.inputs) if not isinstance(value, Proxy)]
        changed = {node.args[0] for node in nodes[: last + 1] if node.op is checks.REBIND and node.result.wrapping}
        self.wrappers = [n for n, value in enumerate(trace.inputs) if value in changed]
        self.needed = bool(self.wrappers or self.tensors or self.generators or self.objects or self.switches)
        self._arguments = storages_of(trace.inputs) - {trace.inputs[n].storage for n, _ in self.tensors}

    def commits(self, node: Node) -> bool:
        """Whether a run that has reached this node can no longer be taken back."""
        if communicates(node) and node not in self._repeatable:
            return True
        return bool(node.observed and node.observed.irreversible) or bool(storages_of(node.writes) & self._arguments)

    def save(self, inputs: Sequence[Any]) -> Any:
        private = [inputs[n] for n in self.objects if isinstance(inputs[n], rng.SOURCES)]
        with _torch.below_autograd():
            copies = [
                (inputs[n], memory_of(inputs[n]).clone() if whole else None, _torch.version(inputs[n]))
                for n, whole in self.tensors
            ]
        return rng.save([*self.generators, *private]), copies, [wrapping.snapshot(inputs[n]) for n in self.wrappers]


def restore(states: rng.States, copies: Sequence[tuple[torch.Tensor, Any, int]], journal: Sequence[Any] = ()) -> None:
    rng.restore(states)
    with _torch.below_autograd():
        for step in reversed(journal):
            step()
    for tensor, copy, version in reversed(copies):
        if copy is not None:
            with _torch.below_autograd():
                memory_of(tensor).copy_(copy)
        if not tensor.is_inference():
            _torch.set_versions((tensor,), (version,))
