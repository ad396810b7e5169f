"""The description of a kernel that code generators work from: iteration spaces, and stores of scalar expressions."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import torch

from jitcore.ir import layout, prims
from jitcore.ir.sizes import hint
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel import index as indices
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.iteration_space import IterationSpace, fastest_term, tiled
from jitcore.kernel.machines import Machine
from jitcore.kernel.scalars import REDUCTIONS, Scalar, Scalars, in_order


@dataclass(frozen=True, eq=False)
class Store:
    tensor: Proxy
    index: Index
    value: Scalar
    per_group: bool = False


@dataclass(eq=False)
class SubKernel:
    """Each `x` is independent of the others, and reductions run over `r`. Loads see memory as it was at the launch.

    With a `group`, one program takes that many consecutive rows, and stores its sums across them at `p`, its number.
    """

    x: Variable
    r: Variable
    stores: list[Store]
    group: int = 0

    @cached_property
    def scalars(self) -> list[Scalar]:
        return in_order(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.op == "load"]

    @cached_property
    def reduces(self) -> bool:
        """Whether a row has to stay in one program: for a reduction, or for a store that is made once for the row."""
        once = self.r.size != 1 and any(self.r not in store.index.variables() for store in self.stores)
        return once or bool(self.group) or any(scalar.op in REDUCTIONS for scalar in self.scalars)

    @cached_property
    def depends(self) -> dict[Scalar, frozenset[Variable]]:
        """Which of `x` and `r` each expression varies with."""
        found: dict[Scalar, frozenset[Variable]] = {}
        for scalar in self.scalars:
            own = frozenset(scalar.index.variables() & {self.x, self.r}).union(*map(found.__getitem__, scalar.operands))
            found[scalar] = frozenset([self.x]) if scalar.op in REDUCTIONS else own
            if scalar.op == "across":
                found[scalar] = frozenset([self.x, self.r])
        return found

    @cached_property
    def by_columns(self) -> bool:
        """Whether memory is contiguous along x rather than r, for the largest load."""
        widest = max(self.loads, key=lambda load: load.index.distinct(), default=None)
        digit = fastest_term(widest.index) if widest else None
        return digit is not None and digit.base == self.x

    @property
    def validates(self) -> bool:
        return any(scalar.op == "in_range" for scalar in self.scalars)

    def traffic(self, loads: Iterable[Scalar]) -> list[tuple[Proxy, int]]:
        """How many distinct elements each load reads. For an indirect one it is an upper bound."""
        points = {load: prod(hint(variable.size) for variable in self.depends[load]) for load in loads}
        return [(load.tensor, min(load.index.distinct(), count)) for load, count in points.items() if load.tensor]


@dataclass(eq=False)
class Kernel:
    """One launch. Its sections are independent of each other."""

    name: str
    region: Trace  # the primitives that it stands for
    subkernels: list[SubKernel]
    machine: Machine  # what it was fused for, and is to be scheduled for
    reuse: dict[Proxy, Proxy] = field(default_factory=dict)  # outputs that may take the memory of an input

    @property
    def device(self) -> torch.device:
        return self.subkernels[0].stores[0].tensor.device

    @property
    def validates(self) -> bool:
        return any(subkernel.validates for subkernel in self.subkernels)

    @cached_property
    def signature(self) -> str:
        """A digest of what it computes. Kernels that differ only in the names of their values have the same."""
        numbers: dict[Any, int] = {}

        def anonymous(leaf: Any) -> Any:
            if not isinstance(leaf, Proxy):
                return leaf
            if leaf in numbers:
                return f"value {numbers[leaf]}"
            numbers[leaf] = len(numbers)
            return numbers.setdefault(leaf.storage, len(numbers)), leaf.dtype, leaf.device, leaf.layout, leaf.offset

        region = self.region
        steps = [(node.op.name, node.args, node.result) for node in region.nodes]
        parts = self.name, region.symbols, region.inputs, steps, region.outputs, [*self.reuse.items()]
        return hashlib.sha256(repr(map_leaves(anonymous, parts)).encode()).hexdigest()

    @property
    def bytes_read(self) -> int:
        return distinct_bytes(pair for subkernel in self.subkernels for pair in subkernel.traffic(subkernel.loads))

    @property
    def bytes_written(self) -> int:
        return distinct_bytes((s.tensor, s.index.distinct()) for subkernel in self.subkernels for s in subkernel.stores)


def distinct_bytes(accesses: Iterable[tuple[Proxy, int]]) -> int:
    counts: dict[Proxy, int] = defaultdict(int)
    for tensor, count in accesses:
        counts[tensor] += count
    return sum(min(count, layout.distinct_elements(*t.layout)) * t.dtype.itemsize for t, count in counts.items())


def _subkernel(space: IterationSpace, visible: set[Proxy]) -> SubKernel:
    scalars, x, group = Scalars(), space.x, space.group
    memory: dict[tuple[Proxy, Index], Scalar] = {}  # what earlier loops stored, for later ones to take from registers
    for loop in sorted(space.assignments, key=lambda loop: loop.position):
        assignment = dict(space.assignments[loop])
        placed: dict[Scalar, Scalar] = {}
        for scalar in in_order([loop.body]):
            for variable in (v for v in scalar.index.variables() if v.source):
                assignment[variable] = indices.of(variable._replace(source=placed[variable.source]))
            index = scalar.index.substitute(assignment)
            operands = () if scalar.index.terms else tuple(placed[operand] for operand in scalar.operands)
            stored = memory.get((scalar.tensor, index)) if scalar.tensor else None
            placed[scalar] = stored or scalars.make(
                scalar.op, scalar.dtype, operands, scalar.tensor, index, scalar.value
            )
        value, target = placed[loop.body], loop.accesses[-1]
        if loop.reduced:
            value = scalars.make(
                "across" if loop in space.across else prims.short_name(loop.node.op), value.dtype, (value,)
            )
        memory[target.tensor, target.index.substitute(assignment)] = value
    late = {loop.accesses[-1].tensor for loop in space.across}
    first_row = {x: indices.combine([indices.of(Variable("p", x.size // (group or 1)))], [group])}
    stores = [
        Store(t, i.substitute(first_row) if t in late else i, value, t in late)
        for (t, i), value in memory.items()
        if t in visible
    ]
    return SubKernel(x, space.r, stores, group)


def build_kernel(name: str, region: Trace, spaces: Sequence[IterationSpace], machine: Machine) -> Kernel:
    subkernels = [_subkernel(tiled(space), {*region.inputs, *region.outputs}) for space in spaces]
    return Kernel(name, region, [subkernel for subkernel in subkernels if subkernel.stores], machine)
