"""The state of the default random number generators."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy

States = list[tuple[torch.Generator, torch.Tensor]]


def devices_of(trace: Trace) -> set[torch.device]:
    values = (*trace.inputs, *(out for node in trace.nodes for out in node.outputs))
    return {value.device for value in values if isinstance(value, Proxy)}


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    gpus = torch.cuda.default_generators
    return [torch.default_generator, *(gpus[d.index] for d in devices if d.type == "cuda" and d.index < len(gpus))]


def save(sources: Iterable[torch.Generator]) -> States:
    return [(generator, generator.get_state()) for generator in sources]


def restore(states: States) -> None:
    for generator, state in states:
        generator.set_state(state)
