"""Holds code that jitcore did not generate to what the trace says of its results."""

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
    """An executor broke the protocol."""


def _describe(value: Any) -> str:
    if isinstance(value, Proxy) or (type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided):
        return f"a {value.device} tensor of dtype {value.dtype} and shape {list(value.shape)}"
    return f"a tensor with layout {value.layout}" if type(value) is Tensor else f"a {type(value).__name__}"


def fits(result: Any, proxy: Proxy) -> bool:
    plain = type(result) in (Tensor, torch.nn.Parameter) and result.layout is torch.strided
    return plain and (result.dtype, result.shape, result.device) == (proxy.dtype, proxy.shape, proxy.device)


class Results:
    """Makes what one function returns fit some proxies, or raises BadResult. Without a proxy, a result is None."""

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
    """Raise BadResult if the block writes to these tensors, and put them back. A kernel counts no versions."""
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
    """The plain function that a user's executor gave for a region."""

    def __init__(self, run: Callable[..., Any], region: Trace) -> None:
        if not callable(run):
            raise BadResult(f"translate must return a function or None, not {_describe(run)}")
        self.run, self.results, self.source = run, Results(region.outputs), str(region)
        written, self.count = region.written(), len(region.inputs)
        self.only_read = [n for n, proxy in enumerate(region.inputs) if proxy.storage not in written]

    def __call__(self, *inputs: Any) -> tuple[Tensor, ...]:
        with torch.no_grad():
            return self.results(self.run(*inputs), inputs[: self.count])

    def trial(self, *inputs: Any) -> tuple[Tensor, ...]:
        with read_only([inputs[n] for n in self.only_read]):
            return self(*inputs)
