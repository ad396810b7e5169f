"""The order in which a subkernel's reductions and stores happen, which is the same in Triton and in C++."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from jitcore.ir.sizes import Size, hint
from jitcore.kernel.description import ProductSubKernel, Store, SubKernel
from jitcore.kernel.index import Index, Variable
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


def boundaries(index: Index, variable: Variable) -> Iterator[Size]:
    """Yield the numbers of steps along a variable after which some modular index in `index` ticks or wraps."""
    for modular, _ in index.terms:
        if modular.base == variable:
            yield from (modular.divisor, modular.divisor * modular.size)
        elif type(modular.base) is Index:
            yield from boundaries(modular.base, variable)


def packing(subkernel: ProductSubKernel) -> int:
    """Return after how many terms the weights' indices repeat a pattern, as when a byte holds two, or else 1."""
    found = {hint(size) for scalar in subkernel.weights for size in boundaries(scalar.index, subkernel.r)}
    first = min(found - {1, hint(subkernel.r.size)}, default=1)
    return first if first in (2, 4, 8) and all(size % first == 0 for size in found - {1}) else 1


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
