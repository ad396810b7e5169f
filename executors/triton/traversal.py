"""Writes the loops of one subkernel in Triton, and orders the reductions and stores inside them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from jitcore.executors.common.subkernels import classify_stores, group_sums, reduction_rounds
from jitcore.executors.triton import operations
from jitcore.executors.triton.blocks import blocks_in, loops_over_group, loops_over_row
from jitcore.executors.triton.reductions import Reduction, Welford, one_hot_sum, one_hot_test, one_pass
from jitcore.executors.triton.writer import VECTOR, Writer, overwrites
from jitcore.ir.sizes import Size, divides
from jitcore.ir.values import Proxy
from jitcore.kernel.description import Store, distinct_bytes
from jitcore.kernel.index import Variable
from jitcore.kernel.scalars import Scalar, in_order

_BLOCKS_WORTH_PEELING = 8  # a row of this many blocks hardly notices one more
_ELEMENTS_WORTH_PEELING = 1 << 20  # an elementwise kernel of this size is worth compiling its body twice


class SubKernelEmitter:
    """Writes the code of one subkernel, for these `extents`.

    `program` is the text of the program's number in the subkernel's part of the grid. With several `stages`, a loop
    loads the blocks of its next steps ahead, into shared memory.
    """

    def __init__(
        self, writer: Writer, extents: tuple[int, int], reuse: dict[Proxy, Proxy], program: str, stages: int
    ) -> None:
        self.reuse, self._program, (self._row_count, self._row_length) = reuse, program, extents
        self.writer, self.subkernel, self.blocks = writer, writer.subkernel, writer.blocks
        self.looped = loops_over_row(self.subkernel, self.blocks, self._row_length)
        self.bytes_loaded = 0  # by the loops over `r`, with each loop counted separately
        self.stores, self.group_sums = classify_stores(self.subkernel), group_sums(self.subkernel)
        self._loops, self._stages = 0, stages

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
    def _loop(self, end: str, step: int) -> Iterator[str]:
        """Open a loop up to `end`, and yield the name of its counter."""
        self._loops += 1
        start = f"start{self._loops}{self.writer.suffix}"
        bounds = f"0, {end}, {step}"
        steps = f"range({bounds})" if self._stages == 1 else f"tl.range({bounds}, num_stages={self._stages})"
        with self.writer.block(f"for {start} in {steps}:"):
            yield start

    def _peels_rows(self) -> bool:
        """Return whether rows are long and start between vectors, so that their ends are worth a block of their own.

        Triton loads a vector only if it is aligned and its mask is the same in all lanes. Welford's update cannot take
        such a block, since it counts on each lane having had every block before, and neither can a `cumsum`.
        """
        subkernel, (rows, width) = self.subkernel, self.blocks
        if subkernel.group or rows != 1 or self._row_length <= _BLOCKS_WORTH_PEELING * width:
            return False
        if any(scalar.op == "cumsum" for scalar in subkernel.scalars):
            return False
        reductions = (one_pass(subkernel, scalar)[0] for scalar in subkernel.scalars if scalar.op == "sum")
        is_ragged = not divides(VECTOR, subkernel.r.size)
        return is_ragged and Welford not in reductions and any(self.writer.is_row(s.index) for s in subkernel.loads)

    def _row_blocks(self) -> Iterator[str]:
        """Define `r` for each place where a block of the row is written, and yield the name of the block's position."""
        writer, r, width = self.writer, self.subkernel.r, self.blocks.r
        size = writer.size(r.size)
        if not self._peels_rows():
            with self._loop(size, width) as start:
                self._define(r, f"{start} + ", width)
                yield start
            return
        head = writer.assign(f"{self._program} % {VECTOR} * ({VECTOR} - {size} % {VECTOR}) % {VECTOR}", "head")
        body = writer.assign(f"({size} - {head}) // {VECTOR} * {VECTOR}", "body")
        lanes, _ = self._lanes(r, "", width, r.size)
        with writer.forgetting():  # the elements before the first whole vector, and those after the last
            lane = writer.assign(lanes, "lane")
            writer.define(r, f"tl.where({lane} < {head}, {lane}, {body} + {lane})", f"{lane} < {size} - {body}")
            yield ""
        with self._loop(body, width) as start, writer.in_whole_vectors():
            lane = writer.assign(f"{start} + {lanes}", "lane")
            writer.define(r, f"{head} + {lane}", f"{lane} < {body}")
            yield start

    def _over_row(self, roots: Sequence[Scalar]) -> Iterator[str]:
        """Compute `roots` for each block of the row, and yield the name of the block's position if there is a loop.

        What does not vary along the row is computed once, before the loop.
        """
        writer, subkernel = self.writer, self.subkernel
        writer.compute(s for s in writer.missing(roots) if not self.looped or subkernel.r not in subkernel.depends[s])
        needed = writer.missing(roots)
        self.bytes_loaded += distinct_bytes(subkernel.traffic(s for s in needed if s.op == "load"))
        for scan in (scalar for scalar in needed if scalar.op == "cumsum" and self.looped):
            writer.carried[scan] = writer.assign(operations.constant(0, scan.dtype, f"[{self.blocks.x}, 1]"), "carried")
        for start in self._row_blocks() if self.looped else [""]:
            writer.compute(needed)
            yield start

    def _reduction(self, scalar: Scalar) -> Reduction:
        """Return the writer for one of the subkernel's reductions."""
        kind, operand = one_pass(self.subkernel, scalar) if self.looped else (Reduction, scalar.operands[0])
        return kind(self.writer, scalar, operand)

    def _reduce(self, reductions: list[Reduction], stores: list[Store]) -> None:
        """Write one round of reductions, which share a pass over the row with each other and with `stores`."""
        running = reductions if self.looped else []
        for reduction in running:
            reduction.start()
        roots = [reduction.operand for reduction in reductions] + [store.value for store in stores]
        for start in self._over_row(roots):
            self._store(stores)
            for reduction in running:
                reduction.step(start)
        for reduction in reductions:
            result = reduction.finish() if running else reduction.at_once()
            self.writer.names[reduction.scalar] = self.writer.assign(result)

    def _can_store_during(self, last_round: list[Scalar]) -> bool:
        """Return whether the last round of reductions can make the stores along the row, which saves a pass over it."""
        stores = self.stores
        if not self.looped or self.group_sums:
            return False
        needed = self.writer.missing([store.value for store in stores.per_element])
        afterwards = in_order([store.value for store in stores.per_row], {*self.writer.names, *last_round})
        return set(last_round).isdisjoint(needed) and not overwrites(stores.per_element, self.reuse, afterwards)

    def _store(self, stores: list[Store]) -> None:
        self.writer.store_all(stores, self.reuse)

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
        writer, stores = self.writer, self.stores.per_element
        rounds = reduction_rounds(self.subkernel, lambda scalar: self._reduction(scalar).operand)
        for scalars in rounds:
            for scalar in scalars:
                if self.looped and (test := one_hot_test(self.subkernel, scalar)):
                    writer.names[scalar] = writer.assign(one_hot_sum(writer, scalar, test))
            passing = [scalar for scalar in scalars if scalar not in writer.names]
            if not passing:
                continue
            reductions = [self._reduction(scalar) for scalar in passing]
            if scalars is rounds[-1] and self._can_store_during(passing):
                self._reduce(reductions, stores)
                return []
            self._reduce(reductions, [])
        return stores

    def _rows(self, totals: dict[Scalar, str]) -> None:
        """Write all the work for one block of rows. Sums across rows go to `totals`, or to memory if that is empty."""
        writer, stores = self.writer, self.stores
        late = self._reduce_all()
        writer.compute(writer.missing([store.value for store in stores.per_row]))
        if roots := [store.value for store in late] + [s.operands[0] for s in self.group_sums]:
            for _ in self._over_row(roots):
                self._store(late)
                for across, total in totals.items():
                    writer.line(f"{total} = {total} + {self._summand(across)}")
                if not totals:
                    self._finish_group({across: self._summand(across) for across in self.group_sums})
        self._store(stores.per_row)

    def _group(self) -> None:
        """Write the work of a program that takes one group of rows, with a loop if the group is several blocks."""
        writer, subkernel, blocks = self.writer, self.subkernel, self.blocks
        writer.define(Variable("p", 0), self._program, None)
        length: Size = subkernel.group
        first_row, end = f"p{writer.suffix} * {length}", str(length)
        if subkernel.parts:  # the last groups may be short or empty
            longest, length = writer.size(blocks_in(subkernel.x.size, subkernel.parts)), 1
            first_row = writer.assign(f"p{writer.suffix} * {longest}", "first")
            end = writer.assign(f"tl.minimum({longest}, {writer.size(subkernel.x.size)} - {first_row})", "rows")
        several = loops_over_group(subkernel, blocks)
        totals = {}
        if several:
            for across in self.group_sums:
                totals[across] = writer.assign(operations.constant(0, across.dtype, str(list(blocks))), "total")
            writer.compute(scalar for scalar in subkernel.scalars if subkernel.x not in subkernel.depends[scalar])
        with self._loop(end, blocks.x) if several else nullcontext("0") as start:
            text, ragged = self._lanes(subkernel.x, f"{start} + ", blocks.x, length)
            row = writer.assign(text, "row")
            writer.define(subkernel.x, f"{first_row} + {row}", f"{row} < {end}" if ragged else None)
            self._rows(totals)
        if several:
            self._finish_group(totals)

    def _whole_blocks_and_last(self) -> None:
        """Write an elementwise subkernel in which only the last block has a mask, so that the others load vectors."""
        writer, x, block = self.writer, self.subkernel.x, self.blocks.x
        lanes, _ = self._lanes(x, f"{self._program} * {block} + ", block, x.size)
        with writer.block(f"if {self._program} < {writer.size(x.size // block)}:"):
            writer.define(x, lanes, None)
            self._rows({})
        with writer.block("else:"):
            self._define(x, f"{self._program} * {block} + ", block)
            self._rows({})

    def emit(self) -> None:
        """Write the subkernel."""
        subkernel, blocks, program = self.subkernel, self.blocks, self._program
        tiles = self.writer.size(1 if subkernel.reduces else blocks_in(subkernel.r.size, blocks.r))
        if subkernel.r.size != 1 and not self.looped:
            self._define(subkernel.r, f"{program} % {tiles} * {blocks.r} + " if tiles != "1" else "", blocks.r)
        is_large = self._row_count >= _ELEMENTS_WORTH_PEELING
        if subkernel.group:
            self._group()
        elif subkernel.r.size == 1 and is_large and not divides(VECTOR, subkernel.x.size):
            self._whole_blocks_and_last()
        else:
            row_block = program if tiles == "1" else f"{program} // {tiles}"
            self._define(subkernel.x, f"{row_block} * {blocks.x} + ", blocks.x)
            self._rows({})
