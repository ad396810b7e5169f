"""Writes a subkernel that computes matrix products with few rows.

A program takes a block of columns, for all the rows of one matrix of the batch. It first makes the reductions of the
prologue, then loops over the weights, and last computes the epilogue. Inside the loops a block has three dimensions,
because the summed variable is split into `r` and the `j` terms of a *run*:

    one row, with FMA:          [x, r, j]     a thread takes one run of each column
    more rows, with tl.dot:     [r, x, j]     a warp takes one run of each column, and the warps' sums are added last

The rows `m` of a left operand lie where a weight has `x`. A scale that a group of weights shares does not vary with
`j`, so it is loaded once for a run.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from jitcore.executors.common.subkernels import COMBINING_OPS, packing, reduction_rounds
from jitcore.executors.triton import operations
from jitcore.executors.triton.blocks import Blocks, blocks_in
from jitcore.executors.triton.product_schedule import product_rows, product_run
from jitcore.executors.triton.writer import Writer
from jitcore.ir import prims
from jitcore.ir.sizes import hint
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.description import ProductSubKernel, Store
from jitcore.kernel.index import Variable
from jitcore.kernel.rewriting import Substitution
from jitcore.kernel.scalars import Scalar, ScalarTable, identity


class Runs:
    """A subkernel with its summed variable split into runs, for one schedule.

    If several weights are packed into each element of a tensor, a dot gets a right operand for each of those *phases*.
    They vary with `i`, which counts the packed elements of a run, so that each is loaded once and in vectors.
    """

    def __init__(self, whole: ProductSubKernel, blocks: Blocks) -> None:
        depth, self.length = hint(whole.r.size), min(product_run(whole), blocks.r)
        self.count = blocks.r // self.length  # the runs in a block
        # If the runs do not divide the terms, `r` keeps counting single terms, along the last two dimensions.
        size = self.length if depth % self.length == 0 else 1
        phases = packing(whole) if packing(whole) < size else 1
        r, self.j, self.i = Variable("r", depth // size), Variable("j", size), Variable("i", size // phases)
        scalars, terms = ScalarTable(), [*map(indices.of, (r, self.j, self.i))]
        plain = Substitution({whole.r: indices.combine(terms, [size, 1, 0])}, scalars)
        packed = [Substitution({whole.r: indices.combine(terms, [size, 0, phases], n)}, scalars) for n in range(phases)]
        for dot in whole.dots:
            left, right = dot.operands
            rights = (substitution.scalar(right) for substitution in (packed if phases > 1 else [plain]))
            plain.rewritten[dot] = scalars.make("dot", dot.dtype, (plain.scalar(left), *rights), value=dot.value)
        stores = [Store(s.tensor, value=plain.scalar(s.value), index=plain.index(s.index)) for s in whole.stores]
        self.subkernel = ProductSubKernel(whole.x, r, stores, batch=whole.batch, row=whole.row)


class ProductEmitter:
    """Writes the code of one subkernel with products. `program` is the text of the program's number in it."""

    bytes_reread = 0  # each weight is read once, and the left operands are small enough to stay in the cache

    def __init__(self, writer: Writer, runs: Runs, reuse: dict[Proxy, Proxy], program: str) -> None:
        self._reuse = reuse
        self.writer, self.runs, self.subkernel, self._program = writer, runs, runs.subkernel, program
        self.columns, self.rows = writer.blocks.x, product_rows(self.subkernel)
        self.uses_dot = self.rows > 1
        self.across, self.along = (1, 0) if self.uses_dot else (0, 1)  # the dimensions of `x` and of `r`

    def _shape(self, across: int, run: int) -> list[int]:
        """Return the shape of a block with this many rows or columns, and this many elements of each run."""
        return [self.runs.count, across, run] if self.uses_dot else [across, self.runs.count, run]

    def _lanes(self, count: int, dim: int, rank: int = 3) -> str:
        subscripts = ", ".join(":" if n == dim else "None" for n in range(rank))
        return f"tl.arange(0, {count}){self.writer.widen}[{subscripts}]"

    def _define(self, variable: Variable, text: str, block: int) -> None:
        is_ragged = hint(variable.size) % block
        self.writer.define(variable, text, f"{self.writer.variable(variable)} < {variable.size}" if is_ragged else None)

    def _define_results(self, of_columns: int, of_rows: int, rank: int) -> None:
        """Define the program's columns and rows, along these dimensions of a block."""
        subkernel, tiles = self.subkernel, blocks_in(self.subkernel.x.size, self.columns)
        tile = self._program if subkernel.batch.size == 1 else f"{self._program} % {tiles}"
        self._define(
            subkernel.x, f"{tile} * {self.columns} + {self._lanes(self.columns, of_columns, rank)}", self.columns
        )
        if self.uses_dot:
            self._define(subkernel.row, self._lanes(self.rows, of_rows, rank), self.rows)

    def _over_terms(self, roots: Sequence[Scalar]) -> Iterator[None]:
        """Open a loop over the terms, and compute `roots` in it. What is the same for all terms is computed before."""
        writer, runs, subkernel = self.writer, self.runs, self.subkernel
        summed = {subkernel.r, runs.j, runs.i}
        writer.compute(scalar for scalar in writer.missing(roots) if summed.isdisjoint(subkernel.depends[scalar]))
        lanes, step = self._lanes(runs.count, self.along), runs.count
        if runs.j.size != runs.length:
            lanes, step = f"{lanes} * {runs.length} + {self._lanes(runs.length, 2)}", step * runs.length
        start = writer.fresh("start")
        with writer.block(f"for {start} in range(0, {subkernel.r.size}, {step}):"):
            self._define(subkernel.r, f"{start} + {lanes}", step)
            writer.compute(writer.missing(roots))
            yield

    def _block(self, scalar: Scalar, across: int, outside: str, phases: int = 1) -> str:
        """Return the text of a whole block of an expression, with `outside` in the lanes past the last term."""
        value = self.writer.masked(self.subkernel.r, self.writer.names[scalar], outside)
        return f"tl.broadcast_to({value}, {self._shape(across, self.runs.length // phases)})"

    def _reduce(self, reductions: list[Scalar]) -> None:
        """Write one round of the prologue's reductions."""
        writer, shape = self.writer, str(self._shape(self.rows, self.runs.length))
        first = {s: identity(s.op, s.dtype) for s in reductions}
        totals = {s: writer.assign(operations.constant(first[s], s.dtype, shape), "total") for s in reductions}
        for _ in self._over_terms([s.operands[0] for s in reductions]):
            for s, total in totals.items():
                block = self._block(s.operands[0], self.rows, operations.constant(first[s], s.dtype))
                step = Scalar(COMBINING_OPS[s.op], s.dtype, s.operands)
                writer.line(f"{total} = {operations.unrounded(step, [total, block])}")
        for s, total in totals.items():
            by_row = operations.reduced(s, operations.reduced(s, total, 2), self.along)
            writer.names[s] = writer.assign(f"{by_row}[None, :, None]")

    def _weights(self, phases: Sequence[Scalar]) -> str:
        """Return the name of a block of a right operand, with its phases in the order of the terms."""
        zero = operations.constant(0.0, torch.float32)

        def interleaved(blocks: list[str]) -> str:
            if len(blocks) == 1:
                return blocks[0]
            return f"tl.interleave({interleaved(blocks[::2])}, {interleaved(blocks[1::2])})"

        return self.writer.assign(
            interleaved([self._block(phase, self.columns, zero, len(phases)) for phase in phases])
        )

    def _multiply(self) -> dict[Scalar, str]:
        """Write the loop over the weights, and return the name of each dot's accumulators."""
        writer, dots, zero = self.writer, self.subkernel.dots, operations.constant(0.0, torch.float32)
        shape = self._shape(self.columns, self.rows if self.uses_dot else self.runs.length)
        totals = {dot: writer.assign(operations.constant(0.0, dot.dtype, str(shape)), "total") for dot in dots}
        for _ in self._over_terms([operand for dot in dots for operand in dot.operands]):
            lefts = {left: writer.assign(self._block(left, self.rows, zero)) for left in _left_operands(dots)}
            for dot, total in totals.items():
                left, right, dtype = lefts[dot.operands[0]], self._weights(dot.operands[1:]), dot.value
                if not self.uses_dot:
                    writer.line(f"{total} = tl.fma({right}, {left}, {total})")
                    continue
                # The weights are the first matrix, which tensor cores take from registers and in larger tiles.
                narrowed = f".to({operations.TYPES[dtype]})" if dtype in prims.HALVES else ""
                matrices = f"{right}{narrowed}, tl.permute({left}{narrowed}, (0, 2, 1))"
                writer.line(f'{total} = tl.dot({matrices}, {total}, input_precision="ieee")')
        return totals

    def emit(self) -> None:
        """Write the subkernel."""
        writer, subkernel, runs = self.writer, self.subkernel, self.runs
        if subkernel.batch.size != 1:
            writer.define(subkernel.batch, f"{self._program} // {blocks_in(subkernel.x.size, self.columns)}", None)
        with writer.forgetting():
            self._define_results(self.across, self.across, 3)
            for variable in (runs.j, runs.i)[: 1 + (runs.i.size != runs.j.size)]:
                writer.define(variable, self._lanes(hint(variable.size), 2), None)
            for reductions in reduction_rounds(subkernel):
                self._reduce(reductions)
            totals = self._multiply()
        self._define_results(0, 1, 2)
        for dot, total in totals.items():
            writer.names[dot] = writer.assign(
                f"tl.sum({total}, 0)" if self.uses_dot else f"tl.sum(tl.sum({total}, 2), 1)[:, None]"
            )
        writer.compute(writer.missing([store.value for store in subkernel.stores]))
        writer.store_all(subkernel.stores, self._reuse)


def _left_operands(dots: Sequence[Scalar]) -> list[Scalar]:
    return list(dict.fromkeys(dot.operands[0] for dot in dots))
