"""Decides what has to be saved before a compiled trace runs, saves it, and restores it if the run fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import checks, streams, traits, wrapping
from jitcore.ir.checks import memory_of
from jitcore.ir.nesting import calls
from jitcore.ir.trace import Node, Trace
from jitcore.ir.values import Proxy, Storage, storages_of
from jitcore.runtime import rng
from jitcore.runtime.rollback import analysis
from jitcore.runtime.rollback.collectives import add_collective_log
from jitcore.runtime.rollback.journal import Journal, add_journal

# A tensor, a copy of its memory or None if the journal covers it, and its version.
SavedTensor = tuple[Tensor, Tensor | None, int]
# The arguments of `restore`.
Snapshot = tuple[rng.States, list[SavedTensor], Journal]


class RollbackPlan:
    """What one cache entry saves in each run, and up to which node a run can be rolled back.

    `executed` is the trace that has to run. After its own inputs it takes a journal if `has_journal`, and then a
    collective log if `has_collective_log`. If there is an `irreversible_node`, the trace must not run at all.
    """

    def __init__(self, source: Trace, compiled: Trace, generators: list[torch.Generator], has_effects: bool) -> None:
        """Analyse `source`, the source trace with its checks, and add to `compiled` the nodes that a rollback needs.

        `generators` are the default generators of the trace's devices. `has_effects` says whether the call has Python
        side effects.
        """
        checked = analysis.through_last_check(source)
        self.has_checks = bool(checked)
        self.irreversible_node = analysis.find_irreversible(source, checked)
        self.switches_streams = any(calls(node, streams.switch) for node in source.nodes)

        # A write after the last point of failure is never undone, so it needs no copy.
        undoable = analysis.through_last_failure_point(source, has_effects)
        written = _written_tensors(source, undoable)
        self.executed, journalled = add_journal(compiled, set(written.values()))
        self.has_journal = bool(journalled)
        self._log_collectives(source)

        self._generators = rng.drawn_from(compiled.nodes, generators)
        # The position of each tensor to save, and whether it needs a whole copy.
        self._tensors = [(position, storage not in journalled) for position, storage in written.items()]
        self._wrappers = _rebound_wrappers(source, undoable)
        # Any input that is not a tensor may be a generator.
        self._objects = [position for position, value in enumerate(source.inputs) if not isinstance(value, Proxy)]
        self.needs_snapshot = any(
            (self._generators, self._tensors, self._wrappers, self._objects, self.switches_streams)
        )
        self._unsaved = storages_of(source.inputs) - set(written.values())

    def _log_collectives(self, source: Trace) -> None:
        """Have `executed` log the collectives that precede its last check, or all if the program catches errors."""
        catches_errors = any(map(analysis.is_caught, source.nodes))
        logged = self.executed.nodes if catches_errors else analysis.through_last_check(self.executed)
        self._logged = set(logged)
        self.has_collective_log = any(map(traits.communicates, logged))
        if self.has_collective_log:
            self.executed = add_collective_log(self.executed, len(logged))

    def commit_point(self, trace: Trace) -> int:
        """Return the position of the first node that cannot be undone, or the number of nodes if there is none."""
        return next((position for position, node in enumerate(trace.nodes) if self._commits(node)), len(trace.nodes))

    def _commits(self, node: Node) -> bool:
        """Return whether a run that has reached this node can no longer be rolled back."""
        if traits.communicates(node) and node not in self._logged:
            return True
        return analysis.is_marked_irreversible(node) or bool(storages_of(node.writes) & self._unsaved)

    def snapshot(self, inputs: Sequence[Any]) -> Snapshot:
        """Save what a run on these inputs may change before it fails. The run itself adds to the journal."""
        passed_generators = [inputs[n] for n in self._objects if isinstance(inputs[n], rng.GENERATOR_TYPES)]
        with _torch.below_autograd():
            tensors = [
                (inputs[n], memory_of(inputs[n]).clone() if needs_copy else None, _torch.version(inputs[n]))
                for n, needs_copy in self._tensors
            ]
        states = rng.save([*self._generators, *passed_generators])
        return states, tensors, [wrapping.snapshot(inputs[n]) for n in self._wrappers]


def _written_tensors(source: Trace, nodes: Sequence[Node]) -> dict[int, Storage]:
    """Return, by position, the storage of each plain tensor input that one of `nodes` writes.

    The memory of a wrapper subclass is not saved, so a write to it is a commit point.
    """
    written = {proxy.storage for node in nodes for proxy in node.writes}
    return {
        position: value.storage
        for position, value in enumerate(source.inputs)
        if isinstance(value, Proxy) and not value.wrapping and value.storage in written
    }


def _rebound_wrappers(source: Trace, nodes: Sequence[Node]) -> list[int]:
    """Return the positions of the inputs that are wrapper subclasses, and whose attributes one of `nodes` changes."""
    rebound = {node.args[0] for node in nodes if node.op is checks.REBIND and node.result.wrapping}
    return [position for position, value in enumerate(source.inputs) if value in rebound]


def restore(states: rng.States, tensors: Sequence[SavedTensor], journal: Sequence[Any] = ()) -> None:
    """Put back the states of generators, undo the journal's writes, and put back the values and versions of tensors."""
    rng.restore(states)
    with _torch.below_autograd():
        for undo_write in reversed(journal):
            undo_write()
    for tensor, copy, version in reversed(tensors):
        if copy is not None:
            with _torch.below_autograd():
                memory_of(tensor).copy_(copy)
        if not tensor.is_inference():
            _torch.set_versions((tensor,), (version,))
