"""The description of a kernel that code generators work from: an iteration space, and stores of scalar expressions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jitcore.executors.index import Index, Variable
from jitcore.executors.loops import Loop
from jitcore.executors.placement import Placement
from jitcore.executors.scalars import REDUCTIONS, Scalar, Scalars, in_order
from jitcore.ir import layout, prims
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy


class Store(NamedTuple):
    tensor: Proxy
    index: Index  # type: ignore[assignment]
    value: Scalar


@dataclass(eq=False)
class Kernel:
    """Each `x` is independent of the others, and reductions run over `r`. Loads see memory as it was at the launch."""

    name: str
    region: Trace  # the primitives that it stands for
    x: Variable
    r: Variable
    stores: list[Store]

    @cached_property
    def scalars(self) -> list[Scalar]:
        return in_order(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.op == "load"]

    @cached_property
    def varying(self) -> set[Scalar]:
        """The expressions that depend on `r`."""
        found: set[Scalar] = set()
        for scalar in self.scalars:
            if scalar.op not in REDUCTIONS and (
                self.r in scalar.index.variables() or not found.isdisjoint(scalar.operands)
            ):
                found.add(scalar)
        return found

    @cached_property
    def rounds(self) -> list[list[Scalar]]:
        """The reductions, grouped so that each group needs only those before it."""
        depth: dict[Scalar, int] = {}
        groups: dict[int, list[Scalar]] = defaultdict(list)
        for scalar in self.scalars:
            depth[scalar] = max((depth[operand] for operand in scalar.operands), default=0) + (scalar.op in REDUCTIONS)
            if scalar.op in REDUCTIONS:
                groups[depth[scalar]].append(scalar)
        return [groups[level] for level in sorted(groups)]

    @property
    def bytes_read(self) -> int:
        return distinct_bytes((load.tensor, load.index) for load in self.loads if load.tensor)

    @property
    def bytes_written(self) -> int:
        return distinct_bytes((store.tensor, store.index) for store in self.stores)


def distinct_bytes(accesses: Iterable[tuple[Proxy, Index]]) -> int:
    counts: dict[Proxy, int] = defaultdict(int)
    for tensor, index in set(accesses):
        counts[tensor] += index.distinct()
    return sum(min(count, layout.distinct_elements(*t.layout)) * t.dtype.itemsize for t, count in counts.items())


def build_kernel(name: str, region: Trace, loops: list[Loop], placement: Placement) -> Kernel:
    scalars = Scalars()
    memory: dict[tuple[Proxy, Index], Scalar] = {}  # what earlier loops stored, for later ones to take from registers
    for loop in loops:
        assignment = placement.assignments[loop]
        placed: dict[Scalar, Scalar] = {}
        for scalar in in_order([loop.body]):
            index, operands = scalar.index.substitute(assignment), tuple(placed[o] for o in scalar.operands)
            stored = memory.get((scalar.tensor, index)) if scalar.tensor else None
            placed[scalar] = stored or scalars.make(
                scalar.op, scalar.dtype, operands, scalar.tensor, index, scalar.value
            )
        value, target = placed[loop.body], loop.accesses[-1]
        if loop.reduced:
            value = scalars.make(prims.short_name(loop.node.op), value.dtype, (value,))
        memory[target.tensor, target.index.substitute(assignment)] = value
    visible = {*region.inputs, *region.outputs}
    stores = [Store(tensor, index, value) for (tensor, index), value in memory.items() if tensor in visible]
    return Kernel(name, region, placement.x, placement.r, stores)
