"""Writes reductions over a row in Triton: in one step if the row is in registers, and else by running totals."""

from __future__ import annotations

import math

from jitcore.executors.common.subkernels import COMBINING_OPS
from jitcore.executors.triton import operations
from jitcore.executors.triton.schedule import Blocks
from jitcore.executors.triton.writer import Writer
from jitcore.kernel.description import SubKernel
from jitcore.kernel.scalars import Scalar, identity


class Reduction:
    """Writes the code of the reduction `scalar`, which reads `operand` in each block of the row.

    If the row is one block, `at_once` writes it all. Otherwise `start` writes the code before the loop over the row,
    `step` the code inside it, and `finish` the code after it.
    """

    def __init__(self, writer: Writer, blocks: Blocks, scalar: Scalar, operand: Scalar) -> None:
        self.writer, self.blocks, self.scalar, self.operand = writer, blocks, scalar, operand
        self.shape, self.total = f"[{blocks.x}, {blocks.r}]", ""

    def apply(self, op: str, *operands: str) -> str:
        """Return the text of a primitive on values of the reduction's type."""
        return operations.apply(Scalar(op, self.scalar.dtype, (self.operand,)), list(operands))

    def constant(self, value: float | str, shape: str = "[]") -> str:
        return operations.constant(value, self.scalar.dtype, shape)

    def block(self, outside: str) -> str:
        """Return the text of the operand's current block, with `outside` in the lanes past the end of the row."""
        value = f"tl.broadcast_to({self.writer.names[self.operand]}, {self.shape})"
        return self.writer.masked(self.writer.subkernel.r, value, outside)

    def collapse(self, op: str, block: str) -> str:
        """Return the text that reduces each row of a block to one value."""
        result = f"tl.{op.removeprefix('a')}({block}, 1)[:, None]"
        if op == "sum" or not self.scalar.dtype.is_floating_point:
            return result
        has_nan = f"tl.max(({block} != {block}).to(tl.int32), 1)[:, None] != 0"  # `tl.max` skips NaN
        return f"tl.where({has_nan}, {self.constant(math.nan)}, {result})"

    def at_once(self) -> str:
        """Return the text of the result for a row that is a single block."""
        op = self.scalar.op
        return self.collapse(op, self.writer.assign(self.block(self.constant(identity(op, self.scalar.dtype)))))

    def start(self) -> None:
        """Define the running totals, one for each lane."""
        self.total = self.writer.assign(self.constant(identity(self.scalar.op, self.scalar.dtype), self.shape), "total")

    def step(self, start: str) -> None:
        """Add a block to the running totals. `start` is the variable that holds the block's position in the row."""
        block = self.block(self.constant(identity(self.scalar.op, self.scalar.dtype)))
        self.writer.line(f"{self.total} = {self.apply(COMBINING_OPS[self.scalar.op], self.total, block)}")

    def finish(self) -> str:
        """Return the text of the result, which combines the running totals of all the lanes."""
        return self.collapse(self.scalar.op, self.total)


class OnlineSoftmax(Reduction):
    """Computes sum(exp(a - amax(a))) in the pass that finds the maximum, rescaling the total when that grows."""

    def start(self) -> None:
        super().start()
        self.maximum = self.writer.assign(self.constant(-math.inf, f"[{self.blocks.x}, 1]"), "peak")

    def step(self, start: str) -> None:
        writer, lowest = self.writer, self.constant(-math.inf)
        block = writer.assign(self.block(lowest))
        maximum = writer.assign(f"tl.maximum({self.maximum}, tl.max({block}, 1)[:, None])")
        shift = writer.assign(f"tl.where({maximum} == {lowest}, {self.constant(0.0)}, {maximum})")
        rescaled = f"{self.total} * libdevice.exp({self.maximum} - {shift})"
        writer.line(f"{self.total} = {rescaled} + libdevice.exp({block} - {shift})")
        writer.line(f"{self.maximum} = {maximum}")

    def finish(self) -> str:
        # A row of -inf gives NaN, as -inf - -inf does.
        lowest, nan = self.constant(-math.inf), self.constant(math.nan)
        return f"tl.where({self.maximum} == {lowest}, {nan}, {super().finish()})"


class Welford(Reduction):
    """Computes sum((a - mean(a)) ** 2) in the pass that finds the mean. Each lane keeps its own mean and sum."""

    def start(self) -> None:
        super().start()
        self.mean = self.writer.assign(self.constant(0.0, self.shape), "mean")

    def step(self, start: str) -> None:
        writer = self.writer
        block = writer.assign(self.block(self.mean))
        delta = writer.assign(f"{block} - {self.mean}")
        weight = writer.assign(
            self.apply("div", self.constant(1.0), f"({self.constant(1.0)} + {start} // {self.blocks.r})")
        )
        writer.line(f"{self.mean} = {self.mean} + {delta} * {weight}")
        writer.line(f"{self.total} = {self.total} + {delta} * ({block} - {self.mean})")

    def finish(self) -> str:
        writer, size, width = self.writer, self.writer.subkernel.r.size, self.blocks.r
        counts = f"{writer.size(size // width)} + (tl.arange(0, {width}) < {writer.size(size % width)}).to(tl.int32)"
        counts = writer.assign(f"({counts})[None, :].to({operations.TYPES[self.scalar.dtype]})")
        mean = self.apply("div", self.collapse("sum", f"{self.mean} * {counts}"), self.constant(writer.value(size)))
        between = writer.assign(f"{self.mean} - {mean}")
        return self.collapse("sum", f"{self.total} + {counts} * {between} * {between}")


def _is(scalar: Scalar, op: str, *operands: Scalar) -> bool:
    """Return whether a scalar applies `op`, and its operands begin with these."""
    return scalar.op == op and scalar.operands[: len(operands)] == operands


def _is_mean(scalar: Scalar, value: Scalar, subkernel: SubKernel) -> bool:
    """Return whether a scalar is the mean of `value` over a row."""
    if scalar.op != "div":
        return False
    total, count = scalar.operands
    return _is(total, "sum", value) and count.op == "constant" and count.value == subkernel.r.size


def one_pass(subkernel: SubKernel, scalar: Scalar) -> tuple[type[Reduction], Scalar]:
    """Return the class that computes a reduction by running totals, and the expression that it reads.

    The sums in a softmax and in a variance are recognised, so that they need no second pass over the row.
    """
    summand = scalar.operands[0]
    if scalar.op == "sum" and summand.op in ("exp", "mul") and (difference := summand.operands[0]).op == "sub":
        value, centre = difference.operands
        if summand.op == "exp" and _is(centre, "amax", value):
            return OnlineSoftmax, value
        if _is(summand, "mul", difference, difference) and _is_mean(centre, value, subkernel):
            return Welford, value
    return Reduction, summand
