"""Turns a kernel description into Triton source. It writes the loops, and orders the work inside them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from jitcore.executors.common.index_printer import Parameters
from jitcore.executors.common.subkernels import classify_stores, group_sums, reduction_rounds
from jitcore.executors.triton import operations
from jitcore.executors.triton.reductions import Reduction, one_hot_sum, one_hot_test, one_pass
from jitcore.executors.triton.schedule import Blocks, Extents, Schedule, blocks_in, programs
from jitcore.executors.triton.writer import INDEX_LIMIT, Writer
from jitcore.ir.sizes import Size, divides
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Kernel, Store, distinct_bytes
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.scalars import Scalar, in_order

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


class _SubKernelEmitter:
    """Writes the code of one subkernel, for rows of at most `extent` elements."""

    def __init__(self, writer: Writer, blocks: Blocks, extent: int, reuse: dict[Proxy, Proxy]) -> None:
        self.reuse = reuse
        self.writer, self.subkernel, self.blocks = writer, writer.subkernel, blocks
        self.looped = self.subkernel.reduces and blocks.r < extent  # a row takes several blocks
        self.bytes_loaded = 0  # by the loops over `r`, with each loop counted separately
        self.stores, self.group_sums = classify_stores(self.subkernel), group_sums(self.subkernel)
        self._loops = 0

    @property
    def bytes_reread(self) -> int:
        """The bytes that the emitted loops over a row load again after an earlier loop has loaded them."""
        if not self.looped:
            return 0
        subkernel = self.subkernel
        once = subkernel.traffic(load for load in subkernel.loads if subkernel.r in subkernel.depends[load])
        return self.bytes_loaded - distinct_bytes(once)

    def _lanes(self, variable: Variable, start: str, block: int, limit: Size) -> tuple[str, bool]:
        """Return the text of a block of positions along a variable, and whether a block can run past `limit`."""
        axis = "" if self.subkernel.r.size == 1 else "[:, None]" if variable == self.subkernel.x else "[None, :]"
        return f"{start}tl.arange(0, {block}){self.writer.widen}{axis}", not divides(block, limit)

    def _define(self, variable: Variable, start: str, block: int) -> None:
        """Define a variable as a block of positions, with a mask if it needs one. `start` is a prefix like "a + "."""
        text, ragged = self._lanes(variable, start, block, variable.size)
        valid = f"{self.writer.variable(variable)} < {self.writer.size(variable.size)}" if ragged else None
        self.writer.define(variable, text, valid)

    @contextmanager
    def _loop(self, size: Size, step: int) -> Iterator[str]:
        """Open a loop up to `size`, and yield the name of its counter."""
        self._loops += 1
        start = f"start{self._loops}{self.writer.suffix}"
        with self.writer.block(f"for {start} in range(0, {self.writer.size(size)}, {step}):"):
            yield start

    @contextmanager
    def _over_row(self, roots: Sequence[Scalar]) -> Iterator[str]:
        """Compute `roots` for each block of the row, and yield the name of the block's position if there is a loop.

        What does not vary along the row is computed once, before the loop.
        """
        writer, subkernel = self.writer, self.subkernel
        writer.compute(s for s in writer.missing(roots) if not self.looped or subkernel.r not in subkernel.depends[s])
        with self._loop(subkernel.r.size, self.blocks.r) if self.looped else nullcontext("") as start:
            if self.looped:
                self._define(subkernel.r, f"{start} + ", self.blocks.r)
                writer.compute(needed := writer.missing(roots))
                self.bytes_loaded += distinct_bytes(subkernel.traffic(s for s in needed if s.op == "load"))
            yield start

    def _reduction(self, scalar: Scalar) -> Reduction:
        """Return the writer for one of the subkernel's reductions."""
        kind, operand = one_pass(self.subkernel, scalar) if self.looped else (Reduction, scalar.operands[0])
        return kind(self.writer, self.blocks, scalar, operand)

    def _reduce(self, reductions: list[Reduction], stores: list[Store]) -> None:
        """Write one round of reductions, which share a pass over the row with each other and with `stores`."""
        running = reductions if self.looped else []
        for reduction in running:
            reduction.start()
        roots = [reduction.operand for reduction in reductions] + [store.value for store in stores]
        with self._over_row(roots) as start:
            self._store(stores)
            for reduction in running:
                reduction.step(start)
        for reduction in reductions:
            result = reduction.finish() if running else reduction.at_once()
            self.writer.names[reduction.scalar] = self.writer.assign(result)

    def _overwrites(self, stores: list[Store], scalars: Iterable[Scalar]) -> bool:
        """Return whether one of `stores` writes to memory that one of `scalars` loads."""
        overwritten = {self.reuse.get(store.tensor, store.tensor) for store in stores}
        return any(scalar.tensor in overwritten for scalar in scalars)

    def _can_store_during(self, last_round: list[Scalar]) -> bool:
        """Return whether the last round of reductions can make the stores along the row, which saves a pass over it."""
        stores = self.stores
        if not self.looped or self.group_sums:
            return False
        needed = self.writer.missing([store.value for store in stores.per_element])
        afterwards = in_order([store.value for store in stores.per_row], {*self.writer.names, *last_round})
        return set(last_round).isdisjoint(needed) and not self._overwrites(stores.per_element, afterwards)

    def _store(self, stores: list[Store]) -> None:
        # Several threads may hold one element, and all must have loaded it before one stores it.
        if self._overwrites(stores, self.subkernel.loads):
            self.writer.line("tl.debug_barrier()")
        for store in stores:
            self.writer.store(store, self.writer.names[store.value])

    def _summand(self, across: Scalar) -> str:
        """Return the text of what this block of rows adds to a sum across rows. Masked rows add zero."""
        value = f"tl.broadcast_to({self.writer.names[across.operands[0]]}, [{self.blocks.x}, {self.blocks.r}])"
        return self.writer.masked(self.subkernel.x, value, operations.constant(0, across.dtype))

    def _finish_group(self, totals: dict[Scalar, str]) -> None:
        """Sum each of `totals` across its rows, and make the stores that happen once for a group."""
        writer, stores = self.writer, self.stores.per_group
        for across, total in totals.items():
            writer.names[across] = writer.assign(f"tl.sum({total}, 0)[None, :]")
        writer.compute(writer.missing([store.value for store in stores]))
        self._store(stores)

    def _reduce_all(self) -> list[Store]:
        """Write every round of reductions, and return the stores along the row that remain to be made."""
        writer, late = self.writer, self.stores.per_element
        rounds = reduction_rounds(self.subkernel, lambda scalar: self._reduction(scalar).operand)
        for scalars in rounds:
            for scalar in scalars:
                if self.looped and (test := one_hot_test(self.subkernel, scalar)):
                    writer.names[scalar] = writer.assign(one_hot_sum(writer, scalar, test))
            if passing := [scalar for scalar in scalars if scalar not in writer.names]:
                early, late = (late, []) if scalars is rounds[-1] and self._can_store_during(passing) else ([], late)
                self._reduce([self._reduction(scalar) for scalar in passing], early)
        return late

    def _rows(self, totals: dict[Scalar, str]) -> None:
        """Write all the work for one block of rows. Sums across rows go to `totals`, or to memory if that is empty."""
        writer, stores = self.writer, self.stores
        late = self._reduce_all()
        writer.compute(writer.missing([store.value for store in stores.per_row]))
        if roots := [store.value for store in late] + [s.operands[0] for s in self.group_sums]:
            with self._over_row(roots):
                self._store(late)
                for across, total in totals.items():
                    writer.line(f"{total} = {total} + {self._summand(across)}")
                if not totals:
                    self._finish_group({across: self._summand(across) for across in self.group_sums})
        self._store(stores.per_row)

    def _group(self, program: str) -> None:
        """Write the work of a program that takes one group of rows, with a loop if the group is several blocks."""
        writer, subkernel, blocks = self.writer, self.subkernel, self.blocks
        writer.define(Variable("p", 0), program, None)
        first_row, several = f"p{writer.suffix} * {subkernel.group}", subkernel.group > blocks.x
        totals = {}
        if several:
            for across in self.group_sums:
                totals[across] = writer.assign(operations.constant(0, across.dtype, str(list(blocks))), "total")
            writer.compute(scalar for scalar in subkernel.scalars if subkernel.x not in subkernel.depends[scalar])
        with self._loop(subkernel.group, blocks.x) if several else nullcontext("0") as start:
            text, ragged = self._lanes(subkernel.x, f"{start} + ", blocks.x, subkernel.group)
            row = writer.assign(text, "row")
            writer.define(subkernel.x, f"{first_row} + {row}", f"{row} < {subkernel.group}" if ragged else None)
            self._rows(totals)
        if several:
            self._finish_group(totals)

    def emit(self, program: str) -> None:
        """Write the subkernel. `program` is the text of the program's number in the subkernel's part of the grid."""
        subkernel, blocks = self.subkernel, self.blocks
        tiles = self.writer.size(1 if subkernel.reduces else blocks_in(subkernel.r.size, blocks.r))
        if subkernel.r.size != 1 and not self.looped:
            self._define(subkernel.r, f"{program} % {tiles} * {blocks.r} + " if tiles != "1" else "", blocks.r)
        if subkernel.group:
            self._group(program)
        else:
            row_block = program if tiles == "1" else f"{program} // {tiles}"
            self._define(subkernel.x, f"{row_block} * {blocks.x} + ", blocks.x)
            self._rows({})


class KernelEmitter:
    """Writes the Triton `source` of a kernel under one schedule. With `wide`, indices have 64 bits.

    The kernel takes `parameters` (the region's inputs that it touches, then its outputs) and then `numbers`. The
    tensors in `seeds` are passed by value. Each subkernel takes its own range of the grid, whose size is `programs`.
    """

    def __init__(self, kernel: Kernel, schedule: Schedule, extents: Extents, wide: bool) -> None:
        self._kernel, self._wide, self._printer = kernel, wide, Parameters(kernel, "//")
        self.parameters, self.seeds, self.inputs = self._printer.tensors, self._printer.seeds, self._printer.inputs
        self.programs: Size = 0
        self.bytes_reread = 0
        self._lines: list[str] = []
        for number, (blocks, (_, row)) in enumerate(zip(schedule.blocks, extents)):
            self._emit_subkernel(number, blocks, row)
        self.numbers = self._printer.numbers
        self.source = "\n".join([*self._header(), *self._lines, ""])

    def _emit_subkernel(self, number: int, blocks: Blocks, row: int) -> None:
        """Write a subkernel for the next range of the grid."""
        subkernel, size, alone = self._kernel.subkernels[number], self._printer.size, len(self._kernel.subkernels) == 1
        writer = Writer(subkernel, self._printer, self._lines, "" if alone else f"_{number}", self._wide)
        emitter = _SubKernelEmitter(writer, blocks, row, self._kernel.reuse)
        first = size(self.programs)
        self.programs += programs(subkernel, blocks)
        program = (f"(tl.program_id(0) - {first})" if number else "tl.program_id(0)") + writer.widen
        if alone:
            emitter.emit(program)
        else:
            with writer.block(f"if (tl.program_id(0) >= {first}) & (tl.program_id(0) < {size(self.programs)}):"):
                emitter.emit(program)
        self.bytes_reread += emitter.bytes_reread

    def _header(self) -> list[str]:
        """Return the lines that begin the function. They come last, since the body decides which numbers it takes."""
        # Triton would take a bare float for a float32.
        typed = (f"{name}: tl.float64" if type(number.hint) is float else name for number, name in self.numbers)
        lines = ["@triton.jit", f"def {self._kernel.name}({', '.join((*self.parameters.values(), *typed))}):"]
        if self._wide:
            lines += (f"    {name} = tl.full([], {name}, tl.int64)" for name in self._printer.factors.values())
        return lines
