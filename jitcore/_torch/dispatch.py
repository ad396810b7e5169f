"""Controls the dispatcher and the modes that stand between a program and its kernels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from jitcore._torch.autograd import without_saved_tensor_hooks

C: Any = torch._C
_Key = C.DispatchKey

without_overrides = C.DisableTorchFunction  # a context that turns off every `__torch_function__`
without_modes = _disable_current_modes  # a context that turns off every TorchDispatchMode
any_autocast = C._is_any_autocast_enabled  # its answer leaves out MPS

_ABOVE_KERNELS = C.DispatchKeySet(_Key.ADInplaceOrView)
for _name in ("AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS"):
    _ABOVE_KERNELS = _ABOVE_KERNELS | C.DispatchKeySet(getattr(_Key, _name))


def below_autograd() -> AbstractContextManager[None]:
    """Return a context that runs ops as eager's kernels do: below autograd, view tracking and autocast."""
    return C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Turn autograd back on inside `below_autograd`, so that a backward can take gradients of its own."""
    with ExitStack() as stack, without_saved_tensor_hooks():
        for key in (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView):
            stack.enter_context(C._SetExcludeDispatchKeyGuard(key, False))
        yield


def interposed() -> str | torch.device | None:
    """Return a description of the mode or transform that intercepts the program's ops, or None if there is none.

    If the only such mode is the one that sets a default device, return that device.
    """
    if C._len_torch_dispatch_stack():
        return "a TorchDispatchMode"
    if C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode AD"
    if C._is_tracing():
        return "torch.jit.trace"
    if torch.is_anomaly_enabled() and torch.is_grad_enabled():  # it has to see the autograd node of each op
        return "anomaly mode"
    if C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        return modes[-1].device if all(type(mode) is DeviceContext for mode in modes) else "a TorchFunctionMode"
    return None


# These are looked up once, because `is_undisturbed` runs on every cache hit.
_dispatch_modes, _function_modes = C._len_torch_dispatch_stack, C._len_torch_function_stack
_transforms, _tracing, _forward_ad = C._are_functorch_transforms_active, C._is_tracing, torch.autograd.forward_ad
_anomaly, _grad = torch.is_anomaly_enabled, torch.is_grad_enabled
_cudnn, _mkldnn, _deterministic = C._get_cudnn_enabled, C._get_mkldnn_enabled, C._get_deterministic_algorithms


def is_undisturbed(cudnn: bool, mkldnn: bool, deterministic: bool) -> bool:
    """Return whether nothing intercepts ops, and cuDNN, oneDNN and deterministic algorithms are set as given.

    This is a faster form of comparing `interposed()` with None and the first three `dispatch_settings()` with these.
    """
    return (
        not (_dispatch_modes() or _function_modes() or _transforms() or _tracing() or (_anomaly() and _grad()))
        and _forward_ad._current_level < 0
        and _cudnn() is cudnn
        and _mkldnn() is mkldnn
        and _deterministic() is deterministic
    )


def profiling() -> bool:
    """Return whether torch's profiler is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def records_ranges() -> bool:
    """Return whether `record_function` would now be recorded, by torch's profiler or by its legacy one."""
    return torch.autograd.profiler._is_profiler_enabled or C._autograd._profiler_enabled()
