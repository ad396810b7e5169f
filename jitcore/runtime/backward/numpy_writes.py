"""Finds out, before a rerun, whether NumPy has overwritten an input that eager would not have kept.

Such a write leaves the input's version as it was. So the compiled forward runs again, and the first values that it
saves on the way from that input are compared with those that the call saved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jitcore import _torch
from jitcore._process import cached_property
from jitcore.compiler.fragment import CompiledFragment
from jitcore.ir.trace import Kind, Node
from jitcore.ir.values import Proxy, storages_of

_ROUNDING = 1e-3  # the same code runs again, but a library may share out its sums among another number of threads


def _is_shared_with_numpy(tensor: Tensor) -> bool:
    """Return whether an array may share a tensor's memory. Torch fixes the size of such a storage."""
    return type(tensor) is Tensor and not tensor.requires_grad and not tensor.untyped_storage().resizable()


def _differ(a: Tensor, b: Tensor) -> bool:
    if not (a.is_floating_point() or a.is_complex()):
        return not torch.equal(a, b)
    a, b = (torch.nan_to_num(tensor, 0, 0, 0).to(torch.complex64) for tensor in (a, b))
    return bool((a - b).norm() > _ROUNDING * b.norm())


class NumpyWrites:
    """The test for one fragment."""

    def __init__(self, compiled: CompiledFragment, needed: Collection[int]) -> None:
        """Prepare a fragment, of which a rerun needs the inputs at the positions `needed`."""
        self._compiled, self._trace = compiled, compiled.stages[-1]
        inputs, kept = compiled.fragment.source.inputs, storages_of(compiled.fragment.forward.saved)
        on_cpu = (n for n in needed if inputs[n].device.type == "cpu" and inputs[n].storage not in kept)
        # The forward runs again on the plain tensors, and a CUDA graph would overwrite what it has saved.
        can_run = inputs == self._trace.inputs and not any(node.op.kind is Kind.GRAPH for node in self._trace.nodes)
        self._witnesses = {n: self._first_saved(inputs[n]) for n in on_cpu if can_run}

    def _first_saved(self, start: Proxy) -> list[int]:
        """Return the slots of the saved values that depend on an input without another saved value in between."""
        saved, depending = storages_of(self._trace.saved), {start.storage}
        for node in self._trace.nodes:
            if (storages_of(node.inputs) & depending) - saved:
                depending |= storages_of((*node.outputs, *node.writes))
        return [slot for slot, proxy in enumerate(self._trace.saved) if proxy.storage in depending]

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        nodes: list[Node] = [replace(node, mode=None) for node in self._trace.nodes]
        trace = replace(self._trace, nodes=nodes, symbols=self._compiled.fragment.symbols)
        return self._compiled.linker.link(trace).function

    def overwritten(self, inputs: Sequence[Tensor], numbers: Sequence[Any], saved: Sequence[Any]) -> list[int]:
        """Return the positions of the inputs that no longer give the `saved` values. This may draw random numbers."""
        suspects = [n for n, slots in self._witnesses.items() if slots and _is_shared_with_numpy(inputs[n])]
        if not (suspects and saved):
            return []
        written = self._trace.written()
        with _torch.below_autograd():
            arguments = (t.clone() if p.storage in written else t for p, t in zip(self._trace.inputs, inputs))
            _, again = self._forward(*arguments, *numbers)
            slots = {slot for n in suspects for slot in self._witnesses[n] if saved[slot] is not None}
            changed = {slot for slot in slots if _differ(again[slot], saved[slot])}
        return [n for n in suspects if not changed.isdisjoint(self._witnesses[n])]
