"""The Program of an attention kernel. It takes the largest tile with which the kernel fits the GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jitcore.executors.common.index_printer import size_evaluator
from jitcore.executors.triton import binaries
from jitcore.executors.triton.attention import tiles
from jitcore.executors.triton.attention.backward import BackwardEmitter
from jitcore.executors.triton.attention.forward import ForwardEmitter
from jitcore.executors.triton.attention.integers import SYMBOLIC_LIMIT
from jitcore.executors.triton.attention.runs import RunsEmitter
from jitcore.executors.triton.blocks import Extents, Schedule
from jitcore.executors.triton.emitter import needs_64_bits
from jitcore.executors.triton.program import TritonProgram
from jitcore.executors.triton.variant import Binary, Variant, interpreting
from jitcore.ir import layout
from jitcore.ir.sizes import Expression
from jitcore.ir.values import leaves
from jitcore.kernel.attention import AttentionKernel, BackwardKernel, ForwardKernel, RunsKernel

_EMITTERS: dict[type, Any] = {RunsKernel: RunsEmitter, ForwardKernel: ForwardEmitter, BackwardKernel: BackwardEmitter}
_LARGEST_TILE = 128
_MOST_REGISTERS = 255
_RESERVED_SHARED = 1 << 10  # the driver keeps this much of a multiprocessor's shared memory


class _Variant(Variant):
    def __init__(self, kernel: AttentionKernel, chosen: Schedule, extents: Extents, wide: bool) -> None:
        super().__init__(kernel, chosen, extents, wide, _EMITTERS[type(kernel)])
        self.requested_options["num_stages"] = tiles.stages(kernel, chosen)
        if isinstance(kernel, BackwardKernel):  # left to itself, ptxas may spill so that two programs fit side by side
            self.requested_options["maxnreg"] = _MOST_REGISTERS


class AttentionProgram(TritonProgram):
    """An attention kernel for all values of its symbols. No timer takes part, so its results repeat."""

    kernel: AttentionKernel
    reuses = False

    def _measurer(self) -> Callable[..., Any]:
        kernel = self.kernel
        lengths = tuple(variable.size for variable in kernel.point.variables)
        # A tile may reach beyond the end of a tensor, with its lanes masked.
        spans = tuple(
            layout.span(*tensor.layout) + _LARGEST_TILE * sum(tensor.strides[2:]) for _, tensor in kernel.tensors()
        )
        numbers = (
            leaf for scalar in kernel.scalars if not scalar.dtype.is_floating_point for leaf in leaves(scalar.value)
        )
        symbolic = tuple(number for number in (*lengths, *numbers) if isinstance(number, Expression))
        return size_evaluator(kernel, (lengths[2:], spans, symbolic))

    def _key(self, numbers: Sequence[Any]) -> tuple[Extents, bool]:
        (queries, keys), spans, symbolic = self._measure(*numbers)
        extents = ((min(tiles.padded(queries), _LARGEST_TILE), min(tiles.padded(keys), _LARGEST_TILE)),)
        return extents, needs_64_bits(spans) or any(abs(number) > SYMBOLIC_LIMIT for number in symbolic)

    def _new_variant(self, key: tuple[Extents, bool]) -> Variant:
        return _Variant(self.kernel, tiles.schedules(self.kernel, key[0])[0], *key)

    def _fitting(self, key: tuple[Extents, bool], build: Callable[[Variant], Any]) -> Variant:
        """Return the first variant that has room in shared memory and spills nothing, or else the closest to that."""
        faults: dict[Variant, tuple[bool, int]] = {}
        for schedule in tiles.schedules(self.kernel, key[0]):
            compiled = build(variant := _Variant(self.kernel, schedule, *key))
            is_too_large = compiled.metadata.shared > self.kernel.machine.shared - _RESERVED_SHARED
            faults[variant] = is_too_large, tiles.stack_bytes(compiled)
            if not any(faults[variant]):
                break
        return min(faults, key=faults.__getitem__)

    def binary_for(self, inputs: Sequence[Any]) -> Binary:
        if not self.interpreted and (key := self._key(inputs[self._count :])) not in self._tuned:
            fitting = self._fitting(
                key, lambda each: binaries.start(each.binary_for(inputs).recipe, self.device).result()
            )
            self._variants[key] = fitting
            self._tuned.add(key)
            self._use(self._variants[self._recorded])
        return super().binary_for(inputs)

    def tune(self, inputs: Sequence[Any]) -> None:
        pass

    def build(self, capability: int) -> Any:
        from triton.backends.compiler import GPUTarget

        def build(variant: Variant) -> Any:
            return binaries.build(variant.recorded_binary().recipe, GPUTarget("cuda", capability, 32))

        return super().build(capability) if interpreting() else build(self._fitting(self._recorded, build))
