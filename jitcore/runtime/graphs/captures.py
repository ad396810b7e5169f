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
    """Return an empty tensor with the same layout and alignment, so that the same kernels are chosen for it."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    memory = tensor.new_empty(offset + layout.span(tuple(tensor.shape), tensor.stride()))
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source to its target, with one launch for all the tensors of each common dtype."""
    groups: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources):
        if target.dtype in prims.DTYPES:
            groups[target.dtype].append((target, source))
        else:  # CUDA has no batched copy for some of the rarer dtypes
            target.copy_(source)
    for pairs in groups.values():
        copy_each(*zip(*pairs))


def _memory_key(tensor: Tensor) -> tuple[int, torch.dtype]:
    """Return a key that is equal for a tensor and for the views that a graph can make of it."""
    return _torch.storage_id(tensor), tensor.dtype


def _whole_storage(tensor: Tensor) -> Tensor:
    """Return a view of all of a tensor's storage, which is the tensor itself if it fills the storage."""
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    fills_it = tensor.numel() == count and layout.is_dense(tuple(tensor.shape), tensor.stride())
    return tensor if fills_it else tensor.as_strided((count,), (1,), 0)


class Capture:
    """One CUDA graph, with the means to get a call's inputs into it and its results out of it.

    A *moving* input, whose address differs between calls, is copied to a buffer before each replay. Any other input is
    *fixed*: the graph uses it in place. A result that the caller may keep is copied out, and any other is *lent*, as
    `pools.py` describes.
    """

    def __init__(
        self, inputs: Sequence[Any], moving: Collection[int], written: Collection[int], viewed: Collection[int]
    ) -> None:
        """Allocate a buffer for each of the `moving` inputs.

        Like `moving`, `written` and `viewed` are positions: of the inputs that the graph writes, and makes views of.
        """
        self.fixed = [n for n, tensor in enumerate(inputs) if n not in moving and tensor is not None]
        self.addresses = [inputs[n].data_ptr() for n in self.fixed]
        self.buffers = {n: _buffer_like(inputs[n]) for n in moving}
        self._written = [n for n in moving if n in written]
        # These inputs are copied with their gaps, since `copy_` refuses overlap and `as_strided` can reach between
        # elements.
        self._with_gaps = {
            n for n in moving if n in viewed or layout.may_overlap(tuple(inputs[n].shape), inputs[n].stride())
        }
        self._lent: list[Tensor] = []
        self._copied: list[Tensor] = []  # the storages of the results that the caller gets
        # How to make each result. The first item is a position in the list of the arguments, the copies and the lent
        # tensors. The second is None for that tensor itself, or the shape, strides and relative offset of a view of it.
        self._results: list[tuple[int, Any] | None] = []
        self.lent_storages: list[torch.UntypedStorage] = []
        self._idle_holders = 0  # the references to the lent storages while no result is in use
        self._replay: Callable[[], Any] | None = None

    def record(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        kept: Sequence[bool],
        device: torch.device,
        pool: Any,
    ) -> None:
        """Capture a call of `function`. `kept` says for each result whether the caller may keep it."""
        static = [self.buffers.get(n, argument) for n, argument in enumerate(arguments)]
        self._replay, results = recording.record(function, static, device, pool)
        self._plan_results(static, results, kept)
        del results  # from here on, any further holder of a lent storage is a borrower
        self.lent_storages = [*dict.fromkeys(tensor.untyped_storage() for tensor in self._lent)]
        self._idle_holders = sum(map(holders, self.lent_storages))

    def _plan_results(self, static: Sequence[Any], results: Sequence[Any], kept: Sequence[bool]) -> None:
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
        """Return whether the fixed inputs of a call, which has these addresses, are where the graph expects them."""
        return [addresses[n] for n in self.fixed] == self.addresses

    def is_on_loan(self) -> bool:
        """Return whether a lent result of the last replay is still in use."""
        return sum(map(holders, self.lent_storages)) > self._idle_holders

    def discard(self) -> None:
        """Release the graph and all the memory that it holds."""
        self._replay, self.buffers, self._lent, self._copied, self.lent_storages = None, {}, [], [], []

    def _buffers_and_inputs(self, positions: Collection[int], arguments: Sequence[Any]) -> list[list[Tensor]]:
        """Return the buffers at these positions, and the inputs there, each in a form that `copy_` accepts."""
        sides = self.buffers, arguments
        return [[memory_of(side[n]) if n in self._with_gaps else side[n] for n in positions] for side in sides]

    def replay(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Run the graph on these arguments, and return its results."""
        assert self._replay
        _copy_all(*self._buffers_and_inputs(self.buffers, arguments))
        self._replay()
        for buffer, written in zip(*self._buffers_and_inputs(self._written, arguments)):
            written.copy_(buffer)  # a batched copy would raise the tensor's version
        copies = [t.new_empty_strided(t.shape, t.stride()) for t in self._copied]
        _copy_all(copies, self._copied)
        # Each new alias of a lent tensor holds its storage, which is what `is_on_loan` counts.
        sources = [*arguments, *copies, *map(Tensor.detach, self._lent)]
        return tuple([recipe and _view(sources[recipe[0]], recipe[1]) for recipe in self._results])


def _view(source: Tensor, view: Any) -> Tensor:
    return source if view is None else source.as_strided(view[0], view[1], source.storage_offset() + view[2])
