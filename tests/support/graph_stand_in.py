"""CUDA graphs on the CPU, with all that makes them hazardous.

A capture runs nothing. A replay reads and writes the addresses that were captured, whoever owns them now, and scribbles
over the results of the graphs that were captured into its pool after it, as its temporaries might.
"""

import ctypes
import itertools
from collections import defaultdict

import torch

from jitcore import _torch
from jitcore._torch import cuda
from jitcore.ir import layout
from jitcore.kernel import graph
from jitcore.runtime.graphs import captures, recording


def _at_the_same_address(value):
    """Return an alias that does not keep the tensor's memory."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.numel():
        return value.new_empty_strided(value.shape, value.stride())
    size = layout.span(tuple(value.shape), value.stride()) * value.itemsize
    memory = torch.frombuffer((ctypes.c_char * size).from_address(value.data_ptr()), dtype=value.dtype)
    return memory.as_strided(value.shape, value.stride())


def _distinct(tensor):
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _zeroed(tensor):
    tensor.untyped_storage().fill_(0)
    return tensor


class Graphs:
    """Counts captures and replays. Without a GPU, it also stands in for them."""

    def __init__(self, monkeypatch, device):
        self.pools, self.replays, self.stream, self.capturing = [], 0, 0, False
        self._results = defaultdict(list)
        record = recording.record if device == "cuda" else self._record

        def counted(function, arguments, device, pool):
            replay, results = record(function, arguments, device, pool)
            self.pools.append(pool)

            def counted_replay():
                self.replays += 1
                replay()

            return counted_replay, results

        monkeypatch.setattr(recording, "record", counted)
        if device == "cpu":
            # This stand-in has to run the body to learn its results, so buffers must hold valid indices.
            empty = captures._buffer_like
            monkeypatch.setattr(captures, "_buffer_like", lambda tensor: _zeroed(empty(tensor)))
            monkeypatch.setattr(graph, "is_supported", lambda device: device.type == "cpu")
            monkeypatch.setattr(recording, "new_pool", itertools.count().__next__)
            monkeypatch.setattr(cuda, "current_stream", lambda index: self.stream)
            monkeypatch.setattr(_torch, "is_capturing", lambda: self.capturing)

    def _as_captured(self, function, arguments):
        self.capturing = True
        try:
            return function(*arguments)
        finally:
            self.capturing = False

    def _record(self, function, arguments, device, pool):
        tensors = [_distinct(t) for t in arguments if isinstance(t, torch.Tensor)]
        before, state = [t.clone() for t in tensors], torch.get_rng_state()
        try:
            results = self._as_captured(function, arguments)
        finally:
            torch.set_rng_state(state)
            for tensor, value in zip(tensors, before):
                _at_the_same_address(tensor).copy_(value)
        inputs = {t.untyped_storage() for t in tensors}
        own = [n for n, t in enumerate(results) if t is not None and t.untyped_storage() not in inputs]
        static, filled = [*map(_at_the_same_address, arguments)], {n: _at_the_same_address(results[n]) for n in own}
        graphs = self._results[pool]
        graphs.append(filled)
        later = len(graphs)

        def replay():
            new = self._as_captured(function, static)
            for other in graphs[later:]:
                for tensor in other.values():
                    _distinct(tensor).fill_(1)
            for n, tensor in filled.items():
                _distinct(tensor).copy_(_distinct(new[n]))

        return replay, results
