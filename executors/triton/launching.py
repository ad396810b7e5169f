"""Binds the C function that launches a loaded Triton kernel, so that a launch skips Triton's Python."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from jitcore._torch import cuda
from jitcore.executors.protocol import Function
from jitcore.ir.values import Allocator


@dataclass(frozen=True)
class _OtherDevice:
    """The context of launches on a device that is not the current one."""

    stream: int


@cache
def takes_one_tuple() -> bool:
    """Return whether the C function takes a kernel's arguments as one tuple, as it does from Triton 3.7 on."""
    import triton

    return not triton.__version__.startswith("3.6.")


@cache
def context_reader(device: torch.device) -> Callable[[], tuple[Hashable, Allocator]]:
    """Return the `Convention.read_context` of kernels on a device.

    The usual context is the handle of the current stream. It is None when launches have to go through Triton's Python.
    """
    from triton import knobs

    runtime, index = knobs.runtime, device.index

    def empty_on_device(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def read_context() -> tuple[Hashable, Allocator]:
        # Tools such as Proton watch launches through these hooks, which only Triton's own Python calls.
        enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            return None, empty_on_device
        if cuda.current_device() != index:
            return _OtherDevice(cuda.current_stream(index)), empty_on_device
        return cuda.current_stream(index), cuda.empty_strided

    return read_context


class Loaded:
    """A CompiledKernel that has been loaded onto a device."""

    def __init__(self, kernel: Any, device: torch.device) -> None:
        self.kernel, self.index = kernel, device.index
        self._constants = _constants(kernel)

    def bind(self, context: Hashable, programs: int) -> Function:
        """Return a function that launches a grid of `programs`. `takes_one_tuple` says how to pass it the arguments."""
        if isinstance(context, _OtherDevice):
            return partial(self._on_its_device, self.bind(context.stream, programs))
        if context is None or self._constants is None:
            return partial(self._on_its_device, partial(self._through_triton, programs))
        return partial(self.kernel.run.launch, programs, 1, 1, context, *self._constants)

    def _on_its_device(self, launch: Function, *arguments: Any) -> None:
        with cuda.on_device(self.index):
            launch(*arguments)

    def _through_triton(self, programs: int, *arguments: Any) -> None:
        self.kernel[programs, 1, 1](*arguments[0] if takes_one_tuple() else arguments)


def _constants(kernel: Any) -> tuple[Any, ...] | None:
    """Return what Triton passes its C function between the stream and the arguments, or None if that may vary.

    The order differs between versions, so we call a copy of Triton's launcher and record what it passes on.
    """
    launcher, calls = copy.copy(kernel.run), list[tuple[Any, ...]]()
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return None
    launcher.launch, marker = lambda *arguments: calls.append(arguments), object()
    launcher(1, 1, 1, 0, kernel.function, kernel.packed_metadata, None, None, None, marker)
    *constants, last = calls[0][4:]
    return tuple(constants) if last == ((marker,) if takes_one_tuple() else marker) else None
