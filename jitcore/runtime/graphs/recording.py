"""Captures launches into a CUDA graph, and leaves the process usable if the capture fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from jitcore._process import closes_its_blocks, collector_paused, new_lock
from jitcore._torch import cuda

# Graphs whose capture did not end are kept for good, since torch's allocators may go on referring to them.
_UNFINISHED: list[Any] = []
# Held while a graph is captured or destroyed. Captures share a side stream and the generator's state, and destroying a
# graph frees that stream's cuBLAS workspace.
LOCK = new_lock()


def new_pool() -> Any:
    return torch.cuda.graph_pool_handle()


@cache
def _side_stream(replayed_on: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return the stream on which to capture the graphs that will be replayed on a given stream.

    cuBLAS keeps a workspace for each stream that is captured on, and two replays must not use the same one at once.
    """
    return torch.cuda.Stream(replayed_on.device)


def _capture_and_destroy(device: torch.device) -> None:
    """Capture a trivial graph on the current stream, for the side effects of ending and destroying one."""
    (graph := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
    graph.reset()


def _end(graph: Any, device: torch.device, pool: Any) -> None:
    """End a capture. If an op has invalidated it, torch raises before it has tidied up, so tidy up here."""
    try:
        graph.capture_end()
    except RuntimeError:
        _UNFINISHED.append(graph)
        cuda.abandon_pool(device.index, pool)
        _capture_and_destroy(device)  # older generators refuse to draw until a capture has ended properly
        raise


# Collecting garbage could destroy another graph, which invalidates a capture.
@closes_its_blocks
@collector_paused()
def record(
    function: Callable[..., Any], arguments: Sequence[Any], device: torch.device, pool: Any
) -> tuple[Callable[[], Any], tuple[Any, ...]]:
    """Capture a call without running it. Return a function that replays it, and the tensors that each replay fills."""
    current = torch.cuda.current_stream(device)
    with LOCK:
        # A capture begins by resetting the generator's state on the device, which a replay may still be reading.
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()  # the allocator cannot do so during a capture
        try:
            with torch.cuda.device(device), torch.cuda.stream(_side_stream(current)):
                # Newer versions of torch free a stream's cuBLAS workspace whenever a graph from it is destroyed. Have
                # that happen now, so that this graph takes a workspace from its own pool and not from another's.
                _capture_and_destroy(device)
                (graph := torch.cuda.CUDAGraph()).capture_begin(pool, capture_error_mode="thread_local")
                try:
                    results = function(*arguments)
                finally:
                    _end(graph, device, pool)
        finally:
            current.wait_stream(_side_stream(current))
    return graph.replay, results
