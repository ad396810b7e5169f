"""A Triton kernel under one schedule, and the binaries that it is compiled to."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from jitcore._process import cached_property
from jitcore._torch import cuda
from jitcore.executors.common.index_printer import size_evaluator
from jitcore.executors.protocol import Program, in_layout
from jitcore.executors.triton import binaries, helpers, launching, product_schedule
from jitcore.executors.triton.blocks import Extents, Schedule
from jitcore.executors.triton.emitter import KernelEmitter
from jitcore.ir import codegen, prims
from jitcore.ir.sizes import hint
from jitcore.kernel.description import Kernel

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n\n"
# Eager neither contracts a multiply and an add across ops nor flushes denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_POINTERS = {
    torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.float64: "*fp64", torch.bool: "*i1",
    torch.uint8: "*u8", torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64",
    **dict.fromkeys(prims.FLOAT8, "*u8"),
}  # fmt: skip


def interpreting() -> bool:
    """Return whether kernels run in Triton's interpreter. Triton decides that when it is imported."""
    if "triton" not in sys.modules:
        return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")
    return type(sys.modules["triton"].language.sum).__name__ == "InterpretedFunction"


@lru_cache(maxsize=4096)
def _define(name: str, source: str) -> Any:
    """Return the Triton function that `source` defines. It is cached, so that repeated layers compile once."""
    function = codegen.define(name, source, {})
    if interpreting():
        from jitcore.executors.triton import interpreter

        interpreter.prepare(function)
    return function


class Specialization(NamedTuple):
    """What a binary assumes about its arguments."""

    aligned: tuple[bool, ...]  # for each input that it takes, whether 16 divides the address
    numbers: tuple[tuple[str, bool], ...]  # for each number, its type and whether 16 divides it


def _describe(number: Any) -> tuple[str, bool]:
    """Return a number's Triton type, and whether 16 divides it."""
    return ("fp64", False) if type(number) is float else ("i64" if abs(number) >> 31 else "i32", not number & 15)


class Variant:
    """A kernel's source under one schedule. It has a Binary for each Specialization that it meets."""

    def __init__(
        self,
        kernel: Kernel,
        chosen: Schedule,
        extents: Extents,
        wide: bool,
        emit: Any = KernelEmitter,
    ) -> None:
        self.kernel, self.name, self.emitter = kernel, kernel.name, emit(kernel, chosen, extents, wide)
        self.schedule, self.extents, self.wide = chosen, extents, wide
        self.source = _HEADER + helpers.definitions(self.emitter.source) + self.emitter.source
        # `debug` keeps the asserts on indices. Without `sanitize_overflow=False` it would add one to every integer op.
        self.requested_options = {
            **_OPTIONS,
            "num_warps": chosen.warps,
            "debug": kernel.validates,
            "sanitize_overflow": False,
            **(product_schedule.pipeline_options(kernel, chosen) if kernel.has_products else {}),
        }
        region, emitter = kernel.region, self.emitter
        numbers = tuple(number for number, _ in emitter.numbers)
        # From the values of the symbols, it computes the grid's size, the numbers to pass and the outputs' layouts.
        self.launch_sizes = size_evaluator(
            kernel, (emitter.programs, numbers, tuple(out.layout for out in region.outputs))
        )
        self.count, self.interpreted = len(region.inputs), interpreting()
        self.taken = emitter.inputs
        self.recorded_alignment = tuple(
            not by_value and not hint(region.inputs[n].offset) * region.inputs[n].dtype.itemsize & 15
            for n, by_value in self.taken
        )
        self._binaries: dict[Specialization, Binary] = {}

    @cached_property
    def function(self) -> Any:
        return _define(self.name, self.source)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The compiler options, without those that this version of Triton does not have."""
        from triton.backends.nvidia.compiler import CUDAOptions

        return {name: value for name, value in self.requested_options.items() if hasattr(CUDAOptions, name)}

    def binary(self, aligned: tuple[bool, ...], numbers: Sequence[Any]) -> Binary:
        """Return the binary for inputs with this alignment, and for numbers like these."""
        specialization = Specialization(aligned, tuple(map(_describe, numbers)))
        return self._binaries.get(specialization) or self._binaries.setdefault(
            specialization, Binary(self, specialization)
        )

    def recorded_binary(self) -> Binary:
        """Return the binary for the alignment and the numbers of the recorded call."""
        return self.binary(self.recorded_alignment, [number.hint for number, _ in self.emitter.numbers])

    def binary_for(self, inputs: Sequence[Any]) -> Binary:
        if self.interpreted:  # the interpreter assumes nothing
            return self.recorded_binary()
        aligned = tuple(not by_value and not inputs[n].data_ptr() & 15 for n, by_value in self.taken)
        return self.binary(aligned, self.launch_sizes(*inputs[self.count :])[1])


class Binary(Program):
    """A Variant that is compiled for one Specialization of its arguments."""

    def __init__(self, variant: Variant, specialization: Specialization) -> None:
        self.variant, self.specialization, self.source = variant, specialization, variant.source
        self.device = variant.kernel.device
        self.identity = variant.source, tuple(variant.requested_options.items()), specialization

    @cached_property
    def recipe(self) -> binaries.Recipe:
        variant, emitter = self.variant, self.variant.emitter
        types = ["i64" if p in emitter.seeds else _POINTERS[p.dtype] for p in emitter.parameters]
        types += [kind for kind, _ in self.specialization.numbers]
        names = [*emitter.parameters.values(), *(name for _, name in emitter.numbers)]
        # An output is aligned unless it takes the memory of an input that is not.
        aligned = dict(zip(emitter.parameters, self.specialization.aligned))
        divisible = [aligned.get(variant.kernel.reuse.get(proxy, proxy), True) for proxy in emitter.parameters]
        divisible += [multiple for _, multiple in self.specialization.numbers]
        multiples = tuple(position for position, holds in enumerate(divisible) if holds)
        return binaries.Recipe(variant.function, tuple(zip(names, types)), multiples, tuple(variant.options.items()))

    @cached_property
    def loaded(self) -> launching.Loaded:
        with cuda.on_device(self.device.index):
            return launching.Loaded(binaries.load(self.recipe, self.device), self.device)

    def launch(self, programs: int, pointers: list[Any], numbers: tuple[Any, ...]) -> None:
        """Launch the kernel in the way that linked code does, so that the first launch checks that way too."""
        if self.variant.interpreted:
            from jitcore.executors.triton import interpreter

            with interpreter.like_a_gpu():
                self.variant.function[programs, 1, 1](*pointers, *numbers, **self.variant.options)
            return
        arguments = (*[pointer if type(pointer) is int else pointer.data_ptr() for pointer in pointers], *numbers)
        context, _ = launching.context_reader(self.device)()
        self.loaded.bind(context, programs)(*[arguments] if launching.takes_one_tuple() else arguments)

    def _run(self, inputs: Sequence[Any], *, reuse: bool) -> tuple[torch.Tensor, ...]:
        """Allocate the outputs and launch. With `reuse`, an output takes the memory of an input where it may."""
        variant, kernel = self.variant, self.variant.kernel
        programs, numbers, layouts = variant.launch_sizes(*inputs[variant.count :])
        outputs = [
            in_layout(inputs[kernel.region.inputs.index(kernel.reuse[out])], *layout)
            if reuse and out in kernel.reuse
            else torch.empty_strided(*layout, dtype=out.dtype, device=out.device)
            for out, layout in zip(kernel.region.outputs, layouts)
        ]
        pointers = [int(inputs[n]) if by_value else inputs[n] for n, by_value in variant.taken]
        self.launch(programs, pointers + outputs, numbers)
        return tuple(outputs)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._run(inputs, reuse=True)

    def trial(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self._run(inputs, reuse=False)
