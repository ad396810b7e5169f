"""The description of a kernel, which executors generate their code from.

A `Kernel` is one launch. It consists of one or more subkernels, and each `SubKernel` is an iteration space with a list
of stores. The loops are gone by now: where one loop loaded what another had stored, the stored expression has taken the
place of the load. For `t` of shape [6, 8], `t - t.sum(-1, keepdim=True)` is one subkernel with one store:

    out[8*x + r] = sub(v, sum(v))    where v = load(t, 8*x + r)

The description does not say how large a block is or how a row is traversed. Each executor chooses that.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch

from jitcore._process import cached_property
from jitcore.ir import layout, prims
from jitcore.ir.sizes import Size, hint
from jitcore.ir.trace import Trace
from jitcore.ir.values import Proxy, map_leaves
from jitcore.kernel import index as indices
from jitcore.kernel.contraction import Axes
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.iteration_space import IterationSpace, fastest_term, tiled
from jitcore.kernel.machines import Machine
from jitcore.kernel.rewriting import StoredValues, Substitution
from jitcore.kernel.scalars import REDUCTIONS, Scalar, ScalarTable, in_order


@dataclass(frozen=True, eq=False)
class Store:
    """A store of the expression `value` to the element of `tensor` at `index`."""

    tensor: Proxy
    index: Index
    value: Scalar
    per_group: bool = False  # it is made once for a group of rows, after the last of them


@dataclass(eq=False)
class SubKernel:
    """One iteration space of a kernel, and the stores that are made at its points.

    Each row `x` is independent of the others, and reductions run over `r`. Loads see memory as it was at the launch.
    If `group` is not 0, one program takes that many consecutive rows. It stores its sums across them at indices in
    the variable `p`, which is the number of the group. If `parts` is not 0, the rows are shared out among that many
    groups at run time, and `group` is only the length that they had in the recorded call.
    """

    x: Variable
    r: Variable
    stores: list[Store]
    group: int = 0
    parts: int = 0

    @property
    def points(self) -> Size:
        """Return the size of the iteration space."""
        return self.x.size * self.r.size

    @cached_property
    def scalars(self) -> list[Scalar]:
        """Return every expression that the stores need, each after its operands."""
        return in_order(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.op == "load"]

    @cached_property
    def reduces(self) -> bool:
        """Return whether a row has to stay in one program, because of a reduction or a store made once for the row."""
        once = self.r.size != 1 and any(self.r not in self.store_variables(store) for store in self.stores)
        return once or bool(self.group) or any(scalar.op in (*REDUCTIONS, "cumsum") for scalar in self.scalars)

    @cached_property
    def depends(self) -> dict[Scalar, frozenset[Variable]]:
        """Return, for each expression, which of `x` and `r` it varies with."""
        found: dict[Scalar, frozenset[Variable]] = {}
        for scalar in self.scalars:
            own = frozenset(scalar.index.variables() & {self.x, self.r}).union(*map(found.__getitem__, scalar.operands))
            found[scalar] = frozenset([self.x]) if scalar.op in REDUCTIONS else own
            if scalar.op in ("across", "cumsum"):
                found[scalar] = frozenset([self.x, self.r])
        return found

    def store_variables(self, store: Store) -> set[Variable]:
        """Return the variables for each of whose values a store is made."""
        return store.index.variables() | (self.depends[store.value] if store.index.is_indirect else set())

    def stored_elements(self, store: Store) -> int:
        """Return how many distinct elements a store writes. For an indirect store that is a bound."""
        points = prod(hint(variable.size) for variable in self.store_variables(store) if not variable.source)
        return min(store.index.distinct(), points)

    @cached_property
    def by_columns(self) -> bool:
        """Return whether the largest load is contiguous along `x`, as it is when a matrix's columns are reduced."""
        largest = max(self.loads, key=lambda load: load.index.distinct(), default=None)
        fastest = fastest_term(largest.index) if largest else None
        return fastest is not None and fastest.base == self.x

    @property
    def validates(self) -> bool:
        """Return whether the subkernel checks indices that it reads from a tensor, and so may raise."""
        return any(scalar.op == "in_range" for scalar in self.scalars)

    def traffic(self, loads: Iterable[Scalar]) -> list[tuple[Proxy, int]]:
        """Return each load's tensor and how many distinct elements it reads. For an indirect load that is a bound."""
        points = {load: prod(hint(variable.size) for variable in self.depends[load]) for load in loads}
        return [(load.tensor, min(load.index.distinct(), count)) for load, count in points.items() if load.tensor]


@dataclass(eq=False, kw_only=True)
class ProductSubKernel(SubKernel):
    """A subkernel that computes matrix products, each of which is a `dot` expression that sums over `r`.

    Its stores are made once for each `batch`, `row` and column `x`. The first operand of a dot does not vary with `x`,
    and its second operand does not vary with `row`. Any other reduction is part of a first operand.
    """

    batch: Variable
    row: Variable

    @property
    def points(self) -> Size:
        return self.batch.size * self.x.size * self.r.size * len(self.dots)  # a weight is loaded once for all rows

    @cached_property
    def reduces(self) -> bool:
        return True

    @cached_property
    def dots(self) -> list[Scalar]:
        return [scalar for scalar in self.scalars if scalar.op == "dot"]

    @cached_property
    def weights(self) -> list[Scalar]:
        """Return the expressions that the second operands of the dots need, each after its operands."""
        return in_order(operand for dot in self.dots for operand in dot.operands[1:])

    @cached_property
    def depends(self) -> dict[Scalar, frozenset[Variable]]:
        """Return, for each expression, which variables it varies with."""
        found: dict[Scalar, frozenset[Variable]] = {}
        for scalar in self.scalars:
            own = frozenset(variable for variable in scalar.index.variables() if not variable.source)
            found[scalar] = own.union(*map(found.__getitem__, scalar.operands))
            if scalar.op in (*REDUCTIONS, "dot"):
                found[scalar] &= {self.batch, self.row, self.x}
        return found

    @cached_property
    def by_columns(self) -> bool:
        """Return whether the largest weight is contiguous along `x`, and not along the dimension that is summed."""
        loads = (scalar for scalar in self.weights if scalar.op == "load")
        largest = max(loads, key=lambda load: load.index.distinct(), default=None)
        fastest = fastest_term(largest.index) if largest else None
        return fastest is not None and fastest.base == self.x


@dataclass(eq=False)
class Kernel:
    """One launch. It has several subkernels only after horizontal fusion, and they are independent of each other."""

    name: str
    region: Trace  # the primitives that were fused into the kernel
    subkernels: list[SubKernel]
    machine: Machine  # the device that the kernel was fused for, and is to be scheduled for
    reuse: dict[Proxy, Proxy] = field(default_factory=dict)  # for some outputs, the input whose memory they may take

    @property
    def device(self) -> torch.device:
        return self.subkernels[0].stores[0].tensor.device

    @property
    def validates(self) -> bool:
        """Return whether the kernel checks indices that it reads from a tensor, and so may raise."""
        return any(subkernel.validates for subkernel in self.subkernels)

    @property
    def has_products(self) -> bool:
        return any(isinstance(subkernel, ProductSubKernel) for subkernel in self.subkernels)

    @cached_property
    def signature(self) -> str:
        """Return a digest of what the kernel computes, which does not depend on the names of its values."""
        numbers: dict[Any, int] = {}
        kinds: dict[Any, int] = {}  # printing a layout is slow, and few differ

        def anonymous(leaf: Any) -> Any:
            if not isinstance(leaf, Proxy):
                return leaf
            if leaf in numbers:
                return f"value {numbers[leaf]}"
            numbers[leaf] = len(numbers)
            storage = numbers.setdefault(leaf.storage, len(numbers))
            return storage, kinds.setdefault((leaf.dtype, leaf.device, leaf.layout, leaf.offset), len(kinds))

        region = self.region
        steps = [(node.op.name, node.args, node.result) for node in region.nodes]
        parts = self.name, region.symbols, region.inputs, steps, region.outputs, [*self.reuse.items()]
        return hashlib.sha256(repr((map_leaves(anonymous, parts), kinds)).encode()).hexdigest()

    @property
    def bytes_read(self) -> int:
        return distinct_bytes(pair for subkernel in self.subkernels for pair in subkernel.traffic(subkernel.loads))

    @property
    def bytes_written(self) -> int:
        return distinct_bytes((s.tensor, sub.stored_elements(s)) for sub in self.subkernels for s in sub.stores)


def distinct_bytes(accesses: Iterable[tuple[Proxy, int]]) -> int:
    """Return the bytes in some pairs of a tensor and a count of elements. No tensor counts for more than its size."""
    counts: dict[Proxy, int] = defaultdict(int)
    for tensor, count in accesses:
        counts[tensor] += count
    return sum(min(count, layout.distinct_elements(*t.layout)) * t.dtype.itemsize for t, count in counts.items())


def build_kernel(name: str, region: Trace, spaces: Sequence[IterationSpace], machine: Machine) -> Kernel:
    """Return the kernel that runs the loops of some iteration spaces, which stand for the primitives of `region`."""
    visible = {*region.inputs, *region.outputs}
    subkernels = [_build_subkernel(tiled(space), visible) for space in spaces]
    return Kernel(name, region, [subkernel for subkernel in subkernels if subkernel.stores], machine)


def _build_subkernel(space: IterationSpace, visible: set[Proxy]) -> SubKernel:
    """Return the subkernel of an iteration space. It stores only the `visible` tensors; others stay in registers."""
    scalars = ScalarTable()
    stored: StoredValues = {}
    for loop in sorted(space.assignments, key=lambda loop: loop.position):
        substitution = Substitution(space.assignments[loop], scalars, stored)
        value = substitution.scalar(loop.body)
        if loop.reduced and not loop.contraction:
            reduction = "across" if loop in space.per_group else prims.short_name(loop.node.op)
            value = scalars.make(reduction, value.dtype, (value,))
        stored[loop.store.tensor, substitution.index(loop.store.index)] = value
    group_number = Variable("p", space.x.size // (space.group or 1))
    first_row = {space.x: indices.combine([indices.of(group_number)], [space.group])}
    stores = []
    for (tensor, index), value in stored.items():
        if tensor in visible:
            per_group = tensor in space.group_results
            stores.append(Store(tensor, index.substitute(first_row) if per_group else index, value, per_group))
    subkernel = SubKernel(space.x, space.r, stores, space.group, space.parts)
    return _with_axes(subkernel, space.contraction.axes) if space.contraction else subkernel


def _with_axes(flat: SubKernel, axes: Axes) -> ProductSubKernel:
    """Return a subkernel with products, whose `x` numbered all its results, in terms of the axes of those products."""
    scalars, stores = ScalarTable(), []
    for copy in range(hint(axes.copy.size)):
        substitution = Substitution({flat.x: axes.flat.substitute({axes.copy: Index(copy)})}, scalars)
        for store in flat.stores:
            value = substitution.scalar(store.value)
            stores.append(Store(store.tensor, substitution.index(store.index), value))
    return ProductSubKernel(axes.column, flat.r, stores, batch=axes.batch, row=axes.row)
