"""Writes reductions over a row in Triton: in one step if the row is in registers, and else by running totals."""

from __future__ import annotations

import math

import torch

from jitcore.executors.common.subkernels import COMBINING_OPS
from jitcore.executors.triton import operations
from jitcore.executors.triton.writer import Writer
from jitcore.kernel import index
from jitcore.kernel.description import SubKernel
from jitcore.kernel.scalars import Scalar, identity, in_order


class Reduction:
    """Writes the code of the reduction `scalar`, which reads `operand` in each block of the row.

    If the row is one block, `at_once` writes it all. Otherwise `start` writes the code before the loop over the row,
    `step` the code inside it, and `finish` the code after it.
    """

    def __init__(self, writer: Writer, scalar: Scalar, operand: Scalar) -> None:
        self.writer, self.blocks, self.scalar, self.operand = writer, writer.blocks, scalar, operand
        self.shape, self.total = str(list(self.blocks)), ""

    def apply(self, op: str, *operands: str) -> str:
        """Return the text of a primitive on values of the reduction's type."""
        return operations.unrounded(Scalar(op, self.scalar.dtype, (self.operand,)), list(operands))

    def constant(self, value: float | str, shape: str = "[]") -> str:
        return operations.constant(value, self.scalar.dtype, shape)

    def block(self, outside: str) -> str:
        """Return the text of the operand's current block, with `outside` in the lanes past the end of the row."""
        value = f"tl.broadcast_to({self.writer.names[self.operand]}, {self.shape})"
        return self.writer.masked(self.writer.subkernel.r, value, outside)

    def collapse(self, op: str, block: str) -> str:
        """Return the text that reduces each row of a block to one value."""
        return operations.reduced(Scalar(op, self.scalar.dtype), block, 1) + "[:, None]"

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
    """Computes sum(exp(a - amax(a))) in the pass that finds the maximum.

    Each lane keeps its own maximum, so that threads need not wait for each other. Of an element and the maximum so far,
    the larger adds exp(0), so one exponential is enough: it is either the new term or the factor for the old total.
    """

    def _exp(self, exponent: str) -> str:
        # The product's rounding error grows with the exponent's size, and so only where the term adds little.
        if self.scalar.dtype is torch.float32:
            return f"libdevice.exp2({exponent} * {self.constant(math.log2(math.e))})"
        return f"libdevice.exp({exponent})"

    def start(self) -> None:
        super().start()
        # It starts finite, so that an element of -inf adds zero and not NaN.
        self.maximum = self.writer.assign(self.constant(torch.finfo(self.scalar.dtype).min, self.shape), "peak")

    def step(self, start: str) -> None:
        writer, total = self.writer, self.total
        block = writer.assign(self.block(self.constant(-math.inf)))
        rise = writer.assign(f"{block} - {self.maximum}")
        term = writer.assign(self._exp(f"tl.abs({rise}) * -1.0"))
        writer.line(f"{total} = tl.where({rise} > 0, tl.fma({total}, {term}, {self.constant(1.0)}), {total} + {term})")
        writer.line(f"{self.maximum} = tl.maximum({self.maximum}, {block})")

    def finish(self) -> str:
        factor = f"libdevice.exp({self.maximum} - tl.max({self.maximum}, 1)[:, None])"
        total = self.writer.assign(self.collapse("sum", f"{self.total} * {factor}"))
        # Only a row of -inf adds up to zero. It gives NaN, as -inf - -inf does.
        return f"tl.where({total} == 0, {self.constant(math.nan)}, {total})"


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
        writer.line(f"{self.mean} = tl.fma({delta}, {weight}, {self.mean})")
        writer.line(f"{self.total} = tl.fma({delta}, {block} - {self.mean}, {self.total})")

    def finish(self) -> str:
        writer, size, width = self.writer, self.writer.subkernel.r.size, self.blocks.r
        counts = f"{writer.size(size // width)} + (tl.arange(0, {width}) < {writer.size(size % width)}).to(tl.int32)"
        counts = writer.assign(f"({counts})[None, :].to({operations.TYPES[self.scalar.dtype]})")
        mean = self.apply("div", self.collapse("sum", f"{self.mean} * {counts}"), self.constant(writer.value(size)))
        between = writer.assign(f"{self.mean} - {mean}")
        return self.collapse("sum", f"{self.total} + {counts} * {between} * {between}")


def one_hot_test(subkernel: SubKernel, scalar: Scalar) -> Scalar | None:
    """Return the test `r == label` if a sum's terms depend on their position `r` through that test alone, or else None.

    The gradient of a lookup in each row, as in a cross entropy, is such a row of terms.
    """
    if scalar.op != "sum":
        return None
    position, depends = index.of(subkernel.r), subkernel.depends

    def is_test(s: Scalar) -> bool:
        varying = [operand for operand in s.operands if subkernel.r in depends[operand]]
        return s.op == "eq" and len(varying) == 1 and (varying[0].op, varying[0].index) == ("index", position)

    constant = {s for s in subkernel.scalars if subkernel.r not in depends[s]}
    test = next(filter(is_test, in_order(scalar.operands, constant)), None)
    others = in_order(scalar.operands, {test, *constant}) if test else []
    return None if any(s.index.terms or s.op == "cumsum" for s in others) else test


def one_hot_sum(writer: Writer, scalar: Scalar, test: Scalar) -> str:
    """Return the text of a sum whose `one_hot_test` is `test`. Its terms have two values, so it needs no loop."""
    subkernel, (term,) = writer.subkernel, scalar.operands
    (label,) = (operand for operand in test.operands if subkernel.r not in subkernel.depends[operand])
    writer.compute(s for s in writer.missing([term]) if subkernel.r not in subkernel.depends[s])

    def term_if(holds: bool) -> str:
        with writer.forgetting():
            writer.names[test] = operations.constant(holds, torch.bool)
            writer.compute(writer.missing([term]))
            return writer.names[term]

    hit, miss, size = term_if(True), term_if(False), subkernel.r.size
    found = f"({writer.names[label]} >= 0) & ({writer.names[label]} < {writer.size(size)})"
    others = f"{miss} * {operations.constant(writer.value(size - 1), scalar.dtype)}"
    # A sum starts from zero, so it is never -0.
    return f"tl.where({found}, {hit}, {miss}) + {others} + {operations.constant(0, scalar.dtype)}"


def _is(scalar: Scalar, op: str, *operands: Scalar) -> bool:
    """Return whether a scalar applies `op`, and its operands begin with these."""
    return scalar.op == op and scalar.operands[: len(operands)] == operands


def _is_mean(scalar: Scalar, value: Scalar, subkernel: SubKernel) -> bool:
    """Return whether a scalar is the mean of `value` over a row."""
    if scalar.op != "div":
        return False
    total, count = scalar.operands
    return _is(total, "sum", value) and count.op == "constant" and count.value == subkernel.r.size


def _exponent(scalar: Scalar) -> Scalar | None:
    """Return `a` if a scalar is `exp(a)` or `exp2(a * log2(e))`, and otherwise None."""
    if scalar.op == "exp2" and scalar.operands[0].op == "mul":
        exponent, factor = scalar.operands[0].operands
        return exponent if factor.op == "constant" and repr(factor.value) == repr(math.log2(math.e)) else None
    return scalar.operands[0] if scalar.op == "exp" else None


def one_pass(subkernel: SubKernel, scalar: Scalar) -> tuple[type[Reduction], Scalar]:
    """Return the class that computes a reduction by running totals, and the expression that it reads.

    The sums in a softmax and in a variance are recognised, so that they need no second pass over the row.
    """
    summand = scalar.operands[0]
    exponent = _exponent(summand)
    difference = exponent or (summand.operands[0] if summand.op == "mul" else summand)
    if scalar.op == "sum" and difference.op == "sub":
        value, centre = difference.operands
        if exponent and _is(centre, "amax", value):
            return OnlineSoftmax, value
        if _is(summand, "mul", difference, difference) and _is_mean(centre, value, subkernel):
            return Welford, value
    return Reduction, summand
