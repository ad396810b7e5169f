"""Logs the side effects of a call on Python objects that outlive it.

Each effect really happens during the recording. The epilogue repeats the log on a cache hit, and `plan` undoes it.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from jitcore import _torch
from jitcore.frontend import kinds, places
from jitcore.frontend.builder import Builder
from jitcore.frontend.guards.sources import GuardSource, GuardSources, is_assignable
from jitcore.frontend.updates import Update, Updates
from jitcore.interpreter import MISSING
from jitcore.ir import modes
from jitcore.ir.trace import Mode

_KEYED_METHODS = ("__delitem__", "pop", "setdefault")


class Effect(NamedTuple):
    """A call that the epilogue has to repeat."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class EffectsHost(Protocol):
    """The part of the recorder that the log of effects uses. `Recorder` describes each member."""

    @property
    def pure(self) -> bool: ...

    @property
    def finished(self) -> bool: ...

    @property
    def ambient(self) -> Mode: ...

    def stop(self, reason: str) -> None: ...


def set_slot(descriptor: Any, obj: Any, value: Any) -> None:
    """Set the field of `obj` that a C descriptor stands for, or delete it if `value` is `MISSING`."""
    if value is MISSING:
        descriptor.__delete__(obj)
    else:
        descriptor.__set__(obj, value)


def set_class_attribute(cls: type, name: str, value: Any) -> None:
    """Set an attribute of a class without asking its metaclass, or delete it if `value` is `MISSING`."""
    if value is MISSING:
        type.__delattr__(cls, name)
    else:
        type.__setattr__(cls, name, value)


def restore_contents(container: Any, original: Any) -> None:
    """Refill a container from an earlier result of `kinds.contents`, without running overridden methods."""
    base = kinds.container_base(container)
    base.clear(container)
    if type(original) is dict:
        for key, value in original.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, original)


class Effects:
    """The side effects of one recorded call, in order."""

    def __init__(self, host: EffectsHost, sources: GuardSources, builder: Builder) -> None:
        self._host, self._sources, self._builder = host, sources, builder
        self.log: list[Effect] = []
        self.undo: list[Callable[[], Any]] = []  # `roll_back` calls these, the last one first
        self.context: dict[ContextVar[Any], Any] = {}  # the context variables that were set, with their initial values
        self.copied: dict[int, Any] = {}  # by id, the new containers of which a Function's `ctx` gets a copy on replay
        self.gradients: dict[int, Any] = {}  # by id, the tensors whose `grad` the epilogue has to set
        self.dropped: set[int] = set()  # those among them whose older gradient the call begins by dropping
        self.updates = Updates(builder.values)
        self.writes = 0  # counts the writes to any object, old or new, and the steps of iterators
        self.open_blocks = 0  # the blocks that the call has entered and not left, of kinds that a hit does not enter
        self.advanced: dict[int, int] = {}  # by id, how many items the call has taken from each older iterator

    def outlives(self, obj: Any) -> bool:
        """Return whether `obj` exists before the epilogue runs, so that the epilogue has to repeat writes to it.

        That is so if it is older than the call or is a value of the trace. Any other object is rebuilt as it ends up.
        """
        return bool(self._sources.get(obj) or self._builder.known(obj))

    def stop_if_copied(self, obj: Any) -> None:
        """Stop recording if a replayed `ctx` holds a copy of `obj`, since the program could now tell the two apart."""
        if id(obj) in self.copied:
            self._host.stop(f"it changes or keeps a {type(obj).__name__} that it shares with a Function's ctx")

    def stop_if_forbidden(self) -> None:
        """Stop recording if side effects are not allowed at this point. Call this before each effect takes place."""
        if self._host.pure:
            self._host.stop("it has side effects")
        if self._builder.checkpointed:
            self._host.stop("a checkpointed function has side effects, which eager would repeat")

    def perform(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` now, log the call for the epilogue, and return its result."""
        self.stop_if_forbidden()
        self.writes += 1
        result = fn(*args, **kwargs)
        self.log.append(Effect(fn, args, kwargs))
        return result

    def mutate(self, method: Any, container: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a builtin method that writes to `container`, and log the call if the container outlives the trace."""
        self.stop_if_copied(container)
        self.writes += 1
        if not self.outlives(container):
            return method(container, *args, **kwargs)
        if (source := self._sources.get(container)) is None:
            return self.perform(method, container, *args, **kwargs)
        if source.original is None:
            source.original = kinds.contents(container)
            self.undo.append(partial(restore_contents, container, source.original))
        result = None
        if method.__name__ == "__setitem__" and type(args[0]) is not slice:
            self._set_item(source, method, *args)
        elif method.__name__ in _KEYED_METHODS and kinds.is_a(container, dict):
            result = self._edit_entry(source, method, *args, **kwargs)
        else:
            result = self.perform(method, container, *args, **kwargs)
            source.seen.clear()
        source.writes.append((method, args, kwargs))
        return result

    def _set_item(self, source: GuardSource, method: Any, key: Any, value: Any) -> None:
        container, read = source.value, None
        if kinds.is_a(container, dict):
            read = self._read_of_entry(container, key)
        elif type(key) is int and -(size := kinds.container_base(container).__len__(container)) <= key < 0:
            key += size
        elif source.contents is None:  # a list that is written at a run-time index is not tested as a whole
            read = list.__getitem__, container, key
        if update := self.updates.note_write(source, key, value, read):
            self._update(places.item, container, key, source.seen[key], value, update)
        else:
            self.perform(method, container, key, value)
        source.seen[key] = value

    def _edit_entry(self, source: GuardSource, method: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a method that removes an entry of a dict or, as `setdefault` does, adds one that was absent."""
        before, is_adding = source.seen.get(key, MISSING), method.__name__ == "setdefault"
        added = next(iter((*args, *kwargs.values())), None) if is_adding else MISSING
        self.updates.note_write(source, key, added, self._read_of_entry(source.value, key))
        result = self.perform(method, source.value, key, *args, **kwargs)
        is_known = is_adding or before is not MISSING
        if method.__name__ != "__delitem__" and is_known and result is not (added if is_adding else before):
            self._sources.note_change(source, key)
        source.seen[key] = added
        return result

    def _read_of_entry(self, mapping: Any, key: Any) -> tuple[Any, ...] | None:
        """Return the call that reads an entry of a dict, or None if its key does not exist until the epilogue runs."""
        return (dict.get, mapping, key, MISSING) if self._sources.reachable(key) else None

    def _update(self, place: Any, first: Any, second: Any, old: Any, new: Any, update: Update) -> None:
        """Store the result `new` of an update of `place(first, second)`, and log the update and not its result."""
        self.stop_if_forbidden()
        if not place(first, second).replace(old, new):
            places.update(place, first, second, *update)
        self.log.append(Effect(partial(places.update, place), (first, second, *update), {}))

    def write_slot(self, obj: Any, descriptor: Any, value: Any) -> None:
        """Write a field of `obj` through a C descriptor, or delete it if `value` is `MISSING`, and log the write."""
        self.writes += 1
        if self._host.finished or not self.outlives(obj):
            set_slot(descriptor, obj, value)
            return
        # A deletion raises if the field is absent, so it has to guard the old value.
        before = self._sources.slot(obj, descriptor) if value is MISSING else kinds.slot_value(descriptor, obj)
        source = self._sources.get(obj)
        watched = source if is_assignable(obj, descriptor) else None
        update = watched and self.updates.note_write(watched, descriptor, value, (kinds.slot_value, descriptor, obj))
        if watched and update:
            self._update(places.slot, descriptor, obj, watched.seen[descriptor], value, update)
        else:
            self.perform(set_slot, descriptor, obj, value)
        self.undo.append(partial(set_slot, descriptor, obj, before))
        if source:
            source.covered.add(descriptor)
        if watched:
            watched.seen[descriptor] = value

    def write_gradient(self, tensor: Any, gradient: Any) -> None:
        """Set the `grad` of a tensor. Only its last value is logged, so earlier ones need not outlive the trace."""
        self.stop_if_forbidden()
        self.writes += 1
        if id(tensor) not in self.gradients:
            self.undo.append(partial(setattr, tensor, "grad", old := tensor.grad if tensor.is_leaf else None))
            if gradient is None and old is not None:
                self.dropped.add(id(tensor))
        tensor.grad = gradient
        if self.outlives(tensor):
            self.gradients[id(tensor)] = tensor

    def write_class(self, cls: type, name: str, value: Any) -> None:
        """Set an attribute of an older class, or delete it if `value` is `MISSING`, and log the write."""
        view = self._sources.namespace_of(cls)
        source = self._sources.by_id[id(view)]
        before = source.seen[name] if name in source.seen else self._sources.entry(view, name)
        if update := self.updates.note_write(source, name, value, (types.MappingProxyType.get, view, name, MISSING)):
            self._update(places.class_attribute, cls, name, before, value, update)
        else:
            self.perform(set_class_attribute, cls, name, value)
        self.undo.append(partial(set_class_attribute, cls, name, before))
        source.seen[name] = value
        self._sources.class_searches.clear()

    def so_far(self) -> list[Effect]:
        """Return the log, followed by the present values of the gradients and the thread's state that have changed."""
        log = [*self.log, *(Effect(setattr, (tensor, "grad", tensor.grad), {}) for tensor in self.gradients.values())]
        for variable, initial in self.context.items():
            if (final := variable.get(MISSING)) is not initial:
                log.append(Effect(ContextVar.set, (variable, final), {}))
        ambient, now = self._host.ambient, modes.current()
        if now._replace(grad=ambient.grad) != ambient:
            self._host.stop("it leaves autocast, inference mode or the attention backends changed")
        elif self.open_blocks:
            self._host.stop("it leaves a block of autocast or `catch_warnings` open")
        elif now.grad != ambient.grad:
            log.append(Effect(_torch.set_grad_enabled, (now.grad,), {}))
        return log

    def roll_back(self) -> None:
        """Undo the call's writes to Python objects, and restore the grad mode."""
        while self.undo:
            self.undo.pop()()
        torch.set_grad_enabled(self._host.ambient.grad)
