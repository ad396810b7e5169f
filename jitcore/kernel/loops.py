"""Turns a trace of primitives into loops, each of which stores one tensor.

Every reduction and every write gets a loop, and so does a pointwise result that has to be in memory or is dear to
compute twice. All other pointwise results are inlined into the loops that use them (`inlining.py`), and views become
index arithmetic. For `x` of shape [8, 4], `(x.t() + 1).sum(1)` is a single loop:

    for d0 in range(4): out[d0] = sum(load(x, d0 + 4*d1) + 1 for d1 in range(8))

A loop is not yet a kernel. The `fuse` pass merges loops, and a value that passes between two loops of one kernel stays
in registers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from jitcore.ir import layout, prims
from jitcore.ir.layout import Shape
from jitcore.ir.sizes import Size, below
from jitcore.ir.trace import Kind, Node, Trace, free_values
from jitcore.ir.values import Proxy
from jitcore.kernel import index as indices
from jitcore.kernel.contraction import Contraction, Element, find_contraction
from jitcore.kernel.index import Index, Variable
from jitcore.kernel.inlining import DataFlow, choose_inlined
from jitcore.kernel.scalars import Scalar, ScalarTable, in_order

_LOOP_KINDS = (Kind.POINTWISE, Kind.REDUCTION, Kind.PRODUCT, Kind.WRITE)

Coordinates = tuple[Index, ...]  # one index for each dimension of a tensor


class Access(NamedTuple):
    """A load or a store of the element that lies `index` elements after the first one of `tensor`."""

    tensor: Proxy  # never the result of a view primitive
    index: Index  # type: ignore[assignment]  # it hides `tuple.index`
    stores: bool = False


@dataclass(eq=False)
class Loop:
    """A nest of loops over `variables` that computes `body`, reduces it over `reduced` if any, and stores it."""

    node: Node  # the primitive whose result or write is stored
    position: int  # of that node in the trace
    variables: tuple[Variable, ...]  # one for each dimension whose size is not 1, the reduced ones included
    reduced: tuple[Variable, ...]
    body: Scalar
    accesses: list[Access]  # the loads, then the store
    contraction: Contraction | None = None  # set if the body has products, which then are what sums over `reduced`

    @property
    def loads(self) -> list[Access]:
        return self.accesses[:-1]

    @property
    def store(self) -> Access:
        return self.accesses[-1]

    @property
    def parts(self) -> int:
        """Return how many groups the loop makes of its rows if it is that of `partial_sums`, and otherwise 0."""
        return self.node.args[1] if self.node.op is prims.OPS["partial_sums"] else 0

    @property
    def unreduced(self) -> list[Variable]:
        """Return the variables that the loop does not reduce over. It stores one element for each of their points."""
        return [variable for variable in self.variables if variable not in self.reduced]


class TraceLoops(DataFlow):
    """The loops of one trace, with a record of which values were inlined into them."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        # Whether a product or a reduction suits the loop that it is inlined into shows only when that loop is built.
        stored, scalars = set[Proxy](), ScalarTable()
        self.inlined, self.loops = choose_inlined(self, stored), dict[Node, Loop]()
        while True:
            builder = _LoopBuilder(self, scalars)
            looped = (node for node in trace.nodes if node.op.kind in _LOOP_KINDS and node.result not in self.inlined)
            self.loops = {node: self.loops.get(node) or builder.loop(node) for node in looped}
            if not builder.misfits:
                break
            assert stored.isdisjoint(builder.misfits)
            stored |= builder.misfits
            changed = self.inlined ^ (inlined := choose_inlined(self, stored))
            self.loops = {node: loop for node, loop in self.loops.items() if not self._mentions(loop, changed)}
            self.inlined = inlined

    def _mentions(self, loop: Loop, values: set[Proxy]) -> bool:
        """Return whether a loop reads one of these values, and so depends on whether it is inlined."""
        return any(value in values for node in self.nodes_of([loop]) for value in node.inputs)

    def inputs_of(self, loop: Loop) -> tuple[Proxy, ...]:
        """Return the tensors that the primitives of a loop take.

        The loop may never load some of them, such as a piece of a `cat` that is sliced away.
        """
        return free_values(self.nodes_of([loop]))

    def nodes_of(self, loops: list[Loop]) -> list[Node]:
        """Return the primitives that some loops stand for, inlined ones and views included, in the trace's order."""
        found = {loop.node for loop in loops}
        pending = list(found)
        while pending:
            for value in pending.pop().inputs:
                node = self.producer.get(value)
                if node and node not in found and (value in self.inlined or node.op.kind is Kind.VIEW):
                    found.add(node)
                    pending.append(node)
        return sorted(found, key=self.position.__getitem__)


def _loop_shape(node: Node) -> Shape:
    """Return the sizes of the loop of a primitive."""
    if node.op is prims.OPS["put_"]:
        return prims.taken_shape(node.args[0], *node.args[2:])
    return node.result.shape if node.op.kind in (Kind.POINTWISE, Kind.PRODUCT) else node.args[0].shape


class _LoopBuilder:
    """Builds loops and their scalar expressions. In each method, `at` is the coordinates of the element wanted."""

    def __init__(self, analysis: TraceLoops, scalars: ScalarTable) -> None:
        self._analysis, self._scalars = analysis, scalars
        # The layers of a model repeat the same index arithmetic.
        self._index_of, self._combine, self._unravel = cache(indices.of), cache(indices.combine), cache(indices.unravel)
        self._elements: dict[tuple[Proxy, Coordinates], Scalar] = {}
        self._products: dict[Scalar, list[Element]] = {}  # what each `dot` of the current loop stands for
        self._depth: Variable | None = None  # the variable that the product which is being built sums over
        self.misfits: set[Proxy] = set()  # the inlined values that turn out to need a loop

    def loop(self, node: Node) -> Loop:
        """Return the loop that stores the result of a primitive, or makes its write."""
        name, shape, self._products = prims.short_name(node.op), _loop_shape(node), {}
        variables = tuple(Variable(f"d{dim}", size) for dim, size in enumerate(shape))
        stored_at = at = tuple(map(self._index_of, variables))
        reduced_dims = () if node.op.kind is not Kind.REDUCTION else (0,) if name == "partial_sums" else node.args[1]
        if node.op.kind in (Kind.POINTWISE, Kind.PRODUCT):
            body = self._compute(node, at)
        else:
            source = node.args[1] if node.op.kind is Kind.WRITE else node.args[0]
            body = self._operand(source, at, source.dtype)
        if name == "put_":
            _, stored_at = self._looked_up(at, node.args[0], *node.args[2:])
            place = self._scalars.make("index", torch.int64, index=stored_at[node.args[3]])
            body = self._scalars.make("put", body.dtype, (body, place))
        elif name == "partial_sums":
            stored_at = indices.of(Variable("p", node.args[1])), at[1]
        elif name != "cumsum":
            stored_at = tuple(Index() if dim in reduced_dims else index for dim, index in enumerate(at))
        store = self._access(node.result or node.args[0], stored_at)._replace(stores=True)
        scalars = in_order([body])
        loads = [Access(scalar.tensor, scalar.index) for scalar in scalars if scalar.tensor]
        varying = tuple(variable for variable in variables if variable.size != 1)
        reduced = tuple(variables[dim] for dim in reduced_dims)
        loop = Loop(node, self._analysis.position[node], varying, reduced, body, [*loads, store])
        if elements := [element for scalar in scalars for element in self._products.get(scalar, ())]:
            self._contract(loop, elements)
        return loop

    def _contract(self, loop: Loop, elements: list[Element]) -> None:
        """Give a loop the traversal for its products. If there is none, the earliest of them has to be stored."""
        loop.contraction = find_contraction(loop.variables, elements)
        if loop.contraction is None:
            self.misfits.add(
                min((element.node for element in elements), key=self._analysis.position.__getitem__).result
            )
        loop.reduced = (Variable("k", elements[0].node.args[0].shape[-1]),)
        loop.variables += loop.reduced

    def _access(self, proxy: Proxy, at: Coordinates) -> Access:
        """Return the place of one element of `proxy`, as an offset into the tensor that `proxy` is a view of."""
        base = self._analysis.base(proxy)
        return Access(base, self._combine(at, proxy.strides, proxy.offset - base.offset))

    def _element(self, proxy: Proxy, at: Coordinates) -> Scalar:
        """Return the expression for one element of a tensor: its computation if it is inlined, and otherwise a load."""
        if (proxy, at) not in self._elements:
            inlined = self._analysis.inlined
            if proxy in inlined:
                value = self._compute(self._analysis.producer[proxy], at)
            elif (access := self._access(proxy, at)).tensor in inlined:
                value = self._element(access.tensor, self._unravel(access.index, *access.tensor.layout))
            else:
                value = self._scalars.make("load", proxy.dtype, (), access.tensor, access.index)
            self._elements[proxy, at] = value
        return self._elements[proxy, at]

    def _operand(self, arg: Any, at: Coordinates, dtype: torch.dtype) -> Scalar:
        """Return the expression for an argument of a primitive. A tensor is broadcast, and a number takes `dtype`."""
        if not isinstance(arg, Proxy):
            return self._scalars.make("constant", prims.compute_dtype(dtype), value=arg)
        trailing = at[len(at) - arg.ndim :]
        return self._element(arg, tuple(Index() if size == 1 else i for size, i in zip(arg.shape, trailing)))

    def _compute(self, node: Node, at: Coordinates) -> Scalar:
        """Return the expression that computes one element of the result of a primitive."""
        name, dtype, make = prims.short_name(node.op), node.result.dtype, self._scalars.make
        if node.op.kind is not Kind.POINTWISE:
            return self._product(node, at) if node.op.kind is Kind.PRODUCT else self._reduction(node, at)
        if name == "full":
            return make("constant", dtype, value=node.args[1])
        if name == "iota":
            return make("index", dtype, index=indices.combine(at, node.args[1]))
        if name == "copy":
            return self._operand(node.args[0], at, dtype)
        if name in _INDEXING_PRIMITIVES:
            return _INDEXING_PRIMITIVES[name](self, at, *node.args)
        args = node.args[:1] if name == "cast" else node.args
        # The last tensor has the operands' dtype, even in `where`, whose first one is the condition.
        operand_dtype = [arg for arg in args if isinstance(arg, Proxy)][-1].dtype
        return make(name, dtype, tuple(self._operand(arg, at, operand_dtype) for arg in args))

    def _product(self, node: Node, at: Coordinates) -> Scalar:
        """Return an element of a matrix product, which is rounded only after the bias has been added."""
        (left, right, bias), (*batch, row, column), make = node.args, at, self._scalars.make

        def as_type(value: Scalar, dtype: torch.dtype) -> Scalar:
            return value if value.dtype is dtype else make("cast", dtype, (value,))

        self._depth = Variable("k", left.shape[-1])
        k = indices.of(self._depth)
        factors = self._element(left, (*batch, row, k)), self._element(right, (*batch, k, column))
        total = make("dot", torch.float32, factors, value=left.dtype)
        self._products.setdefault(total, []).append(Element(node, batch[0] if batch else Index(), row, column, total))
        if bias is not None:
            total = make("add", torch.float32, (total, as_type(self._operand(bias, at, bias.dtype), torch.float32)))
        return as_type(total, node.result.dtype)

    def _reduction(self, node: Node, at: Coordinates) -> Scalar:
        """Return an element of a reduction in the prologue of a product, which runs over that product's variable."""
        (operand, dims), depth = node.args, self._depth
        assert depth
        if any(depth in index.variables() or index.is_indirect for index in at):
            self.misfits.add(node.result)
        sizes = tuple(operand.shape[dim] for dim in dims)
        along = dict(zip(dims, indices.unravel(indices.of(depth), sizes, layout.contiguous_strides(sizes))))
        term = self._element(operand, tuple(along.get(dim, index) for dim, index in enumerate(at)))
        return self._scalars.make(prims.short_name(node.op), node.result.dtype, (term,))

    def _embed(self, at: Coordinates, x: Proxy, rest: Any, shape: Shape, starts: Shape) -> Scalar:
        """Return an element of `x` where `at` lies in the box that begins at `starts`, and one of `rest` elsewhere."""
        # Coordinates wrap around, so every load is in bounds even where its value is not used.
        inner = tuple(
            i._replace(constant=i.constant + -start % size).floordiv_mod(1, size) if size != full else i
            for i, start, size, full in zip(at, starts, x.shape, shape)
        )
        value, other = self._element(x, inner), self._operand(rest, at, x.dtype)
        for index, start, size in zip(at, starts, x.shape):
            if below(index.largest, start) or below(start + size - 1, index.constant):  # never inside
                value = other
            elif not (below(start - 1, index.constant) and below(index.largest, start + size)):  # not always inside
                test = self._scalars.make("inside", torch.bool, index=index, value=(start, start + size))
                value = self._scalars.make("where", x.dtype, (test, value, other))
        return value

    def _looked_up(self, at: Coordinates, x: Proxy, index: Proxy, dim: int) -> tuple[Scalar, Coordinates]:
        """Return an element of the tensor `index`, and coordinates in `x` that have it in place of the one at `dim`."""
        position = self._operand(index, at, index.dtype)
        return position, (*at[:dim], indices.of(Variable("i", x.shape[dim], position)), *at[dim + 1 :])

    def _take(self, at: Coordinates, x: Proxy, index: Proxy, dim: int) -> Scalar:
        """Return the element of `x` whose coordinate along `dim` is read from the tensor `index`."""
        (position, there), make = self._looked_up(at, x, index, dim), self._scalars.make
        value = self._operand(x, there, x.dtype)
        if position in in_order([value]):
            return value
        # `x` is the same all along `dim`, but the index still has to be computed, since that is what checks it.
        return make("where", x.dtype, (make("eq", torch.bool, (position, position)), value, value))

    def _in_range(self, at: Coordinates, index: Proxy, *limits: Size) -> Scalar:
        """Return an element of `index`, checked against the limits."""
        return self._scalars.make("in_range", index.dtype, (self._operand(index, at, index.dtype),), value=limits)

    def _uniform(self, at: Coordinates, seed: Proxy, offset: Any, shape: Shape, steps: Shape, *rest: Any) -> Scalar:
        """Return a random number that depends only on the seed, the offset and the element's position."""
        make, position = self._scalars.make, indices.combine(at, steps)

        def state(part: Any) -> Scalar:
            is_on_host = isinstance(part, Proxy) and not part.ndim
            return make("seed", torch.int64, (), part) if is_on_host else self._operand(part, (Index(),), torch.int64)

        operands = state(seed), state(offset), make("index", torch.int64, index=position)
        return make("uniform", torch.float32, operands, value=rest[0])


# The pointwise primitives whose elements depend on coordinates or that check indices.
_INDEXING_PRIMITIVES: dict[str, Callable[..., Scalar]] = {
    "embed": _LoopBuilder._embed,
    "take": _LoopBuilder._take,
    "in_range": _LoopBuilder._in_range,
    "uniform": _LoopBuilder._uniform,
}
