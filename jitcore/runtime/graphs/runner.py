"""Decides, for each call of a run of launches, whether to replay a CUDA graph, capture one, or just launch."""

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
from jitcore.executors.common.recent import Recent
from jitcore.ir import layout, sizes
from jitcore.ir.trace import Trace, is_view
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel.graph import Graph
from jitcore.runtime.graphs.captures import Capture
from jitcore.runtime.graphs.pools import Pool, Pools

_MOST_CASES = 16  # sets of sizes, streams and settings that get graphs
_MOST_PENDING = 4  # graphs for one case, so that a forward can come again before its backward
_MOST_CAPTURES = 16  # for one case, those that were dropped included


@dataclass(eq=False)
class _Case:
    """The graphs for one value of everything but addresses that a graph bakes in."""

    graphs: list[tuple[Pool, Capture]] = field(default_factory=list)
    captures_made: int = 0
    # The storage and address of each input in the last call that ran without a graph, or None before there was one.
    last_seen: list[Any] | None = None
    moves: Counter[int] = field(default_factory=Counter)  # how often each input has left a graph without its address
    # Libraries make a handle for each thread, which they cannot do during a capture.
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
    """Runs `function`, the linked body of a Graph. It takes the body's inputs and then the values of its symbols."""

    def __init__(self, graph: Graph, function: Callable[..., Any], pools: Pools) -> None:
        self.graph, self.function, self.pools = graph, function, pools
        body, written = graph.body, graph.body.written()
        self._count = len(body.inputs)
        self._written = {n for n, value in enumerate(body.inputs) if value.storage in written}
        self._borrowed = {n for n, value in enumerate(body.inputs) if value.storage in pools.lendable}
        self._views = _views_of_inputs(body)
        self._kept = [value.storage in graph.kept for value in body.outputs]
        pools.lendable |= {out.storage for out in body.outputs} - graph.kept - {value.storage for value in body.inputs}
        self._cases: dict[Hashable, _Case] = {}
        self._new_cases: Recent[_Case] = Recent()  # those that have had no graph yet
        self._has_failed = False

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if self._has_failed or _torch.is_capturing():  # a caller's own graph takes the launches themselves
            return self.function(*arguments)
        inputs, stream = arguments[: self._count], cuda.current_stream(self.graph.device.index)
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in inputs]
        numbers = repr(arguments[self._count :])  # tells 0.0 from -0.0
        key = stream, _torch.kernel_settings(), numbers, bytes([address & 15 for address in addresses])
        with self.pools.lock:
            case = self._cases.get(key) or self._new_cases.get(key, _Case)
            found = self._replayable(case, addresses) or self._capture(key, case, arguments, addresses)
            if found:
                self.pools.latest, capture = found
                return capture.replay(arguments)
        # This checks and tunes the kernels and lets libraries set themselves up, none of which a capture allows.
        results = self.function(*arguments)
        case.last_seen = [t is not None and (weakref.ref(t.untyped_storage()), a) for t, a in zip(inputs, addresses)]
        case.warm_threads.add(threading.get_ident())
        return results

    def _replayable(self, case: _Case, addresses: Sequence[int]) -> tuple[Pool, Capture] | None:
        return next(
            ((p, capture) for p, capture in case.graphs if capture.fits(addresses) and p.can_replay(capture)), None
        )

    def _drop_outdated(self, case: _Case, addresses: Sequence[int]) -> None:
        """Drop the graphs that use in place an input which has since moved."""
        moved: set[int] = set()
        for pool, capture in case.graphs:
            gone = {n for n, old in zip(capture.fixed, capture.addresses) if addresses[n] != old} - self._borrowed
            if gone and not pool.closed:
                moved |= gone
                pool.close()
        case.graphs = [(pool, capture) for pool, capture in case.graphs if not pool.closed]
        if moved:
            case.moves.update(moved)
            case.last_seen = None

    def _moving(self, case: _Case, inputs: Sequence[Any], addresses: Sequence[int]) -> list[int]:
        """Return the inputs to copy before each replay. A weight that was replaced only once is still used in place."""
        assert case.last_seen is not None

        def stays(n: int) -> bool:
            storage, address = case.last_seen[n] or (lambda: None, 0)  # type: ignore[index]
            return storage() is inputs[n].untyped_storage() and address == addresses[n] and case.moves[n] < 2

        return [n for n, tensor in enumerate(inputs) if tensor is not None and n not in self._borrowed and not stays(n)]

    def _reaches_outside(self, moving: Sequence[int], numbers: Sequence[Any]) -> bool:
        """Return whether a view, made by `as_strided`, takes in memory that the copy of a moving input would lack."""
        body = self.graph.body
        concrete = partial(sizes.evaluate, values=dict(zip(body.symbols, numbers)))

        def is_inside(view: Proxy, base: Proxy) -> bool:
            start, length, room = map_leaves(
                concrete, (view.offset - base.offset, layout.span(*view.layout), layout.span(*base.layout))
            )
            return length == 0 or 0 <= start <= room - length

        return not all(is_inside(view, body.inputs[n]) for n, view in self._views if n in moving)

    def _give_up(self, error: Exception) -> None:
        self._has_failed = True
        for pool, _ in (graph for case in self._cases.values() for graph in case.graphs):
            pool.close()
        message = f"{self.graph.body.name} runs without a CUDA graph, since capturing failed: {summary(error)}"
        warnings.warn(message, KernelWarning, stacklevel=4)

    def _capture(
        self, key: tuple[Any, ...], case: _Case, arguments: Sequence[Any], addresses: Sequence[int]
    ) -> tuple[Pool, Capture] | None:
        self._drop_outdated(case, addresses)
        inputs, device = arguments[: self._count], self.graph.device
        has_room = len(case.graphs) < _MOST_PENDING and case.captures_made < _MOST_CAPTURES
        if case.last_seen is None or not has_room or (key not in self._cases and len(self._cases) >= _MOST_CASES):
            return None
        # What a forward saved without a graph is at new addresses each time, and is too much to copy.
        lenders = [self.pools.home_of(inputs[n]) for n in self._borrowed if inputs[n] is not None]
        if None in lenders or any(tensor is not None and tensor.device != device for tensor in inputs):
            return None
        moving = self._moving(case, inputs, addresses)
        if threading.get_ident() not in case.warm_threads or self._reaches_outside(moving, arguments[self._count :]):
            return None
        self._cases[key] = case
        case.captures_made += 1
        pool = self.pools.choose(self.graph, key[0], filter(None, lenders))
        try:
            capture = Capture(inputs, moving, self._written, {n for n, _ in self._views})
            capture.record(self.function, arguments, self._kept, device, pool.handle)
        except BaseException as error:
            pool.close()
            if not isinstance(error, Exception):
                raise
            self._give_up(error)
            return None
        self.pools.add(pool, capture, self.graph)
        case.graphs.append((pool, capture))
        return pool, capture
