"""Replays a trace as a CUDA graph.

A graph has addresses baked in. An input that stays where it is, such as a weight, is used in place, and one that has
ever moved is copied to a buffer first. Results are copied out, so the caller may keep them.
"""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from jitcore import codegen
from jitcore.errors import KernelWarning
from jitcore.ir.checks import memory_of
from jitcore.ir.trace import Trace, specialise

_MAX_CAPTURES, _MAX_SIZES = 8, 16
Replay = Callable[[], Any]


def supports(device: torch.device) -> bool:
    return device.type == "cuda"


def _stream(device: torch.device) -> Any:
    """None inside somebody else's capture."""
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device)


def _record(run: Callable[[], tuple[Tensor, ...]], device: torch.device) -> tuple[Replay, tuple[Tensor, ...]]:
    """Capture without running. Each replay fills the returned tensors."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        results = run()
    return graph.replay, results


def _copy(tensor: Tensor) -> Tensor:
    return memory_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


class Graphed:
    def __init__(self, body: Trace, device: torch.device) -> None:
        self.function, self.device, self.name = codegen.to_function(body), device, body.name
        written = body.written()
        self.written = {n for n, value in enumerate(body.inputs) if value.storage in written}
        self.addresses: list[int] | None = None
        self.buffers: dict[int, Tensor] = {}
        self.graph: tuple[Replay, tuple[Tensor, ...]] | None = None
        self.stream: Any = None
        self.captures = 0
        self._lock = threading.Lock()

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        stream, addresses = _stream(self.device), [tensor.data_ptr() for tensor in inputs]
        with self._lock:
            if self.addresses is None:  # the first run builds, checks and tunes the kernels
                self.addresses, self.stream = addresses, stream
            elif stream is not None and stream == self.stream and self._ready(inputs, addresses):
                return self._replay(inputs)
        return self.function(*inputs)

    def _ready(self, inputs: Sequence[Tensor], addresses: list[int]) -> bool:
        moved = [
            n
            for n, (now, was) in enumerate(zip(addresses, self.addresses or ()))
            if now != was and n not in self.buffers
        ]
        if self.graph and not moved:
            return True
        self.graph, self.captures = None, self.captures + 1
        if self.captures > _MAX_CAPTURES:
            return False
        self.buffers |= {n: _copy(inputs[n]) for n in moved}
        static = [self.buffers.get(n, tensor) for n, tensor in enumerate(inputs)]
        try:
            self.graph = _record(lambda: self.function(*static), self.device)
        except RuntimeError as error:
            self.captures = _MAX_CAPTURES
            warnings.warn(
                f"{self.name} runs without a CUDA graph, since capturing failed: {error}", KernelWarning, stacklevel=2
            )
        return self.graph is not None

    def _replay(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert self.graph
        replay, results = self.graph
        for n, buffer in self.buffers.items():
            memory_of(buffer).copy_(memory_of(inputs[n]))
        replay()
        for n in self.written & self.buffers.keys():
            memory_of(inputs[n]).copy_(memory_of(self.buffers[n]))
        return tuple(result if result is None else _copy(result) for result in results)  # attention leaves some out


class GraphedBySize:
    """A graph has its sizes baked in too, so each of the first few that recur gets its own."""

    def __init__(self, body: Trace, device: torch.device) -> None:
        self.body, self.device, self.function = body, device, codegen.to_function(body)
        self.graphs: dict[str, Graphed] = {}
        self._seen: deque[str] = deque(maxlen=_MAX_SIZES)

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, numbers = arguments[: len(self.body.inputs)], arguments[len(self.body.inputs) :]
        key = repr(numbers)  # tells 0.0 from -0.0
        if key not in self.graphs:
            if key not in self._seen or len(self.graphs) >= _MAX_SIZES:
                self._seen.append(key)
                return self.function(*arguments)
            self.graphs[key] = Graphed(specialise(self.body, dict(zip(self.body.symbols, numbers))), self.device)
        return self.graphs[key](*tensors)
