"""The Program of the Triton executor. It picks the variant and the binary for each launch, and tunes the schedule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from jitcore._process import cached_property
from jitcore.executors.common.index_printer import size_evaluator
from jitcore.executors.protocol import Convention, Function, Program
from jitcore.executors.triton import binaries, launching, schedule, standalone, tuning
from jitcore.executors.triton.blocks import Extents
from jitcore.executors.triton.emitter import index_extremes, needs_64_bits
from jitcore.executors.triton.variant import Binary, Variant, interpreting
from jitcore.ir.sizes import hint, hints
from jitcore.kernel.description import Kernel


class TritonProgram(Program):
    """A Triton kernel for all values of its symbols.

    `variant` serves the recorded sizes. Sizes that call for another schedule get a Variant of their own.
    """

    reuses = True

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.device, self.interpreted = kernel, kernel.device, interpreting()
        # A GPU refuses a launch before it starts, but the interpreter can stop between two programs.
        self.atomic = not self.interpreted
        self._count = len(kernel.region.inputs)
        self._tuned: set[Any] = set()  # the keys in `_variants` that tuning has decided on
        self._measure = self._measurer()
        self._recorded = self._key(hints(kernel.region.symbols))
        self._variants: dict[Any, Variant] = {}
        self._use(self._new_variant(self._recorded))

    def _measurer(self) -> Function:
        """Return the function that computes, from the values of the symbols, what `_key` goes by."""
        sizes = tuple((subkernel.x.size, subkernel.r.size) for subkernel in self.kernel.subkernels)
        return size_evaluator(self.kernel, (sizes, tuple(index_extremes(self.kernel))))

    def _new_variant(self, key: tuple[Extents, bool]) -> Variant:
        return Variant(self.kernel, schedule.choose(self.kernel, key[0]), *key)

    def _use(self, variant: Variant) -> None:
        """Make this the variant for the recorded sizes."""
        self.variant = self._variants[self._recorded] = variant
        self.source = variant.source
        self.programs, self.bytes_reread = hint(variant.emitter.programs), variant.emitter.bytes_reread

    def _key(self, numbers: Sequence[Any]) -> tuple[Extents, bool]:
        """Return the extents for these values of the symbols, and whether their indices need 64 bits."""
        sizes, extremes = self._measure(*numbers)
        return schedule.extents(self.kernel, sizes), needs_64_bits(extremes)

    def variant_for(self, numbers: Sequence[Any]) -> Variant:
        """Return the variant for these values of the symbols, writing its source if it is new."""
        if not numbers:
            return self.variant
        if (key := self._key(numbers)) not in self._variants:
            self._variants.setdefault(key, self._new_variant(key))
        return self._variants[key]

    def binary_for(self, inputs: Sequence[Any]) -> Binary:
        return self.variant_for(inputs[self._count :]).binary_for(inputs)

    def __call__(self, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return self.binary_for(inputs)(*inputs)

    @cached_property
    def convention(self) -> Convention | None:
        """How linked code launches the kernel, or None in the interpreter or if an integer depends on a float.

        The integers decide the binary and the grid, so they are bound in advance. Floats are passed on each call.
        """
        emitter = self.variant.emitter
        floats = tuple(number for number, _ in emitter.numbers if type(number.hint) is float)
        integers = [number for number, _ in emitter.numbers if type(number.hint) is not float]
        bound_to = tuple(symbol for symbol in self.kernel.region.symbols if type(symbol.hint) is not float)
        if self.interpreted or any(symbol not in bound_to for number in integers for symbol in number.symbols):
            return None
        aligned = zip(emitter.parameters, self.variant.recorded_alignment)
        return Convention(
            launching.context_reader(self.device),
            tuple(emitter.parameters),
            floats,
            emitter.seeds,
            {proxy: is_aligned for proxy, is_aligned in aligned if proxy not in emitter.seeds},
            bound_to,
            pack=tuple if launching.takes_one_tuple() else None,
        )

    def bind(self, context: Hashable, numbers: Sequence[Any]) -> tuple[Function, tuple[Any, ...]] | None:
        assert self.convention
        known = dict(zip(self.convention.bound_to, numbers))
        values = [known.get(symbol, symbol.hint) for symbol in self.kernel.region.symbols]
        variant = self.variant_for(values)
        programs, arguments, _ = variant.launch_sizes(*values)
        if not (binary := variant.binary(variant.recorded_alignment, arguments)).verified:
            return None
        return binary.loaded.bind(context, programs), arguments[: len(arguments) - len(self.convention.numbers)]

    def tune(self, inputs: Sequence[Any]) -> None:
        first = self.variant_for(inputs[self._count :])
        if (key := (first.extents, first.wide)) in self._tuned:
            return
        self._tuned.add(key)
        if not tuning.is_worthwhile(first) or not tuning.is_allowed(first):
            return
        others = schedule.alternatives(self.kernel, first.schedule, first.extents)
        variants = [first, *(Variant(self.kernel, other, *key) for other in others)]
        self._variants[key] = variants[tuning.best([variant.binary_for(inputs) for variant in variants], inputs)]
        self._use(self._variants[self._recorded])

    def is_slower_than(self, make_other: Callable[[], Function], inputs: Sequence[Any]) -> bool:
        return tuning.library_wins(self.binary_for(inputs), make_other, inputs)

    def prepare(self) -> None:
        # Whatever goes wrong here goes wrong again at the launch, where the next executor can take over.
        with suppress(Exception):
            if not self.interpreted:
                binaries.start(self.variant.recorded_binary().recipe, self.device)

    def build(self, capability: int) -> Any:
        from triton.backends.compiler import GPUTarget

        if interpreting():
            raise RuntimeError("Triton cannot compile in a process that has TRITON_INTERPRET set")
        return binaries.build(self.variant.recorded_binary().recipe, GPUTarget("cuda", capability, 32))

    def standalone(self, inputs: Sequence[Any] = ()) -> str:
        values = inputs[self._count :]
        return standalone.script(self.variant_for(values), values)
