"""The values of a trace, their names, and helpers for nested containers of values."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore.ir.layout import Layout, Shape, distinct_elements
from jitcore.ir.sizes import Size, are_fixed, product

# The names that generated code uses for its own purposes, and that no value may take.
RESERVED = ("torch", "F", "aten", "prims", "operator", "math", "mode", "below_autograd", "boxed", "_")
# The types of constant that are equal only if an op cannot tell them apart.
CONSTANTS = frozenset((int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format))
_NOT_A_WORD = re.compile(r"[^0-9A-Za-z]+")
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # from shape, strides and dtype


class Names:
    """An allocator of unique Python identifiers. One instance serves all the traces of a compilation."""

    def __init__(self, reserved: tuple[str, ...] = RESERVED) -> None:
        self._taken = {*reserved, *keyword.kwlist, *vars(builtins)} - {"input", "id", "filter", "min", "max", "sum"}
        self._counts: dict[tuple[str, str], int] = {}

    def fresh(self, hint: str = "", series: str = "t") -> str:
        """Return an unused identifier that resembles `hint`. With no hint, number it in `series`: t0, t1 and so on."""
        stem = _NOT_A_WORD.sub("_", hint).strip("_")[-60:].lstrip("_") if hint else ""
        name = stem = f"v{stem}" if stem[:1].isdigit() else stem
        while not name or name in self._taken:
            count = self._counts[stem, series] = self._counts.get((stem, series), 0) + 1
            name = f"{stem}_{count}" if stem else f"{series}{count - 1}"
        self._taken.add(name)
        return name


class Storage:
    """The identity of a block of memory.

    Proxies with the same Storage may alias. Proxies with different ones never alias in a way that affects a result.
    """

    __slots__ = ()


@dataclass(eq=False, repr=False)
class Value:
    """A variable of a trace, whose content is known only at run time.

    A Value that is not a `Proxy` stands for a Python object, such as the result of `.item()`.
    """

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Proxy(Value):
    """A value that stands for a tensor. It has the same sizes, strides and offset as the tensor has in eager."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    offset: Size = 0
    storage: Storage = field(default_factory=Storage)
    lazy: bool = False  # whether a conjugate or negative bit is set, so that the memory does not hold the values
    wrapping: Any = None  # for a wrapper subclass, the `Wrapping` that rebuilds the tensor from its inner tensors
    inner: tuple[Proxy, ...] = ()  # for a wrapper subclass, the tensors that it wraps directly
    # Whether `torch.func` has wrapped the tensor. The layout and storage are then those of the plain tensor.
    transformed: bool = False

    @property
    def family(self) -> tuple[Proxy, ...]:
        """Return this proxy, followed by every proxy that it wraps at any depth."""
        return (self, *(member for part in self.inner for member in part.family)) if self.inner else (self,)

    @property
    def plain(self) -> tuple[Proxy, ...]:
        """Return the members of `family` that are not wrappers, which are the ones that hold elements."""
        return tuple(member for member in self.family if member.wrapping is None)

    @property
    def storages(self) -> set[Storage]:
        """Return the storages of this proxy and of every proxy that it wraps."""
        return {member.storage for member in self.family} if self.inner else {self.storage}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def layout(self) -> Layout:
        return self.shape, self.strides

    @property
    def nbytes(self) -> int:
        """Return how many distinct bytes the elements occupy in the recorded call."""
        return distinct_elements(self.shape, self.strides) * self.dtype.itemsize

    @property
    def is_fixed(self) -> bool:
        """Return whether the sizes, the strides and the offset are free of symbols."""
        return are_fixed((*self.shape, *self.strides, self.offset))

    def describe(self) -> str:
        """Return the name, device, dtype and layout as one line, for a comment in a printed trace."""
        dtype = str(self.dtype).removeprefix("torch.")
        kind = f" in a {self.wrapping.cls.__name__}" if self.wrapping else ""
        return f"{self.name}: {self.device} {dtype}{list(self.shape)} strides {self.strides}{kind}"


class Sizes(tuple[Any, ...]):
    """A stand-in for a `torch.Size` that has values or symbolic sizes among its items, which `torch.Size` rejects."""


_CONTAINERS = frozenset((tuple, list, dict, slice, torch.Size, Sizes))


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of nested tuples, lists, dicts and slices, with `fn` applied to each leaf.

    Torch's pytree is not used because it is private, and it also opens containers that must stay constants here.
    """
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(fn, item) if type(item) in _CONTAINERS else fn(item) for item in tree])
    if kind is dict:
        return {key: map_leaves(fn, item) for key, item in tree.items()} if tree else {}
    if kind is torch.Size or kind is Sizes:
        items = [fn(item) for item in tree]
        return torch.Size(items) if all(type(item) in (int, torch.SymInt) for item in items) else Sizes(items)
    if kind is slice:
        return slice(map_leaves(fn, tree.start), map_leaves(fn, tree.stop), map_leaves(fn, tree.step))
    return fn(tree)


def leaves(tree: Any) -> Iterator[Any]:
    """Return an iterator over the leaves of nested tuples, lists, dicts and slices, in order."""
    return iter(_gather((tree,), []))


def _gather(items: Any, found: list[Any]) -> list[Any]:
    """Append the leaves of some items to `found`, and return it. Every pass calls this for every node."""
    for item in items:
        if (kind := type(item)) not in _CONTAINERS:
            found.append(item)
        elif kind is slice:
            _gather((item.start, item.stop, item.step), found)
        elif item:
            _gather(item.values() if kind is dict else item, found)
    return found


def values_in(tree: Any) -> tuple[Any, ...]:
    """Return the distinct Values among the leaves of `tree`, in order."""
    if isinstance(tree, Value):
        return (tree,)
    return tuple(_gather_values((tree,), {}))


def _gather_values(items: Any, found: dict[Value, None]) -> dict[Value, None]:
    """Add the Values among the leaves of some items to `found`, and return it."""
    for item in items:
        if (kind := type(item)) is int:
            continue
        if kind is tuple or kind is list:
            _gather_values(item, found)
        elif kind in _CONTAINERS:
            _gather_values(item and _gather((item,), []), found)
        elif isinstance(item, Value):
            found[item] = None
    return found


def plain_of(proxies: Iterable[Any]) -> tuple[Any, ...]:
    """Return `proxies` with each wrapper replaced by the plain tensors inside it. An item that is None is kept."""
    return tuple(part for proxy in proxies for part in (proxy.plain if proxy else [None]))


def storages_of(values: Iterable[Any]) -> set[Storage]:
    """Return the storages of the proxies among `values`, including those of wrapped tensors."""
    found: set[Storage] = set()
    for value in values:
        if isinstance(value, Proxy):
            found.add(value.storage)
            if value.inner:
                found |= value.storages
    return found
