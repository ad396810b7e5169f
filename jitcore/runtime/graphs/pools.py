"""The memory pools of a compilation's CUDA graphs.

Graphs that are captured into one pool share the memory of their temporaries. A result that only the compiled code
reads, such as a tensor saved for the backward, is *lent*: it stays in the pool and is not copied. It can lie where an
earlier graph of the pool had a temporary. So a graph may be replayed only while nothing is still on loan from it or
from any graph that was captured after it.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable

import torch

from jitcore._process import new_lock
from jitcore.ir.values import Storage
from jitcore.runtime.graphs import recording
from jitcore.runtime.graphs.captures import Capture


class Pool:
    """One pool, whose graphs are all replayed on one stream."""

    def __init__(self, stream: Hashable) -> None:
        self.handle, self.stream = recording.new_pool(), stream
        self.captures: dict[Capture, object] = {}  # in the order of capture, each with the Graph that it runs
        self.closed = False

    def can_replay(self, capture: Capture) -> bool:
        """Return whether nothing is on loan from this graph, or from any graph that was captured after it."""
        for other in reversed(self.captures):
            if other.is_on_loan():
                return False
            if other is capture:
                return True
        return False

    def close(self) -> None:
        """Drop all the pool's graphs. Torch frees the pool once the last tensor that was lent from it is gone."""
        self.closed = True
        with recording.LOCK:
            for capture in self.captures:
                capture.discard()
        self.captures.clear()


class Pools:
    """The pools of one compilation. A call's graphs, forward and backward, all use the same one where they can."""

    def __init__(self) -> None:
        self.lock = new_lock()
        self.lendable: set[Storage] = set()  # the storages of the results that the graphs lend
        self.latest: Pool | None = None  # the pool of the last replay
        self._pools: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Pool]] = weakref.WeakKeyDictionary()

    def add(self, pool: Pool, capture: Capture, owner: object) -> None:
        """Register a graph that has just been captured into `pool`. `owner` is the Graph that it runs."""
        pool.captures[capture] = owner
        self._pools.update(dict.fromkeys(capture.lent_storages, weakref.ref(pool)))

    def lender_of(self, tensor: torch.Tensor) -> Pool | None:
        """Return the pool that a tensor is on loan from, or None if there is none or it has been closed."""
        reference = self._pools.get(tensor.untyped_storage())
        pool = reference() if reference else None
        return None if pool is None or pool.closed else pool

    def choose(self, owner: object, stream: Hashable, lenders: Iterable[Pool]) -> Pool:
        """Return the pool for a new capture: one that lends it an input, or else the latest, or else a new one.

        The latest pool is passed over if it already has a graph of this owner, since that graph could not be replayed.
        """
        latest = [self.latest] if self.latest and owner not in self.latest.captures.values() else []
        return next((pool for pool in (*lenders, *latest) if pool.stream == stream and not pool.closed), Pool(stream))
