"""Turns a kernel description into Triton source. It shares out the grid among the subkernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.triton.blocks import Blocks, Extents, Schedule
from jitcore.executors.triton.products import ProductEmitter, Runs
from jitcore.executors.triton.schedule import programs
from jitcore.executors.triton.traversal import SubKernelEmitter
from jitcore.executors.triton.writer import INDEX_LIMIT, Writer
from jitcore.ir.sizes import Size
from jitcore.kernel.description import Kernel, ProductSubKernel
from jitcore.kernel.index import Index

_LARGEST_BLOCK = 1 << 14  # how far the masked lanes of a block can lie past the end of a dimension


def _extremes(index: Index) -> Iterator[Size]:
    """Yield the smallest and largest values of an index, and of each index nested in it."""
    yield from (index.constant, index.largest)
    yield from (size for modular, _ in index.terms if type(modular.base) is Index for size in _extremes(modular.base))


def index_extremes(kernel: Kernel) -> list[Size]:
    """Return the extreme values of a kernel's indices, which decide whether it needs 64-bit arithmetic."""
    found: list[Size] = []
    for subkernel in kernel.subkernels:
        indices = [scalar.index for scalar in subkernel.scalars] + [store.index for store in subkernel.stores]
        found += (subkernel.x.size + _LARGEST_BLOCK, subkernel.r.size + _LARGEST_BLOCK)
        found += (size for index in indices for size in _extremes(index))
    return list(dict.fromkeys(found))


def needs_64_bits(extremes: Iterable[int]) -> bool:
    return max(map(abs, extremes)) >= INDEX_LIMIT


class KernelEmitter:
    """Writes the Triton `source` of a kernel under one schedule. With `wide`, indices have 64 bits.

    The kernel takes `parameters` (the region's inputs that it touches, then its outputs) and then `numbers`. The
    tensors in `seeds` are passed by value. Each subkernel takes its own range of the grid, whose size is `programs`.
    """

    def __init__(self, kernel: Kernel, schedule: Schedule, extents: Extents, wide: bool) -> None:
        self._kernel, self._wide, self._printer = kernel, wide, Parameters(kernel, "//")
        self._stages = schedule.stages
        self.parameters, self.seeds, self.inputs = self._printer.tensors, self._printer.seeds, self._printer.inputs
        self.programs: Size = 0
        self.bytes_reread = 0
        self._lines: list[str] = []
        for number, (blocks, sizes) in enumerate(zip(schedule.blocks, extents)):
            self._emit_subkernel(number, blocks, sizes)
        self.numbers = self._printer.numbers
        self.source = "\n".join([*self._header(), *self._lines, ""])

    def _emit_subkernel(self, number: int, blocks: Blocks, extents: tuple[int, int]) -> None:
        """Write a subkernel for the next range of the grid."""
        subkernel, size, alone = self._kernel.subkernels[number], self._printer.size, len(self._kernel.subkernels) == 1
        runs = Runs(subkernel, blocks) if isinstance(subkernel, ProductSubKernel) else None
        suffix, reuse = "" if alone else f"_{number}", self._kernel.reuse
        writer = Writer(runs.subkernel if runs else subkernel, blocks, self._printer, self._lines, suffix, self._wide)
        first = size(self.programs)
        self.programs += programs(subkernel, blocks)
        program = (f"(tl.program_id(0) - {first})" if number else "tl.program_id(0)") + writer.widen
        emitter = (
            ProductEmitter(writer, runs, reuse, program)
            if runs
            else SubKernelEmitter(writer, extents, reuse, program, self._stages)
        )
        if alone:
            emitter.emit()
        else:
            with writer.block(f"if (tl.program_id(0) >= {first}) & (tl.program_id(0) < {size(self.programs)}):"):
                emitter.emit()
        self.bytes_reread += emitter.bytes_reread

    def _header(self) -> list[str]:
        """Return the lines that begin the function. They come last, since the body decides which numbers it takes."""
        # Triton would take a bare float for a float32.
        typed = (f"{name}: tl.float64" if type(number.hint) is float else name for number, name in self.numbers)
        lines = ["@triton.jit", f"def {self._kernel.name}({', '.join((*self.parameters.values(), *typed))}):"]
        if type(self.programs) is int:  # the compiler then knows that indices are not negative, and divides faster
            lines.append(f"    tl.assume(tl.program_id(0) < {self.programs})")
        if self._wide:
            lines += (f"    {name} = tl.full([], {name}, tl.int64)" for name in self._printer.factors.values())
        return lines
