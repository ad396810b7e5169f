"""One captured CUDA graph, with the copies into and out of the addresses that it has baked in."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch.memory import copy_each, holders
from jitcore.ir import layout, prims
from jitcore.ir.checks import memory_of
from jitcore.runtime.graphs import recording


def _buffer_like(tensor: Tensor) -> Tensor:
    """Return an empty tensor with the same layout and alignment, both of which kernels are chosen by."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    memory = tensor.new_empty(offset + layout.span(tuple(tensor.shape), tensor.stride()))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy tensors, with one launch for each of the usual dtypes."""
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources):
        if target.dtype in prims.DTYPES:
            groups[target.dtype].append((target, source))
        else:  # CUDA has no batched copy for some of these
            target.copy_(source)
    for pairs in groups.values():
        copy_each(*zip(*pairs))


def _memory_key(tensor: Tensor) -> tuple[int, torch.dtype]:
    """Return what a view in a graph has in common with its base."""
    return _torch.storage_id(tensor), tensor.dtype


def _whole_storage(tensor: Tensor) -> Tensor:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    fills_it = tensor.numel() == count and layout.is_dense(tuple(tensor.shape), tensor.stride())
    return tensor if fills_it else tensor.as_strided((count,), (1,), 0)


class Capture:
    """It uses an input in place unless that is among `moving`, which are copied to buffers before each replay.

    `written` and `viewed` are the positions of the inputs that the graph writes to, and that it makes views of.
    """

    def __init__(
        self, inputs: Sequence[Any], moving: Collection[int], written: Collection[int], viewed: Collection[int]
    ) -> None:
        self.fixed = [n for n, tensor in enumerate(inputs) if n not in moving and tensor is not None]
        self.addresses = [inputs[n].data_ptr() for n in self.fixed]
        self.buffers = {n: _buffer_like(inputs[n]) for n in moving}
        self._written = [n for n in moving if n in written]
        # These are copied with their gaps: `copy_` refuses overlap, and `as_strided` can reach between elements.
        self._whole = {
            n for n in moving if n in viewed or layout.may_overlap(tuple(inputs[n].shape), inputs[n].stride())
        }
        self._lent: list[Tensor] = []
        self._copied: list[Tensor] = []  # the storages of the results that the caller gets
        # For each result, where it comes from: a position among the inputs, then the copies, then the lent tensors,
        # and the layout and distance of a view of that.
        self._results: list[tuple[int, Any] | None] = []
        self.lent_storages: list[torch.UntypedStorage] = []
        self._idle_holders = 0
        self._replay: Callable[[], Any] | None = None

    def record(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        kept: Sequence[bool],
        device: torch.device,
        pool: Any,
    ) -> None:
        """Capture a call. `kept` says for each of its results whether the caller may keep it."""
        static = [self.buffers.get(n, argument) for n, argument in enumerate(arguments)]
        self._replay, results = recording.record(function, static, device, pool)
        self._trace_results(static, results, kept)
        del results  # from here on, any further holder of a lent storage is a borrower
        self.lent_storages = [*dict.fromkeys(tensor.untyped_storage() for tensor in self._lent)]
        self._idle_holders = sum(map(holders, self.lent_storages))

    def _trace_results(self, static: Sequence[Any], results: Sequence[Any], kept: Sequence[bool]) -> None:
        """Work out how each result is made again from the inputs, the copies and the lent tensors."""
        sources = list(static)
        owners = {_memory_key(t): n for n, t in enumerate(static) if isinstance(t, Tensor)}
        for result in (result for result, is_kept in zip(results, kept) if is_kept and result is not None):
            if owners.setdefault(_memory_key(result), len(sources)) == len(sources):
                self._copied.append(_whole_storage(result))
                sources.append(self._copied[-1])
        for result in results:
            if result is None:  # attention leaves some out
                self._results.append(None)
            elif (n := owners.get(_memory_key(result))) is None:
                self._results.append((len(sources) + len(self._lent), None))
                self._lent.append(result)
            else:
                view = result.shape, result.stride(), result.storage_offset() - sources[n].storage_offset()
                self._results.append((n, None if n >= len(static) and result is sources[n] else view))

    def fits(self, addresses: Sequence[int]) -> bool:
        return [addresses[n] for n in self.fixed] == self.addresses

    def is_on_loan(self) -> bool:
        return sum(map(holders, self.lent_storages)) > self._idle_holders

    def discard(self) -> None:
        self._replay, self.buffers, self._lent, self._copied, self.lent_storages = None, {}, [], [], []

    def _sides(self, positions: Collection[int], arguments: Sequence[Any]) -> list[list[Tensor]]:
        """Return some buffers and their inputs, in a form that can be written."""
        sides = self.buffers, arguments
        return [[memory_of(side[n]) if n in self._whole else side[n] for n in positions] for side in sides]

    def replay(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        assert self._replay
        _copy_all(*self._sides(self.buffers, arguments))
        self._replay()
        for buffer, written in zip(*self._sides(self._written, arguments)):
            written.copy_(buffer)  # a batched copy would raise the tensor's version
        copies = [t.new_empty_strided(t.shape, t.stride()) for t in self._copied]
        _copy_all(copies, self._copied)
        # Each alias holds its storage, which is how a loan is known to last.
        sources = [*arguments, *copies, *map(Tensor.detach, self._lent)]
        return tuple([found and _view(sources[found[0]], found[1]) for found in self._results])


def _view(source: Tensor, view: Any) -> Tensor:
    return source if view is None else source.as_strided(view[0], view[1], source.storage_offset() + view[2])
