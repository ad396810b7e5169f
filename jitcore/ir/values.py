"""The values of a trace, and their names."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from jitcore.ir.layout import Layout, Shape, distinct_elements
from jitcore.ir.sizes import Size, product

# What generated code finds in its namespace.
RESERVED = ("torch", "F", "aten", "prims", "operator", "math", "mode", "below_autograd", "boxed", "_")
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]  # from shape, strides and dtype


class Names:
    """Hands out identifiers, each once. One allocator serves a whole compilation."""

    def __init__(self, reserved: tuple[str, ...] = RESERVED) -> None:
        self._taken = {*reserved, *keyword.kwlist, *vars(builtins)} - {"input", "id", "filter", "min", "max", "sum"}
        self._counts: dict[tuple[str, str], int] = {}

    def fresh(self, hint: str = "", series: str = "t") -> str:
        """`hint` made into a new identifier; with no hint, t0, t1 and so on."""
        stem = re.sub(r"[^0-9A-Za-z]+", "_", hint).strip("_")[-60:].lstrip("_")
        name = stem = f"v{stem}" if stem[:1].isdigit() else stem
        while not name or name in self._taken:
            count = self._counts[stem, series] = self._counts.get((stem, series), 0) + 1
            name = f"{stem}_{count}" if stem else f"{series}{count - 1}"
        self._taken.add(name)
        return name


class Storage:
    """A block of memory. Proxies with the same Storage may alias; others never do where it matters."""

    __slots__ = ()


@dataclass(eq=False, repr=False)
class Value:
    """Something only known at run time. A plain Value is a Python object, such as the result of `.item()`."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, repr=False)
class Proxy(Value):
    """A tensor, laid out as eager lays it out."""

    dtype: torch.dtype
    device: torch.device
    shape: Shape
    strides: Shape
    offset: Size = 0
    storage: Storage = field(default_factory=Storage)
    lazy: bool = False  # a conjugate or negative bit is set, so its memory is not its values
    wrapping: Any = None  # for a subclass that wraps the tensors of `inner`, how to make it again
    inner: tuple[Proxy, ...] = ()

    @property
    def family(self) -> tuple[Proxy, ...]:
        """Itself and all that it wraps."""
        return (self, *(member for part in self.inner for member in part.family))

    @property
    def plain(self) -> tuple[Proxy, ...]:
        """The tensors that hold its elements."""
        return tuple(member for member in self.family if member.wrapping is None)

    @property
    def storages(self) -> set[Storage]:
        return {member.storage for member in self.family}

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
        """The distinct bytes that its elements occupy in the recorded call."""
        return distinct_elements(self.shape, self.strides) * self.dtype.itemsize

    def describe(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        kind = f" in a {self.wrapping.cls.__name__}" if self.wrapping else ""
        return f"{self.name}: {self.device} {dtype}{list(self.shape)} strides {self.strides}{kind}"


class Sizes(tuple[Any, ...]):
    """A `torch.Size` whose items are not all numbers yet."""


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to the leaves of nested tuples, lists, dicts and slices."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([map_leaves(fn, item) for item in tree])
    if kind is dict:
        return {key: map_leaves(fn, item) for key, item in tree.items()}
    if kind is torch.Size or kind is Sizes:
        items = [fn(item) for item in tree]
        return torch.Size(items) if all(type(item) in (int, torch.SymInt) for item in items) else Sizes(items)
    if kind is slice:
        return slice(map_leaves(fn, tree.start), map_leaves(fn, tree.stop), map_leaves(fn, tree.step))
    return fn(tree)


def leaves(tree: Any) -> Iterator[Any]:
    kind = type(tree)
    if kind is tuple or kind is list or kind is dict:
        for item in tree.values() if kind is dict else tree:
            yield from leaves(item)
    elif kind is torch.Size or kind is Sizes:
        yield from tree
    elif kind is slice:
        yield from leaves((tree.start, tree.stop, tree.step))
    else:
        yield tree


def values_in(tree: Any) -> tuple[Any, ...]:
    """The distinct Values among the leaves, in order."""
    return tuple(dict.fromkeys(leaf for leaf in leaves(tree) if isinstance(leaf, Value)))


def plain_of(proxies: Iterable[Any]) -> tuple[Any, ...]:
    """With each wrapper replaced by the tensors that hold its elements. None stays."""
    return tuple(part for proxy in proxies for part in (proxy.plain if proxy else [None]))


def storages_of(values: Iterable[Any]) -> set[Storage]:
    return {storage for value in values if isinstance(value, Proxy) for storage in value.storages}
