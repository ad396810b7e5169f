"""Translates a region's reads and writes of memory into values, since a FusionDefinition has no memory of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from jitcore.executors.nvfuser import movement
from jitcore.executors.nvfuser.definition import Definition, Unsupported, Val
from jitcore.ir import layout
from jitcore.ir.sizes import Size
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, Storage


def _window(proxy: Proxy) -> Any:
    """Return a key that is equal for proxies of one storage that have the same element at each position."""
    return proxy.offset, proxy.shape, tuple(stride * (size > 1) for size, stride in zip(*proxy.layout))


def _end(proxy: Proxy) -> Size:
    """Return the offset just past a proxy's last element."""
    return proxy.offset + layout.span(*proxy.layout)


class Memory:
    """Tracks which value each part of each storage holds, as the translation goes through a region."""

    def __init__(self, fd: Definition, region: Trace) -> None:
        self.fd, self.inputs = fd, region.inputs
        self._bases: dict[Proxy, Proxy] = {}
        self._contents: dict[Storage, list[tuple[Proxy, Val]]] = defaultdict(list)  # what was put there, in order
        self._loads: dict[Storage, dict[Any, Val]] = defaultdict(dict)

    def add_view(self, view: Proxy, base: Proxy) -> None:
        self._bases[view] = self._bases.get(base, base)

    def put(self, proxy: Proxy, value: Val) -> None:
        """Record that a proxy's memory now holds this value."""
        self._contents[proxy.storage].append((proxy, movement.broadcast(self.fd, value, proxy.shape)))

    def _argument(self, proxy: Proxy) -> str:
        """Return the source of an input or a view of one. A view is made on the host, where it costs no indexing."""
        base = self._bases.get(proxy, proxy)
        name = f"inputs[{self.inputs.index(base)}]"
        if (base.layout, base.offset) == (proxy.layout, proxy.offset):
            return name
        return (
            f"{name}.as_strided({proxy.shape}, {proxy.strides}, {name}.storage_offset() + {proxy.offset - base.offset})"
        )

    def _load(self, proxy: Proxy) -> Val:
        """Return the definition's input for a proxy, whose memory holds what it held at the launch."""
        loads = self._loads[proxy.storage]
        key = proxy.dtype, self._bases.get(proxy, proxy), _window(proxy)
        if key not in loads:
            loads[key] = self.fd.tensor(self._argument(proxy), proxy.dtype, *proxy.layout)
        return loads[key]

    def get(self, proxy: Proxy) -> Val:
        """Return the value that a proxy's memory holds now, or raise Unsupported if no single value covers it."""
        for place, value in reversed(self._contents[proxy.storage]):
            if _window(place) == _window(proxy):
                return value
            if layout.is_dense(*place.layout) and place.offset <= proxy.offset and _end(proxy) <= _end(place):
                return movement.view(self.fd, value, place.strides, proxy.layout, proxy.offset - place.offset)
            if proxy.offset < _end(place) and place.offset < _end(proxy):
                raise Unsupported("it reads memory that it has partly overwritten")
        if self._bases.get(proxy, proxy) not in self.inputs:
            raise Unsupported("it reads outside a tensor that it made")
        return self._load(proxy)

    def _can_overwrite(self, storage: Storage) -> bool:
        """Return whether nvFuser itself can make the writes to an input's storage."""
        puts, loads = self._contents[storage], self._loads[storage]
        windows = {_window(place) for place, _ in puts} | {key[-1] for key in loads}
        # nvFuser assumes that its inputs do not overlap, and stores only one element along a broadcast dimension.
        return len(windows) == 1 and len(loads) < 2 and puts[-1][1].filled

    def _may_return_view(self, storages: Iterable[Storage]) -> bool:
        """Return whether a result may be a view of these storages, as nvFuser's plain copy of an input can be."""
        loaded = {value for storage in storages for value in self._loads[storage].values()}
        return any(self.fd.viewed(value) in loaded for puts in self._contents.values() for _, value in puts)

    def store(self, outputs: list[str]) -> list[str]:
        """Make the writes to the inputs, and return the statements of `launch` for those that nvFuser cannot make."""
        writes = {s: self._contents[s] for s in (proxy.storage for proxy in self.inputs) if self._contents[s]}
        # A result that is a view of an input has to be cloned before that input is written.
        aliased = self._may_return_view(writes)
        late: list[tuple[str, str]] = []
        for storage, puts in writes.items():
            if self._can_overwrite(storage) and not aliased:
                self.fd.overwrite(self._load(puts[-1][0]), puts[-1][1])
            else:
                late += [(self._argument(place), self.fd.output(self.fd.copy("set", value))) for place, value in puts]
        results = [*outputs, *(result for _, result in late)]
        clones = [f"{result} = {result}.clone()" for result in results if aliased]
        return clones + [f"{destination}.copy_({result})" for destination, result in late]
