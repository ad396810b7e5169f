"""Puts back whatever a recording wrote: tensors, Python state and random number generators."""

from __future__ import annotations

from typing import Any

import torch

from jitcore import _torch
from jitcore.frontend import Recorder
from jitcore.ir import streams, traits
from jitcore.ir.checks import memory_of
from jitcore.ir.values import leaves
from jitcore.runtime import rng
from jitcore.runtime.rollback import undo


class DryRun:
    """A context for one recording. The builder tells it of each call before the call runs."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._states: rng.States = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._inputs: dict[int, tuple[torch.Tensor, torch.Tensor, int, bool]] = {}
        self._storages: set[int] = set()
        self._position = streams.Position() if torch.cuda.is_initialized() else None

    def __enter__(self) -> DryRun:
        with _torch.without_modes():
            self._states = rng.save([torch.default_generator, *torch.cuda.default_generators])
        self.recorder.builder.around = self._around
        return self

    def _around(self, arguments: Any) -> _Writes:
        for leaf in leaves(arguments):
            if isinstance(leaf, rng.SOURCES):
                with _torch.without_modes():
                    self._states[:0] = rng.save([leaf])
            elif isinstance(leaf, torch.Tensor) and self.recorder.sources.get(leaf) and id(leaf) not in self._inputs:
                self._inputs[id(leaf)] = leaf, leaf.detach(), _torch.version(leaf), leaf.requires_grad
                self._storages.add(_torch.storage_id(leaf))
        return _Writes(self)

    def before_write(self, tensor: torch.Tensor, grad: bool) -> None:
        if _torch.storage_id(tensor) not in self._storages:
            return
        if tensor.requires_grad and not tensor.is_leaf and grad:
            self.recorder.stop("planning cannot undo an in-place op on an argument that has a history")
        if not tensor.is_meta and not isinstance(tensor, _torch.FakeTensor):
            with _torch.below_autograd():
                self._copies.append((alias := memory_of(tensor), alias.clone(), 0))

    def __exit__(self, *exception: Any) -> None:
        if self._position:
            self._position.restore()
        with _torch.without_modes():
            undo.restore(self._states, self._copies)
        for tensor, alias, version, requires_grad in self._inputs.values():
            if tensor.requires_grad and not requires_grad:
                _torch.view_base(tensor).detach_()
            if (tensor.shape, tensor.stride(), _torch.storage_id(tensor)) != (
                alias.shape,
                alias.stride(),
                _torch.storage_id(alias),
            ):
                tensor.data = alias
            if not tensor.is_inference():
                _torch.set_versions((tensor,), (version,))
        self.recorder.effects.roll_back()


class _Writes(_torch.TorchDispatchMode):
    def __init__(self, run: DryRun) -> None:
        super().__init__()
        self.run, self.grad = run, torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in traits.written_arguments(func, args, kwargs or {}):
            self.run.before_write(tensor, self.grad)
        return func(*args, **kwargs or {})
