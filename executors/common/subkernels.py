"""The order in which a subkernel's reductions and stores happen, which is the same in Triton and in C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from jitcore.kernel.description import Store, SubKernel
from jitcore.kernel.scalars import REDUCTIONS, Scalar

# The elementwise primitive that adds one more value to the running total of each reduction.
COMBINING_OPS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


def reduction_rounds(
    subkernel: SubKernel, operand_of: Callable[[Scalar], Scalar] = lambda reduction: reduction.operands[0]
) -> list[list[Scalar]]:
    """Group the reductions into rounds, each of which needs only earlier rounds and so takes one pass over the row.

    `operand_of` returns the expression that a reduction reads in its pass.
    """
    depth: dict[Scalar, int] = {}
    rounds: dict[int, list[Scalar]] = {}
    for scalar in subkernel.scalars:
        if scalar.op in REDUCTIONS:
            depth[scalar] = depth[operand_of(scalar)] + 1
            rounds.setdefault(depth[scalar], []).append(scalar)
        else:
            depth[scalar] = max((depth[operand] for operand in scalar.operands), default=0)
    return [rounds[level] for level in sorted(rounds)]


class Stores(NamedTuple):
    """A subkernel's stores, by how often they happen."""

    per_element: list[Store]  # for each `x` and each `r`
    per_row: list[Store]  # once for each `x`
    per_group: list[Store]  # for each `r`, once for a whole group of rows


def classify_stores(subkernel: SubKernel) -> Stores:
    stores = Stores([], [], [])
    for store in subkernel.stores:
        if store.per_group:
            stores.per_group.append(store)
        elif subkernel.r in subkernel.store_variables(store):
            stores.per_element.append(store)
        else:
            stores.per_row.append(store)
    return stores


def group_sums(subkernel: SubKernel) -> list[Scalar]:
    """Return the expressions that sum their operand across the rows of a group."""
    return [scalar for scalar in subkernel.scalars if scalar.op == "across"]
