"""Notices when a variable that a checkpointed function has read is rebound before the backward.

Eager's backward calls the function again, which then reads the new value. A trace repeats the ops that it recorded. So
a checkpoint whose variable the recorded call itself rebinds becomes a boundary. For a later change, the epilogue hooks
a test onto the graph, which raises once and makes the checkpoint a boundary for the calls that follow.

A *variable* here is a cell, a slot, an item of a list, an entry of a dict or a class under a name, or the length or the
contents of a container.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import kinds
from jitcore.frontend.builder import Builder
from jitcore.frontend.effects import Effect
from jitcore.frontend.epilogue import Rebuilder
from jitcore.frontend.guards.facts import PlainTest
from jitcore.interpreter import MISSING
from jitcore.ir.checks import same
from jitcore.ir.trace import Location, Node
from jitcore.ir.values import Storage, leaves, storages_of

REASON = "a checkpointed function reads a variable that is rebound before the backward calls the function again"
Marker = Callable[[Location | None], object]  # makes a boundary of the checkpoint at a location


class _Contents(list[Any]):
    """The items that a container held when it was read."""


def _read(holder: Any, key: Any) -> Any:
    """Return a variable's value. `key` is its name, its index, the descriptor of a slot, or else `len` or `iter`."""
    if type(key) is str:
        return holder.get(key, MISSING) if type(holder) is MappingProxyType else dict.get(holder, key, MISSING)
    if key is len:
        return kinds.container_base(holder).__len__(holder)
    if key is iter:
        held = kinds.contents(holder)
        return _Contents((*held, *held.values()) if type(held) is dict else held)
    if isinstance(key, int):
        return list.__getitem__(holder, key) if -(size := list.__len__(holder)) <= key < size else MISSING
    return kinds.slot_value(key, holder)


def _is_variable(holder: Any, key: Any) -> bool:
    """Return whether a read is of something that may change. Of a class's attributes, only the plain data count."""
    if key is len or key is iter:
        return kinds.is_a(holder, (list, dict, set, deque))
    return type(holder) is not MappingProxyType or _is_setting(holder, key) or kinds.is_tensor(_read(holder, key))


def _is_setting(holder: Any, key: Any) -> bool:
    """Return whether a variable is a public attribute that holds an atom, as a module's `training` does."""
    if type(key) is not str or key.startswith("_"):
        return False
    return (value := _read(holder, key)) is not MISSING and kinds.is_atom(value)


def _is_equal_data(old: Any, new: Any) -> bool:
    """Return whether two values are equal atoms, equal lists of atoms, or the same contents of a container."""
    if type(old) is _Contents:
        return len(old) == len(new) and all(a is b or _is_equal_data(a, b) for a, b in zip(old, new))
    return all(kinds.is_atom(tuple(each) if type(each) is list else each) for each in (old, new)) and same(old, new)


class Recomputation:
    """The variables that one call of `checkpoint` has read while it was recorded."""

    def __init__(self, location: Location | None, function: Callable[..., Any], args: Any, builder: Builder) -> None:
        """The autograd graph keeps `function` while a backward may still recompute. `args` are its arguments."""
        self.location, self.function, self._known = location, weakref.ref(function), builder.known
        self._older = builder.sources.by_id
        self._reached = {*map(id, args)}  # the ids of the arguments and of the variables' values
        self.is_stale = False  # whether `compare` has found a variable rebound
        # The holder and the key of each variable, and whether it is the user's. Torch and FSDP rebind their own.
        self.variables: dict[tuple[int, Any], tuple[Any, Any, bool]] = {}
        self.storages: set[Storage] = set()  # those of the function's results and intermediates
        self._values: list[Any] = []

    def note_read(self, holder: Any, key: Any, is_users: bool) -> None:
        """Note a variable. `is_users` says that other code than torch's has read it."""
        if key is not len and key is not iter:
            self._reached.add(id(_read(holder, key)))
        elif id(holder) not in self._reached and id(holder) not in self._older:
            return  # the function has made this container, and holding it would keep its tensors alive
        if (is_users or (id(holder), key) not in self.variables) and _is_variable(holder, key):
            self.variables[id(holder), key] = holder, key, is_users or _is_setting(holder, key)

    def finish(self, nodes: list[Node]) -> None:
        """Note what the variables hold now that the function has returned. It has recorded `nodes`."""
        self._values = [_read(holder, key) for holder, key, _ in self.variables.values()]
        self.storages = storages_of(value for node in nodes for value in node.outputs)

    def compare(self) -> None:
        """Set `is_stale` if a variable has been rebound. Two run-time numbers may be equal in this call alone."""
        for (holder, key, _), old in zip(self.variables.values(), self._values):
            if (new := _read(holder, key)) is not old:
                pairs = zip(old, new) if type(old) is _Contents else [(old, new)]
                rebound = [pair for pair in pairs if pair[0] is not pair[1]]
                self.is_stale |= not _is_equal_data(old, new) or any(map(self._known, leaves(rebound)))


def watch(pending: list[Recomputation], builder: Builder, rebuilder: Rebuilder, mark: Marker) -> None:
    """End an epilogue with a call that has the backward test the user's variables, as far as they outlive the trace."""
    sources = builder.sources
    watched = [
        (recomputation.location, holder, key)
        for recomputation in pending
        for holder, key, is_users in recomputation.variables.values()
        if is_users and (id(holder) in sources.by_id or id(holder) in rebuilder.named)
    ]
    if not watched:
        return
    reached = {storage for recomputation in pending for storage in recomputation.storages}
    for node in builder.nodes:
        if not reached.isdisjoint(storages_of(node.inputs)):
            reached |= storages_of((*node.outputs, *node.writes))
    leaving = filter(kinds.is_tensor, (*rebuilder.parameters.values(), *builder.inputs.values()))
    tensors = [t for t in leaving if t.requires_grad and not reached.isdisjoint(storages_of([builder.known(t)]))]
    locations, holders, keys = zip(*watched)
    rebuilder.replay(Effect(test := _RebindingTest(locations, keys, mark), (holders, *tensors), {}))
    failure = f"{sources.script.constant(test, 'rebinding_test')}.has_raised"
    sources.guard(failure, "the variables of checkpointed functions last until the backward", fact=PlainTest(failure))


class _RebindingTest:
    """The part of an epilogue that makes the backward of some tensors raise if a variable has been rebound by then."""

    def __init__(self, locations: tuple[Location | None, ...], keys: tuple[Any, ...], mark: Marker) -> None:
        self._locations, self._keys, self._mark = locations, keys, mark
        self.has_raised = False  # the entry's guards then fail

    def __call__(self, holders: tuple[Any, ...], *tensors: torch.Tensor) -> None:
        variables = [*zip(self._locations, holders, self._keys, map(_read, holders, self._keys))]

        def test(cotangents: Any) -> None:
            rebound = [
                location
                for location, holder, key, old in variables
                if (new := _read(holder, key)) is not old and not _is_equal_data(old, new)
            ]
            if rebound:
                for location in rebound:
                    self._mark(location)
                self.has_raised = True
                raise RuntimeError(
                    f"The function that is checkpointed at {rebound[0]} reads a variable that has been rebound since "
                    "the forward. Eager would recompute with the new value, which compiled code cannot. Pass the value "
                    "to the function as an argument, or rebind the variable after the backward."
                )
            if not _torch.keeps_graph():
                variables.clear()  # eager frees the function now, while the nodes may live on

        for node in {tensor.grad_fn for tensor in tensors}:
            if node is not None:
                node.register_prehook(test)
