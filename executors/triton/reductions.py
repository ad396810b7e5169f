"""Reductions over a row, in Triton: at once where the row is in registers, and by running totals where it is not."""

from __future__ import annotations

import math

from jitcore.executors.triton import operations
from jitcore.executors.triton.schedule import Blocks
from jitcore.executors.triton.writer import Writer
from jitcore.kernel.description import SubKernel
from jitcore.kernel.scalars import Scalar, identity

_COMBINE = {"sum": "add", "amax": "maximum", "amin": "minimum"}


class Reduction:
    """`operand` is what it needs for each block of the row, and `start`, `step` and `finish` write its code."""

    def __init__(self, writer: Writer, blocks: Blocks, scalar: Scalar, operand: Scalar) -> None:
        self.writer, self.blocks, self.scalar, self.operand = writer, blocks, scalar, operand
        self.shape, self.total = f"[{blocks.x}, {blocks.r}]", ""

    def apply(self, op: str, *operands: str) -> str:
        return operations.apply(Scalar(op, self.scalar.dtype, (self.operand,)), list(operands))

    def constant(self, value: float | str, shape: str = "[]") -> str:
        return operations.constant(value, self.scalar.dtype, shape)

    def block(self, outside: str) -> str:
        """The operand, with `outside` in the lanes past the end of the row."""
        writer = self.writer
        value = f"tl.broadcast_to({writer.names[self.operand]}, {self.shape})"
        return "".join(f"tl.where({mask}, {value}, {outside})" for mask in writer.mask([writer.subkernel.r])) or value

    def collapse(self, op: str, block: str) -> str:
        result = f"tl.{op.removeprefix('a')}({block}, 1)[:, None]"
        if op == "sum" or not self.scalar.dtype.is_floating_point:
            return result
        spoilt = f"tl.max(({block} != {block}).to(tl.int32), 1)[:, None] != 0"  # `tl.max` skips NaN
        return f"tl.where({spoilt}, {self.constant(math.nan)}, {result})"

    def at_once(self) -> str:
        op = self.scalar.op
        return self.collapse(op, self.writer.assign(self.block(self.constant(identity(op, self.scalar.dtype)))))

    def start(self) -> None:
        self.total = self.writer.assign(self.constant(identity(self.scalar.op, self.scalar.dtype), self.shape), "total")

    def step(self, start: str) -> None:
        block = self.block(self.constant(identity(self.scalar.op, self.scalar.dtype)))
        self.writer.line(f"{self.total} = {self.apply(_COMBINE[self.scalar.op], self.total, block)}")

    def finish(self) -> str:
        return self.collapse(self.scalar.op, self.total)


class OnlineSoftmax(Reduction):
    """sum(exp(a - amax(a))) in the pass that finds the maximum, rescaling the total whenever that grows."""

    def start(self) -> None:
        super().start()
        self.peak = self.writer.assign(self.constant(-math.inf, f"[{self.blocks.x}, 1]"), "peak")

    def step(self, start: str) -> None:
        writer, lowest = self.writer, self.constant(-math.inf)
        block = writer.assign(self.block(lowest))
        peak = writer.assign(f"tl.maximum({self.peak}, tl.max({block}, 1)[:, None])")
        shift = writer.assign(f"tl.where({peak} == {lowest}, {self.constant(0.0)}, {peak})")
        writer.line(
            f"{self.total} = {self.total} * libdevice.exp({self.peak} - {shift}) + libdevice.exp({block} - {shift})"
        )
        writer.line(f"{self.peak} = {peak}")

    def finish(self) -> str:
        # A row of -inf gives NaN, as -inf - -inf does.
        return f"tl.where({self.peak} == {self.constant(-math.inf)}, {self.constant(math.nan)}, {super().finish()})"


class Welford(Reduction):
    """sum((a - mean(a)) ** 2) in the pass that finds the mean. Each lane keeps a mean and squares of its own."""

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
    return scalar.op == op and scalar.operands[: len(operands)] == operands


def one_pass(subkernel: SubKernel, scalar: Scalar) -> tuple[type[Reduction], Scalar]:
    """How to compute a reduction by running totals, and from what."""
    term = scalar.operands[0]
    if scalar.op == "sum" and term.op in ("exp", "mul") and (difference := term.operands[0]).op == "sub":
        value, centre = difference.operands
        if term.op == "exp" and _is(centre, "amax", value):
            return OnlineSoftmax, value
        is_mean = (
            centre.op == "div"
            and _is(centre.operands[0], "sum", value)
            and centre.operands[1].value == subkernel.r.size
        )
        if _is(term, "mul", difference, difference) and is_mean and centre.operands[1].op == "constant":
            return Welford, value
    return Reduction, term
