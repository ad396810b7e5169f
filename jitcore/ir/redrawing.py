"""Lets a backward run one of torch's random ops again, from the state that the generator had in the forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import philox
from jitcore.ir.trace import Kind, Op


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else philox.device_generator(device)


def generator_state(device: torch.device) -> torch.Tensor:
    return _generator(device).get_state()


def redraw(op: Callable[..., Any], device: torch.device, state: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Call a random op with the device's generator in `state`, and then put back the state that the generator had."""
    if _torch.is_capturing() and device.type == "cuda":
        raise RuntimeError("a backward that draws random numbers again cannot be captured without its forward")
    generator = _generator(device)
    current = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(current)


GENERATOR_STATE = Op("prims.generator_state", generator_state, Kind.LIBRARY, ordered=True)
REDRAW = Op("prims.redraw", redraw, Kind.LIBRARY)
