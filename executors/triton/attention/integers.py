"""Rewrites the arithmetic on positions in 32 bits where it cannot overflow. A GPU has no instructions for 64."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from jitcore.executors.triton.writer import INDEX_LIMIT
from jitcore.kernel import index as indices
from jitcore.kernel.attention.bounds import intervals
from jitcore.kernel.scalars import Scalar, ScalarTable, in_order

SYMBOLIC_LIMIT = 1 << 24  # a kernel is written in 64 bits for calls in which a symbolic size or number is larger
_SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")


def narrowed(roots: Sequence[Scalar]) -> dict[Scalar, Scalar]:
    """Return an equal expression for each that `roots` need. It is an int32 if the original is a small int64."""
    make, bounds = ScalarTable().make, intervals(roots, SYMBOLIC_LIMIT)
    found: dict[Scalar, Scalar] = {}

    def widened(operand: Scalar) -> Scalar:
        new = found[operand]
        return new if new.dtype is operand.dtype else make("cast", operand.dtype, (new,))

    for scalar in in_order(roots):
        is_small = scalar.dtype is torch.int64 and max(map(abs, bounds[scalar])) < INDEX_LIMIT
        has_small_operands = all(found[operand].dtype is not torch.int64 for operand in scalar.operands)
        fits = has_small_operands and (is_small or scalar.dtype is not torch.int64) and scalar.op not in _SHIFTS
        operands = tuple(
            found[operand] if fits or scalar.op == "load" else widened(operand) for operand in scalar.operands
        )
        sources = {v: indices.of(v._replace(source=found[v.source])) for v in scalar.index.variables() if v.source}
        dtype = torch.int32 if is_small and fits else scalar.dtype
        index = scalar.index.substitute(sources) if sources else scalar.index
        found[scalar] = make(scalar.op, dtype, operands, scalar.tensor, index, scalar.value)
    return found
