"""Checks that code which jitcore did not generate returns what the trace says that it returns."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore.executors.protocol import Program
from jitcore.ir.checks import conform, memory_of
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


class BadResult(Exception):
    """An executor returned or wrote something that the protocol does not allow."""


def _describe(value: Any) -> str:
    """Return a phrase that describes a result or a proxy, for an error message."""
    if isinstance(value, Proxy) or (type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided):
        return f"a {value.device} tensor of dtype {value.dtype} and shape {list(value.shape)}"
    return f"a tensor with layout {value.layout}" if type(value) is Tensor else f"a {type(value).__name__}"


def fits(result: Any, proxy: Proxy) -> bool:
    """Return whether a result is a plain strided tensor with the proxy's dtype, shape and device."""
    plain = type(result) in (Tensor, torch.nn.Parameter) and result.layout is torch.strided
    return plain and (result.dtype, result.shape, result.device) == (proxy.dtype, proxy.shape, proxy.device)


class ResultChecker:
    """Gives the results of one function the layouts of their proxies, or raises BadResult.

    Where a proxy is None, the result is discarded and None is returned in its place.
    """

    def __init__(self, proxies: Sequence[Proxy | None]) -> None:
        self.proxies = proxies
        self._handed_out: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, returned: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = returned if isinstance(returned, (tuple, list)) else () if returned is None else (returned,)
        if len(results) != len(self.proxies):
            raise BadResult(f"it returned {len(results)} results in place of {len(self.proxies)}")
        taken = {_torch.storage_id(tensor) for tensor in inputs}
        return tuple(self._fit(result, proxy, taken) for result, proxy in zip(results, self.proxies))

    def _fit(self, result: Any, proxy: Proxy | None, taken: set[int]) -> Any:
        """Return a result in its proxy's layout and in memory of its own. `taken` has the storages that are in use."""
        if proxy is None:
            return None
        if not fits(result, proxy):
            raise BadResult(f"it returned {_describe(result)} in place of {_describe(proxy)}")
        result = result.detach()
        # Later nodes and the caller may write to a result, so it needs memory of its own.
        if _torch.storage_id(result) in taken or result.storage_offset() or _torch.has_lazy_bits(result):
            result = result.clone()
        result = conform(result, proxy.dtype, *proxy.layout)
        if (storage := result.untyped_storage()) in self._handed_out:
            raise BadResult("it returned the same memory as in an earlier call")
        self._handed_out.add(storage)
        taken.add(_torch.storage_id(result))
        return result


@contextmanager
def read_only(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Raise BadResult if the block writes to these tensors, and restore them.

    It compares their bytes, because a kernel that writes to a tensor does not bump its version.
    """
    memories = [memory_of(tensor).view(torch.uint8) for tensor in tensors]
    copies = [memory.clone() for memory in memories]
    try:
        yield
    finally:
        changed = [(memory, copy) for memory, copy in zip(memories, copies) if not torch.equal(memory, copy)]
        for memory, copy in changed:
            memory.copy_(copy)
    if changed:
        raise BadResult("it wrote to an input that it should only read")


class ForeignProgram(Program):
    """A Program that wraps the plain function which a user's executor returned for a region."""

    def __init__(self, run: Callable[..., Any], region: Trace) -> None:
        if not callable(run):
            raise BadResult(f"translate must return a function or None, not {_describe(run)}")
        self.run, self.results, self.source = run, ResultChecker(region.outputs), str(region)
        written, self.count = region.written(), len(region.inputs)
        self.only_read = [n for n, proxy in enumerate(region.inputs) if proxy.storage not in written]

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return self.results(self.run(*inputs), inputs[: self.count])

    def trial(self, *inputs: Any) -> tuple[Tensor, ...]:
        with read_only([inputs[n] for n in self.only_read]):
            return self(*inputs)
