"""The guard on torch's global state, which every call runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import modes


def state_guard(state: tuple[Any, ...], *, attention: bool) -> Callable[[], bool]:
    """Whether `modes.global_state` is the same. Without `attention`, its backends may differ."""
    interposed, mode, dtype, device, (cudnn, mkldnn, deterministic, _) = state

    def exact() -> bool:
        now = modes.global_state()
        return now == state or (
            not attention and (now[0], now[1]._replace(attention=mode.attention), *now[2:]) == state
        )

    if interposed is not None or mode.autocast or deterministic or torch.backends.mps.is_built():
        return exact
    grad, inference, autocast = torch.is_grad_enabled, torch.is_inference_mode_enabled, _torch.any_autocast
    default_dtype, undisturbed, has_gpus = torch.get_default_dtype, _torch.is_undisturbed, torch.cuda.is_available()
    tracks, infers = mode.grad, mode.inference

    def quick() -> bool:
        return (
            grad() is tracks
            and inference() is infers
            and default_dtype() is dtype
            and not autocast()
            and undisturbed(cudnn, mkldnn, deterministic)
            and (not attention or _torch.attention_settings() == mode.attention)
            and (not has_gpus or modes.current_gpu() == device)
        )

    return quick
