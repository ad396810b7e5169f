"""A region's reads and writes of memory, as the values that a FusionDefinition is made of."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from jitcore.executors.nvfuser import movement
from jitcore.executors.nvfuser.definition import Definition, Unsupported, Val
from jitcore.ir import layout
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, Storage


def _window(proxy: Proxy) -> Any:
    """Equal for proxies of one storage that have the same element at each position."""
    return proxy.offset, proxy.shape, tuple(stride * (size > 1) for size, stride in zip(*proxy.layout))


def _end(proxy: Proxy) -> int:
    return proxy.offset + layout.span(*proxy.layout)


class Memory:
    def __init__(self, fd: Definition, region: Trace) -> None:
        self.fd, self.inputs = fd, region.inputs
        self._bases: dict[Proxy, Proxy] = {}
        self._contents: dict[Storage, list[tuple[Proxy, Val]]] = defaultdict(list)  # what was put there, in order
        self._loads: dict[Storage, dict[Any, Val]] = defaultdict(dict)

    def add_view(self, view: Proxy, base: Proxy) -> None:
        self._bases[view] = self._bases.get(base, base)

    def put(self, proxy: Proxy, value: Val) -> None:
        self._contents[proxy.storage].append((proxy, movement.broadcast(self.fd, value, proxy.shape)))

    def _argument(self, proxy: Proxy) -> str:
        """Source for an input or a view of one. A view is made on the host, where it costs no indexing."""
        base = self._bases.get(proxy, proxy)
        name = f"inputs[{self.inputs.index(base)}]"
        if (base.layout, base.offset) == (proxy.layout, proxy.offset):
            return name
        return (
            f"{name}.as_strided({proxy.shape}, {proxy.strides}, {name}.storage_offset() + {proxy.offset - base.offset})"
        )

    def _load(self, proxy: Proxy) -> Val:
        loads = self._loads[proxy.storage]
        key = proxy.dtype, self._bases.get(proxy, proxy), _window(proxy)
        if key not in loads:
            loads[key] = self.fd.tensor(self._argument(proxy), proxy.dtype, *proxy.layout)
        return loads[key]

    def get(self, proxy: Proxy) -> Val:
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

    def store(self, outputs: list[str]) -> list[str]:
        """Make the writes to the inputs. Returns the statements of `launch` for those that nvFuser cannot make."""
        writes = {s: self._contents[s] for s in (proxy.storage for proxy in self.inputs) if self._contents[s]}
        loaded = {value for storage in writes for value in self._loads[storage].values()}
        # nvFuser may return a plain copy of an input as a view of it, which has to be copied before it is written.
        leaks = any(self.fd.viewed(value) in loaded for puts in self._contents.values() for _, value in puts)
        late: list[tuple[str, str]] = []
        for storage, puts in writes.items():
            windows = {_window(place) for place, _ in puts} | {key[-1] for key in self._loads[storage]}
            # nvFuser takes its inputs to be apart, and stores only one element along a broadcast dimension.
            if len(windows) == 1 and len(self._loads[storage]) < 2 and puts[-1][1].filled and not leaks:
                self.fd.overwrite(self._load(puts[-1][0]), puts[-1][1])
            else:
                late += [(self._argument(place), self.fd.output(self.fd.copy("set", value))) for place, value in puts]
        results = [*outputs, *(result for _, result in late)]
        clones = [f"{result} = {result}.clone()" for result in results if leaks]
        return clones + [f"{destination}.copy_({result})" for destination, result in late]
