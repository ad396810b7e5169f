"""Decides what has to be saved before a compiled trace runs, saves it, and restores it if the run fails."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.ir import checks, gradients, layout, streams, traits, wrapping
from jitcore.ir.checks import memory_of
from jitcore.ir.nesting import calls, walk
from jitcore.ir.trace import Node, Trace
from jitcore.ir.traits import Trait
from jitcore.ir.values import Proxy, Storage, Value, storages_of
from jitcore.runtime import rng
from jitcore.runtime.rollback import analysis
from jitcore.runtime.rollback.collectives import add_collective_log
from jitcore.runtime.rollback.draws import DrawLog, add_draw_log
from jitcore.runtime.rollback.journal import Journal, add_journal

# A tensor, a function that puts back its elements or None if the journal covers them, and its version.
SavedTensor = tuple[Tensor, Callable[[], Any] | None, int]


class Snapshot(NamedTuple):
    """What one run has saved. The run itself adds to the journal and to the log of draws."""

    tensors: list[SavedTensor]
    journal: Journal
    draws: DrawLog | None


class RollbackPlan:
    """What one cache entry saves in each run, and up to which node a run can be rolled back.

    `executed` is the trace that has to run. After its own inputs it takes a journal if `has_journal`, a log of
    draws if `has_draw_log`, and a collective log if `has_collective_log`. If there is an `irreversible_node`, the trace
    must not run at all.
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
        self._log_draws(compiled, generators, can_fail=bool(undoable))
        self._log_collectives(source)

        # The position of each tensor to save, and whether it needs a whole copy.
        self._tensors = [(position, storage not in journalled) for position, storage in written.items()]
        self._with_gaps = any(traits.has(node, Trait.ADDRESSES_STORAGE) for node in walk(undoable))
        self._wrappers = _rebound_wrappers(source, undoable)
        self._retracked = _retracked_inputs(source)
        # Any input that is not a tensor, a number or a text may be a generator.
        objects = (value for value in source.inputs if type(value) is Value and value not in source.dynamic_values)
        self._objects = [*map(source.inputs.index, objects)]
        self.needs_snapshot = any(
            (
                self._certain,
                self._possible,
                self.has_draw_log,
                self._tensors,
                self._wrappers,
                self._retracked,
                self._objects,
                self.switches_streams,
            )
        )
        self._unsaved = storages_of(source.inputs) - set(written.values())
        # Whether a run that has ended can be made again without rolling anything back.
        leaves_a_mark = any(map(partial(_leaves_a_mark, storages_of(source.inputs)), walk(source.nodes)))
        self.is_repeatable = not (leaves_a_mark or self._retracked)

    def _log_draws(self, compiled: Trace, generators: list[torch.Generator], *, can_fail: bool) -> None:
        """Find the generators to save. If values can make the run fail, have `executed` say when it draws."""
        self._certain = rng.certainly_drawn_from(compiled.nodes, generators)
        self._possible = [each for each in rng.drawn_from(compiled.nodes, generators) if each not in self._certain]
        self.has_draw_log = can_fail and any(map(rng.may_draw, compiled.nodes))
        if self.has_draw_log:
            self.executed = add_draw_log(self.executed, len(analysis.through_last_check(self.executed)))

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
                (
                    inputs[n],
                    keep(inputs[n], with_gaps=self._with_gaps) if needs_copy else None,
                    _torch.version(inputs[n]),
                )
                for n, needs_copy in self._tensors
            ]
        draws = None
        if (certain := [*self._certain, *passed_generators]) or self._possible or self.has_draw_log:
            draws = DrawLog(certain, self._possible, is_bracketed=self.has_draw_log)
        journal: Journal = [wrapping.snapshot(inputs[n]) for n in self._wrappers]
        journal += [partial(inputs[n].requires_grad_, inputs[n].requires_grad) for n in self._retracked]
        return Snapshot(tensors, journal, draws)


def _leaves_a_mark(inputs: Collection[Storage], node: Node) -> bool:
    """Return whether a node writes to one of these storages, or has another effect that must not happen twice."""
    if traits.has(node, Trait.CUSTOM) or traits.communicates(node) or analysis.is_marked_irreversible(node):
        return True
    return not storages_of(node.writes).isdisjoint(inputs)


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


def _retracked_inputs(source: Trace) -> list[int]:
    """Return the positions of the inputs whose `requires_grad` the trace sets."""
    targets = {node.args[0] for node in walk(source.nodes) if gradients.sets_requires_grad(node.op.fn, node.args)}
    return [position for position, value in enumerate(source.inputs) if value in targets]


def keep(tensor: Tensor, *, with_gaps: bool = False) -> Callable[[], Any]:
    """Copy a tensor's elements, and return a function that puts them back. Both must happen below autograd.

    The memory between the elements may be another thread's to write, so it is left alone unless `with_gaps`.
    """
    is_whole = with_gaps or (not tensor.is_contiguous() and layout.may_overlap(tuple(tensor.shape), tensor.stride()))
    target = memory_of(tensor) if is_whole else tensor.as_strided(tensor.shape, tensor.stride())
    return partial(target.copy_, target.clone())


def restore(tensors: Sequence[SavedTensor], journal: Sequence[Any] = ()) -> None:
    """Undo the journal's writes, and put back the values and versions of tensors."""
    with _torch.below_autograd():
        for undo_write in reversed(journal):
            undo_write()
    for tensor, put_back, version in reversed(tensors):
        if put_back is not None:
            with _torch.below_autograd():
                put_back()
        if not tensor.is_inference():
            _torch.set_versions((tensor,), (version,))
