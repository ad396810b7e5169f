"""Maps the live objects of a recorded call to the values that stand for them in the source trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.frontend import kinds
from jitcore.ir import wrapping
from jitcore.ir.values import Names, Proxy, Storage, Value


class ValueTable:
    """The trace's value for each tensor, run-time number and other run-time object, found by the object's identity."""

    def __init__(self, on_wrapper_class: Callable[[type], None]) -> None:
        """Make an empty table. `on_wrapper_class` is called once for each wrapper subclass that gets a proxy."""
        self.names = Names()
        # By the id of each object: a function that returns the object if it is still alive, and the object's value.
        self.by_id: dict[int, tuple[Callable[[], Any], Value]] = {}
        self.inputs: dict[Value, Any] = {}  # the inputs of the trace, each with its object in the recorded call
        self._on_wrapper_class = on_wrapper_class
        self._wrapper_classes: set[type] = set()
        self._unnamed: set[Value] = set()
        self._storages: weakref.WeakKeyDictionary[Any, Storage] = weakref.WeakKeyDictionary()

    def known(self, obj: Any) -> Any:
        """Return the value that stands for `obj`, or None if it has none."""
        entry = self.by_id.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def define(self, obj: Any, hint: str = "") -> Any:
        """Return a new value, or a new proxy for a tensor, that stands for `obj` from now on."""
        name = self.names.fresh(hint)
        value: Value
        if kinds.is_tensor(obj):
            value = self._proxy(transforms.unwrapped(obj), name)
            value.transformed = transforms.is_wrapped(obj)
            # Tensors are held weakly, so that recording frees activations when eager would.
            # The callback keeps the reference apart from the one that the program would get.
            self.by_id[id(obj)] = weakref.ref(obj, id), value
        else:
            value = Value(name)
            self.by_id[id(obj)] = (lambda: obj), value
        if not hint:
            self._unnamed.add(value)
        return value

    def _proxy(self, tensor: Any, name: str) -> Proxy:
        """Return a proxy with the present layout of `tensor`. A wrapper's proxy holds proxies of its inner tensors."""
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if not wrapping.is_wrapper(tensor):
            storage = self._storages.setdefault(tensor.untyped_storage(), Storage())
            return Proxy(name, tensor.dtype, tensor.device, *layout, storage, _torch.has_lazy_bits(tensor))
        if type(tensor) not in self._wrapper_classes:
            self._wrapper_classes.add(type(tensor))
            self._on_wrapper_class(type(tensor))
        recipe = wrapping.Wrapping(tensor).keep(tensor)
        inner = tuple(self._proxy(getattr(tensor, part), self.names.fresh(f"{name}_{part}")) for part in recipe.names)
        # A wrapper has no memory, and its views may have other storage objects, so aliasing goes by the view's base.
        storage = self._storages.setdefault(_torch.view_base(tensor).untyped_storage(), Storage())
        if recipe.pending:
            storage = inner[0].storage
        return Proxy(name, tensor.dtype, tensor.device, *layout, storage, wrapping=recipe, inner=inner)

    def share_storage(self, fake: Any, real: Any) -> None:
        """Give the proxies of all tensors in the storage of `fake` the storage that the proxy of `real` has."""
        if proxy := self.known(real):
            self._storages[fake.untyped_storage()] = proxy.storage

    def suggest_name(self, obj: Any, name: str) -> None:
        """Name the value of `obj` after the program's variable `name`, unless the value already has a chosen name."""
        if (value := self.known(obj)) in self._unnamed and name.strip("_"):
            self._unnamed.remove(value)
            value.name = self.names.fresh(name)
