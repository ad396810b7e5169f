"""Puts back whatever a recording changed: tensors, Python state, random number generators and CUDA streams."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._torch import transforms
from jitcore.frontend import Recorder
from jitcore.ir import streams, traits
from jitcore.ir.checks import memory_of
from jitcore.ir.values import leaves
from jitcore.runtime import rng
from jitcore.runtime.rollback import undo


class Metadata(NamedTuple):
    """What an in-place op can change of a tensor, besides its values."""

    tensor: Tensor
    alias: Tensor  # it keeps the tensor's first layout and storage
    version: int
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Metadata:
        return cls(tensor, tensor.detach(), _torch.version(tensor), tensor.requires_grad)

    def restore(self) -> None:
        tensor = self.tensor
        if tensor.requires_grad and not self.requires_grad:
            _torch.view_base(tensor).detach_()
        if _geometry(tensor) != _geometry(self.alias):
            tensor.data = self.alias
        if not tensor.is_inference():
            _torch.set_versions((tensor,), (self.version,))


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), _torch.storage_id(tensor)


class DryRun:
    """A context manager that undoes, on exit, the recording that `recorder` has made inside it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._states: rng.States = []
        self._copies: list[undo.SavedTensor] = []
        self._inputs: dict[int, Metadata] = {}  # the tensors that are older than the call, by id
        self._input_storages: set[int] = set()
        self._position = streams.Position() if torch.cuda.is_initialized() else None

    def __enter__(self) -> DryRun:
        with _torch.without_modes():
            self._states = rng.save([torch.default_generator, *torch.cuda.default_generators])
        self._recorder.builder.around = self._before_op
        return self

    def _before_op(self, arguments: Any) -> _WriteWatcher:
        """Save the generators and the metadata of the inputs among an op's arguments, and return the mode to run in."""
        for leaf in leaves(arguments):
            if isinstance(leaf, rng.GENERATOR_TYPES):
                with _torch.without_modes():
                    self._states[:0] = rng.save([leaf])  # so that a generator's earliest state is restored last
            elif isinstance(leaf, Tensor) and self._recorder.sources.get(leaf) and id(leaf) not in self._inputs:
                with transforms.without_levels():  # a transform would wrap the alias
                    self._inputs[id(leaf)] = Metadata.of(leaf)
                self._input_storages.add(_torch.storage_id(leaf))
        return _WriteWatcher(self)

    def before_write(self, tensor: Tensor, grad_enabled: bool) -> None:
        """Copy a tensor that is about to be written, if its memory belongs to an input."""
        if _torch.storage_id(tensor) not in self._input_storages:
            return
        if tensor.requires_grad and not tensor.is_leaf and grad_enabled:
            self._recorder.stop("planning cannot undo an in-place op on an argument that has a history")
        if not tensor.is_meta and not isinstance(tensor, _torch.FakeTensor):
            with _torch.below_autograd():
                self._copies.append((alias := memory_of(tensor), undo.keep(alias), 0))

    def __exit__(self, *exception: Any) -> None:
        if self._position:
            self._position.restore()
        with _torch.without_modes():
            rng.restore(self._states)
            undo.restore(self._copies)
        for metadata in self._inputs.values():
            metadata.restore()
        self._recorder.effects.roll_back()


class _WriteWatcher(_torch.TorchDispatchMode):
    """A dispatch mode that tells a dry run of each tensor that an op is about to write."""

    supports_higher_order_operators = True  # that of `flex_attention` writes nothing

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self._dry_run, self._grad_enabled = dry_run, torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in traits.written_arguments(func, args, kwargs or {}):
            self._dry_run.before_write(tensor, self._grad_enabled)
        return func(*args, **kwargs or {})
