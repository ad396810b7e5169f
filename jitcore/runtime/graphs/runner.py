"""Decides, each time that a run of launches is reached, whether to replay a CUDA graph, capture one, or just launch."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jitcore import _torch
from jitcore._torch import cuda
from jitcore.errors import KernelWarning, summary
from jitcore.executors.common.lru_cache import LruCache
from jitcore.ir import layout, sizes
from jitcore.ir.trace import Trace, is_view
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel.graph import Graph
from jitcore.runtime.graphs.captures import Capture
from jitcore.runtime.graphs.pools import Pool, Pools

_MAX_CONFIGURATIONS = 16  # that get graphs
_MAX_LIVE_GRAPHS = 4  # for one configuration; with several, a forward can come again before its backward
_MAX_CAPTURES = 16  # for one configuration, including the graphs that were dropped


@dataclass(eq=False)
class _Configuration:
    """The graphs for one stream, one state of the kernel settings, and one set of sizes and alignments.

    These are all that a graph bakes in, apart from addresses.
    """

    graphs: list[tuple[Pool, Capture]] = field(default_factory=list)
    captures_made: int = 0
    # For each input of the last call that ran without a graph, a weak reference to its storage and its address, or
    # False if it was None. The list itself is None if such a call has to come before the next capture.
    last_seen: list[Any] | None = None
    moves: Counter[int] = field(default_factory=Counter)  # how often each input has outdated a graph by moving
    # The threads that have run the launches. Libraries make a handle for each, which they cannot do during a capture.
    warm_threads: set[int] = field(default_factory=set)


def _views_of_inputs(body: Trace) -> list[tuple[int, Proxy]]:
    """Return each view that a trace or one of its kernels makes of an input, with that input's position."""
    positions = {value: n for n, value in enumerate(body.inputs)}
    for outer in body.nodes:
        for node in outer.op.bodies[0].nodes if outer.op.bodies else [outer]:
            if is_view(node) and node.inputs[0] in positions:
                positions.update(dict.fromkeys(node.outputs, positions[node.inputs[0]]))
    return [(n, view) for view, n in positions.items() if view is not body.inputs[n]]


class GraphRunner:
    """Does what `function`, the linked body of a Graph, does, and uses CUDA graphs for it where it can.

    Like `function`, it takes the body's inputs and then the values of the body's symbols.
    """

    def __init__(self, graph: Graph, function: Callable[..., Any], pools: Pools) -> None:
        self.graph, self.function, self.pools = graph, function, pools
        body, written = graph.body, graph.body.written()
        self._input_count = len(body.inputs)
        self._written = {n for n, value in enumerate(body.inputs) if value.storage in written}
        # The inputs that another graph of the compilation lends, such as what a forward saved for this backward.
        self._borrowed = {n for n, value in enumerate(body.inputs) if value.storage in pools.lendable}
        self._views = _views_of_inputs(body)
        self._kept = [value.storage in graph.kept for value in body.outputs]
        pools.lendable |= {out.storage for out in body.outputs} - graph.kept - {value.storage for value in body.inputs}
        self._configs: dict[Hashable, _Configuration] = {}
        self._new_configs: LruCache[_Configuration] = LruCache()  # those that have had no graph yet
        self._has_failed = False

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if self._has_failed or _torch.is_capturing():  # the caller's own graph captures the launches
            return self.function(*arguments)
        inputs, stream = arguments[: self._input_count], cuda.current_stream(self.graph.device.index)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        numbers = repr(arguments[self._input_count :])  # tells 0.0 from -0.0
        key = stream, _torch.kernel_settings(), numbers, bytes([address & 15 for address in addresses])
        with self.pools.lock:
            config = self._configs.get(key) or self._new_configs.get(key, _Configuration)
            found = self._replayable(config, addresses) or self._capture(key, config, arguments, addresses)
            if found:
                self.pools.latest, capture = found
                return capture.replay(arguments)
        # A plain run checks and tunes the kernels and lets libraries set themselves up, none of which a capture allows.
        results = self.function(*arguments)
        config.last_seen = [t is not None and (weakref.ref(t.untyped_storage()), a) for t, a in zip(inputs, addresses)]
        config.warm_threads.add(threading.get_ident())
        return results

    def _replayable(self, config: _Configuration, addresses: Sequence[int]) -> tuple[Pool, Capture] | None:
        """Return a graph that can be replayed for inputs at these addresses, with its pool."""
        return next(
            ((p, capture) for p, capture in config.graphs if capture.fits(addresses) and p.can_replay(capture)), None
        )

    def _drop_outdated(self, config: _Configuration, addresses: Sequence[int]) -> None:
        """Drop each graph that has a fixed input which has since moved, along with the rest of its pool."""
        moved: set[int] = set()
        for pool, capture in config.graphs:
            gone = {n for n, old in zip(capture.fixed, capture.addresses) if addresses[n] != old} - self._borrowed
            if gone and not pool.closed:
                moved |= gone
                pool.close()
        config.graphs = [(pool, capture) for pool, capture in config.graphs if not pool.closed]
        if moved:
            config.moves.update(moved)
            config.last_seen = None

    def _moving(self, config: _Configuration, inputs: Sequence[Any], addresses: Sequence[int]) -> list[int]:
        """Return the positions of the inputs to copy before each replay.

        A weight that was replaced only once is still used in place.
        """
        last_seen = config.last_seen
        assert last_seen is not None

        def stays(n: int) -> bool:
            if not last_seen[n]:
                return False
            storage, address = last_seen[n]
            return storage() is inputs[n].untyped_storage() and address == addresses[n] and config.moves[n] < 2

        return [n for n, tensor in enumerate(inputs) if tensor is not None and n not in self._borrowed and not stays(n)]

    def _reaches_outside(self, moving: Sequence[int], numbers: Sequence[Any]) -> bool:
        """Return whether a view, made by `as_strided`, covers memory that the copy of a moving input would lack."""
        body = self.graph.body
        concrete = partial(sizes.evaluate, values=dict(zip(body.symbols, numbers)))

        def is_inside(view: Proxy, base: Proxy) -> bool:
            start, length, room = map_leaves(
                concrete, (view.offset - base.offset, layout.span(*view.layout), layout.span(*base.layout))
            )
            return length == 0 or 0 <= start <= room - length

        return not all(is_inside(view, body.inputs[n]) for n, view in self._views if n in moving)

    def _fall_back(self, error: Exception) -> None:
        """Drop all graphs after a capture has failed, warn, and just launch from now on."""
        self._has_failed = True
        for pool, _ in (graph for config in self._configs.values() for graph in config.graphs):
            pool.close()
        message = f"{self.graph.body.name} runs without a CUDA graph, since capturing failed: {summary(error)}"
        warnings.warn(message, KernelWarning, stacklevel=4)

    def _has_room(self, key: Hashable, config: _Configuration) -> bool:
        """Return whether the limits allow another graph for a configuration."""
        if key not in self._configs and len(self._configs) >= _MAX_CONFIGURATIONS:
            return False
        return len(config.graphs) < _MAX_LIVE_GRAPHS and config.captures_made < _MAX_CAPTURES

    def _capture(
        self, key: tuple[Any, ...], config: _Configuration, arguments: Sequence[Any], addresses: Sequence[int]
    ) -> tuple[Pool, Capture] | None:
        """Capture a new graph for a call, and return it with its pool. Return None if the call should just launch."""
        self._drop_outdated(config, addresses)
        inputs, device = arguments[: self._input_count], self.graph.device
        if config.last_seen is None or not self._has_room(key, config):
            return None
        # What a forward saved without a graph is at new addresses each time, and is too much to copy.
        lenders = [self.pools.lender_of(inputs[n]) for n in self._borrowed if inputs[n] is not None]
        if None in lenders or any(tensor is not None and tensor.device != device for tensor in inputs):
            return None
        moving = self._moving(config, inputs, addresses)
        if threading.get_ident() not in config.warm_threads or self._reaches_outside(
            moving, arguments[self._input_count :]
        ):
            return None
        self._configs[key] = config
        config.captures_made += 1
        pool = self.pools.choose(self.graph, key[0], filter(None, lenders))
        try:
            capture = Capture(inputs, moving, self._written, {n for n, _ in self._views})
            capture.record(self.function, arguments, self._kept, device, pool.handle)
        except BaseException as error:
            pool.close()
            if not isinstance(error, Exception):
                raise
            self._fall_back(error)
            return None
        self.pools.add(pool, capture, self.graph)
        config.graphs.append((pool, capture))
        return pool, capture
