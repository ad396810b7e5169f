"""The state of random number generators."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

import torch

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy

SOURCES = (torch.Generator, random.Random)
States = list[tuple[Any, Any]]


def devices_of(trace: Trace) -> set[torch.device]:
    values = (*trace.inputs, *(out for node in trace.nodes for out in node.outputs))
    return {value.device for value in values if isinstance(value, Proxy)}


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    gpus = torch.cuda.default_generators
    return [torch.default_generator, *(gpus[d.index] for d in devices if d.type == "cuda" and d.index < len(gpus))]


def save(sources: Iterable[Any]) -> States:
    return [(g, g.getstate() if isinstance(g, random.Random) else g.get_state()) for g in sources]


def restore(states: States) -> None:
    for generator, state in states:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)
