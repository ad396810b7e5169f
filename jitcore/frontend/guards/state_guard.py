"""Guards torch's global state, such as the grad mode and the default dtype. Every call runs this guard first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jitcore import _torch
from jitcore.ir import modes


def state_guard(state: tuple[Any, ...], *, attention: bool) -> Callable[[], bool]:
    """Return a function that tests whether `modes.global_state()` still equals `state`.

    If `attention` is false, the test ignores the settings of the attention backends.
    """
    interposed, mode, dtype, device, (cudnn, mkldnn, deterministic, _) = state

    def exact() -> bool:
        now = modes.global_state()
        return now == state or (
            not attention and (now[0], now[1]._replace(attention=mode.attention), *now[2:]) == state
        )

    if interposed is not None or mode.autocast or deterministic or torch.backends.mps.is_built():
        return exact
    # The usual state has a faster test, which builds no tuples and looks up as few attributes as it can.
    grad, inference, autocast = torch.is_grad_enabled, torch.is_inference_mode_enabled, _torch.any_autocast
    default_dtype, undisturbed, has_gpus = torch.get_default_dtype, _torch.is_undisturbed, torch.cuda.is_available()
    had_grad, had_inference = mode.grad, mode.inference

    def quick() -> bool:
        return (
            grad() is had_grad
            and inference() is had_inference
            and default_dtype() is dtype
            and not autocast()
            and undisturbed(cudnn, mkldnn, deterministic)
            and (not attention or _torch.attention_settings() == mode.attention)
            and (not has_gpus or modes.current_gpu() == device)
        )

    return quick
