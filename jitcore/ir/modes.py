"""Reads and sets the thread-local state that decides what an op does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from jitcore import _torch
from jitcore._torch.settings import ATTENTION_BACKENDS
from jitcore.ir.trace import Mode

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
Autocast = tuple[tuple[str, torch.dtype], ...]


def _autocast() -> Autocast:
    """Return each device type on which autocast is on, with its dtype."""
    if not (_torch.any_autocast() or torch.is_autocast_enabled("mps")):
        return ()
    return tuple((d, torch.get_autocast_dtype(d)) for d in AUTOCAST_DEVICES if torch.is_autocast_enabled(d))


def current(lifetime: int = 0) -> Mode:
    """Return the thread's current mode. `lifetime` becomes `Mode.casts` if autocast's weight cache is in use."""
    autocast = _autocast()
    casts = lifetime if autocast and torch.is_autocast_cache_enabled() else None
    return Mode(
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast, casts, _torch.attention_settings()
    )


def global_state() -> tuple[Any, ...]:
    """Return every setting, apart from its arguments, that an op may depend on. The prologue guards this tuple."""
    return _torch.interposed(), current(), torch.get_default_dtype(), current_gpu(), _torch.dispatch_settings()


def describe(state: tuple[Any, ...] | None = None) -> str:
    """Describe a result of `global_state`, by default the current one, in words for the user."""
    interposed, mode, dtype, gpu, (cudnn, mkldnn, deterministic, raises) = state or global_state()
    backends, half_precision = mode.attention[: len(ATTENTION_BACKENDS)], mode.attention[-2]
    facts = {
        f"grad mode is {'on' if mode.grad else 'off'}": True,
        "inference mode is on": mode.inference,
        f"autocast is {dict(mode.autocast)}": mode.autocast,
        f"the default dtype is {dtype}": dtype is not torch.float32,
        f"it runs under {interposed}": interposed is not None,
        f"the current GPU is {gpu}": gpu,
        "cuDNN is off": not cudnn,
        "oneDNN is off": not mkldnn,
        "algorithms are deterministic": deterministic,
        "others only warn": deterministic and not raises,
        f"the attention backends are {backends}": not all(backends[:-1]),
        "math attention stays in half precision": half_precision,
    }
    return " and ".join(fact for fact, holds in facts.items() if holds)


def current_gpu() -> int:
    """Return the index of the current CUDA device, without initialising CUDA."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


@contextmanager
def _autocasting(autocast: Autocast, cache: bool) -> Iterator[None]:
    """Turn autocast on for exactly the given device types in the block, without clearing its weight cache on exit."""

    def install(enabled: dict[str, bool], dtypes: dict[str, torch.dtype], caching: bool) -> None:
        for device in AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, enabled[device])
        for device, dtype in dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(caching)

    wanted = dict(autocast)
    enabled = {device: torch.is_autocast_enabled(device) for device in AUTOCAST_DEVICES}
    before = enabled, {d: torch.get_autocast_dtype(d) for d in wanted}, torch.is_autocast_cache_enabled()
    install({device: device in wanted for device in AUTOCAST_DEVICES}, wanted, cache)
    try:
        yield
    finally:
        install(*before)


def mode(
    *,
    grad: bool | None = None,
    inference: bool | None = None,
    autocast: Autocast | None = None,
    cache: bool = False,
    attention: tuple[Any, ...] = (),
) -> ExitStack:
    """Switch to the given settings at once, and return a context manager that restores the old ones on exit.

    A setting that is not given stays as it is. `cache` turns on autocast's weight cache, which the caller must clear.
    """
    stack = ExitStack()
    if inference is not None and inference != torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(inference))
    if grad is not None:
        stack.enter_context(torch.set_grad_enabled(grad))
    if autocast is not None and (autocast or _autocast()):
        stack.enter_context(_autocasting(autocast, cache))
    if attention and attention != (before := _torch.attention_settings()):
        stack.callback(_torch.set_attention_settings, before)
        _torch.set_attention_settings(attention)
    return stack
