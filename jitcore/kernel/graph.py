"""The description of a CUDA graph, which the `capture` pass makes and the runtime captures and replays."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from jitcore.ir.trace import Trace
from jitcore.ir.values import Storage


@dataclass(frozen=True, eq=False)
class Graph:
    """A run of consecutive launches on one device, which is replayed as one CUDA graph."""

    body: Trace
    device: torch.device
    kept: frozenset[Storage]  # the storages of the results that the caller may keep; others stay in the graph's pool


def is_supported(device: torch.device) -> bool:
    """Return whether launches on this device can be captured."""
    return device.type == "cuda"
